//! Reads one bucket's ops stretch by stretch. For a download, a second thread unpacks the stretches
//! that come next while the first encodes and sends.
//!
//! Invariant: reading ahead only saves time. A reader unpacks for itself whatever that thread has not
//! begun, and all that is unpacked ahead in the process stays within [`AHEAD_BYTES`].

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, LazyLock, OnceLock, Weak};

use bytes::Bytes;

use super::part::{BucketPart, Chunk, malformed_frame};
use crate::codec::Malformed;
use crate::ids::OpId;
use crate::log::LogError;
use crate::log::format::segment::{Extent, Segment};

/// How far one reader looks ahead, in bytes and in stretches.
const WINDOW_BYTES: usize = 384 << 10;
const WINDOW_STRETCHES: usize = 32;
/// Less is not worth waking a thread for.
const HAND_OVER_BYTES: usize = 32 << 10;
const AHEAD_BYTES: usize = 8 << 20;
/// A stretch ends with the op that fills its block, so any may be this much longer than its longest op.
const BLOCK_BYTES: usize = 64 << 10;
/// If more jobs wait, the cores are busy and there is nothing to gain.
const QUEUED_JOBS: usize = 4;

type Job = Vec<Weak<Stretch>>;

static HELD_AHEAD: AtomicUsize = AtomicUsize::new(0);
static DOWNLOADED_STRETCHES: AtomicUsize = AtomicUsize::new(0);
static HELPER: LazyLock<Option<SyncSender<Job>>> = LazyLock::new(|| {
    std::thread::available_parallelism().ok().filter(|cores| cores.get() > 1)?;
    let (sender, jobs) = sync_channel(QUEUED_JOBS);
    std::thread::Builder::new().name("log-read".into()).spawn(move || unpack_ahead(jobs)).ok()?;
    Some(sender)
});

/// Changes all the time while clients of this process download sealed ops.
pub fn download_activity() -> usize {
    DOWNLOADED_STRETCHES.load(Ordering::Relaxed)
}

fn unpack_ahead(jobs: Receiver<Job>) {
    for stretch in jobs.into_iter().flatten().filter_map(|stretch| stretch.upgrade()) {
        // Only this thread adds, so the sum cannot pass the limit between the check and the add.
        if HELD_AHEAD.load(Ordering::Relaxed) + weight(stretch.len()) <= AHEAD_BYTES {
            stretch.ahead.get_or_init(|| stretch.read().ok().map(Ahead::new));
        }
    }
}

/// A short stretch keeps in memory the whole block that it shares with other buckets.
fn weight(len: usize) -> usize {
    len.max(8 << 10)
}

/// Bytes that count towards [`HELD_AHEAD`].
struct Ahead(Bytes);

impl Ahead {
    fn new(bytes: Bytes) -> Self {
        HELD_AHEAD.fetch_add(weight(bytes.len()), Ordering::Relaxed);
        Self(bytes)
    }
}

impl Drop for Ahead {
    fn drop(&mut self) {
        HELD_AHEAD.fetch_sub(weight(self.0.len()), Ordering::Relaxed);
    }
}

struct Stretch {
    segment: Arc<Segment>,
    extent: Extent,
    /// `None` if the reader came first, or if the read failed and the reader must meet that error.
    ahead: OnceLock<Option<Ahead>>,
}

impl Stretch {
    fn len(&self) -> usize {
        self.extent.bytes.len()
    }

    fn read(&self) -> Result<Bytes, LogError> {
        self.segment.extent(self.extent.clone())
    }

    fn take(&self) -> Result<Bytes, LogError> {
        self.ahead.get_or_init(|| None).as_ref().map_or_else(|| self.read(), |ahead| Ok(ahead.0.clone()))
    }
}

