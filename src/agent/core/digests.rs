//! Spares a second copy of a table its lookups, for the rows that turn out as they were.
//!
//! A copy meets rows in no order of the index's, so each costs a random read. One pass over the index
//! beforehand keeps, of each live PUT, just a hash and the op's id. That is enough to rebuild the entry
//! of a row which gives the same outputs again.
//!
//! Invariant: an entry is recalled only if nothing has written it since that pass.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::entry::{Entry, KeyKind, Output, Target};
use super::store::{Halt, Store};
use super::table::Table;
use crate::codec::Reader;
use crate::ids::{OpId, RowKey};

/// They take 34 MiB. The rest of a larger table is looked up.
const MAX_DIGESTS: usize = if cfg!(test) { 16 } else { 1 << 21 };

const DIGESTS_PER_RANGE: usize = 4;

pub struct Digests {
    sorted: Vec<(u64, OpId)>,
    /// Where each of the equal ranges of digests starts, and where the last ends. A search of them all would miss
    /// the CPU's cache at nearly every step.
    starts: Vec<u32>,
}

impl Digests {
    /// Of the plain entries that the table's copy has yet to reach. It also sets [`Table::unreached`].
    pub fn read(table: &mut Table, store: &impl Store) -> Result<Self, Halt> {
        let (mut scan, mut stored, mut digests) =
            (store.scan(KeyKind::Row.range(table.state.number)), Vec::new(), Vec::new());
        let mut unreached = Some(0u128);
        while let Some(key) = store.next(&mut scan, &mut stored)? {
            let entry = Entry::read(&stored)?;
            if entry.epoch != table.state.epoch {
                unreached = unreached.map(|sum| sum.wrapping_add(key.0));
            }
            if entry.epoch == table.state.epoch || entry.incomplete.is_some() || entry.oversized {
                continue;
            }
            let (mut reader, mut outputs) = (Reader(entry.outputs), Vec::new());
            while let Some(output) = Output::read_next(&mut reader)? {
                outputs.push(output);
            }
            if digests.len() + outputs.len() > MAX_DIGESTS {
                unreached = None;
                break;
            }
            digests
                .extend(outputs.iter().map(|one| (digest(key, outputs.len(), one.target, one.content_hash), one.op)));
        }
        table.unreached = unreached;
        digests.sort_unstable();
        let ranges = digests.len() / DIGESTS_PER_RANGE + 1;
        let mut starts = Vec::with_capacity(ranges + 1);
        for (at, (digest, _)) in digests.iter().enumerate() {
            starts.resize(range_of(*digest, ranges) + 1, at as u32);
        }
        starts.resize(ranges + 1, digests.len() as u32);
        Ok(Self { sorted: digests, starts })
    }

    /// The PUT that gave this content to this target, if its row had `outputs` of them in all.
    pub fn find(&self, key: RowKey, outputs: usize, target: Target, content_hash: u64) -> Option<OpId> {
        let wanted = digest(key, outputs, target, content_hash);
        let range = range_of(wanted, self.starts.len() - 1);
        let near = &self.sorted[self.starts[range] as usize..self.starts[range + 1] as usize];
        near.iter().find(|(digest, _)| *digest == wanted).map(|(_, op)| *op)
    }
}

fn range_of(digest: u64, ranges: usize) -> usize {
    ((u128::from(digest) * ranges as u128) >> 64) as usize
}

/// The key and the content's hash are keyed already.
fn digest(key: RowKey, outputs: usize, target: Target, content_hash: u64) -> u64 {
    let row = [key.0 as u64, content_hash, outputs as u64, target.lookup.into()].map(u64::to_le_bytes);
    let parts = [row.as_flattened(), target.bucket.as_bytes(), target.table.as_bytes(), target.id.as_bytes()];
    parts.iter().fold(0, |seed, part| xxh3_64_with_seed(part, seed))
}
