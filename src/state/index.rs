//! The row index: from each source row's key to what that row produced.
//!
//! Invariant: fjall keeps only changes whose frames are on disk. If it ran ahead of the log, a
//! crash would leave entries that name ops which do not exist, and rows would never be sent.
//!
//! Every read and write goes through one overlay, which is handed to fjall as a sorted layer. That
//! bypasses fjall's journal and memtable, whose work the log already does.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::{Range, RangeInclusive};
use std::path::Path;
use std::sync::Arc;

use fjall::compaction::Leveled;
use fjall::config::{
    BlockSizePolicy, BloomConstructionPolicy, CompressionPolicy, FilterPolicy, FilterPolicyEntry, PartitioningPolicy,
    PinningPolicy, RestartIntervalPolicy,
};
use fjall::{CompressionType, Database, KeyspaceCreateOptions};

use super::StateError;
use super::filters::Filters;
use super::layers::{BACKSTOP_LAYERS, Layers, Merger, filter_hash};
use super::overlay::Overlay;
use crate::codec::{Reader, put_bytes};
use crate::ids::RowKey;
use crate::log::FrameSeq;

const WHAT: &str = "the row index";

/// Holds the last frame whose changes fjall has. It sorts after every row.
const COVERED_KEY: [u8; 16] = [0xff; 16];

const PIECE_BYTES: usize = 256 << 10;
const CACHE_BYTES: u64 = 24 << 20;
/// A quarter of an ordinary entry.
const OVERLAY_BYTES_PER_KEY: usize = 20;
/// An overlay grows with the number of keys, within these limits. A large index then has fewer layers to probe.
const OVERLAY_BYTES: RangeInclusive<usize> = 14 << 20..=30 << 20;

pub struct RowIndex {
    active: Overlay,
    overlay_limit: usize,
    /// How much of `active` has been handed out as redo.
    logged: usize,
    /// On its way into fjall.
    frozen: Option<Arc<Overlay>>,
    /// How many entries have been set since the last copy ended.
    written: usize,
    merge_after_layer: bool,
    merger: Merger,
    layers: Layers,
    _database: Database,
}

/// Changes to hand to fjall, on any thread.
pub struct NewLayer {
    changes: Arc<Overlay>,
    layers: Layers,
}

/// A walk over a range of keys. It may miss changes made to keys ahead of it.
pub struct Scan {
    /// The overlays' keys, with repeats. Most scans end long before their range does, so these are not sorted.
    recent: BinaryHeap<Reverse<RowKey>>,
    stored: fjall::Iter,
    next_stored: Option<(RowKey, fjall::Slice)>,
}

/// All entries as of one layer, in order and in pieces, the last of which is empty.
pub struct Entries(Option<fjall::Iter>);

impl Iterator for Entries {
    type Item = Result<Vec<u8>, StateError>;

    fn next(&mut self) -> Option<Self::Item> {
        let (entries, mut piece) = (self.0.as_mut()?, Vec::with_capacity(PIECE_BYTES + PIECE_BYTES / 8));
        while piece.len() < PIECE_BYTES
            && let Some(entry) = entries.next()
        {
            match entry.into_inner() {
                Ok((key, value)) => [key, value].iter().for_each(|part| put_bytes(&mut piece, part)),
                Err(error) => return Some(Err(failure(error))),
            }
        }
        self.0.take_if(|_| piece.is_empty());
        Some(Ok(piece))
    }
}

impl RowIndex {
    /// Makes a new index of another's [`Entries`].
    pub fn import(
        dir: &Path,
        covered: FrameSeq,
        mut pieces: impl Iterator<Item = Result<Vec<u8>, StateError>>,
    ) -> Result<(), StateError> {
        let index = Self::open(dir, FrameSeq(0))?;
        let (mut ingestion, mut previous) = (index.layers.rows.start_ingestion().map_err(failure)?, None);
        while let Some(piece) = pieces.next().transpose()?.filter(|piece| !piece.is_empty()) {
            let mut reader = Reader(&piece);
            while !reader.is_empty() {
                let key = <[u8; 16]>::try_from(reader.bytes()?)
                    .ok()
                    .filter(|key| Some(*key) > previous && *key != COVERED_KEY);
                let key = key.ok_or_else(|| StateError::damaged(WHAT, "its keys are out of order"))?;
                ingestion.write(key, reader.bytes()?).map_err(failure)?;
                previous = Some(key);
            }
        }
        ingestion.write(COVERED_KEY, covered.0.to_be_bytes()).map_err(failure)?;
        ingestion.finish().map_err(failure)
    }

