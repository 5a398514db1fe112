//! The frame that is being filled: the rows that go into it, and the progress that accounts for them.
//!
//! Invariant: a frame may end between any two rows. It then carries the state of every table that
//! it has changed, so that a crash finds ops, index and progress in step.

use std::collections::BTreeMap;

use super::entry::{Entry, Field, KeyKind};
use super::rows::{Origin, RowState, Rows};
use super::saved::{Delta, Progress, SavedTable};
use super::store::{Halt, Store};
use super::table::Table;
use super::unchanged;
use crate::codec::Malformed;
use crate::ids::{Lsn, RowKey};
use crate::postgres::copy_binary::{self, Wire};
use crate::postgres::copy_text;
use crate::telemetry::status::Counters;

pub struct Frame {
    pub progress: Progress,
    /// The progress in the last frame.
    logged: Progress,
    /// The tables that have changed since; `None` for one that is gone.
    changed: BTreeMap<u32, Option<SavedTable>>,
    /// It holds something that someone is waiting for.
    pub urgent: bool,
    pub rows: Rows,
    /// The index entry that was loaded last, which the next write replaces. Empty if there is none.
    pub stored: Vec<u8>,
    /// Since the last report.
    pub counters: Counters,
    /// Since the last report too, though a frame may have been cut meanwhile.
    pub has_changed_tables: bool,
}

impl Frame {
    pub fn new(progress: Progress, rows: Rows) -> Self {
        let (logged, counters) = (progress.clone(), Counters::default());
        Self {
            progress,
            logged,
            changed: BTreeMap::new(),
            urgent: false,
            rows,
            stored: Vec::new(),
            counters,
            has_changed_tables: false,
        }
    }

    pub fn is_empty(&self) -> bool {
        !self.urgent && self.progress == self.logged && self.changed.is_empty()
    }

    pub fn ends_first_copy(&self) -> bool {
        self.progress.snapshot_done && !self.logged.snapshot_done && self.progress.checkpoint.is_none()
    }

    pub fn note(&mut self, table: &mut Table) {
        if std::mem::take(&mut table.dirty) {
            self.changed.insert(table.oid(), Some(table.saved()));
            self.has_changed_tables = true;
        }
    }

    pub fn note_removed(&mut self, oid: u32) {
        self.changed.insert(oid, None);
        self.has_changed_tables = true;
    }

    /// Something that we read outside the stream may reflect commits up to `lsn`.
    pub fn hold_checkpoints_until(&mut self, lsn: Lsn) {
        self.progress.no_checkpoint_before = self.progress.no_checkpoint_before.max(lsn);
    }

    pub fn cut(&mut self, store: &mut impl Store) -> Result<(), Halt> {
        assert!(self.progress.last_op >= self.logged.last_op, "op ids ran backwards");
        assert!(self.progress.resume_from_lsn >= self.logged.resume_from_lsn, "the stream ran backwards");
        (self.logged, self.urgent) = (self.progress.clone(), false);
        let tables = std::mem::take(&mut self.changed).into_iter().collect();
        Ok(store.cut(Delta { progress: self.progress.clone(), tables })?)
    }

    /// For a long piece of work on `table`.
    pub fn cut_if_full(&mut self, table: &mut Table, store: &mut impl Store) -> Result<(), Halt> {
        if store.is_full() {
            self.note(table);
            self.cut(store)?;
        }
        Ok(())
    }

    pub fn load(&mut self, key: RowKey, store: &impl Store) -> Result<Entry<'_>, Halt> {
        store.get(key, &mut self.stored)?;
        Ok(Entry::read(&self.stored)?)
    }

    /// Replaces the entry that was loaded last, which is that of `key`.
    pub fn write(
        &mut self,
        table: &mut Table,
        key: RowKey,
        state: RowState,
        origin: Origin,
        store: &mut impl Store,
    ) -> Result<(), Halt> {
        self.rows.prepare(table, state);
        Ok(self.rows.commit(table, (key, &self.stored), state, origin, &mut self.progress.last_op, store)?)
    }

    /// Removes the entry that was loaded last from the definitions that its table no longer feeds.
    pub fn prune(&mut self, table: &Table, key: RowKey, store: &mut impl Store) -> Result<(), Halt> {
        Ok(self.rows.prune(table, (key, &self.stored), &mut self.progress.last_op, store)?)
    }

    /// Removes the table's rows that `kind` lists and `doomed` picks, in bounded memory.
    /// A list other than that of the rows is left empty.
    pub fn sweep(
        &mut self,
        table: &mut Table,
        kind: KeyKind,
        doomed: impl Fn(&Entry) -> bool,
        store: &mut impl Store,
    ) -> Result<(), Halt> {
        let mut scan = store.scan(kind.range(table.state.number));
        while let Some(listed) = store.next(&mut scan, &mut self.stored)? {
            let key = KeyKind::Row.of(listed);
            if key != listed {
                store.set(listed, None);
                store.get(key, &mut self.stored)?;
            }
            if doomed(&Entry::read(&self.stored)?) {
                self.write(table, key, RowState::Gone, Origin::Read, store)?;
            }
            self.cut_if_full(table, store)?;
        }
        Ok(())
    }

    pub fn remove_all_rows(&mut self, table: &mut Table, store: &mut impl Store) -> Result<(), Halt> {
        self.sweep(table, KeyKind::Row, |_| true, store)?;
        self.sweep(table, KeyKind::Tombstone, |_| true, store)?;
        unchanged::forget(0..unchanged::PARTS, table, self, store)
    }

    /// Visits the rows of a COPY of the table's layout, which is binary if there are `wires`.
    pub fn for_each_row<S: Store>(
        &mut self,
        table: &mut Table,
        (text, wires): (&[u8], Option<&[Wire]>),
        store: &mut S,
        mut visit: impl FnMut(&mut Self, &mut Table, &[Field], &mut S) -> Result<(), Halt>,
    ) -> Result<(), Halt> {
        let width = table.state.layout.columns.len();
        let unreadable = |_: Malformed| Halt::Unreadable("a copied row");
        let mut take = |fields: &[Field]| {
            if fields.len() != width {
                return Err(unreadable(Malformed));
            }
            visit(self, table, fields, store)?;
            self.cut_if_full(table, store)
        };
        if let Some(wires) = wires {
            let mut rows = copy_binary::Rows::new(wires, text).map_err(unreadable)?;
            while let Some(fields) = rows.next().map_err(unreadable)? {
                take(&fields)?;
            }
        } else {
            let mut splitter = copy_text::Rows::default();
            let mut lines = simdutf8::basic::from_utf8(text).map_err(|_| unreadable(Malformed))?;
            while !lines.is_empty() {
                let cells = splitter.take_line(&mut lines).map_err(unreadable)?;
                take(&Vec::from_iter(cells.take(width).map(Field::from)))?;
            }
        }
        Ok(())
    }
}
