//! The op log: one folder per history, the same on agents and servers.
//!
//! Invariant: a [`View`] shows only what is on disk, and shows the same for as long as it is held.
//!
//! The [`Writer`] appends frames (`write`) and keeps their ops in a memtable. A full memtable is sealed
//! into a segment, which is later merged with its neighbours (`compact`). The manifest names the
//! segments (`format`). Each memtable or segment holds one range of op ids and, beside the ops of a
//! bucket, its *kills*: the ids of the PUTs that those ops supersede. A reader merges the kills to skip
//! dead ops (`read`), so what it sends does not depend on how far compaction has got. Servers keep
//! copies (`ship`). `docs/storage.md` gives the formats.

mod compact;
mod error;
mod files;
mod format;
mod header;
mod inspect;
mod pinned;
mod read;
mod shared;
mod ship;
mod superseded;
#[cfg(test)]
pub mod tests;
mod write;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::error::LogError;
pub use self::files::disk::NEWEST_FORMAT;
pub use self::files::faults::Faults;
pub use self::format::batch::Batch;
pub use self::format::op::{NewOp, Op, OpKind};
pub use self::header::{Additions, Header, Lineage, RulesError};
pub use self::inspect::{Inspector, Record};
pub use self::read::view::{Approach, Cursor, View};
pub use self::shared::{Commit, ListenGuard, Log, Touched};
pub use self::ship::replica::Replica;
pub use self::ship::shipper::Shipper;
pub use self::ship::snapshot::Snapshot;
#[cfg(any(test, fuzzing))]
pub use self::ship::wire::fuzz;
pub use self::ship::wire::{Event, Message, Resume};
pub use self::write::writer::Writer;
use crate::codec::Malformed;
use crate::ids::{OpId, Position};

/// Buckets that clients download, or lookups that only servers read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Space {
    Data,
    Lookup,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BucketRef<'a> {
    pub space: Space,
    pub name: &'a str,
}

impl<'a> BucketRef<'a> {
    pub fn data(name: &'a str) -> Self {
        Self { space: Space::Data, name }
    }

    pub fn lookup(name: &'a str) -> Self {
        Self { space: Space::Lookup, name }
    }

    /// The same in every process and release: segments are sorted by it.
    pub fn hash(&self) -> u64 {
        xxhash_rust::xxh3::xxh3_64_with_seed(self.name.as_bytes(), self.space as u64)
    }

    /// The stored form: one character for the space, then the name.
    fn write_key(&self, key: &mut String) {
        key.clear();
        key.push(match self.space {
            Space::Data => 'd',
            Space::Lookup => 'l',
        });
        key.push_str(self.name);
    }

    fn key(&self) -> String {
        let mut key = String::with_capacity(self.name.len() + 1);
        self.write_key(&mut key);
        key
    }

    fn from_key(key: &'a str) -> Result<Self, Malformed> {
        match key.split_at_checked(1) {
            Some(("d", name)) => Ok(Self::data(name)),
            Some(("l", name)) => Ok(Self::lookup(name)),
            _ => Err(Malformed),
        }
    }
}

/// The lookup whose values are the positions from which the history has known a definition, the
/// latest of which counts. No id starts with `~`.
pub fn known_from_key(definition: &str) -> String {
    format!("~{definition}")
}

impl BucketRef<'_> {
    /// Whether it is a [`known_from_key`], which no rule gives and no client sees.
    pub fn is_bookkeeping(&self) -> bool {
        self.space == Space::Lookup && self.name.starts_with('~')
    }
}

/// Counts a log's frames from 1, for the life of the history.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FrameSeq(pub u64);

/// How far a log has got. No part of it ever goes down, so of two marks of one log the later is the greater.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Mark {
    pub last_op: OpId,
    pub checkpoint: Option<Position>,
    pub activation: Option<Position>,
}

impl Mark {
    /// Whether a log at this mark holds all that one at `other` does.
    pub fn covers(&self, other: &Mark) -> bool {
        self.last_op >= other.last_op && self.checkpoint >= other.checkpoint && self.activation >= other.activation
    }

    /// Ops at or below this lie within the checkpoint.
    fn horizon(&self) -> OpId {
        self.checkpoint.map_or(OpId(0), Position::last_op)
    }
}

#[derive(Clone, Debug)]
pub struct Options {
    /// Memory for unsealed ops. One full memtable may wait for the sealer beside the open one.
    pub memtable_bytes: usize,
    pub frame_file_bytes: u64,
    /// The size of a segment's blocks before compression.
    pub block_bytes: usize,
    /// After this long without an op, the log is sealed and compacted.
    pub quiet_after: Duration,
    /// A busy log leaves up to this many segments unmerged.
    pub max_segments: usize,
    /// A bucket with fewer dead ops than this is never crowded.
    pub crowded_ops: u64,
    /// Without background threads, `append` seals and merges, so that a seeded run repeats exactly.
    pub background: bool,
    pub faults: Faults,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            memtable_bytes: 20 << 20,
            frame_file_bytes: 8 << 20,
            block_bytes: 64 << 10,
            quiet_after: Duration::from_secs(10),
            max_segments: 32,
            crowded_ops: 64,
            background: true,
            faults: Faults::from_env(),
        }
    }
}

#[cfg(test)]
impl Options {
    /// A few dozen ops reach every path. No threads, and fsyncs are only pretended.
    pub fn tiny() -> Self {
        Self {
            memtable_bytes: 4096,
            frame_file_bytes: 2048,
            block_bytes: 256,
            max_segments: 4,
            crowded_ops: 8,
            background: false,
            faults: Faults::pretending_to_sync(),
            ..Self::default()
        }
    }
}
