//! What the core asks of the loop around it, and what comes back.

use std::ops::Range;
use std::sync::{Arc, Weak};

use super::fences::Fences;
use super::marker::Marker;
use super::table::{Table, TableEpoch};
use crate::ids::{ColumnId, RowKey};
use crate::postgres::Snapshot;
use crate::postgres::copy::{Chunk, Reread};

pub enum Effect {
    Emit(Marker),
    /// Move the WAL on by at least this many bytes, so that the op clock catches up with the ops.
    Pad(u64),
    ReadCatalog,
    Read(Weak<TableEpoch>, Read),
    /// A read that no checkpoint waits for, and that must hold up none that one does.
    Refresh(Weak<TableEpoch>, Read),
    /// These deciding columns have existed.
    RememberColumns(Vec<ColumnId>),
    /// Another version has taken over for good.
    Retire,
}

/// A read of one table. Each is tried until it gives a [`Reading`] or its epoch ends.
pub enum Read {
    /// Wait until everything that was streamed so far is visible, then find where the table ends.
    Measure,
    Chunk(ChunkRead),
    /// Wait as for `Measure`, then copy the whole table under one snapshot.
    Whole,
    /// Read the rows with these keys, once these transactions are visible.
    Again {
        keys: Vec<Vec<Option<String>>>,
        xids: Vec<u32>,
    },
}

#[derive(Clone)]
pub struct ChunkRead {
    pub range: Range<u64>,
    /// How much memory it may take, where a whole chunk has [`ChunkRead::SHARES`].
    pub shares: usize,
    /// It is to be cut short if it takes more, instead of being [`Reading::TooWide`].
    pub is_wide: bool,
}

impl ChunkRead {
    /// Small tables take fewer, so that more of them wait for their fences at once.
    pub const SHARES: usize = 4;
}

pub enum Reading {
    Measured {
        end: u64,
    },
    Chunk(Chunk),
    TooWide(Range<u64>),
    WholeBegan(Snapshot),
    WholeRows(Vec<u8>),
    WholeEnded,
    Again(Reread),
    /// The table is no longer as its layout says, or a whole copy broke off.
    Outdated,
}

/// Work on a table that waits for a fence.
pub enum Task {
    Begin,
    Chunk(Chunk),
    Reread(Reread),
    /// Every transaction that the copy saw has now been streamed. The sweep goes on at this key.
    Sweep(Option<RowKey>),
}

pub struct Requests {
    effects: Vec<Effect>,
    /// Before the first checkpoint, a refresh is as urgent as any copy.
    pub has_checkpoint: bool,
    /// Each task with its table's oid and epoch.
    pub fences: Fences<(u32, u32, Task)>,
}

impl Requests {
    pub fn new(connection: u64, has_checkpoint: bool) -> Self {
        Self { effects: Vec::new(), has_checkpoint, fences: Fences::new(connection) }
    }

    pub fn push(&mut self, effect: Effect) {
        self.effects.push(effect);
    }

    pub fn read(&mut self, table: &Table, read: Read) {
        let effect =
            if self.can_wait(table) && !matches!(read, Read::Again { .. }) { Effect::Refresh } else { Effect::Read };
        self.push(effect(Arc::downgrade(&table.epoch), read));
    }

    /// Whether checkpoints flow while the table is copied.
    pub fn can_wait(&self, table: &Table) -> bool {
        self.has_checkpoint && table.state.refreshing
    }

    pub fn after_fence(&mut self, table: &Table, task: Task) {
        let fence = self.fences.add((table.oid(), table.state.epoch, task));
        self.push(Effect::Emit(fence));
    }

    pub fn take(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects)
    }
}
