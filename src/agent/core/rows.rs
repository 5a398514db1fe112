//! Turns a new version of a source row into ops and an index entry.
//!
//! Invariant: a row's entry lists exactly its live PUTs. Every op is the difference between that
//! list and the new one, so writing the same version twice emits nothing, and an op always knows
//! which PUT it supersedes.

use std::hash::Hasher;

use siphasher::sip128::{Hasher128, SipHasher13};

use super::digests::Digests;
use super::entry::{Entry, Field, KeyKind, Output};
use super::ops::Ops;
use super::produced::Produced;
use super::store::Store;
use super::table::Table;
use crate::bloom::Filter;
use crate::codec::{Malformed, Reader};
use crate::ids::{OpId, RowKey};
use crate::postgres::values;
use crate::rules::Scratch;
use crate::value::{Value, ValueOptions};

/// A value no longer than a TOAST pointer stays in line.
const TOASTABLE_VALUE_BYTES: usize = 18;

/// Their filter takes 1 MiB. More only cost lookups.
const TOUCHED_KEYS: usize = 750_000;

/// What a source row has become.
#[derive(Clone, Copy)]
pub enum RowState<'a> {
    Gone,
    Whole(&'a [Field<'a>]),
    /// Some fields are missing. What clients hold stays as it is until a re-read brings them.
    Incomplete {
        fields: &'a [Field<'a>],
        xid: u32,
    },
    /// `fields` is `streamed` with values from before the table had its new file. A re-read checks them.
    Unproven {
        fields: &'a [Field<'a>],
        streamed: &'a [Field<'a>],
        xid: u32,
    },
    /// A row of a table with no key, and how many of it there are.
    Counted {
        fields: &'a [Field<'a>],
        copies: i64,
    },
}

/// Where a version comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Stream,
    /// A chunk of a copy.
    Chunk,
    /// Any other part of a copy.
    Read,
    /// A read has filled in a streamed version, which is no newer for that: a refresh must still replace it.
    Reread,
}

pub struct Rows {
    pub ops: Ops,
    pub evaluation_errors: u64,
    pub oversized_rows: u64,
    /// The rows of this chunk whose entries were left in their earlier epoch, for [`super::unchanged`].
    pub unchanged: Vec<RowKey>,
    /// The keys that the stream has written during a copy. It spares a first copy nearly all lookups.
    touched: Option<Filter>,
    hasher: SipHasher13,
    options: ValueOptions,
    scratch: Scratch,
    produced: Produced,
    outputs: Vec<u8>,
    held: Vec<u8>,
    entry: Vec<u8>,
}

impl Rows {
    pub fn new(secret: &[u8; 16], options: ValueOptions, max_row_bytes: usize, in_lineage: bool) -> Self {
        let hasher = SipHasher13::new_with_key(secret);
        Self {
            ops: Ops { floor: OpId(0), in_lineage },
            unchanged: Vec::new(),
            touched: None,
            evaluation_errors: 0,
            oversized_rows: 0,
            hasher,
            options,
            scratch: Scratch::default(),
            produced: Produced::new(max_row_bytes, hasher.finish(), in_lineage),
            outputs: Vec::new(),
            held: Vec::new(),
            entry: Vec::new(),
        }
    }

    /// `None` if a field of the row's identity is missing. With no key, every field is part of it.
    pub fn key(&self, table: &Table, fields: &[Field]) -> Option<RowKey> {
        let mut hasher = self.hasher;
        if self.ops.in_lineage {
            hasher.write(&table.name_hash.to_le_bytes());
        }
        let mut add = |field: &Field| {
            let text = field.text();
            hasher.write(&text.map_or(u64::MAX, |text| text.len() as u64).to_le_bytes());
            hasher.write(text.unwrap_or_default().as_bytes());
            (*field != Field::Missing).then_some(())
        };
        match table.state.layout.key.as_slice() {
            [] => fields.iter().try_for_each(add)?,
            key => key.iter().try_for_each(|&column| add(fields.get(column)?))?,
        }
        Some(KeyKind::Row.key(table.state.number, hasher.finish128().as_u128()))
    }

    /// Whether the stream may have written the key, in this connection, while its table was being copied.
    pub fn may_be_touched(&self, key: RowKey) -> bool {
        self.touched.as_ref().is_some_and(|touched| touched.may_hold(key.0 as u64))
    }

