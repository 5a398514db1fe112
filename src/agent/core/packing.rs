//! Shortens entries on their way into the row index, which is otherwise as large as the log.
//!
//! Invariant: unpacking gives back the very bytes that were packed, and an entry that was never packed
//! reads as it is. A name is stored before the first entry that uses it, and keeps its number for good.
//!
//! A *name* is what many outputs share: space, definition and table. A packed output has its name's
//! number, the key of its bucket, its id, its op and its hash. A UUID among those takes 16 bytes.

use std::ops::Range;

use foldhash::HashMap;
use uuid::Uuid;

use super::entry::{Entry, KeyKind, PACKED};
use crate::codec::{Malformed, Reader, put_bytes, put_varint};
use crate::ids::RowKey;

/// Entries that would need more stay as they are.
const MAX_NAMES: usize = if cfg!(test) { 40 } else { 50_000 };
const UUID_TEXT: usize = 36;
const KEY_IS_UUID: u64 = 1;
const ID_IS_UUID: u64 = 2;

#[derive(Default)]
pub struct Names {
    list: Vec<Name>,
    /// By the stored form.
    numbers: HashMap<Box<[u8]>, usize>,
    /// The name that was used last, which is nearly always the next one too.
    latest: usize,
}

#[derive(Default)]
struct Name {
    lookup: u8,
    definition: Box<[u8]>,
    table: Box<[u8]>,
}

/// Buffers that are reused from entry to entry.
#[derive(Default)]
pub struct Buffers {
    outputs: Vec<u8>,
    entry: Vec<u8>,
}

impl Names {
    /// Where the index keeps them, in the order of their numbers. No table has the number 0.
    pub fn keys() -> Range<RowKey> {
        KeyKind::Row.range(0)
    }

    /// Takes the value of the next of [`Self::keys`].
    pub fn load(&mut self, key: RowKey, stored: &[u8]) -> Result<(), Malformed> {
        let mut reader = Reader(stored);
        let name = Name { lookup: reader.byte()?, definition: reader.bytes()?.into(), table: reader.0.into() };
        if key.0 != self.list.len() as u128 {
            return Err(Malformed);
        }
        self.numbers.insert(stored.into(), self.list.len());
        self.list.push(name);
        Ok(())
    }

    /// `store` is given each name that is new.
    pub fn pack<'a>(
        &mut self,
        plain: &'a [u8],
        Buffers { outputs, entry: packed }: &'a mut Buffers,
        mut store: impl FnMut(RowKey, &[u8]),
    ) -> &'a [u8] {
        let Some(entry) = Entry::read(plain).ok().filter(|entry| !entry.outputs.is_empty()) else { return plain };
        outputs.clear();
        let mut reader = Reader(entry.outputs);
        while !reader.is_empty() {
            if self.pack_output(&mut reader, outputs, &mut store).is_none() {
                return plain;
            }
        }
        packed.clear();
        Entry { outputs, ..entry }.write(packed);
        packed[0] |= PACKED;
        packed
    }

    fn pack_output(&mut self, plain: &mut Reader, out: &mut Vec<u8>, store: impl FnMut(RowKey, &[u8])) -> Option<()> {
        let (lookup, bucket) = (plain.byte().ok()?, plain.bytes().ok()?);
        let (table, id) = (plain.bytes().ok()?, plain.bytes().ok()?);
        let (definition, key) = bucket.split_at(bucket.iter().position(|&byte| byte == b'[')?);
        let key = key[1..].strip_suffix(b"]")?;
        let key_uuid = key.strip_prefix(b"\"").and_then(|key| key.strip_suffix(b"\"")).and_then(uuid);
        let id_uuid = uuid(id);

        let flags = key_uuid.map_or(0, |_| KEY_IS_UUID) | id_uuid.map_or(0, |_| ID_IS_UUID);
        put_varint(out, (self.number(lookup, definition, table, store)? as u64) << 2 | flags);
        for (text, uuid) in [(key, &key_uuid), (id, &id_uuid)] {
            match uuid {
                Some(uuid) => out.extend_from_slice(uuid.as_bytes()),
                None => put_bytes(out, text),
            }
        }
        out.extend_from_slice(op_and_hash(plain).ok()?);
        Some(())
    }

    fn number(
        &mut self,
        lookup: u8,
        definition: &[u8],
        table: &[u8],
        mut store: impl FnMut(RowKey, &[u8]),
    ) -> Option<usize> {
        let is_it = |name: &Name| (name.lookup, &*name.definition, &*name.table) == (lookup, definition, table);
        // A row with several outputs meets its names in the order in which it first did.
        if let Some(near) = [self.latest, self.latest + 1].into_iter().find(|&at| self.list.get(at).is_some_and(is_it))
        {
            self.latest = near;
            return Some(near);
        }
        let mut stored = vec![lookup];
        put_bytes(&mut stored, definition);
        stored.extend_from_slice(table);
        if !self.numbers.contains_key(&*stored) && self.list.len() < MAX_NAMES {
            let key = RowKey(self.list.len() as u128);
            self.load(key, &stored).ok()?;
            store(key, &stored);
        }
        self.latest = *self.numbers.get(&*stored)?;
        Some(self.latest)
    }

    pub fn unpack(
        &self,
        value: &mut Vec<u8>,
        Buffers { outputs, entry: plain }: &mut Buffers,
    ) -> Result<(), Malformed> {
        if value.first().is_none_or(|flags| flags & PACKED == 0) {
            return Ok(());
        }
        let entry = Entry::read(value)?;
        outputs.clear();
        let mut reader = Reader(entry.outputs);
        while !reader.is_empty() {
            self.unpack_output(&mut reader, outputs)?;
        }
        plain.clear();
        Entry { outputs, ..entry }.write(plain);
        std::mem::swap(value, plain);
        Ok(())
    }

    fn unpack_output(&self, packed: &mut Reader, out: &mut Vec<u8>) -> Result<(), Malformed> {
        let head = packed.varint()?;
        let name = self.list.get((head >> 2) as usize).ok_or(Malformed)?;
        let mut text = [b'"'; UUID_TEXT + 2];
        let key = match head & KEY_IS_UUID {
            0 => packed.bytes()?,
            _ => {
                Uuid::from_bytes(packed.array()?).hyphenated().encode_lower(&mut text[1..]);
                &text
            }
        };
        out.push(name.lookup);
        put_varint(out, (name.definition.len() + key.len() + 2) as u64);
        out.extend_from_slice(&name.definition);
        out.push(b'[');
        out.extend_from_slice(key);
        out.push(b']');
        put_bytes(out, &name.table);
        match head & ID_IS_UUID {
            0 => put_bytes(out, packed.bytes()?),
            _ => put_bytes(out, Uuid::from_bytes(packed.array()?).hyphenated().encode_lower(&mut text).as_bytes()),
        }
        out.extend_from_slice(op_and_hash(packed)?);
        Ok(())
    }
}

