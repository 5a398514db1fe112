//! Looks keys up in the row index's sorted layers, and merges those once lookups have paid for it.
//!
//! Keys are hashes, so every layer overlaps every other: a lookup probes each, and a merge rewrites the
//! whole index. A first copy makes many layers and hardly a lookup, so merging by their number alone
//! would only slow it. fjall's own rule stays as a backstop, at [`BACKSTOP_LAYERS`].
//!
//! fjall pages a layer's filter through its cache, which makes a probe cost about a microsecond. So
//! unmerged layers get filters in memory: as they are written, or else from their files once there are lookups.
//!
//! That takes calls which fjall and lsm-tree leave out of their documentation, and all are in this file.
//! With `Keyspace::get` and no such filters, catching up on 1M updates after a copy of 10M narrow rows
//! took 25.4 CPU-seconds instead of 17.8. After a copy of 2M rows the gap was within the noise. (The
//! whole `slotcar run` process, release build, 1,000 rows per transaction, one run each on two shared cores.)
//!
//! Invariant: after a merge has failed, no layer is added. The index must be opened again, which removes
//! the merge's unfinished files, or rebuilt if it is damaged.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::JoinHandle;

use fjall::{AbstractTree, Keyspace, SeqNo, Slice};
use lsm_tree::table::filter::standard_bloom;
use lsm_tree::{Table, TableId};
use parking_lot::{Mutex, RwLock};

use super::StateError;
use super::filters::Filters;
use crate::bloom::Filter;
use crate::ids::RowKey;

const MIN_LAYERS: usize = 12;
pub const BACKSTOP_LAYERS: u8 = 128;
/// fjall stores their number in one byte, and does not hold back an ingestion.
const MAX_LAYERS: usize = 200;
/// Merging this much of the index is worth one probe in the way of replication.
const BYTES_PER_PROBE: u64 = 400;
const LOOKUPS_PER_REPORT: u64 = 4096;
/// About how many filters in memory can be asked in the time of one probe.
const FILTERS_PER_PROBE: u64 = 64;
/// Their filters take 16 MiB.
const MAX_FILTERED_KEYS: u64 = 12 << 20;

#[derive(Clone)]
pub struct Layers {
    pub rows: Keyspace,
    filters: Arc<RwLock<Filters>>,
    failed: Arc<Mutex<Option<fjall::Error>>>,
    merge_asked: Arc<AtomicBool>,
}

impl Layers {
    pub fn new(rows: Keyspace) -> Self {
        Self { rows, filters: Arc::default(), failed: Arc::default(), merge_asked: Arc::default() }
    }

    /// Only layers hold rows, as nothing goes through fjall's memtable. They come newest first.
    pub fn get(&self, key: RowKey) -> fjall::Result<Option<Slice>> {
        let (key, version) = (key.0.to_be_bytes(), self.rows.tree.current_version());
        let (ours, theirs) = (filter_hash(&key), standard_bloom::Builder::get_hash(&key));
        let filters = self.filters.read();
        let mut is_denied = filters.deny(ours);
        for layer in version.iter_levels().flat_map(|level| level.iter()) {
            if !layer.iter().rev().all(|table| is_denied(table.id()))
                && let Some(table) = layer.get_for_key(&key)
                && let Some(entry) = table.get(&key, SeqNo::MAX, theirs)?
            {
                return Ok((!entry.is_tombstone()).then_some(entry.value));
            }
        }
        Ok(None)
    }

    /// The highest id among the unmerged tables.
    pub fn newest_table(&self) -> Option<TableId> {
        self.rows.tree.current_version().l0().iter().flat_map(|layer| layer.iter()).map(Table::id).max()
    }

    /// `filter` has the keys of the one layer that was ingested since `older` was [the newest](Self::newest_table).
    /// Merges make no unmerged tables, so any newer one is of that layer.
    pub fn filter_newest(&self, filter: Filter, older: Option<TableId>) {
        if let Some(table) = self.lacking_filters().into_iter().find(|table| Some(table.id()) > older) {
            self.filters.write().insert(table.id(), filter);
        }
    }

    /// Makes one filter that is missing, and says whether it did.
    pub fn add_filter(&self) -> fjall::Result<bool> {
        let Some(table) = self.lacking_filters().into_iter().next() else { return Ok(false) };
        let filter = filter_of(&table)?;
        self.filters.write().insert(table.id(), filter);
        Ok(true)
    }

    #[cfg(test)]
    pub fn forget_filters(&self) {
        self.filters.write().retain(|_| false);
    }

    /// Drops the filters of tables that have gone. Lists the tables with none, for whose filter there is room.
    fn lacking_filters(&self) -> Vec<Table> {
        let mut filters = self.filters.write();
        let version = self.rows.tree.current_version();
        let tables = || version.l0().iter().flat_map(|layer| layer.iter());
        filters.retain(|id| tables().any(|table| table.id() == id));
        let (with, without): (Vec<_>, Vec<_>) = tables().partition(|table| filters.has(table.id()));
        drop(filters);

        let keys: u64 = with.iter().map(|table| table.metadata.item_count).sum();
        let fits = |table: &&Table| keys + table.metadata.item_count <= MAX_FILTERED_KEYS;
        without.into_iter().filter(fits).cloned().collect()
    }

    /// Returns when another layer may be added.
    pub fn make_room(&self) -> fjall::Result<()> {
        if let Some(error) = self.failed.lock().take() {
            return Err(error);
        }
        if self.rows.l0_table_count() >= MAX_LAYERS {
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
            let is_asked = self.merge_asked.swap(false, Ordering::Relaxed);
            if !is_asked && self.add_filter()? {
                continue;
            }
            let (filtered, layers) = (self.filters.read().len() as u64, self.rows.l0_table_count());
            let unfiltered = (layers as u64).saturating_sub(filtered);
            probes += unfiltered * LOOKUPS_PER_REPORT + filtered * LOOKUPS_PER_REPORT / FILTERS_PER_PROBE;
            if is_asked || layers >= MIN_LAYERS && probes * BYTES_PER_PROBE >= self.rows.disk_space() {
                probes = 0;
                self.rows.major_compact()?;
                self.free_replaced()?;
            }
        }
        Ok(())
    }
}

fn filter_of(table: &Table) -> fjall::Result<Filter> {
    let mut filter = Filters::blank(table.metadata.item_count as usize);
    for entry in table.scan()? {
        filter.add(filter_hash(&entry?.key.user_key));
    }
    Ok(filter)
}

/// The keys that are looked up end in a secret hash already.
pub fn filter_hash(key: &[u8]) -> u64 {
    key.last_chunk().map_or(0, |end| u64::from_be_bytes(*end))
}

/// Dropping it waits for a merge that is under way.
pub struct Merger {
    lookups: Cell<u64>,
    running: Option<(SyncSender<()>, JoinHandle<()>)>,
}

impl Merger {
    pub fn start(layers: Layers) -> Result<Self, StateError> {
        let (report, reports) = sync_channel(1);
        let work = move || {
            let failure = layers.merge_when_due(reports).err();
            *layers.failed.lock() = failure;
        };
        let thread = std::thread::Builder::new().name("index-merge".into()).spawn(work);
        Ok(Self { lookups: Cell::new(0), running: Some((report, thread.map_err(StateError::io("a new thread"))?)) })
    }

    /// Whether or not lookups have paid for it.
    pub fn merge_soon(&self, layers: &Layers) {
        layers.merge_asked.store(true, Ordering::Relaxed);
        self.running.iter().for_each(|(report, _)| report.try_send(()).unwrap_or_default());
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
