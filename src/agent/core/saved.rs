//! What the core must find again after a crash. Each frame carries a [`Delta`], in the same write
//! as the ops and index changes that it accounts for, so the three can never disagree.
//!
//! It is stored as JSON, so a field can be added with a default. None may be renamed.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::activations::Activations;
use super::format1;
use crate::codec::{Malformed, Reader, put_bytes};
use crate::ids::{Lsn, OpId, Position};
use crate::postgres::copy::Layout;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Saved {
    pub progress: Progress,
    /// By table oid.
    pub tables: BTreeMap<u32, SavedTable>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Delta {
    pub progress: Progress,
    /// The tables that changed; `None` for one that is gone.
    pub tables: Vec<(u32, Option<SavedTable>)>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    /// Every transaction that commits before this is applied. It is all that we ever confirm.
    pub resume_from_lsn: Lsn,
    /// The last transaction that was applied whole. Meeting it again shows that the WAL is the same.
    pub last_transaction: Option<Transaction>,
    /// The transaction that is partly applied, and how many of its row changes are in.
    pub partial: Option<(Transaction, u64)>,
    /// Every table is copied. Set explicitly, and cleared when one must be copied again, but not for a refresh.
    pub snapshot_done: bool,
    /// Something that we read outside the stream may reflect commits up to here.
    pub no_checkpoint_before: Lsn,
    pub last_op: OpId,
    pub checkpoint: Option<Position>,
    /// Added to an LSN to give a [`Position`]. It only grows.
    pub clock_offset: u64,
    pub tables_numbered: u32,
    pub activations: Activations,
    /// Some table is being refreshed, so its rows may lack a new column or have a dropped one.
    #[serde(default)]
    pub is_refreshing: bool,
    /// The limit that its rows were copied under. Format 1 did not keep it.
    #[serde(default)]
    pub max_row_bytes: Option<usize>,
    /// It began as a copy of another history.
    #[serde(default)]
    pub is_fork: bool,
    /// Its slot is lost, and it has no other yet.
    #[serde(default)]
    pub needs_slot: bool,
    /// The ids of the buckets that it will know from its first checkpoint on.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub new_definitions: Vec<String>,
}

impl Progress {
    /// Where the stream stands, on the clock that all versions share.
    pub fn position(&self) -> Position {
        Position(self.resume_from_lsn.0.saturating_add(self.clock_offset))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transaction {
    pub commit_lsn: Lsn,
    pub xid: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SavedTable {
    #[serde(flatten)]
    pub state: TableState,
    pub phase: SavedPhase,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TableState {
    /// The table's part of each row key. Unlike an oid, it is never reused.
    pub number: u32,
    pub layout: Layout,
    /// For each column, its place among an entry's held values, and how many places have been given out.
    pub places: Vec<usize>,
    pub places_used: usize,
    /// Rises with each copy. A read begun in an earlier epoch is void.
    pub epoch: u32,
    /// An index entry of an earlier epoch than this only tells what clients were sent.
    pub trusted_epoch: u32,
    /// It is read again while it stays true.
    pub refreshing: bool,
    /// The refresh is for a new file, which may hold values that we never saw.
    pub has_new_file: bool,
    /// Why it is being read, to complete "because ...".
    pub reason: Option<String>,
    pub inherited: Option<Inherited>,
    /// A fork took it from its parent, and has had no reason to read it since.
    pub is_kept: bool,
    pub new_columns: Option<NewColumns>,
    /// The epoch of the first copy. During that one, the index has no earlier entries.
    pub first_epoch: Option<u32>,
    pub rows_copied: u64,
    /// How many [parts](super::unchanged::PARTS) of its keys this copy's sweep has passed.
    pub parts_swept: u16,
    /// Rows that wait for a re-read, and how many of those only to be checked.
    pub incomplete: u64,
    pub unproven: u64,
    /// Rows that are left out for their size, and the key of the latest.
    pub oversized: u64,
    pub oversized_key: String,
}

impl TableState {
    /// Whether checkpoints wait for a re-read. A refresh allows for rows that are unproven.
    pub fn lacks_values(&self) -> bool {
        self.incomplete > if self.refreshing { self.unproven } else { 0 }
    }

    pub fn distrust(&mut self, why: String) {
        self.epoch += 1;
        (self.trusted_epoch, self.reason) = (self.epoch, Some(why));
        (self.refreshing, self.has_new_file, self.inherited, self.is_kept) = (false, false, None, false);
    }
}

/// What a fork still has to do about a table of its parent.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Inherited {
    /// Remove its rows from the definitions that are gone.
    Prune,
    /// Read it, as it feeds a new definition.
    Backfill,
}

/// The catalog has shown columns that the stream may have yet to reach.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct NewColumns {
    pub until: Lsn,
    /// Others came and went in between, perhaps under the same names.
    pub after_dropped: bool,
}

impl NewColumns {
    /// For a table whose highest column number was `highest`, and which a read up to `until` found as `layout`.
    pub fn after(previous: Option<Self>, highest: Option<i16>, layout: &Layout, until: Lsn) -> Option<Self> {
        let Some(highest) = highest.filter(|highest| layout.columns.iter().any(|column| column.attnum > *highest))
        else {
            return previous;
        };
        let mut added = highest + 1..=layout.highest_attnum.unwrap_or(highest);
        let has_gap = added.any(|attnum| layout.streamed.iter().all(|(own, _)| *own != attnum));
        Some(Self { until, after_dropped: has_gap || previous.is_some_and(|previous| previous.after_dropped) })
    }
}

/// As much of a table's [`Phase`](super::table::Phase) as outlasts a connection.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum SavedPhase {
    Stale,
    /// `remaining` holds the tuple ranges still to copy, out of `0..end`, once the table is measured.
    Copying {
        end: u64,
        remaining: Option<Vec<Range<u64>>>,
    },
    Live,
}

/// Format 1 begins with an LSN, which is never zero.
const JSON: u8 = 0;

fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut out = vec![JSON];
    put_bytes(&mut out, &serde_json::to_vec(value).expect("its maps have plain keys"));
    out
}

/// Also returns the bytes that follow.
fn decode<T: DeserializeOwned, Old: DeserializeOwned + Into<T>>(bytes: &[u8]) -> Result<(T, &[u8]), Malformed> {
    let mut reader = Reader(bytes);
    if reader.byte()? != JSON {
        return postcard::take_from_bytes::<Old>(bytes).map(|(old, rest)| (old.into(), rest)).map_err(|_| Malformed);
    }
    Ok((serde_json::from_slice(reader.bytes()?).map_err(|_| Malformed)?, reader.0))
}

impl Delta {
    pub fn encode(&self) -> Vec<u8> {
        encode(self)
    }

    /// Also returns the bytes that follow.
    pub fn decode(bytes: &[u8]) -> Result<(Self, &[u8]), Malformed> {
        decode::<_, format1::Delta>(bytes)
    }
}

/// What a frame's private part says of [`Progress::is_refreshing`].
pub fn is_refreshing(private: &[u8]) -> Result<bool, Malformed> {
    Ok(Delta::decode(private)?.0.progress.is_refreshing)
}

impl Saved {
    pub fn encode(&self) -> Vec<u8> {
        encode(self)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        Ok(decode::<_, format1::Saved>(bytes)?.0)
    }

    /// The state of a history whose slot has just been created.
    pub fn new(consistent_point: Lsn, clock_offset: u64) -> Self {
        let progress = Progress {
            resume_from_lsn: consistent_point,
            no_checkpoint_before: consistent_point,
            clock_offset,
            ..Progress::default()
        };
        Self { progress, tables: BTreeMap::new() }
    }

    pub fn apply(&mut self, delta: Delta) {
        self.progress = delta.progress;
        for (oid, state) in delta.tables {
            match state {
                Some(state) => self.tables.insert(oid, state),
                None => self.tables.remove(&oid),
            };
        }
    }
}
