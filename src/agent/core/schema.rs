//! Keeps the set of tables, and their layouts, in step with the catalog.
//!
//! Invariant: from the moment we have any sign that a table's rows may have changed unseen, there is
//! no checkpoint until it has been copied again. Most schema changes stream nothing, so the signs are
//! the catalog poll and the Relation message that comes with the next write.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;

use super::columns::DecidingColumns;
use super::frame::Frame;
use super::migration::{self, Cost};
use super::relation::{self, Likeness};
use super::requests::{Effect, Requests};
use super::saved::{Inherited, NewColumns, SavedPhase, SavedTable, TableState};
use super::store::{Halt, Store};
use super::table::Table;
use super::tables::Tables;
use super::{copy, sweep, table_problems};
use crate::ids::{ColumnId, Lsn};
use crate::postgres::Snapshot;
use crate::postgres::catalog::{Catalog, TableShape};
use crate::postgres::copy::Layout;
use crate::postgres::pgoutput::{Relation, Tuple};
use crate::rules::{Rules, TablePlan};
use crate::telemetry::status::{Level, Problem};

pub struct Schema {
    rules: Arc<Rules>,
    publication: String,
    pub columns: DecidingColumns,
    /// The snapshot of the last catalog read, and the end of the WAL then.
    read_at: Option<(Snapshot, Lsn)>,
    relations: HashMap<u32, Relation>,
    /// Tables, each with a transaction that a catalog read must see before we know their shape.
    unsure: BTreeMap<u32, u32>,
    /// From the last catalog read.
    problems: Vec<Problem>,
    /// A table that the rules read cannot be replicated as it is.
    blocked: bool,
}

/// What a streamed change needs before it can be applied.
pub enum Needs {
    Nothing,
    /// A catalog read that sees its transaction.
    Catalog,
    /// It can be applied, and the row must be read again later.
    Refresh,
    Copy(&'static str),
}

impl Schema {
    pub fn new(rules: Arc<Rules>, publication: String, known_columns: impl IntoIterator<Item = ColumnId>) -> Self {
        Self {
            rules,
            publication,
            columns: DecidingColumns::new(known_columns.into_iter().collect()),
            read_at: None,
            relations: HashMap::default(),
            unsure: BTreeMap::new(),
            problems: Vec::new(),
            blocked: false,
        }
    }

    pub fn is_known(&self) -> bool {
        self.read_at.is_some()
    }

    pub fn is_sure(&self) -> bool {
        self.is_known() && self.unsure.is_empty() && !self.blocked && !self.columns.any_lost()
    }

    /// A streamed transaction that no catalog read has seen yet.
    pub fn awaited(&self) -> Option<u32> {
        self.unsure.values().next().copied()
    }

    pub fn problems(&self) -> Vec<Problem> {
        self.columns.problems().chain(self.problems.iter().cloned()).collect()
    }

    /// Fits a change of transaction `xid` to the table's layout. The stream stands at `lsn`.
    pub fn admit(&self, table: &mut Table, xid: u32, lsn: Lsn, row: Option<Tuple>) -> Result<Needs, Halt> {
        let seen = || self.read_at.as_ref().map(|(snapshot, _)| snapshot).filter(|snapshot| snapshot.sees(xid));
        let mut needs = Needs::Nothing;
        if table.positions.is_none() {
            let relation =
                self.relations.get(&table.oid()).ok_or(Halt::Unreadable("a change to an undescribed table"))?;
            let (positions, likeness) = match relation::locate(table, relation) {
                Some((positions, Likeness::Same)) => (positions, Likeness::Same),
                _ if seen().is_none() => return Ok(Needs::Catalog),
                Some(located) => located,
                None => return Ok(Needs::Copy("its columns, key or name changed")),
            };
            // A column that is new to us may have been filled under another name, or be another of its name.
            let new_columns = table.state.new_columns.filter(|new| lsn < new.until);
            let is_doubtful = match likeness {
                Likeness::Other => new_columns.is_some() || !positions.absent.is_empty(),
                _ => new_columns.is_some_and(|new| new.after_dropped),
            };
            needs = if is_doubtful { Needs::Refresh } else { Needs::Nothing };
            table.positions = Some(positions);
        }
        if let (true, Some(positions), Some(row)) = (table.has_labels, &table.positions, row) {
            let accept = |stamp| !seen().is_some_and(|snapshot| snapshot.began_after(stamp, xid));
            if !relation::knows_labels(table, positions, row, accept) {
                return Ok(seen().map_or(Needs::Catalog, |_| Needs::Copy("an enum label was renamed")));
            }
        }
        Ok(needs)
    }

