//! The view that clients are shown, and who has to hear of each change to it.
//!
//! Invariant: a view and the changes that lead to it are set, and taken, under one lock. A session
//! that takes a view therefore learns of every change up to it in anything it watches. A watcher
//! keeps at most a few words for each key that it watches, however slow its client is.

use std::cell::LazyCell;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use super::choice::Candidate;
use super::recent::RecentTouches;
use crate::ids::ClientHash;
use crate::log::View;
use crate::server::sync::grants::set_member;
use crate::server::sync::history::ServedHistory;
use crate::server::sync::session::{Changes, Keys, Update};
use crate::telemetry::metrics;

/// Spreading a few clients over the whole period would only make them wait.
const WIDEST_GAP: Duration = Duration::from_millis(5);

/// What is served, for those who wait for it to change.
#[derive(Clone, Default)]
pub struct Status {
    pub served: Option<(Candidate, Arc<ServedHistory>)>,
    pub draining: bool,
}

#[derive(Default)]
pub struct Hub {
    state: Mutex<State>,
    status: watch::Sender<Status>,
    /// Notified when the last watcher leaves.
    emptied: Notify,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct WatcherId(u32);

/// Who watches which hash. It has an entry for every bucket of every client, so the hash is split to avoid padding.
#[derive(Default)]
struct Index(BTreeSet<(u32, u32, WatcherId)>);

impl Index {
    fn entry(hash: u64, id: WatcherId) -> (u32, u32, WatcherId) {
        ((hash >> 32) as u32, hash as u32, id)
    }

    fn insert(&mut self, hash: u64, id: WatcherId) -> bool {
        self.0.insert(Self::entry(hash, id))
    }

    fn remove(&mut self, hash: u64, id: WatcherId) {
        self.0.remove(&Self::entry(hash, id));
    }

    fn watchers(&self, hash: u64) -> impl Iterator<Item = WatcherId> {
        self.0.range(Self::entry(hash, WatcherId(0))..=Self::entry(hash, WatcherId(u32::MAX))).map(|entry| entry.2)
    }
}

#[derive(Default)]
struct State {
    current: Option<(Arc<ServedHistory>, Arc<View>)>,
    recent: RecentTouches,
    draining: bool,
    next_id: u32,
    watchers: HashMap<WatcherId, Watcher, foldhash::fast::RandomState>,
    by_key: Index,
    by_client: Index,
}

struct Watcher {
    notify: Arc<Notify>,
    client: ClientHash,
    /// Hashes of buckets and lookups, sorted.
    keys: Vec<u64>,
    changes: Changes,
    /// The generation of the view that it took last.
    generation: u64,
    /// Set while it is not on the current version. It is given no newer view until it moves.
    move_at: Option<Instant>,
    close_at: Option<Instant>,
}

impl Watcher {
    fn touch(&mut self, key: u64) {
        let touched = &mut self.changes.touched;
        touched.push(key);
        if touched.len() > 2 * self.keys.len() {
            touched.sort_unstable();
            touched.dedup();
        }
        self.notify.notify_one();
    }
}

/// What the served log did between two views.
#[derive(Default)]
pub struct Commits {
    pub touched: Vec<u64>,
    pub wakes: Vec<ClientHash>,
    /// Too much to list: every session looks at all it has, and is sent a checkpoint.
    pub everything: bool,
}

impl Hub {
    pub fn status(&self) -> watch::Receiver<Status> {
        self.status.subscribe()
    }

    pub fn watchers(&self) -> usize {
        self.state.lock().watchers.len()
    }

    /// Shows a view. If it is of another history, watchers move to it over at most `spread`.
    pub fn publish(
        &self,
        served: Candidate,
        version: &Arc<ServedHistory>,
        view: Arc<View>,
        commits: Commits,
        spread: Duration,
    ) {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        let before = state.current.replace((version.clone(), view));
        let switched = before.as_ref().is_some_and(|(before, _)| before.history != version.history);
        if switched {
            for (watcher, turn) in take_turns(&mut state.watchers, spread) {
                watcher.move_at.get_or_insert(turn);
            }
        } else if commits.everything {
            for watcher in state.watchers.values_mut() {
                watcher.changes.everything = true;
                watcher.notify.notify_one();
            }
        } else if !commits.touched.is_empty() {
            state.recent.add(&commits.touched);
            for &key in &commits.touched {
                each_watcher(&state.by_key, key, &mut state.watchers, |watcher| watcher.touch(key));
            }
        }
        for client in commits.wakes {
            each_watcher(&state.by_client, client.0, &mut state.watchers, |watcher| {
                watcher.changes.write_checkpoint = true;
                watcher.notify.notify_one();
            });
        }
        drop(guard);
        self.status.send_if_modified(|status| {
            let before = status.served.replace((served, version.clone()));
            before.is_none_or(|(before, _)| before != served)
        });
    }

    /// Takes no more watchers, and tells those it has to close over at most `spread`.
    pub fn drain(&self, spread: Duration) {
        let mut state = self.state.lock();
        if !std::mem::replace(&mut state.draining, true) {
            take_turns(&mut state.watchers, spread).for_each(|(watcher, turn)| watcher.close_at = Some(turn));
            self.status.send_modify(|status| status.draining = true);
        }
    }

    pub async fn until_empty(&self) {
        loop {
            let emptied = self.emptied.notified();
            if self.watchers() == 0 {
                return;
            }
            emptied.await;
        }
    }