    /// Applies the rules to a row, for [`Self::commit`].
    pub fn prepare(&mut self, table: &mut Table, state: RowState) {
        self.produced.clear();
        self.held.clear();
        match state {
            RowState::Whole(fields) => {
                self.evaluate(table, fields);
                self.hold_toastable(table, fields);
            }
            RowState::Incomplete { fields, .. } => table.write_held(fields.iter().copied(), &mut self.held),
            RowState::Unproven { fields, streamed, .. } => {
                self.evaluate(table, fields);
                table.write_held(streamed.iter().copied(), &mut self.held);
            }
            RowState::Counted { fields, copies: 1.. } => self.evaluate(table, fields),
            RowState::Counted { .. } | RowState::Gone => {}
        }
    }

    /// Notes the prepared row as unchanged, if its digest shows that.
    pub fn recognise(&mut self, key: RowKey, digests: &Digests) -> bool {
        let is_unchanged = self.held.is_empty()
            && self.produced.oversized.is_empty()
            && digests.holds(key, self.produced.sorted().map(|(target, _, content_hash)| (target, content_hash)));
        self.unchanged.extend(is_unchanged.then_some(key));
        is_unchanged
    }

    /// Replaces the entry `stored` (empty if there is none) by that of `state`, which was prepared last.
    pub fn commit(
        &mut self,
        table: &mut Table,
        (key, stored): (RowKey, &[u8]),
        state: RowState,
        origin: Origin,
        last_op: &mut OpId,
        store: &mut impl Store,
    ) -> Result<(), Malformed> {
        let old = Entry::read(stored)?;
        let epoch = if origin == Origin::Reread { old.epoch } else { table.state.epoch };
        let mut new = Entry { epoch, ..Entry::default() };
        self.outputs.clear();
        match state {
            RowState::Counted { copies, .. } => new.copies = copies,
            RowState::Unproven { xid, .. } => (new.incomplete, new.unproven) = (Some(xid), true),
            _ => {}
        }
        if let RowState::Incomplete { xid, .. } = state {
            new.incomplete = Some(xid);
            self.outputs.extend_from_slice(old.outputs);
        } else {
            self.emit_difference(key, old.outputs, last_op, store)?;
        }
        let oversized = !self.produced.oversized.is_empty();
        let new = Entry { oversized, outputs: &self.outputs, held: &self.held, ..new };

        if origin == Origin::Chunk && new.is_plain() && old == (Entry { epoch: old.epoch, ..new }) {
            self.unchanged.push(key);
            return Ok(());
        }
        if new.incomplete.is_some() != old.incomplete.is_some() {
            store.set(KeyKind::Incomplete.of(key), new.incomplete.map(|_| &[][..]));
            table.count(|state| &mut state.incomplete, new.incomplete.is_some());
        }
        if new.unproven != old.unproven {
            table.count(|state| &mut state.unproven, new.unproven);
        }
        if new.oversized != old.oversized {
            table.count(|state| &mut state.oversized, new.oversized);
        }

        // A chunk that was read before this change must find that the stream has been here.
        let overtakes_copy = origin == Origin::Stream && table.is_copying();
        if overtakes_copy {
            self.touched.get_or_insert_with(|| Filter::with_room_for(TOUCHED_KEYS)).add(key.0 as u64);
        }
        let tombstone = new.is_empty() && overtakes_copy;
        self.entry.clear();
        if tombstone || !new.is_empty() {
            new.write(&mut self.entry);
        }
        if self.entry != stored {
            store.set(key, Some(self.entry.as_slice()).filter(|entry| !entry.is_empty()));
            if tombstone {
                store.set(KeyKind::Tombstone.of(key), Some(&[]));
            }
        }
        Ok(())
    }

    /// Writes a PUT again under a new op id, unless the row has changed since.
    pub fn renew(
        &mut self,
        (key, stored): (RowKey, &[u8]),
        op: OpId,
        data: &[u8],
        last_op: &mut OpId,
        store: &mut impl Store,
    ) -> Result<(), Malformed> {
        let old = Entry::read(stored)?;
        let mut reader = Reader(old.outputs);
        self.outputs.clear();
        while let Some(mut output) = Output::read_next(&mut reader)? {
            if output.op == op {
                output.op = self.ops.put(last_op, key, &output, data, Some(&output), store);
            }
            output.write(&mut self.outputs);
        }
        self.replace_outputs(key, old, store);
        Ok(())
    }

