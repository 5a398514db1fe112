//! Reads a sealed segment: an immutable file of one range of op ids, sorted by bucket.
//!
//! Invariant: a segment that fails a check says so in the log's [`Damage`], whoever was reading.
//!
//! After the preamble the file is nothing but blocks. Data blocks hold ops and kills. Directory blocks
//! hold an [`Entry`] per bucket, ordered by hash and key, which lists the bucket's [`Extent`]s. The
//! last two blocks are the [`Footer`] and its offset. Only the footer is kept in memory.

use std::cmp::Reverse;
use std::collections::binary_heap::{BinaryHeap, PeekMut};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, OnceLock};

use bytes::{Buf, Bytes};
use parking_lot::Mutex;
use quick_cache::Weighter;
use quick_cache::sync::Cache;
use serde::{Deserialize, Serialize};

use super::block;
use super::op::Totals;
use crate::bloom::Filter;
use crate::codec::{Malformed, Reader, put_varint};
use crate::ids::OpId;
use crate::log::files::disk::{self, Folder, Handle, Magic};
use crate::log::{BucketRef, LogError};

pub const SUFFIX: &str = ".segment";
pub const MAGIC: Magic = b"slotcarS";
const POINTER_BYTES: u64 = block::HEADER_BYTES as u64 + 8;
/// Blocks up to this size may be shared by small buckets, so the last one read is worth keeping.
const CACHED_BYTES: usize = 16 << 10;

const CACHED_DIRECTORY_BYTES: usize = 4 << 20;

/// By [`Segment::opening`] and offset. A new client looks up each of its buckets twice in every segment.
static DIRECTORY_BLOCKS: LazyLock<Cache<(u64, u64), Bytes, ByLength, foldhash::fast::RandomState>> =
    LazyLock::new(|| {
        let (blocks, bytes) = (CACHED_DIRECTORY_BYTES >> 12, CACHED_DIRECTORY_BYTES as u64);
        Cache::with(blocks, bytes, ByLength, Default::default(), Default::default())
    });
static OPENINGS: AtomicU64 = AtomicU64::new(0);

#[derive(Clone)]
struct ByLength;

impl Weighter<(u64, u64), Bytes> for ByLength {
    fn weight(&self, _: &(u64, u64), block: &Bytes) -> u64 {
        block.len() as u64 + 128
    }
}

/// The first damage that was found in a log.
pub type Damage = Arc<OnceLock<String>>;

