//! Decodes the row messages of pgoutput's protocol 1.
//!
//! Invariant: a message is checked whole before any of it is handed out, so that nobody applies half
//! of a bad one. Rows borrow from the message.

use crate::codec::{Malformed, Reader};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Message<'a> {
    Relation(Relation),
    Insert {
        oid: u32,
        new: Tuple<'a>,
    },
    Update {
        oid: u32,
        old: Option<Old<'a>>,
        new: Tuple<'a>,
    },
    Delete {
        oid: u32,
        old: Old<'a>,
    },
    Truncate {
        oids: Vec<u32>,
    },
    /// Type, Origin, and whatever a later Postgres adds.
    Other,
}

/// A table as it was at this point of the WAL.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Relation {
    pub oid: u32,
    pub schema: String,
    pub name: String,
    /// As in `relreplident`: `d`, `i`, `f` or `n`.
    pub identity: u8,
    pub columns: Vec<RelationColumn>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RelationColumn {
    pub name: String,
    pub type_oid: u32,
    pub typmod: i32,
    /// Part of the replica identity. Under FULL every column is.
    pub key: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Old<'a> {
    /// Has a cell for every column, but those outside the key are null for "not sent".
    Key(Tuple<'a>),
    Full(Tuple<'a>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tuple<'a> {
    columns: u16,
    cells: &'a [u8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cell<'a> {
    Null,
    /// A TOASTed value that the update left alone, and that Postgres did not send.
    Unchanged,
    Text(&'a str),
}

impl<'a> Old<'a> {
    pub fn tuple(self) -> Tuple<'a> {
        let (Self::Key(tuple) | Self::Full(tuple)) = self;
        tuple
    }
}

impl<'a> Tuple<'a> {
    /// Its size on the wire.
    pub fn bytes(self) -> usize {
        self.cells.len()
    }

    pub fn cells(self) -> impl ExactSizeIterator<Item = Cell<'a>> + Clone + use<'a> {
        let mut rest = self.cells;
        (0..self.columns).map(move |_| {
            let mut reader = Reader(rest);
            let cell = cell(&mut reader).expect("decode has checked every cell");
            rest = reader.0;
            cell
        })
    }
}

pub fn decode(data: &[u8]) -> Result<Message<'_>, Malformed> {
    let reader = &mut Reader(data);
    let message = match reader.byte()? {
        b'R' => Message::Relation(relation(reader)?),
        b'I' => Message::Insert { oid: number(reader)?, new: new(reader)? },
        b'U' => Message::Update {
            oid: number(reader)?,
            old: if reader.0.first() == Some(&b'N') { None } else { Some(old(reader)?) },
            new: new(reader)?,
        },
        b'D' => Message::Delete { oid: number(reader)?, old: old(reader)? },
        b'T' => {
            let (count, _options) = (number(reader)?, reader.byte()?);
            Message::Truncate { oids: (0..count).map(|_| number(reader)).collect::<Result<_, _>>()? }
        }
        _ => return Ok(Message::Other),
    };
    if reader.is_empty() { Ok(message) } else { Err(Malformed) }
}

fn relation(reader: &mut Reader) -> Result<Relation, Malformed> {
    let (oid, schema, table, identity) = (number(reader)?, name(reader)?, name(reader)?, reader.byte()?);
    let columns = (0..u16::from_be_bytes(reader.array()?)).map(|_| {
        let key = reader.byte()? & 1 != 0;
        Ok(RelationColumn { key, name: name(reader)?, type_oid: number(reader)?, typmod: number(reader)? as i32 })
    });
    Ok(Relation { oid, schema, name: table, identity, columns: columns.collect::<Result<_, _>>()? })
}

fn new<'a>(reader: &mut Reader<'a>) -> Result<Tuple<'a>, Malformed> {
    if reader.byte()? == b'N' { tuple(reader) } else { Err(Malformed) }
}

fn old<'a>(reader: &mut Reader<'a>) -> Result<Old<'a>, Malformed> {
    match reader.byte()? {
        b'K' => tuple(reader).map(Old::Key),
        b'O' => tuple(reader).map(Old::Full),
        _ => Err(Malformed),
    }
}

fn tuple<'a>(reader: &mut Reader<'a>) -> Result<Tuple<'a>, Malformed> {
    let columns = u16::from_be_bytes(reader.array()?);
    let start = reader.0;
    for _ in 0..columns {
        // Most text is ASCII, which is quicker to tell.
        if let (_, Some(text)) = raw_cell(reader)?
            && !text.is_ascii()
        {
            str::from_utf8(text).map_err(|_| Malformed)?;
        }
    }
    Ok(Tuple { columns, cells: &start[..start.len() - reader.0.len()] })
}