pub struct Chunks {
    /// Comes before what is left of `parts`.
    planned: VecDeque<Arc<Stretch>>,
    parts: VecDeque<BucketPart>,
    pub reads_ahead: bool,
    /// A stretch that must hold a longer op than this is not read.
    pub longest: usize,
    /// Where the latest chunk is from, unless that is a memtable.
    source: Option<Arc<Segment>>,
}

impl Chunks {
    pub fn new(parts: Vec<BucketPart>) -> Self {
        Self { planned: VecDeque::new(), parts: parts.into(), reads_ahead: false, longest: usize::MAX, source: None }
    }

    /// The next stretch of ops that reaches past `after`.
    pub fn next(&mut self, after: OpId, limit: OpId) -> Result<Chunk, LogError> {
        loop {
            self.plan(after)?;
            if let Some(len) = self.planned.front().map(|stretch| stretch.len())
                && len.saturating_sub(BLOCK_BYTES) > self.longest
            {
                return Ok(Chunk::TooLong(len));
            }
            if let Some(stretch) = self.planned.pop_front() {
                if self.reads_ahead {
                    DOWNLOADED_STRETCHES.fetch_add(1, Ordering::Relaxed);
                }
                self.source = Some(stretch.segment.clone());
                return stretch.take().map(Chunk::Ops);
            }
            self.source = None;
            let Some(part) = self.parts.front_mut() else { return Ok(Chunk::End) };
            match part.read_memory(after, limit, self.longest)? {
                Some(Chunk::End) => drop(self.parts.pop_front()),
                Some(chunk) => return Ok(chunk),
                None => {}
            }
        }
    }

    /// Passes the next sealed stretch unread, if `take` has dealt with it. Returns its last op.
    pub fn pass_if(
        &mut self,
        after: OpId,
        take: impl FnOnce(&Segment, &Extent) -> Result<bool, LogError>,
    ) -> Result<Option<OpId>, LogError> {
        self.plan(after)?;
        let is_taken = self.planned.front().map_or(Ok(false), |stretch| take(&stretch.segment, &stretch.extent))?;
        Ok(self.planned.pop_front_if(|_| is_taken).map(|stretch| stretch.extent.last))
    }

    /// Fills the window once it is half empty, so that each job is worth its wake-up.
    fn plan(&mut self, after: OpId) -> Result<(), LogError> {
        let mut bytes: usize = self.planned.iter().map(|stretch| stretch.len()).sum();
        if bytes > WINDOW_BYTES / 2 || self.planned.len() > WINDOW_STRETCHES / 2 {
            return Ok(());
        }
        // The first stretch is wanted at once.
        let handed_over = self.planned.len().max(1);
        while bytes < WINDOW_BYTES
            && self.planned.len() < if self.reads_ahead { WINDOW_STRETCHES } else { 1 }
            && let Some(BucketPart::Sealed(segment, entry)) = self.parts.front_mut()
        {
            if let Some(extent) = segment.find_extent(&mut entry.ops, after)? {
                bytes += extent.bytes.len();
                self.planned.push_back(Arc::new(Stretch { segment: segment.clone(), extent, ahead: OnceLock::new() }));
            } else {
                self.parts.pop_front();
            }
        }
        let job = self.planned.iter().skip(handed_over);
        if job.clone().map(|stretch| stretch.len()).sum::<usize>() >= HAND_OVER_BYTES
            && let Some(helper) = &*HELPER
        {
            helper.try_send(job.map(Arc::downgrade).collect()).ok();
        }
        Ok(())
    }

    pub fn end(&mut self) {
        self.planned.clear();
        self.parts.clear();
    }

    /// For a fault in the latest chunk.
    pub fn malformed(&self, error: Malformed) -> LogError {
        self.source.as_ref().map_or_else(|| malformed_frame(error), |segment| segment.malformed(error))
    }
}

#[cfg(test)]
pub fn held_ahead() -> (usize, usize) {
    (HELD_AHEAD.load(Ordering::Relaxed), AHEAD_BYTES)
}
