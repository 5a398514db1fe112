//! Seals memtables, merges segments and removes spent frame files, on two background threads.
//!
//! Invariant: each job writes a new file and then swaps it in through the manifest, so a crash or a
//! failure at any step leaves the log as it was. Sealing has a thread of its own because the writer
//! waits for it, and must not wait for a long merge.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::{Builder, JoinHandle};
use std::time::{Duration, Instant};

use super::merge::{self, CROWDED_RATIO, Compaction, MAX_CROWDED};
use super::policy::{self, Shape};
use crate::ids::OpId;
use crate::log::error::Doing;
use crate::log::format::segment::Segment;
use crate::log::format::segment_writer::SegmentWriter;
use crate::log::read::chunks;
use crate::log::read::memtable::Body;
use crate::log::shared::State;
use crate::log::{BucketRef, FrameSeq, Log, LogError};

const SEAL_RETRY: Duration = Duration::from_secs(1);
const MERGE_RETRY: Duration = Duration::from_secs(30);
/// Syncing as we go keeps a commit's fsync from queueing behind a whole merged segment.
const SYNC_EVERY_BYTES: u64 = 8 << 20;
/// Not in a merge, which would then keep the disk busy for every commit, instead of for a few.
const BEGIN_SYNC_EVERY_BYTES: u64 = 1 << 20;
/// A merge gives way for at most a second for this much input, so it keeps up under any load.
const BYTES_PER_SECOND_GIVEN: f64 = 50e6;
/// Ops that come faster than this are taken for a backlog.
const CATCH_UP_BYTES_PER_SECOND: f64 = 10e6;
/// Frames come in bursts, so their pace is taken over this long.
const CATCH_UP_WINDOW: Duration = Duration::from_millis(200);
const GIVE_WAY_STEP: Duration = Duration::from_millis(25);

pub fn start(log: &Arc<Log>, threads: &mut Vec<JoinHandle<()>>) -> Result<(), LogError> {
    for (name, job) in [("log-seal", seal_forever as fn(&Log)), ("log-compact", merge_forever)] {
        let own = log.clone();
        threads.push(
            Builder::new().name(name.into()).spawn(move || job(&own)).doing("start a thread for", &log.folder.path)?,
        );
    }
    Ok(())
}

/// Does all that the threads would, on the caller's thread.
pub fn run_now(log: &Log, quiet: bool) -> Result<(), LogError> {
    while seal(log)? {}
    remove_spent_files(log);
    while merge(log, quiet)? {}
    Ok(())
}

fn is_quiet(log: &Log, state: &State) -> bool {
    state.last_op_at.elapsed() >= log.options.quiet_after
}

/// Waits until `ready`. Returns false if the thread should end instead.
fn wait(log: &Log, mut ready: impl FnMut(&mut State) -> bool) -> bool {
    let mut state = log.state.lock();
    loop {
        if log.is_closed() || state.poison.is_some() {
            return false;
        }
        if ready(&mut state) {
            return true;
        }
        // Commits do not signal, to stay cheap. What they change is noticed on this tick.
        log.work.wait_for(&mut state, (log.options.quiet_after / 10).clamp(Duration::from_millis(1), SEAL_RETRY));
    }
}

fn pause(log: &Log, time: Duration) {
    let start = Instant::now();
    wait(log, |_| start.elapsed() >= time);
}

fn seal_forever(log: &Log) {
    while wait(log, |state| {
        if state.frozen.is_empty() && is_quiet(log, state) {
            state.freeze();
        }
        !state.frozen.is_empty() || state.has_spent_file()
    }) {
        remove_spent_files(log);
        if let Err(error) = seal(log)
            && !log.is_closed()
        {
            let message = error.to_string();
            if log.state.lock().seal_failure.replace(error).is_none() {
                tracing::warn!("sealing failed and will be tried again: {message}");
            }
            log.work.notify_all();
            pause(log, SEAL_RETRY);
        }
    }
}