pub fn note(damage: &Damage, error: LogError) -> LogError {
    if matches!(error, LogError::Damaged { .. }) && damage.set(error.to_string()).is_ok() {
        tracing::error!("{error}");
    }
    error
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Meta {
    /// Random; the same in every copy of these bytes.
    pub id: u64,
    /// The segment stands for the ops in `after + 1 ..= through`.
    pub after: OpId,
    pub through: OpId,
    /// The lowest id that it stores.
    pub first: OpId,
    /// Compaction has used the kills up to here, so the segment shows no earlier checkpoint.
    pub floor: OpId,
    pub puts: u64,
    /// How many PUTs, here or in earlier segments, are superseded by its ops and still stored whole.
    pub unapplied: u64,
    /// How many of those are here.
    pub dead_puts: u64,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Footer {
    pub meta: Meta,
    /// The first hash and the offset of each directory block. Equal hashes share a block.
    pub index: Vec<(u64, u64)>,
    /// Of its buckets. It spares most directory reads for a bucket that the segment lacks.
    pub filter: Filter,
}

/// A stretch of one block that holds one bucket's ops, or its kills.
#[derive(Clone, Debug)]
pub struct Extent {
    pub block: u64,
    pub bytes: Range<usize>,
    /// The last op's id, or the last kill's victim.
    pub last: OpId,
}

impl Extent {
    pub fn write(&self, out: &mut Vec<u8>) {
        for number in [self.block, self.bytes.start as u64, self.bytes.end as u64, self.last.0] {
            put_varint(out, number);
        }
    }

    fn read(reader: &mut Reader) -> Result<Self, Malformed> {
        let block = reader.varint()?;
        let bytes = reader.varint()? as usize..reader.varint()? as usize;
        Ok(Self { block, bytes, last: OpId(reader.varint()?) })
    }
}

/// The extents that are still unread. A long list has a block of its own, to keep the directory dense.
#[derive(Clone, Debug)]
pub enum Extents {
    Listed(Bytes),
    InBlock(u64),
}

impl Extents {
    pub fn is_empty(&self) -> bool {
        matches!(self, Self::Listed(list) if list.is_empty())
    }

    fn read(reader: &mut Reader) -> Result<Self, Malformed> {
        match reader.varint()? {
            0 => Ok(Self::Listed(Bytes::copy_from_slice(reader.bytes()?))),
            block => Ok(Self::InBlock(block)),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub totals: Totals,
    pub ops: Extents,
    pub kills: Extents,
}

impl Entry {
    pub fn write_totals(out: &mut Vec<u8>, totals: &Totals) {
        out.extend_from_slice(&totals.checksum.to_le_bytes());
        let zigzag = (totals.live << 1 ^ totals.live >> 63) as u64;
        for number in
            [totals.ops << 1 | u64::from(totals.clears), zigzag, totals.first.0, totals.last.0 - totals.first.0]
        {
            put_varint(out, number);
        }
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, Malformed> {
        let mut reader = Reader(bytes);
        let checksum = u32::from_le_bytes(reader.array()?);
        let (ops, zigzag, first) = (reader.varint()?, reader.varint()?, reader.varint()?);
        let totals = Totals {
            checksum,
            ops: ops >> 1,
            clears: ops & 1 == 1,
            live: (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64),
            first: OpId(first),
            last: OpId(first.checked_add(reader.varint()?).ok_or(Malformed)?),
        };
        Ok(Self { totals, ops: Extents::read(&mut reader)?, kills: Extents::read(&mut reader)? })
    }
}

#[derive(Debug)]
pub struct Segment {
    pub number: u64,
    pub bytes: u64,
    pub meta: Meta,
    /// No other open segment in the process has it, or ever will.
    opening: u64,
    index: Vec<(u64, u64)>,
    filter: Filter,
    file: Handle,
    cached: Mutex<(u64, Bytes)>,
    damage: Damage,
    expired: AtomicBool,
}

impl Segment {
    pub fn name(number: u64) -> String {
        disk::numbered(number, SUFFIX)
    }

    pub fn open(folder: &Folder, number: u64, damage: &Damage) -> Result<Arc<Self>, LogError> {
        let file = folder.open(&Self::name(number), false)?;
        file.check_preamble(MAGIC)?;
        let bytes = file.len()?;
        let (pointer, _) = file.record(bytes.saturating_sub(POINTER_BYTES))?;
        let (Footer { meta, index, filter }, _) = file.record(u64::from_le_bytes(pointer))?;
        Ok(Arc::new(Self {
            number,
            bytes,
            meta,
            opening: OPENINGS.fetch_add(1, Ordering::Relaxed),
            index,
            filter,
            file,
            cached: Mutex::default(),
            damage: damage.clone(),
            expired: AtomicBool::new(false),
        }))
    }

    /// Asks its readers to let it go. They may still read it.
    pub fn expire(&self) {
        self.expired.store(true, Ordering::Relaxed);
    }

    pub fn is_expired(&self) -> bool {
        self.expired.load(Ordering::Relaxed)
    }

    pub fn malformed(&self, error: Malformed) -> LogError {
        note(&self.damage, LogError::damaged(&self.file.path, error))
    }

    fn block(&self, offset: u64) -> Result<Bytes, LogError> {
        self.file.block(offset, self.bytes).map_err(|error| note(&self.damage, error))
    }

    pub fn stored_block(&self, offset: u64) -> Result<Bytes, LogError> {
        self.file.stored_block(offset, self.bytes).map_err(|error| note(&self.damage, error))
    }

    /// For an offset that somebody else gave us: a wrong one is not damage.
    pub fn has_block_at(&self, offset: u64) -> bool {
        offset < self.bytes && self.file.stored_block(offset, self.bytes).is_ok()
    }

    pub fn entry(&self, hash: u64, key: &str) -> Result<Option<Entry>, LogError> {
        if !self.filter.may_hold(hash) {
            return Ok(None);
        }
        let before = &self.index[..self.index.partition_point(|&(first, _)| first <= hash)];
        let Some(&(_, offset)) = before.last() else { return Ok(None) };
        let block = DIRECTORY_BLOCKS.get_or_insert_with(&(self.opening, offset), || {
            // A copy, as the block was read with more bytes than its own.
            self.block(offset).map(|block| Bytes::copy_from_slice(&block))
        })?;
        let find = |mut reader: Reader| {
            while !reader.is_empty() {
                let (found, entry) = (reader.bytes()?, reader.bytes()?);
                if found == key.as_bytes() {
                    return Entry::parse(entry).map(Some);
                }
            }
            Ok(None)
        };
        find(Reader(&block)).map_err(|error| self.malformed(error))
    }

    /// The bytes of the next extent that reaches past `after`.
    pub fn next_extent(&self, extents: &mut Extents, after: OpId) -> Result<Option<Bytes>, LogError> {
        self.find_extent(extents, after)?.map(|extent| self.extent(extent)).transpose()
    }

    pub fn find_extent(&self, extents: &mut Extents, after: OpId) -> Result<Option<Extent>, LogError> {
        loop {
            match extents {
                Extents::InBlock(offset) => *extents = Extents::Listed(self.block(*offset)?),
                Extents::Listed(list) if list.is_empty() => return Ok(None),
                Extents::Listed(list) => {
                    let extent = take(list, Extent::read).map_err(|error| self.malformed(error))?;
                    if extent.last > after {
                        return Ok(Some(extent));
                    }
                }
            }
        }
    }

    pub fn extent(&self, extent: Extent) -> Result<Bytes, LogError> {
        let (offset, mut block) = self.cached.lock().clone();
        if offset != extent.block {
            block = self.block(extent.block)?;
            if extent.bytes.len() < block.len() && block.len() <= CACHED_BYTES {
                *self.cached.lock() = (extent.block, block.clone());
            }
        }
        match block.get(extent.bytes.clone()) {
            Some(_) => Ok(block.slice(extent.bytes)),
            None => Err(self.malformed(Malformed)),
        }
    }
}

/// Reads one item off the front of `bytes`.
pub fn take<T>(bytes: &mut Bytes, read: impl FnOnce(&mut Reader) -> Result<T, Malformed>) -> Result<T, Malformed> {
    let mut reader = Reader(bytes);
    let item = read(&mut reader)?;
    bytes.advance(bytes.len() - reader.0.len());
    Ok(item)
}

/// Goes through the buckets of several segments in order, each bucket once.
pub struct Directory {
    inputs: Vec<Input>,
    heads: BinaryHeap<Reverse<(u64, String, usize)>>,
}

struct Input {
    segment: Arc<Segment>,
    next_block: usize,
    unread: Bytes,
    /// Of the bucket that is among the heads.
    entry: Option<Entry>,
}

pub struct Listing {
    pub hash: u64,
    pub key: String,
    /// In the order of the segments.
    pub entries: Vec<(Arc<Segment>, Entry)>,
}

impl Directory {
    pub fn new(segments: &[Arc<Segment>]) -> Result<Self, LogError> {
        let input = |segment: &Arc<Segment>| Input {
            segment: segment.clone(),
            next_block: 0,
            unread: Bytes::new(),
            entry: None,
        };
        let mut directory = Self { inputs: segments.iter().map(input).collect(), heads: BinaryHeap::new() };
        (0..segments.len()).try_for_each(|input| directory.advance(input))?;
        Ok(directory)
    }

    fn advance(&mut self, number: usize) -> Result<(), LogError> {
        let input = &mut self.inputs[number];
        while input.unread.is_empty() {
            let Some(&(_, offset)) = input.segment.index.get(input.next_block) else { return Ok(()) };
            input.unread = input.segment.block(offset)?;
            input.next_block += 1;
        }
        let head = take(&mut input.unread, |reader| {
            let key = reader.str()?;
            input.entry = Some(Entry::parse(reader.bytes()?)?);
            Ok((BucketRef::from_key(key)?.hash(), key.to_owned(), number))
        });
        self.heads.push(Reverse(head.map_err(|error| input.segment.malformed(error))?));
        Ok(())
    }

    pub fn next(&mut self) -> Result<Option<Listing>, LogError> {
        let Some(Reverse((hash, key, mut number))) = self.heads.pop() else { return Ok(None) };
        let mut entries = Vec::new();
        loop {
            let input = &mut self.inputs[number];
            entries.extend(input.entry.take().map(|entry| (input.segment.clone(), entry)));
            self.advance(number)?;
            match self.heads.peek_mut().filter(|head| head.0.0 == hash && head.0.1 == key) {
                Some(head) => number = PeekMut::pop(head).0.2,
                None => return Ok(Some(Listing { hash, key, entries })),
            }
        }
    }
}
