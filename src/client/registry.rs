//! Which streams the client wants, and what is known of each. No I/O and no clock.
//!
//! Invariant: equal subscriptions are one entry. It is wanted while a handle holds it, and for its
//! TTL after the last handle has gone.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::view::{Progress, StreamId, StreamStatus};
use crate::protocol::Stream;

/// What a subscription asks for.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Terms {
    pub ttl_ms: u64,
    pub priority: Option<u8>,
}

/// A subscription as a request names it: its id, and its priority.
pub type Wanted = (StreamId, Option<u8>);

#[derive(Clone, Serialize, Deserialize)]
struct Entry {
    id: StreamId,
    /// `None` for a default stream that nobody has subscribed to.
    terms: Option<Terms>,
    #[serde(skip)]
    handles: usize,
    /// `None` while it is held.
    expires_at_ms: Option<u64>,
    is_default: bool,
    is_unknown: bool,
    errors: Vec<String>,
    synced_at_ms: Option<u64>,
}

impl Entry {
    fn live_terms(&self, now_ms: u64) -> Option<Terms> {
        self.terms.filter(|_| self.expires_at_ms.is_none_or(|at| at > now_ms))
    }

    fn is_live(&self, now_ms: u64) -> bool {
        self.is_default || self.live_terms(now_ms).is_some()
    }

    fn has_failed(&self) -> bool {
        self.is_unknown || !self.errors.is_empty()
    }

    fn start_ttl(&mut self, now_ms: u64) {
        self.expires_at_ms = self.terms.map(|terms| now_ms.saturating_add(terms.ttl_ms));
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Registry {
    /// Sorted by id.
    entries: Vec<Entry>,
    synced_at_ms: Option<u64>,
}

impl Registry {
    /// The handles of an earlier run are gone. When they went is not known, so their TTL starts now.
    /// A stream that failed then may work by now, so it waits for the server's word again.
    pub fn reopen(&mut self, now_ms: u64) {
        self.entries.iter_mut().filter(|entry| entry.has_failed()).for_each(|entry| entry.synced_at_ms = None);
        self.entries.iter_mut().filter(|entry| entry.expires_at_ms.is_none()).for_each(|entry| entry.start_ttl(now_ms));
    }

    /// While handles overlap, the longest TTL and the most urgent priority among them hold.
    pub fn hold(&mut self, id: &StreamId, mut terms: Terms, now_ms: u64) {
        self.entries.retain(|entry| entry.is_live(now_ms));
        let entry = self.entry(id);
        if let Some(held) = entry.terms.filter(|_| entry.handles > 0) {
            terms.ttl_ms = terms.ttl_ms.max(held.ttl_ms);
            terms.priority = terms.priority.into_iter().chain(held.priority).min();
        }
        (entry.terms, entry.expires_at_ms) = (Some(terms), None);
        entry.handles += 1;
    }

    pub fn release(&mut self, id: &StreamId, now_ms: u64) {
        let entry = self.entry(id);
        entry.handles -= 1;
        if entry.handles == 0 {
            entry.start_ttl(now_ms);
        }
    }

    pub fn wanted(&self, now_ms: u64) -> Vec<Wanted> {
        self.entries.iter().filter_map(|entry| Some((entry.id.clone(), entry.live_terms(now_ms)?.priority))).collect()
    }

    pub fn next_expiry_ms(&self, now_ms: u64) -> Option<u64> {
        self.entries.iter().filter_map(|entry| entry.expires_at_ms).filter(|&at| at > now_ms).min()
    }

    /// Takes in what a full checkpoint says of the streams, in answer to the subscriptions `sent`.
    pub fn describe(&mut self, streams: &[Stream], sent: &[Wanted], with_defaults: bool, now_ms: u64) {
        let errors_of = |stream: &Stream, subscription| {
            let errors = stream.errors.iter().filter(|error| error.subscription == subscription);
            errors.map(|error| error.message.clone()).collect::<Vec<_>>()
        };
        let failed: Vec<_> =
            self.entries.iter().filter(|entry| entry.has_failed()).map(|entry| entry.id.clone()).collect();
        for entry in &mut self.entries {
            (entry.is_default, entry.errors) = (false, Vec::new());
        }
        for stream in streams.iter().filter(|stream| stream.is_default && with_defaults) {
            let entry = self.entry(&StreamId::new(&stream.name, None));
            (entry.is_default, entry.is_unknown, entry.errors) = (true, false, errors_of(stream, None));
        }
        for (index, (id, _)) in sent.iter().enumerate() {
            let stream = streams.iter().find(|stream| stream.name == id.name());
            let entry = self.entry(id);
            entry.is_unknown = stream.is_none();
            entry.errors.extend(stream.into_iter().flat_map(|stream| errors_of(stream, Some(index))));
        }
        // The checkpoints that covered a stream while it failed did not bring its rows.
        for id in &failed {
            let entry = self.entry(id);
            entry.synced_at_ms = entry.synced_at_ms.filter(|_| entry.has_failed());
        }
        self.entries.retain(|entry| entry.is_live(now_ms));
    }

    /// A checkpoint covers the default streams and those `sent`, as far as `covers` agrees. A
    /// subscription made since the request is not in it.
    pub fn mark_synced(&mut self, sent: &[Wanted], covers: impl Fn(&StreamId) -> bool, now_ms: u64) {
        for entry in &mut self.entries {
            let was_sent = sent.binary_search_by(|(id, _)| id.cmp(&entry.id)).is_ok();
            if (entry.is_default || was_sent) && covers(&entry.id) {
                entry.synced_at_ms = Some(now_ms);
            }
        }
    }

    pub fn mark_whole(&mut self, now_ms: u64) {
        self.synced_at_ms = Some(now_ms);
    }

    pub fn last_synced_at(&self) -> Option<SystemTime> {
        self.synced_at_ms.and_then(time)
    }

    pub fn statuses(&self, progress: &BTreeMap<&StreamId, Progress>, now_ms: u64) -> Vec<StreamStatus> {
        let live = self.entries.iter().filter(|entry| entry.is_live(now_ms));
        live.map(|entry| StreamStatus {
            id: entry.id.clone(),
            is_default: entry.is_default,
            is_unknown: entry.is_unknown,
            errors: entry.errors.clone(),
            handles: entry.handles,
            expires_at: entry.expires_at_ms.filter(|_| !entry.is_default).and_then(time),
            progress: progress.get(&entry.id).copied(),
            last_synced_at: entry.synced_at_ms.and_then(time),
        })
        .collect()
    }

    fn entry(&mut self, id: &StreamId) -> &mut Entry {
        let at = self.entries.binary_search_by(|entry| entry.id.cmp(id)).unwrap_or_else(|at| {
            let entry = Entry {
                id: id.clone(),
                terms: None,
                handles: 0,
                expires_at_ms: None,
                is_default: false,
                is_unknown: false,
                errors: Vec::new(),
                synced_at_ms: None,
            };
            self.entries.insert(at, entry);
            at
        });
        &mut self.entries[at]
    }
}

fn time(unix_ms: u64) -> Option<SystemTime> {
    SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(unix_ms))
}
