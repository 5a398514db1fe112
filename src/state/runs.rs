//! Merges the row index's sorted runs once lookups have paid for it.
//!
//! Keys are hashes, so every run overlaps every other: a lookup probes each, and a merge rewrites the
//! whole index. A first copy makes many runs and hardly a lookup, so merging by their number alone
//! would only slow it. fjall's own rule stays as a backstop, at [`MAX_RUNS`].
//!
//! Invariant: nothing here changes what a read returns, so a failure costs only speed and space.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::JoinHandle;

use fjall::{AbstractTree, Keyspace, SeqNo};
use parking_lot::Mutex;

use super::StateError;

pub const MAX_RUNS: u8 = 128;
const MIN_RUNS: usize = 12;
/// Merging an entry costs about one probe, but happens beside replication and not in its way.
const ENTRIES_PER_PROBE: usize = 4;
const LOOKUPS_PER_REPORT: usize = 4096;

#[derive(Clone)]
pub struct Runs {
    pub rows: Keyspace,
    /// fjall finds a scan's files in two steps, between which they must not be let go.
    opening_scan: Arc<Mutex<()>>,
}

impl Runs {
    pub fn new(rows: Keyspace) -> Self {
        Self { rows, opening_scan: Arc::default() }
    }

    pub fn range(&self, keys: std::ops::Range<[u8; 16]>) -> fjall::Iter {
        let _opening = self.opening_scan.lock();
        self.rows.range(keys)
    }

    /// Lets go of the files that merges have replaced, which fjall would keep until the next merge.
    /// An open scan holds its own.
    pub fn free_replaced(&self) -> fjall::Result<()> {
        let _opening = self.opening_scan.lock();
        let tree = &self.rows.tree;
        Ok(tree.get_version_history_lock().maintenance(&tree.tree_config().path, SeqNo::MAX)?)
    }

    fn merge_when_due(&self, reports: Receiver<()>) {
        #[cfg(target_os = "linux")]
        let _ = rustix::process::nice(2);
        let mut probes = 0;
        while reports.recv().is_ok() {
            let runs = self.rows.l0_table_count();
            probes += runs * LOOKUPS_PER_REPORT;
            if runs >= MIN_RUNS && probes * ENTRIES_PER_PROBE >= self.rows.approximate_len() {
                probes = 0;
                if let Err(error) = self.rows.major_compact().and_then(|()| self.free_replaced()) {
                    tracing::warn!("merging the row index failed: {error}");
                }
            }
        }
    }
}

/// Dropping it waits for a merge that is under way.
pub struct Merger {
    lookups: Cell<usize>,
    running: Option<(SyncSender<()>, JoinHandle<()>)>,
}

impl Merger {
    pub fn start(runs: Runs) -> Result<Self, StateError> {
        let (report, reports) = sync_channel(1);
        let thread = std::thread::Builder::new().name("index-merge".into()).spawn(move || runs.merge_when_due(reports));
        Ok(Self { lookups: Cell::new(0), running: Some((report, thread.map_err(StateError::io("a new thread"))?)) })
    }

    pub fn count_lookup(&self) {
        self.lookups.set((self.lookups.get() + 1) % LOOKUPS_PER_REPORT);
        if let (0, Some((report, _))) = (self.lookups.get(), &self.running) {
            report.try_send(()).ok();
        }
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