fn merge_forever(log: &Log) {
    // On Linux this lowers only the calling thread, so that merging yields to replication and clients.
    #[cfg(target_os = "linux")]
    let _ = rustix::process::nice(10);
    let mut quiet = false;
    while wait(log, |state| {
        quiet = is_quiet(log, state) && state.open_bytes == 0 && state.frozen.is_empty();
        log.damage.get().is_none() && next_merge(log, state, quiet).is_some()
    }) {
        if let Err(error) = merge(log, quiet)
            && !log.is_closed()
        {
            tracing::warn!("compaction failed: {error}");
            pause(log, MERGE_RETRY);
        }
    }
}

pub fn remove_spent_files(log: &Log) {
    loop {
        let mut state = log.state.lock();
        let spent = if state.has_spent_file() { state.files.pop_front() } else { None };
        drop(state);
        match spent {
            Some(file) => log.folder.discard(&file.name()),
            None => break,
        }
    }
}

/// Seals the oldest frozen memtable, if there is one.
fn seal(log: &Log) -> Result<bool, LogError> {
    let (after, frozen) = {
        let state = log.state.lock();
        (state.sealed.through(), state.frozen.front().cloned())
    };
    let Some(frozen) = frozen else { return Ok(false) };
    let (segment, ()) = write_segment(log, after, frozen.through, None, |out| match &*frozen.part.read() {
        Body::Memory(memtable) => memtable.seal(out),
        Body::Sealed(_) => Err(LogError::damaged(&log.folder.path, "a memtable was sealed twice")),
    })?;
    log.install(&segment, frozen.frame, |state| {
        state.frozen.pop_front();
        state.seal_failure = None;
    })?;
    let memtable = std::mem::replace(&mut *frozen.part.write(), Body::Sealed(segment));
    drop(memtable);
    Ok(true)
}

fn next_merge(log: &Log, state: &State, quiet: bool) -> Option<std::ops::Range<usize>> {
    let shapes: Vec<_> = state.sealed.list.iter().map(|s| Shape { bytes: s.bytes, meta: s.meta }).collect();
    policy::choose(&shapes, state.durable.mark.horizon(), quiet, log.options.max_segments)
}

/// Does the next merge, if one is due.
fn merge(log: &Log, quiet: bool) -> Result<bool, LogError> {
    let (sealed, horizon, range) = {
        let state = log.state.lock();
        (state.sealed.clone(), state.durable.mark.horizon(), next_merge(log, &state, quiet))
    };
    let Some(range) = range else { return Ok(false) };
    let (after, through) = (sealed.list[range.start].meta.after, sealed.list[range.end - 1].meta.through);
    let compaction = Compaction { earlier: &sealed.list[..range.start], crowded_ops: log.options.crowded_ops };
    assert!(through <= horizon || sealed.list[range.start].meta.first > horizon, "a merge crosses the checkpoint");
    let compaction = (through <= horizon).then_some(compaction);
    let inputs = &sealed.list[range];
    let before: u64 = inputs.iter().map(|input| input.bytes).sum();
    let patience = Duration::from_secs_f64(before as f64 / BYTES_PER_SECOND_GIVEN);
    let (segment, crowded) =
        write_segment(log, after, through, Some(patience), |out| merge::rewrite(inputs, compaction, out))?;
    log.install(&segment, FrameSeq(0), |_| {})?;
    tracing::debug!(history = %log.header().history, segments = inputs.len(), before, after = segment.bytes, "compacted");
    report_crowded(log, crowded)?;
    Ok(true)
}

/// Leaves out the buckets whose dead ops come before their rows, as after those were written again.
/// A later merge turns such ops into a CLEAR.
fn report_crowded(log: &Log, keys: Vec<String>) -> Result<(), LogError> {
    let Some(view) = log.view() else { return Ok(()) };
    for key in keys {
        let Ok(bucket) = BucketRef::from_key(&key) else { continue };
        let (live, dead) = view.since_oldest_row(bucket)?;
        if dead > live * CROWDED_RATIO {
            let crowded = &mut log.state.lock().crowded;
            if crowded.len() < MAX_CROWDED {
                crowded.insert(key);
            }
        }
    }
    Ok(())
}

/// Pauses a job while clients download or the log catches up. The largest merge falls due at the first checkpoint,
/// just when both happen, and a low priority does not keep it from the disk, the page cache or Postgres's cores.
struct Throttle {
    patience: Duration,
    downloads: usize,
    /// As it was when the window began.
    window: Activity,
    is_catching_up: bool,
}