    /// Opens or creates it, and checks that it holds at least the changes up to `covered`.
    pub fn open(dir: &Path, covered: FrameSeq) -> Result<Self, StateError> {
        // Without its journal, which is empty, fjall would open and then take new entries for the oldest.
        let is_journal = |file: std::fs::DirEntry| file.path().extension().is_some_and(|end| end == "jnl");
        if covered.0 > 0 && std::fs::read_dir(dir).is_ok_and(|files| !files.flatten().any(is_journal)) {
            return Err(StateError::damaged(WHAT, "its journal is missing"));
        }
        let database = Database::builder(dir).cache_size(CACHE_BYTES).worker_threads(1).open().map_err(failure)?;
        let rows = database.keyspace("rows", options).map_err(failure)?;
        let found = rows.get(COVERED_KEY).map_err(failure)?;
        let found = found.and_then(|value| value.as_ref().try_into().ok()).map_or(0, u64::from_be_bytes);
        if found < covered.0 {
            return Err(StateError::damaged(WHAT, format!("it ends at frame {found}, before frame {}", covered.0)));
        }
        let layers = Layers::new(rows);
        let merger = Merger::start(layers.clone())?;
        let overlay_limit = overlay_limit(&layers);
        Ok(Self {
            active: Overlay::default(),
            overlay_limit,
            logged: 0,
            frozen: None,
            written: 0,
            merge_after_layer: false,
            merger,
            layers,
            _database: database,
        })
    }

    /// Replaces the contents of `value` with the entry, if there is one.
    pub fn get(&self, key: RowKey, value: &mut Vec<u8>) -> Result<bool, StateError> {
        let stored;
        let found = match self.active.get(key).or_else(|| self.frozen.as_ref()?.get(key)) {
            Some(recent) => recent,
            None => {
                self.merger.count_lookup();
                stored = self.layers.get(key).map_err(failure)?;
                stored.as_deref()
            }
        };
        value.clear();
        value.extend_from_slice(found.unwrap_or_default());
        Ok(found.is_some())
    }

    pub fn set(&mut self, key: RowKey, value: Option<&[u8]>) {
        self.written += 1;
        self.active.set(key, value);
    }

    /// A second copy that changes much of a large table leaves those entries stored twice.
    pub fn end_copy(&mut self, is_second: bool) {
        self.merge_after_layer |=
            std::mem::take(&mut self.written) * 3 > self.layers.rows.approximate_len() && is_second;
    }

    pub fn scan(&self, range: Range<RowKey>) -> Scan {
        let recent = self.active.keys(&range).chain(self.frozen.iter().flat_map(|frozen| frozen.keys(&range)));
        let stored = self.layers.rows.range(range.start.0.to_be_bytes()..range.end.0.to_be_bytes());
        Scan { recent: recent.map(Reverse).collect(), stored, next_stored: None }
    }

    /// The scan's next key, with its entry in `value`.
    pub fn next(&self, scan: &mut Scan, value: &mut Vec<u8>) -> Result<Option<RowKey>, StateError> {
        loop {
            if scan.next_stored.is_none()
                && let Some(item) = scan.stored.next()
            {
                let (key, stored) = item.into_inner().map_err(failure)?;
                let key = key.as_ref().try_into().map_err(|_| StateError::damaged(WHAT, "a key is not 16 bytes"))?;
                scan.next_stored = Some((RowKey(u128::from_be_bytes(key)), stored));
            }
            let stored_key = scan.next_stored.as_ref().map(|(key, _)| *key);
            let recent_key = scan.recent.peek().map(|Reverse(key)| *key);
            let Some(key) = recent_key.filter(|&key| stored_key.is_none_or(|stored| key <= stored)) else {
                return Ok(scan.next_stored.take().map(|(key, stored)| {
                    value.clear();
                    value.extend_from_slice(&stored);
                    key
                }));
            };
            while scan.recent.peek() == Some(&Reverse(key)) {
                scan.recent.pop();
            }
            if stored_key == Some(key) {
                scan.next_stored = None;
            }
            if self.get(key, value)? {
                return Ok(Some(key));
            }
        }
    }

    pub fn redo_bytes(&self) -> usize {
        self.active.records().len() - self.logged
    }

    /// The changes since the last call, for the next frame.
    pub fn take_redo(&mut self) -> &[u8] {
        let from = std::mem::replace(&mut self.logged, self.active.records().len());
        &self.active.records()[from..]
    }

