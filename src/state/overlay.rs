//! Row index changes that are still only in memory and in the log.
//!
//! Records are appended to one buffer and never rewritten, so the part added since the last frame
//! is, byte for byte, that frame's redo.

use std::hash::BuildHasher;
use std::ops::Range;

use foldhash::fast::FixedState;
use hashbrown::HashTable;
use parking_lot::Mutex;

use crate::codec::{Malformed, Reader, put_varint};
use crate::ids::RowKey;

#[derive(Default)]
pub struct Overlay {
    /// Each record is a key, then 0 for a removal or the value's length plus 1, then the value.
    records: Vec<u8>,
    count: usize,
    /// Only a lookup brings it up to date, so a first copy does without.
    latest: Mutex<Latest>,
    /// Spares the walk over all keys for a range above them, as after each table's copy.
    highest: Option<RowKey>,
}

#[derive(Default)]
struct Latest {
    /// Where the latest record of each key starts, among the records before `end`.
    places: HashTable<usize>,
    end: usize,
}

impl Overlay {
    /// An empty one that will not have to grow if it is used as this one was.
    pub fn sized_alike(&self) -> Self {
        let records = Vec::with_capacity(self.records.len() + self.records.len() / 8);
        let latest = Latest { places: HashTable::with_capacity(self.latest.lock().places.len()), end: 0 };
        Self { records, count: 0, latest: latest.into(), highest: None }
    }

    /// `Some(None)` means that the key was removed.
    pub fn get(&self, key: RowKey) -> Option<Option<&[u8]>> {
        let Latest { places, end } = &mut *self.latest.lock();
        let key_at = |at: &usize| key_at(&self.records, *at);
        for (key, at) in self.keys_from(std::mem::replace(end, self.records.len())) {
            places.entry(hash(key), |at| key_at(at) == key, |at| hash(key_at(at))).insert(at);
        }
        places.find(hash(key), |at| key_at(at) == key).map(|&at| self.value_at(at))
    }

    pub fn set(&mut self, key: RowKey, value: Option<&[u8]>) {
        self.count += 1;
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
        self.records.len() + self.count * 24
    }

    /// Some may repeat.
    pub fn keys(&self, range: &Range<RowKey>) -> impl Iterator<Item = RowKey> {
        let from = if self.highest >= Some(range.start) { 0 } else { self.records.len() };
        self.keys_from(from).map(|(key, _)| key).filter(|key| range.contains(key))
    }

    /// How many keys there are, and each with its latest value.
    pub fn sorted(&self) -> (usize, impl Iterator<Item = ([u8; 16], Option<&[u8]>)>) {
        // Two halves keep the entries free of padding.
        let mut entries = Vec::with_capacity(self.count);
        entries.extend(self.keys_from(0).map(|(key, at)| ((key.0 >> 64) as u64, key.0 as u64, at)));
        entries.sort_unstable_by_key(|&(high, low, _)| u128::from(high) << 64 | u128::from(low));
        entries.dedup_by(|next, kept| {
            let is_same = (next.0, next.1) == (kept.0, kept.1);
            if is_same {
                kept.2 = kept.2.max(next.2);
            }
            is_same
        });
        let count = entries.len();
        // Each record is a cache miss. Found a few dozen at a time, the misses overlap.
        let mut places = entries.into_iter().map(|(.., at)| at);
        let few = move || {
            let few = Vec::from_iter(places.by_ref().take(64));
            let touch = |&at: &usize| self.records[at] ^ self.records.get(at + 56).unwrap_or(&0);
            std::hint::black_box(few.iter().map(touch).fold(0, |all, byte| all ^ byte));
            few
        };
        let places = std::iter::repeat_with(few).take_while(|few| !few.is_empty()).flatten();
        (count, places.map(|at| (key_at(&self.records, at).0.to_be_bytes(), self.value_at(at))))
    }

    /// The key and the place of each record from the one at `start` on.
    fn keys_from(&self, start: usize) -> impl Iterator<Item = (RowKey, usize)> {
        let mut reader = Reader(&self.records[start..]);
        std::iter::from_fn(move || {
            let at = self.records.len() - reader.0.len();
            read_record(&mut reader).ok().map(|(key, _)| (key, at))
        })
    }

    fn value_at(&self, at: usize) -> Option<&[u8]> {
        read_record(&mut Reader(&self.records[at..])).expect("`set` writes whole records").1
    }
}

/// Most keys end in a secret hash, but some only count.
fn hash(key: RowKey) -> u64 {
    FixedState::default().hash_one(key.0)
}

fn key_at(records: &[u8], at: usize) -> RowKey {
    RowKey(u128::from_be_bytes(*records[at..].first_chunk().expect("`set` writes whole records")))
}

#[inline]
fn read_record<'a>(reader: &mut Reader<'a>) -> Result<(RowKey, Option<&'a [u8]>), Malformed> {
    let key = RowKey(u128::from_be_bytes(reader.array()?));
    let length = reader.varint()?.checked_sub(1);
    Ok((key, length.map(|length| reader.take(length as usize)).transpose()?))
}