#[derive(Clone, Copy)]
struct Activity {
    at: Instant,
    downloads: usize,
    appended_bytes: usize,
}

impl Activity {
    fn of(log: &Log) -> Self {
        let appended_bytes = log.appended_bytes.load(Ordering::Relaxed);
        Self { at: Instant::now(), downloads: chunks::download_activity(), appended_bytes }
    }
}

impl Throttle {
    fn new(patience: Duration, now: Activity) -> Self {
        Self { patience, downloads: now.downloads, window: now, is_catching_up: false }
    }

    /// Whether to pause for one [`GIVE_WAY_STEP`].
    fn gives_way(&mut self, now: Activity) -> bool {
        let elapsed = now.at - self.window.at;
        if elapsed >= CATCH_UP_WINDOW {
            let bytes = now.appended_bytes.wrapping_sub(self.window.appended_bytes);
            self.is_catching_up = bytes as f64 >= CATCH_UP_BYTES_PER_SECOND * elapsed.as_secs_f64();
            self.window = now;
        }
        let is_busy = std::mem::replace(&mut self.downloads, now.downloads) != now.downloads || self.is_catching_up;
        let left = self.patience.checked_sub(GIVE_WAY_STEP).filter(|_| is_busy);
        self.patience = left.unwrap_or(self.patience);
        left.is_some()
    }
}

/// `patience` is how long the job may give way. With none, somebody is waiting for it.
pub fn write_segment<T>(
    log: &Log,
    after: OpId,
    through: OpId,
    patience: Option<Duration>,
    fill: impl FnOnce(&mut SegmentWriter) -> Result<T, LogError>,
) -> Result<(Arc<Segment>, T), LogError> {
    let number = log.next_segment.fetch_add(1, Ordering::Relaxed);
    let write = || {
        let file = log.folder.create(&Segment::name(number))?;
        let (mut end, mut synced) = (0, 0);
        let mut throttle = Throttle::new(patience.unwrap_or_default(), Activity::of(log));
        let mut output = |bytes: &[u8]| {
            while !log.is_closed() && throttle.gives_way(Activity::of(log)) {
                std::thread::sleep(GIVE_WAY_STEP);
            }
            if log.is_closed() {
                return Err(LogError::io("finish", &file.path, io::ErrorKind::Interrupted.into()));
            }
            file.write_at(bytes, end)?;
            end += bytes.len() as u64;
            if end - synced >= SYNC_EVERY_BYTES {
                file.sync()?;
                synced = end;
            } else if patience.is_none() && end % BEGIN_SYNC_EVERY_BYTES < bytes.len() as u64 {
                file.begin_sync();
            }
            Ok(())
        };
        let mut out = SegmentWriter::new(after, through, log.options.block_bytes, &mut output);
        let result = fill(&mut out)?;
        out.finish()?;
        file.sync()?;
        Ok((Segment::open(&log.folder, number, &log.damage)?, result))
    };
    write().inspect_err(|_| log.folder.discard(&Segment::name(number)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_merge_gives_way_only_while_clients_download_and_not_for_ever() {
        let start = Activity { at: Instant::now(), downloads: 0, appended_bytes: 0 };
        let mut throttle = Throttle::new(GIVE_WAY_STEP * 3, start);
        let pauses = [0, 1, 2, 2, 3, 4, 5].map(|downloads| throttle.gives_way(Activity { downloads, ..start }));
        assert_eq!(pauses, [false, true, true, false, true, false, false]);
    }

    #[test]
    fn a_merge_gives_way_to_a_backlog_and_not_to_steady_writes() {
        let mut now = Activity { at: Instant::now(), downloads: 0, appended_bytes: 0 };
        let mut throttle = Throttle::new(GIVE_WAY_STEP * 3, now);
        let pauses = [1, 20, 20, 1, 20, 20].map(|megabytes| {
            now.at += Duration::from_secs(1);
            now.appended_bytes += megabytes << 20;
            throttle.gives_way(now)
        });
        assert_eq!(pauses, [false, true, true, false, true, false]);
    }
}