    pub fn note_relation(
        &mut self,
        relation: Relation,
        xid: u32,
        tables: &mut Tables,
        frame: &mut Frame,
        requests: &mut Requests,
    ) {
        let oid = relation.oid;
        let same_name = |known: &Relation| (&known.schema, &known.name) == (&relation.schema, &relation.name);
        let is_followed = tables.update(oid, frame, |table, _| table.positions = None).is_some();
        match self.read_at.as_ref().filter(|(snapshot, _)| snapshot.sees(xid)) {
            _ if is_followed => {}
            // If the rules read it, it has since been dropped or renamed, and we will never hold its rows.
            Some((_, wal_end)) => {
                if self.rules.tables().iter().any(|pattern| pattern.matches(&relation.schema, &relation.name)) {
                    frame.hold_checkpoints_until(*wal_end);
                }
            }
            None if self.relations.get(&oid).is_some_and(same_name) => {}
            // Whatever its name, it may be a new partition of a table that the rules read.
            None => {
                self.unsure.insert(oid, xid);
                requests.push(Effect::ReadCatalog);
            }
        }
        self.relations.insert(oid, relation);
    }

    /// Stops following the table until it has been copied again. `xid` gave us the reason.
    pub fn distrust(
        &mut self,
        table: &mut Table,
        xid: Option<u32>,
        why: &str,
        frame: &mut Frame,
        requests: &mut Requests,
    ) {
        make_stale(table, why, frame);
        self.unsure.extend(xid.map(|xid| (table.oid(), xid)));
        requests.push(Effect::ReadCatalog);
    }

    pub fn compare(
        &mut self,
        catalog: Catalog,
        tables: &mut Tables,
        frame: &mut Frame,
        requests: &mut Requests,
        store: &mut impl Store,
    ) -> Result<(), Halt> {
        self.unsure.retain(|_, xid| !catalog.snapshot.sees(*xid));
        if !self.unsure.is_empty() {
            requests.push(Effect::ReadCatalog);
        }
        self.read_at = Some((catalog.snapshot, catalog.wal_end));
        self.problems.clear();
        self.columns.forget_absent();

        let read = Vec::from_iter(catalog.tables.iter().filter_map(|shape| Some((shape, shape.bind(&self.rules)?))));
        follow_names(&read, catalog.wal_end, tables, frame, store)?;
        for (shape, plan) in read {
            let layout = Layout::new(shape, plan.used_columns());
            if self.is_usable(shape, &layout, &plan, tables.get(shape.oid).is_some()) {
                if tables.get(shape.oid).is_none() {
                    tables.insert(self.new_table(layout.clone(), tables.spent_epoch(), frame), frame);
                }
                tables.update(shape.oid, frame, |table, frame| {
                    table.rows_estimated = shape.rows_estimated;
                    self.migrate(table, layout, catalog.wal_end, frame, requests);
                    if !self.unsure.contains_key(&shape.oid) {
                        copy::start_if_due(table, requests);
                    }
                });
            } else if tables.get(shape.oid).is_some_and(|table| !table.is_stale()) {
                tables.update(shape.oid, frame, |table, frame| make_stale(table, "it could not be replicated", frame));
            }
        }
        self.blocked = self.problems.iter().any(|problem| problem.level == Level::Error);
        self.problems.extend(table_problems::absent_tables(&self.rules, &catalog.tables));
        Ok(())
    }

    /// Notes what is wrong with the table, and says whether it can be followed all the same.
    fn is_usable(&mut self, shape: &TableShape, layout: &Layout, plan: &TablePlan, is_followed: bool) -> bool {
        if shape.published.is_none() {
            self.problems.push(table_problems::unpublished(shape, layout, &self.publication, is_followed));
            return false;
        }
        let (lost, identity) = (self.columns.check(shape, layout, plan), table_problems::identity(shape, layout));
        let usable = lost.is_empty() && identity.iter().all(|problem| problem.level == Level::Warning);
        let missing = plan.missing_columns().iter().filter(|column| !lost.contains(column));
        self.problems.extend(identity);
        self.problems.extend(missing.map(|column| table_problems::missing_column(shape, layout, column)));
        usable
    }