    /// Takes the row out of the buckets and lookups that its table no longer feeds.
    pub fn prune(
        &mut self,
        table: &Table,
        (key, stored): (RowKey, &[u8]),
        last_op: &mut OpId,
        store: &mut impl Store,
    ) -> Result<(), Malformed> {
        let old = Entry::read(stored)?;
        let mut reader = Reader(old.outputs);
        self.outputs.clear();
        while let Some(output) = Output::read_next(&mut reader)? {
            if table.plan.ids().any(|id| output.target.bucket.starts_with(id)) {
                output.write(&mut self.outputs);
            } else {
                self.ops.remove(last_op, key, &output, store);
            }
        }
        self.replace_outputs(key, old, store);
        Ok(())
    }

    fn replace_outputs(&mut self, key: RowKey, old: Entry, store: &mut impl Store) {
        if self.outputs != old.outputs {
            let new = Entry { outputs: &self.outputs, ..old };
            self.entry.clear();
            new.write(&mut self.entry);
            store.set(key, (!new.is_empty()).then_some(&self.entry));
        }
    }

    fn evaluate(&mut self, table: &mut Table, fields: &[Field]) {
        let columns = table.state.layout.columns.iter().zip(table.plan.used_columns());
        let mut row = Vec::with_capacity(fields.len());
        for (field, (column, used)) in fields.iter().zip(columns) {
            match field.text() {
                Some(text) if *used => values::push(&mut row, &column.kind, text, self.options),
                _ => row.push(Value::Null),
            }
        }
        table.plan.evaluate(&row, &mut self.scratch, &mut self.produced);
        if let Some((id, error)) = self.produced.error.take() {
            self.evaluation_errors += 1;
            let (key, streams) = (table.describe_key(fields), table.plan.describe_streams([&id]));
            table.evaluation_error = Some(format!("{error}; most recently the one with {key}, in {streams}"));
        }
        if !self.produced.oversized.is_empty() {
            self.oversized_rows += 1;
            let (key, streams) = (table.describe_key(fields), table.plan.describe_streams(&self.produced.oversized));
            table.state.oversized_key = format!("{key}, in {streams}");
            table.dirty = true;
        }
    }

    fn hold_toastable(&mut self, table: &Table, fields: &[Field]) {
        let length = |field: &Field| field.text().map_or(0, str::len);
        let large = fields.iter().map(length).sum::<usize>() >= table.toastable_row_bytes;
        let worth_holding = |field: &Field| {
            (matches!(field, Field::Toasted(_)) || (large && length(field) > TOASTABLE_VALUE_BYTES))
                && length(field) <= self.produced.max_row_bytes
        };
        if fields.iter().any(worth_holding) {
            let held = fields.iter().map(|field| if worth_holding(field) { *field } else { Field::Missing });
            table.write_held(held, &mut self.held);
        }
    }

    /// Walks the old outputs and the new ones, which are in the same order.
    fn emit_difference(
        &mut self,
        key: RowKey,
        old: &[u8],
        last_op: &mut OpId,
        store: &mut impl Store,
    ) -> Result<(), Malformed> {
        let mut reader = Reader(old);
        let mut old = Output::read_next(&mut reader)?;
        for (target, data, content_hash) in self.produced.sorted() {
            while let Some(gone) = old.filter(|old| old.target < target) {
                self.ops.remove(last_op, key, &gone, store);
                old = Output::read_next(&mut reader)?;
            }
            let previous = old.filter(|old| old.target == target);
            if previous.is_some() {
                old = Output::read_next(&mut reader)?;
            }
            let mut output = Output { target, op: OpId(0), content_hash };
            output.op = match previous {
                Some(previous) if previous.content_hash == content_hash => previous.op,
                _ => self.ops.put(last_op, key, &output, data, previous.as_ref(), store),
            };
            output.write(&mut self.outputs);
        }
        while let Some(gone) = old {
            self.ops.remove(last_op, key, &gone, store);
            old = Output::read_next(&mut reader)?;
        }
        Ok(())
    }
}
