//! One op as it is stored, and the totals of a stretch of them.
//!
//! Invariant: an op's bytes depend on no other op, so sealing and merging copy them as they are.
//!
//! Layout: tag, varint id, `u32` checksum. A PUT or REMOVE goes on with a length-prefixed body: the
//! row key, length-prefixed table and object id, then the row's JSON.
//!
//! The one exception is within a frame, where large JSON is held once however many buckets get it.
//! Such a PUT has the tag [`SHARING_PUT`], and after its body the start and length of that JSON.

use std::ops::Range;

use crate::codec::{Malformed, Reader, put_bytes, put_varint};
use crate::ids::{OpId, RowKey};

const SHARING_PUT: u8 = 5;

/// An op as the agent makes it.
#[derive(Clone, Copy, Debug)]
pub struct NewOp<'a> {
    pub id: OpId,
    pub row: RowKey,
    pub table: &'a str,
    pub object_id: &'a str,
    /// The row's JSON for a PUT, and `None` for a REMOVE. A lookup entry is a PUT with no table and
    /// no data, whose `object_id` is its value.
    pub data: Option<&'a [u8]>,
    /// The live PUT in this bucket with the same row, table and object id, if there is one.
    pub supersedes: Option<OpId>,
    pub checksum: u32,
}

/// An op as a client gets it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Op<'a> {
    pub id: OpId,
    pub checksum: u32,
    pub kind: OpKind<'a>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OpKind<'a> {
    Put { row: RowKey, table: &'a str, object_id: &'a str, data: &'a [u8] },
    Remove { row: RowKey, table: &'a str, object_id: &'a str },
    Move,
    Clear,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tag {
    Put = 1,
    Remove = 2,
    /// What compaction leaves of a superseded PUT.
    Stub = 3,
    /// Stands for the whole bucket up to its id, and carries the sum of all that.
    Clear = 4,
}

#[derive(Clone, Copy, Debug)]
pub struct Stored<'a> {
    pub tag: Tag,
    pub id: OpId,
    pub checksum: u32,
    pub body: &'a [u8],
    /// The end of the body, where that is held apart.
    pub shared: &'a [u8],
}

impl<'a> Stored<'a> {
    pub fn bare(tag: Tag, id: OpId, checksum: u32) -> Self {
        Self { tag, id, checksum, body: &[], shared: &[] }
    }

    /// `shared` is the JSON that the op's frame holds apart. A segment has none.
    #[inline]
    pub fn read(reader: &mut Reader<'a>, shared: &'a [u8]) -> Result<Self, Malformed> {
        let byte = reader.byte()?;
        let tag = match byte {
            1 | SHARING_PUT => Tag::Put,
            2 => Tag::Remove,
            3 => Tag::Stub,
            4 => Tag::Clear,
            _ => return Err(Malformed),
        };
        let id = OpId(reader.varint()?);
        let checksum = u32::from_le_bytes(reader.array()?);
        let body = if matches!(tag, Tag::Put | Tag::Remove) { reader.bytes()? } else { &[] };
        let shared = match byte {
            SHARING_PUT => {
                Reader(shared.get(reader.varint()? as usize..).ok_or(Malformed)?).take(reader.varint()? as usize)?
            }
            _ => &[],
        };
        Ok(Self { tag, id, checksum, body, shared })
    }

    pub fn body_len(&self) -> usize {
        self.body.len() + self.shared.len()
    }

    pub fn write(&self, out: &mut Vec<u8>) {
        self.write_head(out);
        if matches!(self.tag, Tag::Put | Tag::Remove) {
            put_varint(out, self.body_len() as u64);
            out.extend_from_slice(self.body);
            out.extend_from_slice(self.shared);
        }
    }

    fn write_head(&self, out: &mut Vec<u8>) {
        out.push(self.tag as u8);
        put_varint(out, self.id.0);
        out.extend_from_slice(&self.checksum.to_le_bytes());
    }

    #[inline]
    pub fn decode(&self) -> Result<Op<'a>, Malformed> {
        let kind = match self.tag {
            Tag::Stub => OpKind::Move,
            Tag::Clear => OpKind::Clear,
            Tag::Put | Tag::Remove => {
                let mut body = Reader(self.body);
                let (row, table, object_id) = (RowKey(u128::from_le_bytes(body.array()?)), body.str()?, body.str()?);
                let data = if self.shared.is_empty() { body.0 } else { self.shared };
                match self.tag {
                    Tag::Put => OpKind::Put { row, table, object_id, data },
                    _ => OpKind::Remove { row, table, object_id },
                }
            }
        };
        Ok(Op { id: self.id, checksum: self.checksum, kind })
    }
}