/// Only as Postgres prints one.
fn uuid(text: &[u8]) -> Option<Uuid> {
    let text: &[u8; UUID_TEXT] = text.try_into().ok()?;
    let has_capitals = text.iter().fold(false, |found, byte| found | byte.is_ascii_uppercase());
    if has_capitals { None } else { Uuid::try_parse_ascii(text).ok() }
}

/// The end of an output, which is the same in both forms.
fn op_and_hash<'a>(reader: &mut Reader<'a>) -> Result<&'a [u8], Malformed> {
    let varint = reader.0.iter().position(|byte| byte & 0x80 == 0).ok_or(Malformed)? + 1;
    reader.take(varint + size_of::<u64>())
}

#[cfg(test)]
mod tests {
    use super::super::entry::{Output, Target};
    use super::*;
    use crate::ids::OpId;

    const UUID: &str = "aa20dad2-e6b8-8135-8ca7-674fbed1122b";

    fn entry(targets: &[Target], op: u64, held: &[u8]) -> Vec<u8> {
        let (mut outputs, mut bytes) = (Vec::new(), Vec::new());
        targets.iter().for_each(|&target| Output { target, op: OpId(op), content_hash: !op }.write(&mut outputs));
        Entry { epoch: 3, copies: (op % 3) as i64, outputs: &outputs, held, ..Entry::default() }.write(&mut bytes);
        bytes
    }

    #[test]
    fn every_entry_comes_back_as_it_was_with_the_names_that_were_stored() {
        let mut random = fastrand::Rng::with_seed(1);
        let (capitals, simple, odd) = (UUID.to_uppercase(), UUID.replace('-', ""), UUID.replace('-', "a"));
        let (quoted, two) = (format!("\"{UUID}\""), format!("\"{UUID}\",\"{UUID}\""));
        let texts = [UUID, &capitals, &simple, &odd, &quoted, &quoted.to_uppercase(), &two, "", "\"", "7", "[é]"];
        let (mut names, mut stored, mut buffers) = (Names::default(), Names::default(), Buffers::default());
        let mut packed = 0;
        for _ in 0..3000 {
            let mut pick = || texts[random.usize(..texts.len())];
            let parts = [(); 3].map(|()| pick());
            let buckets = [format!("a[{}]", parts[0]), format!("b[{}]", parts[1]), parts[2].to_owned()];
            let target = |bucket| Target { lookup: parts[1].len() > 36, bucket, table: pick(), id: pick() };
            let targets = Vec::from_iter(buckets.iter().map(String::as_str).map(target));
            let plain = entry(&targets[..random.usize(..=3)], random.u64(..) >> random.u8(..64), parts[2].as_bytes());

            let mut value = names.pack(&plain, &mut buffers, |key, name| stored.load(key, name).unwrap()).to_vec();
            packed += usize::from(value != plain);
            stored.unpack(&mut value, &mut buffers).unwrap();
            assert_eq!(value, plain);
        }
        assert_eq!(stored.list.len(), MAX_NAMES);
        assert!(packed > 1000, "{packed} were packed");
    }

    #[test]
    fn an_ordinary_entry_loses_half_its_bytes_and_needs_its_name() {
        let bucket = format!("B3gcEEF8[\"{UUID}\"]");
        let plain = entry(&[Target { lookup: false, bucket: &bucket, table: "tasks", id: UUID }], 3 << 20, &[]);
        let mut buffers = Buffers::default();
        let mut value = Names::default().pack(&plain, &mut buffers, |_, _| {}).to_vec();
        assert_eq!((plain.len(), value.len()), (108, 48));
        assert_eq!(Names::default().unpack(&mut value, &mut buffers), Err(Malformed));
    }
}