#[inline]
fn cell<'a>(reader: &mut Reader<'a>) -> Result<Cell<'a>, Malformed> {
    match raw_cell(reader)? {
        (_, Some(text)) => simdutf8::basic::from_utf8(text).map(Cell::Text).map_err(|_| Malformed),
        (b'n', None) => Ok(Cell::Null),
        (_, None) => Ok(Cell::Unchanged),
    }
}

/// Its kind, and its text if it has any.
#[inline]
fn raw_cell<'a>(reader: &mut Reader<'a>) -> Result<(u8, Option<&'a [u8]>), Malformed> {
    match reader.byte()? {
        kind @ (b'n' | b'u') => Ok((kind, None)),
        b't' => {
            let length = number(reader)? as usize;
            Ok((b't', Some(reader.take(length)?)))
        }
        _ => Err(Malformed),
    }
}

fn number(reader: &mut Reader) -> Result<u32, Malformed> {
    reader.array().map(u32::from_be_bytes)
}

fn name(reader: &mut Reader) -> Result<String, Malformed> {
    let length = memchr::memchr(0, reader.0).ok_or(Malformed)?;
    String::from_utf8(reader.take(length + 1)?[..length].to_vec()).map_err(|_| Malformed)
}

#[cfg(any(test, fuzzing))]
pub fn fuzz(data: &[u8]) {
    let tuples = match decode(data) {
        Ok(Message::Insert { new, .. } | Message::Update { old: None, new, .. }) => vec![new],
        Ok(Message::Update { old: Some(Old::Key(old) | Old::Full(old)), new, .. }) => vec![old, new],
        Ok(Message::Delete { old: Old::Key(old) | Old::Full(old), .. }) => vec![old],
        _ => vec![],
    };
    for tuple in tuples {
        let size = |cell| if let Cell::Text(text) = cell { 5 + text.len() } else { 1 };
        assert_eq!(tuple.cells().map(size).sum::<usize>(), tuple.cells.len());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RELATION: &[u8] = b"R\0\0\x40\x01public\0t\0d\0\x01\x01id\0\0\0\0\x17\xff\xff\xff\xff";
    const UPDATE: &[u8] = b"U\0\0\x40\x01K\0\x02t\0\0\0\x011nN\0\x02t\0\0\0\x02\xc3\xa9u";
    const INSERT: &[u8] = b"I\0\0\x40\x01N\0\x01t\0\0\0\0";
    const DELETE: &[u8] = b"D\0\0\x40\x01O\0\x01n";
    const TRUNCATE: &[u8] = b"T\0\0\0\x02\x01\0\0\0\x07\0\0\0\x09";
    const ALL: &[&[u8]] = &[RELATION, UPDATE, INSERT, DELETE, TRUNCATE];

    #[test]
    fn messages_decode() {
        let Ok(Message::Relation(relation)) = decode(RELATION) else { panic!() };
        assert_eq!((relation.oid, &*relation.schema, &*relation.name, relation.identity), (16385, "public", "t", b'd'));
        assert_eq!(relation.columns, [RelationColumn { name: "id".into(), type_oid: 23, typmod: -1, key: true }]);

        let Ok(Message::Update { oid: 16385, old: Some(Old::Key(old)), new }) = decode(UPDATE) else { panic!() };
        assert!(old.cells().eq([Cell::Text("1"), Cell::Null]));
        assert!(new.cells().eq([Cell::Text("é"), Cell::Unchanged]));

        assert!(matches!(decode(INSERT), Ok(Message::Insert { new, .. }) if new.cells().eq([Cell::Text("")])));
        assert!(matches!(decode(DELETE), Ok(Message::Delete { old: Old::Full(_), .. })));
        assert_eq!(decode(TRUNCATE).unwrap(), Message::Truncate { oids: vec![7, 9] });
        assert_eq!(decode(b"Y\0\0\x40\x02public\0mood\0").unwrap(), Message::Other);
    }

    #[test]
    fn a_short_or_long_message_is_refused() {
        for message in ALL {
            assert!((0..message.len()).all(|length| decode(&message[..length]).is_err()));
            assert!(decode(&[message, &b"n"[..]].concat()).is_err());
        }
    }

    #[test]
    fn corrupt_messages_never_panic() {
        crate::mutations::check(ALL, fuzz);
    }
}