    /// `None` once draining has begun.
    pub fn watch(self: &Arc<Self>, client: ClientHash) -> Option<Watch> {
        let mut state = self.state.lock();
        if state.draining {
            return None;
        }
        while state.watchers.contains_key(&WatcherId(state.next_id)) {
            state.next_id = state.next_id.wrapping_add(1);
        }
        let (id, notify) = (WatcherId(state.next_id), Arc::new(Notify::new()));
        let watcher = Watcher {
            notify: notify.clone(),
            client,
            keys: Vec::new(),
            changes: Changes::default(),
            generation: 0,
            move_at: Some(Instant::now()),
            close_at: None,
        };
        state.watchers.insert(id, watcher);
        state.by_client.insert(client.0, id);
        metrics::server().connections.inc();
        Some(Watch { hub: self.clone(), id, notify })
    }
}

fn each_watcher<S: std::hash::BuildHasher>(
    index: &Index,
    key: u64,
    watchers: &mut HashMap<WatcherId, Watcher, S>,
    mut each: impl FnMut(&mut Watcher),
) {
    for id in index.watchers(key) {
        watchers.get_mut(&id).map(&mut each);
    }
}

/// Both are sorted.
fn difference(keys: &[u64], without: &[u64]) -> impl Iterator<Item = u64> {
    let mut without = without.iter().copied().peekable();
    keys.iter().copied().filter(move |key| {
        while without.next_if(|other| other < key).is_some() {}
        without.peek() != Some(key)
    })
}

/// Wakes every watcher, and gives each its own moment from now on.
fn take_turns<S>(
    watchers: &mut HashMap<WatcherId, Watcher, S>,
    spread: Duration,
) -> impl Iterator<Item = (&mut Watcher, Instant)> {
    let (now, gap) = (Instant::now(), WIDEST_GAP.min(spread / watchers.len().max(1) as u32));
    watchers.values_mut().zip(0..).map(move |(watcher, turn)| {
        watcher.notify.notify_one();
        (watcher, now + gap * turn)
    })
}

/// What a session should do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Due {
    Update,
    Close,
    /// Nothing until it is notified, or until the given time.
    Nothing(Option<Instant>),
}

/// One session's place in the hub, given up on drop.
pub struct Watch {
    hub: Arc<Hub>,
    id: WatcherId,
    notify: Arc<Notify>,
}

impl Watch {
    /// Cancel safe.
    pub async fn notified(&self) {
        self.notify.notified().await;
    }

    /// `wanted` judges changes within a version; those it turns down are kept for later.
    pub fn due(&self, now: Instant, wanted: impl FnOnce(&Changes) -> bool) -> Due {
        let state = self.hub.state.lock();
        let watcher = &state.watchers[&self.id];
        let update = match watcher.move_at {
            // Only the new version can honour a write checkpoint, so such a client does not wait its turn.
            Some(turn) => now >= turn || watcher.changes.write_checkpoint,
            None => !watcher.changes.is_empty() && wanted(&watcher.changes),
        };
        match watcher.close_at {
            Some(turn) if now >= turn => Due::Close,
            _ if update => Due::Update,
            close_at => Due::Nothing(close_at.into_iter().chain(watcher.move_at).min()),
        }
    }

    /// Whether the current view is one that need not be let go.
    pub fn has_sound_view(&self) -> bool {
        let view = self.hub.state.lock().current.as_ref().map(|(_, view)| view.clone());
        view.is_some_and(|view| !view.is_expired())
    }

    /// The current view, with what changed since the last one taken. `None` before the first is published.
    pub fn take(&self) -> Option<Update> {
        let state = &mut *self.hub.state.lock();
        let (version, view) = state.current.clone()?;
        let watcher = state.watchers.get_mut(&self.id)?;
        watcher.generation = state.recent.generation();
        let mut changes = std::mem::take(&mut watcher.changes);
        let fresh_start = watcher.move_at.take().is_some();
        changes.everything |= fresh_start;
        Some(Update { version, view, changes, fresh_start })
    }

    /// Watches the keys that the view last taken gave.
    pub fn apply(&self, keys: Keys) {
        if matches!(&keys, Keys::Changed(changes) if changes.is_empty()) {
            return;
        }
        let state = &mut *self.hub.state.lock();
        let Some(watcher) = state.watchers.get_mut(&self.id) else { return };
        let changes = match keys {
            Keys::All(keys) => {
                let before = std::mem::replace(&mut watcher.keys, keys);
                let gone = difference(&before, &watcher.keys).map(|key| (key, false));
                gone.chain(difference(&watcher.keys, &before).map(|key| (key, true))).collect()
            }
            Keys::Changed(changes) => {
                changes.iter().for_each(|&(key, is_watched)| set_member(&mut watcher.keys, key, is_watched));
                changes
            }
        };
        let generation = watcher.generation;
        let may_be_touched = LazyCell::new(|| state.recent.since(generation));
        for (key, is_watched) in changes {
            if !is_watched {
                state.by_key.remove(key, self.id);
            } else if state.by_key.insert(key, self.id) && may_be_touched(key) {
                // A commit since that view may have touched the key while no one watched it.
                watcher.touch(key);
            }
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let mut state = self.hub.state.lock();
        if let Some(watcher) = state.watchers.remove(&self.id) {
            state.by_client.remove(watcher.client.0, self.id);
            for key in watcher.keys {
                state.by_key.remove(key, self.id);
            }
        }
        metrics::server().connections.dec();
        if state.watchers.is_empty() {
            self.hub.emptied.notify_waiters();
        }
    }
}