    fn new_table(&self, layout: Layout, epoch: u32, frame: &mut Frame) -> Table {
        frame.progress.tables_numbered += 1;
        let (number, places_used) = (frame.progress.tables_numbered, layout.columns.len());
        let places = (0..places_used).collect();
        let state = TableState { number, layout, places, places_used, epoch, ..TableState::default() };
        let mut table = Table::new(SavedTable { state, phase: SavedPhase::Stale }, &self.rules);
        make_stale(&mut table, "it is new to this version", frame);
        table
    }

    /// Takes the table to the layout that a catalog read up to `wal_end` gave.
    fn migrate(&self, table: &mut Table, layout: Layout, wal_end: Lsn, frame: &mut Frame, requests: &mut Requests) {
        let old = &table.state.layout;
        if *old != layout {
            let cost = migration::compare(old, &layout, table.plan.deciding_columns());
            let (highest, reads_alike) = (old.highest_attnum, old.reads_like(&layout));
            let drops_column = old.columns.iter().any(|column| !layout.streams(column));
            let (was_true, has_new_file) = (table.is_true(), old.relfilenode != layout.relfilenode);
            table.set_layout(layout, &self.rules);
            match cost {
                Cost::Adopt if reads_alike && was_true => {}
                Cost::Copy(why) => make_stale(table, &why, frame),
                // Its copy goes on, unless what that reads has changed.
                _ if !was_true => {
                    if !reads_alike || table.has_labels {
                        make_stale(table, "it changed while it was being copied", frame);
                    }
                }
                Cost::Adopt => copy::restart_reads(table),
                Cost::Refresh(why) => {
                    copy::want_refresh(table, why);
                    table.state.has_new_file |= has_new_file;
                }
            }
            let unreached = table.state.new_columns.filter(|new| frame.progress.resume_from_lsn < new.until);
            table.state.new_columns = NewColumns::after(unreached, highest, &table.state.layout, wal_end);
            // Rows lose the column from now on, which is too early while the stream is before the drop.
            if drops_column {
                frame.hold_checkpoints_until(wal_end);
            }
        }
        match table.state.inherited {
            Some(Inherited::Backfill) => copy::want_refresh(table, "the rules take more from it".into()),
            Some(Inherited::Prune) if table.is_live() => sweep::begin(table, requests),
            _ => {}
        }
    }
}

/// What clients hold belongs to a table's name, so it follows that name to whichever table has it
/// now, as after a swap or a dump and restore. It goes if no table that the rules read has the name.
fn follow_names(
    read: &[(&TableShape, TablePlan)],
    wal_end: Lsn,
    tables: &mut Tables,
    frame: &mut Frame,
    store: &mut impl Store,
) -> Result<(), Halt> {
    let oids: HashMap<_, _> = read.iter().map(|(shape, _)| (shape.names.first(), shape.oid)).collect();
    let successors = tables.iter().map(|table| (table.oid(), oids.get(&table.state.layout.names.first()).copied()));
    let displaced = Vec::from_iter(successors.filter(|(oid, successor)| *successor != Some(*oid)));
    for &(oid, successor) in &displaced {
        // The stream may still be at a time when the table had its name.
        frame.hold_checkpoints_until(wal_end);
        let emptied = tables.update(oid, frame, |table, frame| {
            make_stale(
                table,
                successor.map_or("it is gone, or no rule reads it", |_| "another table has taken its name"),
                frame,
            );
            if successor.is_none() { frame.remove_all_rows(table, store) } else { Ok(()) }
        });
        emptied.transpose()?;
    }
    // No frame ends between these two steps, so a crash cannot lose a table's state.
    let moved = Vec::from_iter(displaced.into_iter().map(|(oid, successor)| (tables.remove(oid, frame), successor)));
    for (mut table, oid) in moved.into_iter().filter_map(|(table, successor)| Some((table, successor?))) {
        (table.state.layout.oid, table.state.epoch) = (oid, tables.spent_epoch());
        make_stale(&mut table, "another table has taken its name", frame);
        tables.insert(table, frame);
    }
    Ok(())
}

/// The first reason stands until the copy is done.
fn make_stale(table: &mut Table, why: &str, frame: &mut Frame) {
    let why = table.state.reason.clone().filter(|_| !table.is_true()).unwrap_or_else(|| why.to_owned());
    if table.is_true() {
        tracing::info!(table = %table.state.layout, "holding checkpoints to bring a table up to date: {why}");
    }
    table.distrust(why);
    frame.progress.snapshot_done = false;
    frame.urgent = true;
}
