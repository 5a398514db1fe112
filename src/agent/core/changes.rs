//! Applies streamed row changes.
//!
//! Invariant: a row change is in a frame together with the count that includes it, so a replay of
//! a half-stored transaction applies nothing twice. A TRUNCATE may span frames, and is safe to repeat.

use super::entry::{Entry, Field, Shelf};
use super::rows::{Origin, Version};
use super::saved::Phase;
use super::table::{EarlyChange, Work};
use super::{Core, Halt, Store};
use crate::postgres::pgoutput::{self, Cell, Message, Old, Tuple};

/// The most memory for changes that wait for the snapshot of a table with no key.
const MAX_EARLY_BYTES: usize = 16 << 20;

type Fields<'a> = Vec<Field<'a>>;

impl Core {
    pub(super) fn change(&mut self, data: &[u8], store: &mut impl Store) -> Result<(), Halt> {
        let message = pgoutput::decode(data).map_err(|_| Halt::Unreadable("a change"))?;
        let open = self.open.as_mut().ok_or(Halt::Unreadable("a change outside a transaction"))?;
        let xid = open.transaction.xid;
        let first_change = self.progress.partial.is_some_and(|(_, applied)| applied == 0);
        match message {
            Message::Other => return Ok(()),
            Message::Relation(relation) => {
                self.note_relation(relation, xid);
                return Ok(());
            }
            _ if open.replayed => return Ok(()),
            _ if open.skip > 0 => {
                open.skip -= 1;
                return Ok(());
            }
            Message::Insert { oid, new } => {
                self.counters.inserts += 1;
                self.row_change(oid, xid, Change::Insert(new), store)?;
            }
            Message::Update { oid, old, new } => {
                self.counters.updates += 1;
                self.row_change(oid, xid, Change::Update(old, new), store)?;
            }
            Message::Delete { oid, old } => {
                self.counters.deletes += 1;
                self.row_change(oid, xid, Change::Delete(old), store)?;
            }
            Message::Truncate { oids } => {
                self.counters.truncates += 1;
                oids.into_iter().try_for_each(|oid| self.truncate(oid, xid, store))?;
            }
        }
        self.counters.transactions += u64::from(first_change);
        if let Some((_, applied)) = &mut self.progress.partial {
            *applied += 1;
        }
        Ok(())
    }

    fn row_change(&mut self, oid: u32, xid: u32, change: Change, store: &mut impl Store) -> Result<(), Halt> {
        let Some(table) = self.tables.get_mut(&oid).filter(|table| table.state.phase != Phase::Stale) else {
            return Ok(());
        };
        if table.positions.is_none() {
            let relation = self.schema.relation(oid).ok_or(Halt::Unreadable("a change to an undescribed table"))?;
            table.positions = table.match_relation(relation, &self.settings.rules);
        }
        let Some(positions) = &table.positions else {
            self.distrust(oid, Some(xid), "its columns, key or name changed");
            return Ok(());
        };

        let width = table.state.layout.columns.len();
        let (old, new) = match change {
            Change::Insert(new) => (None, Some(new)),
            Change::Update(old, new) => (old, Some(new)),
            Change::Delete(old) => (Some(old), None),
        };
        let old = old.map(|old| match old {
            Old::Full(tuple) => fields(tuple, positions, width),
            // Outside the key, a null means "not sent".
            Old::Key(tuple) => {
                let sent = fields(tuple, positions, width).into_iter();
                sent.map(|field| if field == Field::Null { Field::Missing } else { field }).collect()
            }
        });
        let mut new = new.map(|tuple| fields(tuple, positions, width));
        if let (Some(old), Some(new)) = (&old, &mut new) {
            fill(new, old);
        }

        let is_update = matches!(change, Change::Update(..));
        let understood = if table.has_key() {
            self.keyed_change(oid, xid, is_update, old, new, store)?
        } else {
            (old.is_some() || !is_update)
                && old.map_or(Ok(true), |old| self.keyless_change(oid, xid, &old, -1, store))?
                && new.map_or(Ok(true), |new| self.keyless_change(oid, xid, &new, 1, store))?
        };
        if !understood {
            self.distrust(oid, Some(xid), "a change did not fit the rows that we hold");
        }
        Ok(())
    }

