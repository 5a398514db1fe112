//! The row index's keys and values.

use std::ops::Range;

use crate::codec::{Malformed, Reader, put_bytes, put_varint};
use crate::ids::{OpId, RowKey};
use crate::log::Space;

/// A key is its kind (8 bits), a table's number (24) and the hash of a row's identity (96).
/// The first kind holds the rows' entries. The next two list the rows that need a later visit, so that
/// finding those takes no scan of the whole table.
#[derive(Clone, Copy)]
pub enum KeyKind {
    Row,
    Tombstone,
    Incomplete,
    /// A list of [`super::unchanged`] rows, as the held bytes of an entry.
    Unchanged,
}

impl KeyKind {
    pub fn key(self, table: u32, hash: u128) -> RowKey {
        self.of(RowKey((u128::from(table) << 96) | (hash >> 32)))
    }

    /// The same row's key of this kind.
    pub fn of(self, key: RowKey) -> RowKey {
        RowKey(((self as u128) << 120) | (key.0 & (u128::MAX >> 8)))
    }

    pub fn range(self, table: u32) -> Range<RowKey> {
        self.key(table, 0)..RowKey(self.key(table, u128::MAX).0 + 1)
    }
}

/// One column of a source row, as Postgres prints it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field<'a> {
    /// The stream left it out as unchanged, or we do not hold it.
    Missing,
    Null,
    Text(&'a str),
    /// Known to be stored out of line, so the next update will leave it out too.
    Toasted(&'a str),
}

impl<'a> Field<'a> {
    pub fn text(self) -> Option<&'a str> {
        match self {
            Self::Missing | Self::Null => None,
            Self::Text(text) | Self::Toasted(text) => Some(text),
        }
    }

    pub fn write(self, out: &mut Vec<u8>) {
        out.push(match self {
            Self::Missing => 0,
            Self::Null => 1,
            Self::Text(_) => 2,
            Self::Toasted(_) => 3,
        });
        if let Some(text) = self.text() {
            put_bytes(out, text.as_bytes());
        }
    }

    /// Reads what consecutive calls of `write` wrote.
    pub fn read_all(bytes: &'a [u8]) -> Result<Vec<Self>, Malformed> {
        let (mut reader, mut fields) = (Reader(bytes), Vec::new());
        while !reader.is_empty() {
            fields.push(match reader.byte()? {
                0 => Self::Missing,
                1 => Self::Null,
                2 => Self::Text(reader.str()?),
                3 => Self::Toasted(reader.str()?),
                _ => return Err(Malformed),
            });
        }
        Ok(fields)
    }
}

impl<'a> From<Option<&'a str>> for Field<'a> {
    fn from(text: Option<&'a str>) -> Self {
        text.map_or(Self::Null, Self::Text)
    }
}

/// What we know of one source row. The default stands for a row that we know nothing of.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Entry<'a> {
    pub epoch: u32,
    /// In a table with no key, how many equal rows there are. During a copy it can be negative.
    pub copies: i64,
    /// Set while a TOASTed value is missing: the transaction that a re-read must be able to see.
    pub incomplete: Option<u32>,
    /// Though it is incomplete, clients have this version, with the missing values that we held.
    pub unproven: bool,
    pub oversized: bool,
    /// The row's live PUTs: [`Output`]s in the order of their targets.
    pub outputs: &'a [u8],
    /// Nothing, or a [`Field`] for each column: the values that an update may leave out.
    pub held: &'a [u8],
}

const HAS_COPIES: u8 = 1;
const INCOMPLETE: u8 = 2;
const OVERSIZED: u8 = 4;
const UNPROVEN: u8 = 8;
/// Its outputs are in the form of [`super::packing`], which the core never sees. Never set in format 1.
pub const PACKED: u8 = 0x80;

impl<'a> Entry<'a> {
    /// Such an entry is stored only during a copy, as a tombstone: the stream has touched this key.
    pub fn is_empty(&self) -> bool {
        *self == Self { epoch: self.epoch, ..Self::default() }
    }

    /// It has outputs and nothing else, so that its epoch only says which copy has reached it.
    pub fn is_plain(&self) -> bool {
        !self.outputs.is_empty() && *self == Self { epoch: self.epoch, outputs: self.outputs, ..Self::default() }
    }

    #[inline]
    pub fn write(&self, out: &mut Vec<u8>) {
        let flag = |set: bool, flag: u8| if set { flag } else { 0 };
        out.push(
            flag(self.copies != 0, HAS_COPIES)
                | flag(self.incomplete.is_some(), INCOMPLETE)
                | flag(self.unproven, UNPROVEN)
                | flag(self.oversized, OVERSIZED),
        );
        put_varint(out, self.epoch.into());
        if self.copies != 0 {
            put_varint(out, self.copies.cast_unsigned());
        }
        if let Some(xid) = self.incomplete {
            out.extend_from_slice(&xid.to_le_bytes());
        }
        put_bytes(out, self.outputs);
        out.extend_from_slice(self.held);
    }

    /// No bytes give the default.
    #[inline]
    pub fn read(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let Some((flags, rest)) = bytes.split_first() else { return Ok(Self::default()) };
        let mut reader = Reader(rest);
        Ok(Self {
            epoch: reader.varint()?.try_into().map_err(|_| Malformed)?,
            copies: if flags & HAS_COPIES != 0 { reader.varint()?.cast_signed() } else { 0 },
            incomplete: if flags & INCOMPLETE != 0 { Some(u32::from_le_bytes(reader.array()?)) } else { None },
            unproven: flags & UNPROVEN != 0,
            oversized: flags & OVERSIZED != 0,
            outputs: reader.bytes()?,
            held: reader.0,
        })
    }
}

/// Where a row went: a client's row in a bucket, or a value in a lookup.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Target<'a> {
    pub lookup: bool,
    pub bucket: &'a str,
    pub table: &'a str,
    pub id: &'a str,
}

impl Target<'_> {
    pub fn space(&self) -> Space {
        if self.lookup { Space::Lookup } else { Space::Data }
    }
}

/// A live PUT.
#[derive(Clone, Copy, Debug)]
pub struct Output<'a> {
    pub target: Target<'a>,
    pub op: OpId,
    pub content_hash: u64,
}

impl<'a> Output<'a> {
    #[inline]
    pub fn write(&self, out: &mut Vec<u8>) {
        out.push(self.target.lookup.into());
        put_bytes(out, self.target.bucket.as_bytes());
        put_bytes(out, self.target.table.as_bytes());
        put_bytes(out, self.target.id.as_bytes());
        put_varint(out, self.op.0);
        out.extend_from_slice(&self.content_hash.to_le_bytes());
    }

    #[inline]
    pub fn read_next(reader: &mut Reader<'a>) -> Result<Option<Self>, Malformed> {
        if reader.is_empty() {
            return Ok(None);
        }
        let target =
            Target { lookup: reader.byte()? != 0, bucket: reader.str()?, table: reader.str()?, id: reader.str()? };
        Ok(Some(Self { target, op: OpId(reader.varint()?), content_hash: u64::from_le_bytes(reader.array()?) }))
    }
}
