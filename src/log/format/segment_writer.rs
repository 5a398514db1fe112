//! Writes a segment from front to back, so it can go to a file or straight onto the network.
//!
//! Invariant: reading a small bucket never decompresses much of another. Buckets share a block only
//! while they are small, and a bucket that outgrows that starts a block of its own.

use super::block::{self, Codec};
use super::op::{Kill, Stored, Tag, Totals};
use super::segment::{Entry, Extent, Footer, MAGIC, Meta, Segment};
use crate::bloom::Filter;
use crate::codec::{put_bytes, put_varint};
use crate::ids::OpId;
use crate::log::LogError;
use crate::log::files::disk::{self, FORMAT};

const OUTPUT_BYTES: usize = 256 << 10;
const INLINE_EXTENT_BYTES: usize = 64;
/// A segment with more gets no filter, so memory stays bounded. Those come from merges, and are never many.
const MAX_FILTERED_BUCKETS: usize = 100_000;

/// Takes the file's bytes in order. Each piece ends where a block does.
pub type Output<'a> = &'a mut dyn FnMut(&[u8]) -> Result<(), LogError>;

/// For each bucket in order of hash and key: its ops by id, its kills by victim, then `end_bucket`.
pub struct SegmentWriter<'a> {
    pub meta: Meta,
    output: Output<'a>,
    /// Finished blocks that have not gone to the output, which has had `written` bytes.
    finished: Vec<u8>,
    written: u64,
    block_bytes: usize,
    /// The open data block. It is always the next block to be written, so its offset is known.
    block: Vec<u8>,
    /// Where the open extent starts in it.
    extent_start: usize,
    extent_last: OpId,
    in_kills: bool,
    totals: Totals,
    op_extents: Vec<u8>,
    kill_extents: Vec<u8>,
    entry: Vec<u8>,
    directory: Vec<u8>,
    /// The first and the last hash in `directory`.
    hashes: (u64, u64),
    index: Vec<(u64, u64)>,
    /// Of every bucket, until there are too many for a filter.
    members: Vec<u64>,
}

impl<'a> SegmentWriter<'a> {
    pub fn new(after: OpId, through: OpId, block_bytes: usize, output: Output<'a>) -> Self {
        Self {
            meta: Meta { id: super::random_id(), after, through, first: through, ..Meta::default() },
            output,
            finished: disk::preamble(MAGIC, FORMAT),
            written: 0,
            block_bytes,
            block: Vec::new(),
            extent_start: 0,
            extent_last: OpId(0),
            in_kills: false,
            totals: Totals::default(),
            op_extents: Vec::new(),
            kill_extents: Vec::new(),
            entry: Vec::new(),
            directory: Vec::new(),
            hashes: (0, 0),
            index: Vec::new(),
            members: Vec::new(),
        }
    }

    /// The size of shared blocks and of directory blocks.
    fn small_bytes(&self) -> usize {
        self.block_bytes / 16
    }

    fn offset(&self) -> u64 {
        self.written + self.finished.len() as u64
    }

    /// Of the open bucket. Its `live` counts only what was copied from another segment.
    pub fn totals(&self) -> Totals {
        self.totals
    }

    pub fn op(&mut self, op: &Stored) -> Result<(), LogError> {
        self.totals.count(op);
        self.meta.puts += u64::from(op.tag == Tag::Put);
        op.write(&mut self.block);
        self.grew(op.id, self.block_bytes)
    }

    /// Takes all of a bucket's ops from another segment, where each is a live PUT. Blocks of a fair
    /// size are copied without being unpacked.
    pub fn puts_from(&mut self, segment: &Segment, mut entry: Entry) -> Result<(), LogError> {
        self.totals = self.totals.then(entry.totals);
        self.meta.puts += entry.totals.ops;
        while let Some(extent) = segment.find_extent(&mut entry.ops, OpId(0))? {
            if !self.copy_block(segment, &extent)? {
                let last = extent.last;
                self.block.extend_from_slice(&segment.extent(extent)?);
                self.grew(last, self.block_bytes)?;
            }
        }
        Ok(())
    }

    /// Takes the next ops as they are stored, if they fill a block of a fair size, and says whether it did.
    /// The caller counts them.
    pub fn copy_block(&mut self, segment: &Segment, extent: &Extent) -> Result<bool, LogError> {
        let is_large = extent.bytes.len() >= 2 * self.small_bytes();
        let stored = is_large.then(|| segment.stored_block(extent.block)).transpose()?;
        let Some(stored) = stored.filter(|stored| block::raw_len(stored) == Ok(extent.bytes.len())) else {
            return Ok(false);
        };
        self.end_extent();
        self.write_block(self.block.len())?;
        Extent { block: self.offset(), ..extent.clone() }.write(&mut self.op_extents);
        self.finished.extend_from_slice(&stored);
        Ok(true)
    }

