//! Row index changes that are still only in memory and in the log.
//!
//! Records are appended to one buffer and never rewritten, so the part added since the last frame
//! is, byte for byte, that frame's redo.

use std::ops::Range;

use hashbrown::HashTable;

use crate::codec::{Malformed, Reader, put_varint};
use crate::ids::RowKey;

#[derive(Default)]
pub struct Overlay {
    /// Each record is a key, then 0 for a removal or the value's length plus 1, then the value.
    records: Vec<u8>,
    /// Where the latest record of each key starts.
    latest: HashTable<usize>,
    /// Spares the walk over all keys for a range above them, as after each table's copy.
    highest: Option<RowKey>,
}

impl Overlay {
    /// An empty one that will not have to grow if it gets as many changes.
    pub fn sized_alike(&self) -> Self {
        let records = Vec::with_capacity(self.records.len() + self.records.len() / 8);
        Self { records, latest: HashTable::with_capacity(self.latest.len()), highest: None }
    }

    /// `Some(None)` means that the key was removed.
    pub fn get(&self, key: RowKey) -> Option<Option<&[u8]>> {
        self.latest.find(hash(key), |&at| key_at(&self.records, at) == key).map(|&at| self.value_at(at))
    }

    pub fn set(&mut self, key: RowKey, value: Option<&[u8]>) {
        let records = &self.records;
        let entry = self.latest.entry(hash(key), |&at| key_at(records, at) == key, |&at| hash(key_at(records, at)));
        entry.insert(records.len());
        self.highest = self.highest.max(Some(key));
        self.records.extend_from_slice(&key.0.to_be_bytes());
        put_varint(&mut self.records, value.map_or(0, |value| value.len() as u64 + 1));
        self.records.extend_from_slice(value.unwrap_or_default());
    }

    pub fn records(&self) -> &[u8] {
        &self.records
    }

    /// Applies records that another overlay wrote.
    pub fn redo(&mut self, records: &[u8]) -> Result<(), Malformed> {
        let mut reader = Reader(records);
        while !reader.is_empty() {
            let (key, value) = read_record(&mut reader)?;
            self.set(key, value);
        }
        Ok(())
    }

    /// The memory that it holds, roughly, with its half of what sorting takes.
    pub fn bytes(&self) -> usize {
        self.records.len() + self.latest.len() * 24
    }

    pub fn keys(&self, range: &Range<RowKey>) -> impl Iterator<Item = RowKey> {
        let places = (self.highest >= Some(range.start)).then(|| self.latest.iter()).into_iter().flatten();
        places.map(|&at| key_at(&self.records, at)).filter(|key| range.contains(key))
    }

    pub fn sorted(&self) -> impl Iterator<Item = ([u8; 16], Option<&[u8]>)> {
        // Byte keys keep the pairs free of padding.
        let mut entries: Vec<_> =
            self.latest.iter().map(|&at| (key_at(&self.records, at).0.to_be_bytes(), at)).collect();
        entries.sort_unstable_by_key(|(key, _)| u128::from_be_bytes(*key));
        // Each value is a cache miss. Found a few dozen at a time, the misses overlap.
        let mut entries = entries.into_iter().map(|(key, at)| (key, self.value_at(at)));
        std::iter::repeat_with(move || Vec::from_iter(entries.by_ref().take(48)))
            .take_while(|few| !few.is_empty())
            .flatten()
    }

    fn value_at(&self, at: usize) -> Option<&[u8]> {
        read_record(&mut Reader(&self.records[at..])).expect("`set` writes whole records").1
    }
}

/// A key ends in a secret hash already.
fn hash(key: RowKey) -> u64 {
    key.0 as u64
}

fn key_at(records: &[u8], at: usize) -> RowKey {
    RowKey(u128::from_be_bytes(*records[at..].first_chunk().expect("`set` writes whole records")))
}

fn read_record<'a>(reader: &mut Reader<'a>) -> Result<(RowKey, Option<&'a [u8]>), Malformed> {
    let key = RowKey(u128::from_be_bytes(reader.array()?));
    let length = reader.varint()?.checked_sub(1);
    Ok((key, length.map(|length| reader.take(length as usize)).transpose()?))
}
