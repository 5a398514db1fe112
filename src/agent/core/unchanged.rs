//! Lists the rows that a second copy finds as they were, which spares writing their entries again.
//!
//! Invariant: a chunk's lists go into the frame that counts it as copied, and stay until a frame says that
//! the sweep has passed their part. So where the sweep has yet to pass, an entry of an earlier epoch that no list
//! names is of a row that is gone. Behind it, that describes every unchanged row, so it must never go back.
//!
//! Keys are split into [`PARTS`] by their first bits, and each chunk has a list for each part. The sweep then
//! finds those of a range of keys side by side. A list's own key is the part, the epoch and the chunk's start.

use std::ops::Range;

use foldhash::HashSet;

use super::entry::{Entry, KeyKind};
use super::frame::Frame;
use super::store::{Halt, Store};
use super::table::Table;
use crate::ids::RowKey;

pub const PARTS: u16 = 256;
/// What follows a key's part.
const REST_BYTES: usize = 11;
const REST_BITS: usize = 8 * REST_BYTES;
/// A place in a table takes 48.
const START_BITS: usize = 56;

pub fn part_of(key: RowKey) -> u16 {
    (key.0 >> REST_BITS) as u16 % PARTS
}

/// The keys of this kind in these parts of the table.
pub fn keys(kind: KeyKind, table: &Table, parts: Range<u16>) -> Range<RowKey> {
    let start_of = |part: u16| RowKey(kind.range(table.state.number).start.0 + (u128::from(part) << REST_BITS));
    start_of(parts.start)..start_of(parts.end)
}

pub fn list(mut rows: Vec<RowKey>, table: &Table, chunk_start: u64, store: &mut impl Store) {
    rows.sort_unstable();
    let (mut rests, mut value) = (Vec::new(), Vec::new());
    for part in rows.chunk_by(|a, b| part_of(*a) == part_of(*b)) {
        rests.clear();
        part.iter().for_each(|row| rests.extend_from_slice(&row.0.to_le_bytes()[..REST_BYTES]));
        value.clear();
        // The store reads every value as an entry.
        Entry { held: &rests, ..Entry::default() }.write(&mut value);
        let name = u128::from(table.state.epoch) << START_BITS | u128::from(chunk_start);
        store.set(KeyKind::Unchanged.of(with_rest(part[0], name)), Some(&value));
    }
}

/// Those of the sorted `rows` that no list of this epoch names.
pub fn unlisted(rows: &[RowKey], table: &Table, store: &impl Store) -> Result<Vec<RowKey>, Halt> {
    let Some((&first, &last)) = rows.first().zip(rows.last()) else { return Ok(Vec::new()) };
    let mut left: HashSet<RowKey> = rows.iter().copied().collect();
    let (mut scan, mut value) =
        (store.scan(keys(KeyKind::Unchanged, table, part_of(first)..part_of(last) + 1)), Vec::new());
    while let Some(list) = store.next(&mut scan, &mut value)? {
        if (list.0 >> START_BITS) as u32 != table.state.epoch {
            continue;
        }
        for rest in Entry::read(&value)?.held.as_chunks::<REST_BYTES>().0 {
            let mut bytes = [0; 16];
            bytes[..REST_BYTES].copy_from_slice(rest);
            let row = KeyKind::Row.of(with_rest(list, u128::from_le_bytes(bytes)));
            if (first..=last).contains(&row) {
                left.remove(&row);
            }
        }
    }
    let mut left = Vec::from_iter(left);
    left.sort_unstable();
    Ok(left)
}

/// Removes the lists of these parts, whatever their epoch.
pub fn forget(parts: Range<u16>, table: &mut Table, frame: &mut Frame, store: &mut impl Store) -> Result<(), Halt> {
    let mut scan = store.scan(keys(KeyKind::Unchanged, table, parts));
    while let Some(list) = store.next(&mut scan, &mut frame.stored)? {
        store.set(list, None);
        frame.cut_if_full(table, store)?;
    }
    Ok(())
}

fn with_rest(key: RowKey, rest: u128) -> RowKey {
    RowKey(key.0 >> REST_BITS << REST_BITS | rest)
}