    /// Counts the ops of the open bucket that came through [`Self::copy_block`], none of which is its first.
    pub fn count_copied(&mut self, copied: Totals) {
        self.totals = self.totals.then(Totals { last: copied.last.max(self.totals.last), ..copied });
        self.meta.puts += copied.live.cast_unsigned();
    }

    pub fn kill(&mut self, kill: Kill) -> Result<(), LogError> {
        if !self.in_kills {
            self.end_list()?;
            self.in_kills = true;
        }
        let base = if self.block.len() == self.extent_start { OpId(0) } else { self.extent_last };
        kill.write(&mut self.block, base);
        // A reader holds one block of kills from every segment at once, so these are smaller.
        self.grew(kill.victim, self.block_bytes / 8)
    }

    /// All kills of a bucket whose ops have never been compacted, in any order.
    pub fn fresh_kills(&mut self, kills: &mut [Kill]) -> Result<(), LogError> {
        kills.sort_unstable();
        self.meta.unapplied += kills.len() as u64;
        self.meta.dead_puts += kills.iter().filter(|kill| kill.victim > self.meta.after).count() as u64;
        kills.iter().try_for_each(|kill| self.kill(*kill))
    }

    fn grew(&mut self, last: OpId, full: usize) -> Result<(), LogError> {
        self.extent_last = last;
        if self.extent_start > 0 && self.block.len() - self.extent_start > self.small_bytes() {
            self.write_block(self.extent_start)?;
        }
        if self.block.len() >= full {
            self.end_extent();
            self.write_block(self.block.len())?;
        }
        Ok(())
    }

    fn end_extent(&mut self) {
        let extent =
            Extent { block: self.offset(), bytes: self.extent_start..self.block.len(), last: self.extent_last };
        if !extent.bytes.is_empty() {
            extent.write(if self.in_kills { &mut self.kill_extents } else { &mut self.op_extents });
        }
        self.extent_start = self.block.len();
    }

    fn end_list(&mut self) -> Result<(), LogError> {
        self.end_extent();
        if self.block.len() >= self.small_bytes() { self.write_block(self.block.len()) } else { Ok(()) }
    }

    /// Writes the first `len` bytes of the open block, which hold only ended extents.
    fn write_block(&mut self, len: usize) -> Result<(), LogError> {
        if len > 0 {
            block::pack(&mut self.finished, &self.block[..len], Codec::Zstd);
            self.block.drain(..len);
            self.extent_start = 0;
        }
        if self.finished.len() >= OUTPUT_BYTES { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<(), LogError> {
        (self.output)(&self.finished)?;
        self.written = self.offset();
        self.finished.clear();
        Ok(())
    }

    /// A bucket that got no op gets no entry.
    pub fn end_bucket(&mut self, hash: u64, key: &str, live: i64) -> Result<(), LogError> {
        self.end_list()?;
        self.in_kills = false;
        let totals = Totals { live, ..std::mem::take(&mut self.totals) };
        if totals.ops == 0 {
            return Ok(());
        }
        self.meta.first = self.meta.first.min(totals.first);
        if self.members.len() <= MAX_FILTERED_BUCKETS {
            self.members.push(hash);
        }

        if self.directory.len() >= self.small_bytes() && hash != self.hashes.1 {
            self.write_directory()?;
        }
        if self.op_extents.len().max(self.kill_extents.len()) > INLINE_EXTENT_BYTES {
            self.write_block(self.block.len())?;
        }
        self.entry.clear();
        Entry::write_totals(&mut self.entry, &totals);
        for list in [&mut self.op_extents, &mut self.kill_extents] {
            if list.len() > INLINE_EXTENT_BYTES {
                put_varint(&mut self.entry, self.written + self.finished.len() as u64);
                block::pack(&mut self.finished, list, Codec::Plain);
            } else {
                put_varint(&mut self.entry, 0);
                put_bytes(&mut self.entry, list);
            }
            list.clear();
        }
        self.hashes = (if self.directory.is_empty() { hash } else { self.hashes.0 }, hash);
        put_bytes(&mut self.directory, key.as_bytes());
        put_bytes(&mut self.directory, &self.entry);
        Ok(())
    }

    fn write_directory(&mut self) -> Result<(), LogError> {
        self.write_block(self.block.len())?;
        if !self.directory.is_empty() {
            self.index.push((self.hashes.0, self.offset()));
            block::pack(&mut self.finished, &self.directory, Codec::Plain);
            self.directory.clear();
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<(), LogError> {
        self.write_directory()?;
        let pointer = self.offset().to_le_bytes();
        let filter =
            if self.members.len() > MAX_FILTERED_BUCKETS { Filter::default() } else { Filter::of(&self.members) };
        let footer = Footer { meta: self.meta, index: std::mem::take(&mut self.index), filter };
        block::pack_record(&mut self.finished, &footer);
        block::pack_record(&mut self.finished, &pointer);
        self.flush()
    }
}
