//! Drives a [`Session`] one step at a time, and decides on which thread and in whose memory.
//!
//! Invariant: a step on the runtime's threads is short. Anything longer takes its turn in a [`Lane`], where a
//! client that is up to date never queues behind those that are new.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::time::{Instant, timeout_at};

use super::budget::{CHUNK, SLICE, Share};
use super::lane::Lane;
use super::sessions::excerpt;
use crate::server::Server;
use crate::server::publish::hub::Watch;
use crate::server::sync::download::Room;
use crate::server::sync::session::{Session, SessionError, Update};
use crate::telemetry::metrics;

/// After a step that takes longer, as on a cold disk, the next leaves the runtime's threads.
const SLOW_STEP: Duration = Duration::from_millis(3);
/// How often a stream that waits looks at what it holds.
pub const REVIEW: Duration = Duration::from_secs(1);

pub struct Live {
    server: Arc<Server>,
    pub session: Session,
    pub watch: Watch,
    /// It is waiting for a lane.
    taken: Option<Box<Update>>,
    /// Kept to the end of a download.
    buffer: Option<Share>,
    /// The length of the next line, if there was no room for it.
    needed: usize,
    long_line: LongLine,
    /// The length for which `long_line` was last asked.
    asked_for: usize,
    /// The client has made room for lines that had been waiting.
    pub has_read: bool,
    slow: bool,
    has_started: bool,
    has_completed: bool,
}

enum LongLine {
    None,
    /// Kept here, so that a keepalive does not cost the stream its place in the queue.
    Asked(BoxFuture<'static, Share>),
    Granted {
        _share: Share,
    },
}

impl Live {
    pub fn new(server: Arc<Server>, session: Session, watch: Watch) -> Self {
        Self {
            server,
            session,
            watch,
            taken: None,
            buffer: None,
            needed: 0,
            long_line: LongLine::None,
            asked_for: 0,
            has_read: false,
            slow: false,
            has_started: false,
            has_completed: false,
        }
    }

    pub fn is_busy(&self) -> bool {
        self.taken.is_some() || self.session.is_downloading()
    }

    pub fn lane(&mut self) -> &Lane {
        self.server.lane(self.has_completed)
    }

    /// Empties `out`, whose lines have been sent, and gives back the memory that they took.
    pub fn sent(&mut self, out: &mut Vec<u8>) {
        if !self.session.is_downloading() {
            (self.buffer, self.has_completed) = (None, true);
        }
        out.clear();
        if out.capacity() > 2 * if self.buffer.is_some() { CHUNK } else { SLICE } {
            *out = Vec::new();
        }
        if self.needed == 0 {
            self.long_line = LongLine::None;
        }
    }

    /// For a stream whose client has taken nothing for this long. Says whether to cut it off.
    pub fn review(&mut self, stuck_for: Duration) -> bool {
        self.session.let_go_if_expired(|| self.watch.has_sound_view());
        let pool = self.server.budget.pool_for(self.asked_for);
        !matches!(self.long_line, LongLine::None) && pool.is_wanted_back(stuck_for, self.has_read)
    }

    /// May leave `out` empty. Cancel safe: whatever has been done at a wait is in `self`.
    pub async fn work(&mut self, is_due: bool, out: &mut Vec<u8>) -> Result<(), SessionError> {
        if self.taken.is_none() && self.session.takes_update(is_due) {
            self.taken = self.watch.take().map(Box::new);
        }
        if self.taken.is_some() && !self.slow && self.update(true)? {
            if self.session.is_downloading() && self.lane().is_idle() {
                self.buffer = self.buffer.take().or_else(|| self.server.budget.buffer());
            }
            return self.fill(out);
        }
        let server = self.server.clone();
        let lane = server.lane(self.has_completed);
        if self.taken.is_some() {
            return lane.run(false, || self.update(false).map(drop)).await;
        }
        self.session.let_go_if_expired(|| self.watch.has_sound_view());
        self.buffer = self.buffer.take().or_else(|| server.budget.buffer());
        if self.needed > self.room().longest && !self.await_long_line().await {
            return Ok(());
        }
        lane.run(!self.slow && self.needed <= CHUNK, || self.fill(out)).await
    }

    /// False if it is time to look at the clock first.
    async fn await_long_line(&mut self) -> bool {
        if !matches!(self.long_line, LongLine::Asked(_)) {
            self.asked_for = self.long_line_bytes();
            let pool = self.server.budget.pool_for(self.asked_for).clone();
            self.long_line = LongLine::Asked(pool.take(self.asked_for).boxed());
        }
        if let LongLine::Asked(asked) = &mut self.long_line
            && let Ok(share) = timeout_at(Instant::now() + REVIEW, asked).await
        {
            self.long_line = LongLine::Granted { _share: share };
        }
        matches!(self.long_line, LongLine::Granted { .. })
    }

    /// With its escapes, and the lines before it.
    fn long_line_bytes(&self) -> usize {
        self.needed + self.needed / 8 + self.room().bytes
    }

    fn room(&self) -> Room {
        let bytes = if self.buffer.is_some() { CHUNK } else { SLICE };
        let longest = if matches!(self.long_line, LongLine::Granted { .. }) { self.needed.max(bytes) } else { bytes };
        Room { bytes, longest, keeps_cursor: self.buffer.is_some() }
    }

    /// False if it `is_hurried` and the update needs longer.
    fn update(&mut self, is_hurried: bool) -> Result<bool, SessionError> {
        let (began, Some(update)) = (Instant::now(), &self.taken) else { return Ok(true) };
        let Some(outcome) = self.session.update(update, is_hurried)? else { return Ok(false) };
        if update.fresh_start {
            self.report_start(&outcome.unknown_streams);
        }
        self.watch.apply(outcome.keys);
        (self.taken, self.needed, self.long_line) = (None, 0, LongLine::None);
        self.slow = is_hurried && began.elapsed() > SLOW_STEP;
        Ok(true)
    }

    fn fill(&mut self, out: &mut Vec<u8>) -> Result<(), SessionError> {
        let (began, room) = (Instant::now(), self.room());
        if room.longest > room.bytes {
            out.reserve_exact(self.long_line_bytes());
        }
        let needed = self.session.fill(out, room)?;
        self.slow = began.elapsed() > SLOW_STEP;
        match needed {
            _ if !out.is_empty() => self.needed = 0,
            Some(needed) => {
                // The share is too small now, or there is none.
                (self.needed, *out) = (needed.max(self.needed), Vec::new());
                self.long_line = LongLine::None;
            }
            None => {}
        }
        Ok(())
    }

    fn report_start(&mut self, unknown_streams: &[String]) {
        let metrics = metrics::server();
        if std::mem::replace(&mut self.has_started, true) {
            metrics.resyncs_total.with_label_values(&["version_switch"]).inc();
        }
        if !unknown_streams.is_empty() {
            metrics.unknown_streams_total.inc_by(unknown_streams.len() as u64);
            let names: Vec<_> = unknown_streams.iter().take(5).map(|name| excerpt(name)).collect();
            tracing::warn!(user = ?self.session.user_id(), "a client subscribed to streams that the rules lack: {names:?}");
        }
    }
}
