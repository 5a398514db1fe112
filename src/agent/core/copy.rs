//! Copies tables while the stream runs.
//!
//! Invariant: a copied row is stored only after the stream has passed a fence emitted after the
//! read, and only under a key that the stream has not touched since the copy began. Such a row is
//! therefore right as of the stream's position, whenever it was read.

use std::ops::Range;
use std::sync::Arc;

use super::entry::{Entry, Field, Shelf};
use super::rows::{Origin, Version};
use super::saved::Phase;
use super::table::{Table, Work};
use super::{Core, Effect, Halt, Marker, Read, Reading, Store};
use crate::ids::RowKey;
use crate::postgres::copy::{Chunk, Reread};
use crate::postgres::{Snapshot, copy_text};

/// Work that waits for the stream to pass a fence.
pub struct Due {
    fence: u64,
    oid: u32,
    epoch: u32,
    task: Task,
}

pub enum Task {
    Begin,
    Chunk(Chunk),
    Reread(Reread),
    /// Every transaction that the snapshot of a whole copy saw has now been streamed.
    FinishWhole,
}

/// The keys that the stream may have touched during a copy: a Bloom filter with one hash. It spares
/// a first copy nearly all of its index lookups.
#[derive(Default)]
pub struct Touched(Vec<u64>);

impl Touched {
    const WORDS: usize = 1 << 17;

    pub fn add(&mut self, key: RowKey) {
        self.0.resize(Self::WORDS, 0);
        let (word, bit) = Self::place(key);
        self.0[word] |= bit;
    }

    fn may_hold(&self, key: RowKey) -> bool {
        let (word, bit) = Self::place(key);
        self.0.get(word).is_some_and(|word| word & bit != 0)
    }

    fn place(key: RowKey) -> (usize, u64) {
        ((key.0 >> 6) as usize % Self::WORDS, 1 << (key.0 & 63))
    }
}

impl Core {
    /// Picks up the copies that an earlier connection left unfinished.
    pub(super) fn resume_copies(&mut self) {
        for table in self.tables.values_mut() {
            let Phase::Copying { remaining, .. } = &table.state.phase else { continue };
            match remaining {
                // Its snapshot ended with the connection.
                _ if !table.has_key() => table.new_epoch(Phase::Stale),
                Some(remaining) => {
                    let unread = remaining.iter().cloned().collect();
                    table.work = Work::Chunks { unread, span: self.settings.chunk_span, pristine: false };
                }
                None => self.effects.push(read(table, Read::Measure)),
            }
        }
    }

    pub(super) fn after_fence(&mut self, oid: u32, epoch: u32, task: Task) {
        self.fences_emitted += 1;
        let (connection, number) = (self.settings.identity.connection, self.fences_emitted);
        self.waiting.push_back(Due { fence: number, oid, epoch, task });
        self.effects.push(Effect::Emit(Marker::Fence { connection, number }));
    }

    pub(super) fn receive(
        &mut self,
        oid: u32,
        epoch: u32,
        result: Reading,
        store: &mut impl Store,
    ) -> Result<(), Halt> {
        let Some(table) = self.tables.get_mut(&oid).filter(|table| table.state.epoch == epoch) else {
            return Ok(());
        };
        match result {
            Reading::Outdated => self.distrust(oid, None, "it changed while it was being read"),
            Reading::Measured { end } => {
                let remaining: Vec<_> = Some(0..end).into_iter().filter(|range| !range.is_empty()).collect();
                // `Beginning` shows that this connection has seen every change since the copy began.
                let pristine = matches!(table.work, Work::Beginning) && table.state.first_epoch == Some(epoch);
                let unread = remaining.iter().cloned().collect();
                table.work = Work::Chunks { unread, span: self.settings.chunk_span, pristine };
                table.state.phase = Phase::Copying { end, remaining: Some(remaining) };
                table.dirty = true;
                self.schedule_chunks();
            }
            Reading::Chunk(chunk) => self.after_fence(oid, epoch, Task::Chunk(chunk)),
            Reading::Again(reread) => self.after_fence(oid, epoch, Task::Reread(reread)),
            Reading::WholeBegan(snapshot) => self.begin_whole(oid, snapshot, store)?,
            Reading::WholeRows(text) => {
                self.for_each_row(oid, &text, store, |core, fields, store| {
                    core.count_copied(oid);
                    core.count_row(oid, fields, 1, store).map(drop)
                })?;
            }
            Reading::WholeEnded => self.after_fence(oid, epoch, Task::FinishWhole),
        }
        Ok(())
    }