pub fn write_new(out: &mut Vec<u8>, op: &NewOp) {
    let prefixed = |text: &str| (text.len() | 1).ilog2() as usize / 7 + 1 + text.len();
    let data = op.data.unwrap_or_default();
    Stored::bare(if op.data.is_some() { Tag::Put } else { Tag::Remove }, op.id, op.checksum).write_head(out);
    put_varint(out, (16 + prefixed(op.table) + prefixed(op.object_id) + data.len()) as u64);
    out.extend_from_slice(&op.row.0.to_le_bytes());
    put_bytes(out, op.table.as_bytes());
    put_bytes(out, op.object_id.as_bytes());
    out.extend_from_slice(data);
}

/// Writes a PUT whose data is at `place` in its frame's shared JSON.
pub fn write_sharing(out: &mut Vec<u8>, op: &NewOp, place: Range<usize>) {
    let start = out.len();
    write_new(out, &NewOp { data: Some(&[]), ..*op });
    out[start] = SHARING_PUT;
    put_varint(out, place.start as u64);
    put_varint(out, place.len() as u64);
}

/// Brings ops that are strewn over memory into the CPU's cache. In a loop of their own, the misses overlap.
pub fn warm<'a>(ops: impl Iterator<Item = &'a [u8]>) {
    const CACHE_LINE: usize = 64;
    let mut all = 0;
    for bytes in ops {
        // The CPU fetches the rest of a long one by itself.
        for line in 0..8 {
            all ^= bytes.get(line * CACHE_LINE).or(bytes.last()).unwrap_or(&0);
        }
    }
    std::hint::black_box(all);
}

/// The op `by` supersedes the PUT `victim`. A kill is stored for as long as `by` is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Kill {
    pub victim: OpId,
    pub by: OpId,
}

impl Kill {
    /// `base` is at most the victim: in a sorted list, the victim before.
    pub fn write(&self, out: &mut Vec<u8>, base: OpId) {
        put_varint(out, self.victim.0 - base.0);
        put_varint(out, self.by.0.wrapping_sub(self.victim.0));
    }

    pub fn read(reader: &mut Reader, base: OpId) -> Result<Self, Malformed> {
        let victim = base.0.checked_add(reader.varint()?).ok_or(Malformed)?;
        let by = victim.checked_add(reader.varint()?).ok_or(Malformed)?;
        Ok(Self { victim: OpId(victim), by: OpId(by) })
    }
}

/// What a stretch of one bucket's ops adds up to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub checksum: u32,
    pub ops: u64,
    /// How many more live rows the bucket has after the stretch than before.
    pub live: i64,
    pub first: OpId,
    pub last: OpId,
    /// The first op is a CLEAR, so the totals are those of the bucket from its start.
    pub clears: bool,
}

impl Totals {
    /// Counts all but `live`, which depends on kills.
    pub fn count(&mut self, op: &Stored) {
        if self.ops == 0 {
            self.first = op.id;
            self.clears = op.tag == Tag::Clear;
        }
        self.checksum = self.checksum.wrapping_add(op.checksum);
        self.ops += 1;
        self.last = op.id;
    }

    pub fn then(self, later: Totals) -> Totals {
        match later {
            Totals { ops: 0, .. } => self,
            _ if later.clears || self.ops == 0 => later,
            _ => Totals {
                checksum: self.checksum.wrapping_add(later.checksum),
                ops: self.ops.saturating_add(later.ops),
                live: self.live.saturating_add(later.live),
                last: later.last,
                ..self
            },
        }
    }
}