    /// Applies the redo of a frame that is already in the log.
    pub fn replay(&mut self, redo: &[u8]) -> Result<(), StateError> {
        self.active.redo(redo)?;
        self.logged = self.active.records().len();
        Ok(())
    }

    pub fn overlay_bytes(&self) -> usize {
        self.active.bytes()
    }

    /// The size at which the overlay should be frozen.
    pub fn overlay_limit(&self) -> usize {
        self.overlay_limit
    }

    /// Starts a new overlay. The previous layer must have been ingested, and all redo taken.
    pub fn freeze(&mut self) -> NewLayer {
        assert!(self.frozen.is_none() && self.redo_bytes() == 0, "a layer would skip the log or the previous layer");
        let next = self.active.sized_alike();
        let changes = Arc::new(std::mem::replace(&mut self.active, next));
        self.logged = 0;
        self.frozen = Some(changes.clone());
        NewLayer { changes, layers: self.layers.clone() }
    }

    /// Frees the frozen overlay, once fjall has it.
    pub fn layer_ingested(&mut self) {
        self.frozen = None;
        self.overlay_limit = overlay_limit(&self.layers);
        if std::mem::take(&mut self.merge_after_layer) {
            self.merger.merge_soon(&self.layers);
        }
    }
}

impl NewLayer {
    /// Returns once the layer is on disk. `await_frames` returns once they are, or gives `None` if they never will
    /// be. The layer is then left out, and its files go when the index is next opened.
    pub fn ingest<T>(
        &self,
        covered: FrameSeq,
        await_frames: impl FnOnce() -> Option<T>,
    ) -> Result<Option<T>, StateError> {
        self.layers.make_room().map_err(failure)?;
        let older = self.layers.newest_table();
        let mut ingestion = self.layers.rows.start_ingestion().map_err(failure)?;
        let (keys, changes) = self.changes.sorted();
        let mut filter = Filters::blank(keys);
        for (key, value) in changes {
            filter.add(filter_hash(&key));
            match value {
                Some(value) => ingestion.write(key, value),
                None => ingestion.write_tombstone(key),
            }
            .map_err(failure)?;
        }
        ingestion.write(COVERED_KEY, covered.0.to_be_bytes()).map_err(failure)?;
        let Some(frames) = await_frames() else { return Ok(None) };
        ingestion.finish().map_err(failure)?;
        self.layers.filter_newest(filter, older);
        Ok(Some(frames))
    }

    /// Call it after [`Self::ingest`], and before the next layer's.
    pub fn entries(&self) -> Entries {
        Entries(Some(self.layers.rows.range(..COVERED_KEY)))
    }
}

fn overlay_limit(layers: &Layers) -> usize {
    (layers.rows.approximate_len() * OVERLAY_BYTES_PER_KEY).clamp(*OVERLAY_BYTES.start(), *OVERLAY_BYTES.end())
}

/// Filters and block indexes are paged through the cache, so memory does not grow with the rows.
fn options() -> KeyspaceCreateOptions {
    KeyspaceCreateOptions::default()
        .data_block_size_policy(BlockSizePolicy::all(4096))
        .data_block_restart_interval_policy(RestartIntervalPolicy::all(8))
        .data_block_compression_policy(CompressionPolicy::all(CompressionType::None))
        .filter_policy(FilterPolicy::all(FilterPolicyEntry::Bloom(BloomConstructionPolicy::BitsPerKey(10.0))))
        .filter_block_partitioning_policy(PartitioningPolicy::all(true))
        .index_block_partitioning_policy(PartitioningPolicy::all(true))
        .filter_block_pinning_policy(PinningPolicy::all(false))
        .index_block_pinning_policy(PinningPolicy::all(false))
        .compaction_strategy(Arc::new(Leveled::default().with_l0_threshold(BACKSTOP_LAYERS)))
}

/// When one of its marker files is gone, fjall tries to start afresh and fails on the files that are left.
fn failure(error: fjall::Error) -> StateError {
    use std::io::ErrorKind::{AlreadyExists, InvalidData, NotFound, UnexpectedEof};
    match error {
        fjall::Error::Io(source) | fjall::Error::Storage(fjall::LsmError::Io(source))
            if !matches!(source.kind(), NotFound | AlreadyExists | UnexpectedEof | InvalidData) =>
        {
            StateError::Io { what: WHAT, source }
        }
        fjall::Error::Poisoned | fjall::Error::Locked => {
            StateError::Io { what: WHAT, source: std::io::Error::other(error.to_string()) }
        }
        other => StateError::damaged(WHAT, other),
    }
}

#[cfg(test)]
#[path = "index_tests.rs"]
mod tests;