    /// Does what waited for the fences that the stream has passed.
    pub(super) fn apply_due(&mut self, store: &mut impl Store) -> Result<(), Halt> {
        while let Some(Due { oid, epoch, task, .. }) = self.waiting.pop_front_if(|due| due.fence <= self.fences_passed)
        {
            let Some(table) = self.tables.get_mut(&oid).filter(|table| table.state.epoch == epoch) else { continue };
            self.urgent = true;
            self.progress.no_checkpoint_before = self.progress.no_checkpoint_before.max(self.progress.resume_from_lsn);
            match task {
                Task::Begin => self.effects.push(begin_copy(table)),
                Task::Chunk(chunk) => self.apply_chunk(oid, chunk, store)?,
                Task::Reread(reread) => self.apply_reread(oid, reread, store)?,
                Task::FinishWhole => self.finish_copy(oid, store)?,
            }
        }
        Ok(())
    }

    pub(super) fn schedule_chunks(&mut self) {
        let mut in_flight: usize = self.tables.values().map(|table| table.reads).sum();
        let mut empty = Vec::new();
        for (oid, table) in &mut self.tables {
            while in_flight < self.settings.chunks_in_flight
                && let Work::Chunks { unread, span, .. } = &mut table.work
                && let Some(range) = unread.pop_front()
            {
                let cut = range.end.min(range.start + *span);
                if cut < range.end {
                    unread.push_front(cut..range.end);
                }
                table.reads += 1;
                in_flight += 1;
                self.effects.push(read(table, Read::Chunk(range.start..cut)));
            }
            // With nothing to read, an empty chunk takes the copy to its end by the usual path.
            if table.reads == 0 && matches!(&table.work, Work::Chunks { unread, .. } if unread.is_empty()) {
                table.reads += 1;
                empty.push((*oid, table.state.epoch));
            }
        }
        for (oid, epoch) in empty {
            self.after_fence(oid, epoch, Task::Chunk(Chunk::default()));
        }
    }

    fn apply_chunk(&mut self, oid: u32, chunk: Chunk, store: &mut impl Store) -> Result<(), Halt> {
        self.for_each_row(oid, &chunk.text, store, |core, fields, store| core.copy_row(oid, fields, store))?;

        let Some(table) = self.tables.get_mut(&oid) else { return Ok(()) };
        let (Phase::Copying { remaining: Some(remaining), .. }, Work::Chunks { unread, span, .. }) =
            (&mut table.state.phase, &mut table.work)
        else {
            return Ok(());
        };
        // Wide rows cut a chunk short. Ask for less from then on, and slowly for more again.
        if chunk.unread.is_empty() {
            *span = self.settings.chunk_span.min(*span + *span / 8 + 1);
        } else {
            *span = ((chunk.read.end - chunk.read.start) / 2).max(self.settings.chunk_span.min(Chunk::PAGE));
            unread.push_front(chunk.unread);
        }
        subtract(remaining, &chunk.read);
        table.reads -= 1;
        table.dirty = true;
        if remaining.is_empty() { self.finish_copy(oid, store) } else { Ok(()) }
    }

    fn copy_row(&mut self, oid: u32, fields: &[Field], store: &mut impl Store) -> Result<(), Halt> {
        self.count_copied(oid);
        let Some(table) = self.tables.get_mut(&oid) else { return Ok(()) };
        let key = self.rows.key(table, fields).ok_or(Halt::Unreadable("a copied row"))?;
        self.stored.clear();
        if self.touched.may_hold(key) || !matches!(table.work, Work::Chunks { pristine: true, .. }) {
            store.get(key, &mut self.stored)?;
        }
        if Entry::read(&self.stored)?.epoch != table.state.epoch {
            self.rows.write(table, key, &self.stored, Version::Whole(fields), Origin::Read, store)?;
        }
        Ok(())
    }

    fn count_copied(&mut self, oid: u32) {
        self.counters.snapshot_rows += 1;
        if let Some(table) = self.tables.get_mut(&oid) {
            table.state.rows_copied += 1;
        }
    }

