//! Merges the row index's sorted runs once lookups have paid for it.
//!
//! Keys are hashes, so every run overlaps every other: a lookup probes each, and a merge rewrites the
//! whole index. A first copy makes many runs and hardly a lookup, so merging by their number alone
//! would only slow it. fjall's own rule stays as a backstop, at [`BACKSTOP_RUNS`].
//!
//! Invariant: after a merge has failed, no run is added. The index must be opened again, which removes
//! the merge's unfinished files, or rebuilt if it is damaged.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::JoinHandle;

use fjall::{AbstractTree, Keyspace, SeqNo};
use parking_lot::Mutex;

use super::StateError;

const MIN_RUNS: usize = 12;
pub const BACKSTOP_RUNS: u8 = 128;
/// fjall stores their number in one byte, and does not hold back an ingestion.
const MAX_RUNS: usize = 200;
/// Merging this much of the index is worth one probe in the way of replication.
const BYTES_PER_PROBE: u64 = 400;
const LOOKUPS_PER_REPORT: u64 = 4096;

#[derive(Clone)]
pub struct Runs {
    pub rows: Keyspace,
    failed: Arc<Mutex<Option<fjall::Error>>>,
}

impl Runs {
    pub fn new(rows: Keyspace) -> Self {
        Self { rows, failed: Arc::default() }
    }

    /// Returns when another run may be added.
    pub fn make_room(&self) -> fjall::Result<()> {
        if let Some(error) = self.failed.lock().take() {
            return Err(error);
        }
        if self.rows.l0_table_count() >= MAX_RUNS {
            self.rows.major_compact()?;
        }
        self.free_replaced()
    }

    /// Lets go of the files that merges have replaced, which fjall would keep until the next merge.
    /// Every read is of the latest state, and an open scan holds its own files.
    fn free_replaced(&self) -> fjall::Result<()> {
        let tree = &self.rows.tree;
        Ok(tree.get_version_history_lock().maintenance(&tree.tree_config().path, SeqNo::MAX)?)
    }

    fn merge_when_due(&self, reports: Receiver<()>) -> fjall::Result<()> {
        let mut probes = 0;
        while reports.recv().is_ok() {
            let runs = self.rows.l0_table_count();
            probes += runs as u64 * LOOKUPS_PER_REPORT;
            if runs >= MIN_RUNS && probes * BYTES_PER_PROBE >= self.rows.disk_space() {
                probes = 0;
                self.rows.major_compact()?;
                self.free_replaced()?;
            }
        }
        Ok(())
    }
}

/// Dropping it waits for a merge that is under way.
pub struct Merger {
    lookups: Cell<u64>,
    running: Option<(SyncSender<()>, JoinHandle<()>)>,
}

impl Merger {
    pub fn start(runs: Runs) -> Result<Self, StateError> {
        let (report, reports) = sync_channel(1);
        let work = move || {
            let failure = runs.merge_when_due(reports).err();
            *runs.failed.lock() = failure;
        };
        let thread = std::thread::Builder::new().name("index-merge".into()).spawn(work);
        Ok(Self { lookups: Cell::new(0), running: Some((report, thread.map_err(StateError::io("a new thread"))?)) })
    }

    pub fn count_lookup(&self) {
        self.lookups.set((self.lookups.get() + 1) % LOOKUPS_PER_REPORT);
        if let (0, Some((report, _))) = (self.lookups.get(), &self.running) {
            report.try_send(()).ok();
        }
    }

    #[cfg(test)]
    pub fn has_ended(&self) -> bool {
        self.running.as_ref().is_none_or(|(_, thread)| thread.is_finished())
    }
}

impl Drop for Merger {
    fn drop(&mut self) {
        if let Some((report, thread)) = self.running.take() {
            drop(report);
            thread.join().ok();
        }
    }
}