    /// Returns false if the change does not identify its row.
    fn keyed_change(
        &mut self,
        oid: u32,
        xid: u32,
        is_update: bool,
        old: Option<Fields>,
        new: Option<Fields>,
        store: &mut impl Store,
    ) -> Result<bool, Halt> {
        let Some(table) = self.tables.get_mut(&oid) else { return Ok(true) };
        let key_of = |fields: &Option<Fields>| fields.as_ref().map(|fields| self.rows.key(table, fields));
        let (old_key, new_key) = match (key_of(&old), key_of(&new)) {
            (Some(None), _) | (_, Some(None)) => return Ok(false),
            (old, new) => (old.flatten(), new.flatten()),
        };
        // An update that leaves the key alone has no old tuple.
        let old_key = old_key.or(new_key.filter(|_| is_update));
        if table.state.phase != Phase::Live {
            old_key.into_iter().chain(new_key).for_each(|key| self.touched.add(key));
        }

        self.stored.clear();
        if let Some(old_key) = old_key {
            store.get(old_key, &mut self.stored)?;
            if new_key != Some(old_key) {
                self.rows.write(table, old_key, &self.stored, Version::Gone, Origin::Stream, store)?;
            }
        }
        let (Some(key), Some(mut new)) = (new_key, new) else { return Ok(true) };

        // An entry of this epoch is the version just before this change. An older one may not be.
        let before = Some(Entry::read(&self.stored)?).filter(|entry| entry.epoch == table.state.epoch);
        let before = before.unwrap_or_default();
        if new.contains(&Field::Missing) {
            fill(&mut new, &Field::read_all(before.held)?);
        }
        let moved = old_key != Some(key);
        let version = if new.contains(&Field::Missing) {
            self.settled = false;
            // Keeping the first transaction lets a re-read succeed however often the row is updated.
            Version::Incomplete { fields: &new, xid: before.incomplete.filter(|_| !moved).unwrap_or(xid) }
        } else {
            Version::Whole(&new)
        };
        let mut replaced = Vec::new();
        if moved {
            store.get(key, &mut replaced)?;
        }
        let stored = if moved { &replaced } else { &self.stored };
        self.rows.write(table, key, stored, version, Origin::Stream, store)?;
        Ok(true)
    }

    /// Counts cannot be applied twice, so a change counts only if the table's copy did not see it.
    fn keyless_change(
        &mut self,
        oid: u32,
        xid: u32,
        fields: &[Field],
        copies: i64,
        store: &mut impl Store,
    ) -> Result<bool, Halt> {
        let Some(table) = self.tables.get_mut(&oid) else { return Ok(true) };
        match &mut table.work {
            Work::Whole(snapshot) if snapshot.sees(xid) => Ok(true),
            Work::AwaitingSnapshot { early, bytes } => {
                let mut change = EarlyChange { xid, copies, fields: Vec::new() };
                fields.iter().for_each(|field| field.write(&mut change.fields));
                *bytes += change.fields.len() + size_of::<EarlyChange>();
                early.push(change);
                Ok(*bytes <= MAX_EARLY_BYTES)
            }
            _ => self.count_row(oid, fields, copies, store),
        }
    }

    /// Adds to the number of equal rows in a table with no key. Returns false if that cannot be right.
    pub(super) fn count_row(
        &mut self,
        oid: u32,
        fields: &[Field],
        copies: i64,
        store: &mut impl Store,
    ) -> Result<bool, Halt> {
        let Some(table) = self.tables.get_mut(&oid) else { return Ok(true) };
        let Some(key) = self.rows.key(table, fields) else { return Ok(false) };
        store.get(key, &mut self.stored)?;
        let before = Entry::read(&self.stored)?;
        let copies = copies + if before.epoch == table.state.epoch { before.copies } else { 0 };
        self.rows.write(table, key, &self.stored, Version::Counted { fields, copies }, Origin::Read, store)?;
        Ok(copies >= 0 || table.state.phase != Phase::Live)
    }

    /// After a TRUNCATE the table is known exactly, so it also ends a copy.
    fn truncate(&mut self, oid: u32, xid: u32, store: &mut impl Store) -> Result<(), Halt> {
        let Some(table) = self.tables.get(&oid).filter(|table| table.state.phase != Phase::Stale) else {
            return Ok(());
        };
        match &table.work {
            Work::Whole(snapshot) if snapshot.sees(xid) => {}
            _ => {
                self.sweep(oid, Shelf::Rows, |_| true, store)?;
                self.sweep(oid, Shelf::Tombstones, |_| true, store)?;
                if let Some(table) = self.tables.get_mut(&oid) {
                    table.new_epoch(Phase::Live);
                }
            }
        }
        Ok(())
    }
}

#[derive(Clone, Copy)]
enum Change<'a> {
    Insert(Tuple<'a>),
    Update(Option<Old<'a>>, Tuple<'a>),
    Delete(Old<'a>),
}

/// The tuple's cells in the layout's order.
fn fields<'a>(tuple: Tuple<'a>, positions: &[Option<usize>], width: usize) -> Fields<'a> {
    let mut fields = vec![Field::Missing; width];
    for (cell, position) in tuple.cells().zip(positions) {
        if let Some(at) = *position {
            fields[at] = match cell {
                Cell::Null => Field::Null,
                Cell::Unchanged => Field::Missing,
                Cell::Text(text) => Field::Text(text),
            };
        }
    }
    fields
}

/// Gives each missing field its value from `known`, a version of the row in which it is the same.
pub(super) fn fill<'a>(fields: &mut [Field<'a>], known: &[Field<'a>]) {
    for (field, known) in fields.iter_mut().zip(known) {
        if let (Field::Missing, Some(text)) = (*field, known.text()) {
            *field = Field::Toasted(text);
        }
    }
}