    fn begin_whole(&mut self, oid: u32, snapshot: Snapshot, store: &mut impl Store) -> Result<(), Halt> {
        let Some(table) = self.tables.get_mut(&oid) else { return Ok(()) };
        let Work::AwaitingSnapshot { early, .. } = std::mem::replace(&mut table.work, Work::Whole(snapshot.clone()))
        else {
            return Ok(());
        };
        for change in early.iter().filter(|change| !snapshot.sees(change.xid)) {
            self.count_row(oid, &Field::read_all(&change.fields)?, change.copies, store)?;
            self.cut_if_full(store)?;
        }
        Ok(())
    }

    /// Removes the rows that were neither copied nor touched, and makes soft deletes hard.
    fn finish_copy(&mut self, oid: u32, store: &mut impl Store) -> Result<(), Halt> {
        let Some(table) = self.tables.get(&oid) else { return Ok(()) };
        let epoch = table.state.epoch;
        if table.state.first_epoch != Some(epoch) {
            self.sweep(oid, Shelf::Rows, |entry| entry.epoch != epoch, store)?;
        }
        self.sweep(oid, Shelf::Tombstones, |entry| entry.is_empty(), store)?;
        if let Some(table) = self.tables.get_mut(&oid) {
            table.state.phase = Phase::Live;
            table.work = Work::Idle;
            table.dirty = true;
            tracing::info!(table = %table.state.layout, rows = table.state.rows_copied, "copied");
        }
        Ok(())
    }

    /// Removes the table's rows that `shelf` lists and `doomed` picks, in bounded memory.
    /// A shelf other than that of the rows is left empty.
    pub(super) fn sweep(
        &mut self,
        oid: u32,
        shelf: Shelf,
        doomed: impl Fn(&Entry) -> bool,
        store: &mut impl Store,
    ) -> Result<(), Halt> {
        let Some(table) = self.tables.get(&oid) else { return Ok(()) };
        let mut scan = store.scan(shelf.range(table.state.number));
        while let Some(listed) = store.next(&mut scan, &mut self.stored)? {
            let key = Shelf::Rows.moved(listed);
            if key != listed {
                store.set(listed, None);
                store.get(key, &mut self.stored)?;
            }
            if doomed(&Entry::read(&self.stored)?)
                && let Some(table) = self.tables.get_mut(&oid)
            {
                self.rows.write(table, key, &self.stored, Version::Gone, Origin::Read, store)?;
            }
            self.cut_if_full(store)?;
        }
        Ok(())
    }

    /// Visits the lines of a COPY of the table's layout. Frames may end between them.
    pub(super) fn for_each_row<S: Store>(
        &mut self,
        oid: u32,
        text: &[u8],
        store: &mut S,
        mut visit: impl FnMut(&mut Self, &[Field], &mut S) -> Result<(), Halt>,
    ) -> Result<(), Halt> {
        let width = self.tables.get(&oid).map_or(0, |table| table.state.layout.columns.len());
        let mut splitter = copy_text::Rows::default();
        let mut start = 0;
        for end in memchr::memchr_iter(b'\n', text) {
            let cells = splitter.split(&text[start..end]).map_err(|_| Halt::Unreadable("a copied row"))?;
            let mut fields = Vec::with_capacity(width);
            fields.extend(cells.take(width).map(Field::from));
            if fields.len() != width {
                return Err(Halt::Unreadable("a copied row"));
            }
            visit(self, &fields, store)?;
            self.cut_if_full(store)?;
            start = end + 1;
        }
        Ok(())
    }
}

/// From here on, the stream's changes to the table count.
fn begin_copy(table: &mut Table) -> Effect {
    table.state.phase = Phase::Copying { end: 0, remaining: None };
    table.state.first_epoch.get_or_insert(table.state.epoch);
    table.state.rows_copied = 0;
    table.dirty = true;
    if table.has_key() {
        return read(table, Read::Measure);
    }
    table.work = Work::AwaitingSnapshot { early: Vec::new(), bytes: 0 };
    read(table, Read::Whole)
}

pub(super) fn read(table: &Table, read: Read) -> Effect {
    Effect::Read(Arc::downgrade(&table.lease), read)
}

fn subtract(ranges: &mut Vec<Range<u64>>, done: &Range<u64>) {
    let parts = |range: &Range<u64>| [range.start..range.end.min(done.start), range.start.max(done.end)..range.end];
    *ranges = ranges.iter().flat_map(parts).filter(|part| !part.is_empty()).collect();
}
