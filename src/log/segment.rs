//! Reads a sealed segment: an immutable file of one range of op ids, sorted by bucket.
//!
//! Invariant: a segment that fails a check says so in the log's [`Damage`], whoever was reading.
//!
//! After the preamble the file is nothing but blocks. Data blocks hold ops and kills. Directory blocks
//! hold an [`Entry`] per bucket, ordered by hash and key, which lists the bucket's [`Extent`]s. The
//! last two blocks are the [`Footer`] and its offset. Only the footer is kept in memory.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use bytes::{Buf, Bytes};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::disk::{self, Folder, Handle, Magic};
use super::op::Totals;
use super::{BucketRef, LogError, block};
use crate::codec::{Malformed, Reader, put_varint};
use crate::ids::OpId;

pub(super) const SUFFIX: &str = ".segment";
pub(super) const MAGIC: Magic = b"slotcarS";
const POINTER_BYTES: u64 = block::HEADER_BYTES as u64 + 8;
/// Blocks up to this size may be shared by small buckets, so the last one read is worth keeping.
const CACHED_BYTES: usize = 16 << 10;

/// The first damage that was found in a log.
pub(super) type Damage = Arc<OnceLock<String>>;

pub(super) fn note(damage: &Damage, error: LogError) -> LogError {
    if matches!(error, LogError::Damaged { .. }) && damage.set(error.to_string()).is_ok() {
        tracing::error!("{error}");
    }
    error
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Meta {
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
pub(super) struct Footer {
    pub meta: Meta,
    /// The first hash and the offset of each directory block. Equal hashes share a block.
    pub index: Vec<(u64, u64)>,
}

/// A stretch of one block that holds one bucket's ops, or its kills.
#[derive(Clone, Debug)]
pub(super) struct Extent {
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
pub(super) enum Extents {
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
pub(super) struct Entry {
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
pub(super) struct Segment {
    pub number: u64,
    pub bytes: u64,
    pub meta: Meta,
    index: Vec<(u64, u64)>,
    file: Handle,
    cached: Mutex<(u64, Bytes)>,
    damage: Damage,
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
        let (Footer { meta, index }, _) = file.record(u64::from_le_bytes(pointer))?;
        Ok(Arc::new(Self { number, bytes, meta, index, file, cached: Mutex::default(), damage: damage.clone() }))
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

    pub fn entry(&self, hash: u64, key: &str) -> Result<Option<Entry>, LogError> {
        let before = &self.index[..self.index.partition_point(|&(first, _)| first <= hash)];
        let Some(&(_, offset)) = before.last() else { return Ok(None) };
        let block = self.block(offset)?;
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
        loop {
            match extents {
                Extents::InBlock(offset) => *extents = Extents::Listed(self.block(*offset)?),
                Extents::Listed(list) if list.is_empty() => return Ok(None),
                Extents::Listed(list) => {
                    let extent = take(list, Extent::read).map_err(|error| self.malformed(error))?;
                    if extent.last > after {
                        return self.extent(extent).map(Some);
                    }
                }
            }
        }
    }

    fn extent(&self, extent: Extent) -> Result<Bytes, LogError> {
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
pub(super) fn take<T>(
    bytes: &mut Bytes,
    read: impl FnOnce(&mut Reader) -> Result<T, Malformed>,
) -> Result<T, Malformed> {
    let mut reader = Reader(bytes);
    let item = read(&mut reader)?;
    bytes.advance(bytes.len() - reader.0.len());
    Ok(item)
}

/// Goes through a segment's buckets in order.
pub(super) struct Directory {
    segment: Arc<Segment>,
    next_block: usize,
    unread: Bytes,
}

pub(super) struct Listing {
    pub hash: u64,
    pub key: String,
    pub entry: Entry,
}

impl Directory {
    pub fn new(segment: &Arc<Segment>) -> Self {
        Self { segment: segment.clone(), next_block: 0, unread: Bytes::new() }
    }

    pub fn next(&mut self) -> Result<Option<Listing>, LogError> {
        while self.unread.is_empty() {
            let Some(&(_, offset)) = self.segment.index.get(self.next_block) else { return Ok(None) };
            self.unread = self.segment.block(offset)?;
            self.next_block += 1;
        }
        let listing = take(&mut self.unread, |reader| {
            let key = reader.str()?;
            Ok(Listing {
                hash: BucketRef::from_key(key)?.hash(),
                key: key.into(),
                entry: Entry::parse(reader.bytes()?)?,
            })
        });
        listing.map(Some).map_err(|error| self.segment.malformed(error))
    }
}
