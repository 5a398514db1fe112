//! Decides everything about one connection's worth of replication. It has no socket, clock or
//! `await`: it takes [`Event`]s, writes to a [`Store`] and asks for [`Effect`]s.
//!
//! Invariant: at each checkpoint, the live PUTs equal the rules applied to Postgres at that commit.
//! `docs/architecture.md` has the whole argument. In short:
//!
//! - From the marker at which a copy begins, the stream gives the final word on every key that it
//!   touches. A key that it has not touched has had one value all along, so any read of it is right.
//! - Whatever is read outside the stream waits for a fence, a marker emitted after the read, so
//!   that nothing stored comes from the stream's future.
//! - A checkpoint falls between transactions, and only when every table is true, no
//!   row is incomplete, and the catalog has been checked.

mod activations;
mod changes;
mod checkpoints;
mod columns;
mod copy;
mod digests;
pub mod entry;
mod fences;
mod format1;
mod frame;
mod inherit;
mod marker;
#[cfg(test)]
mod marker_tests;
mod migration;
mod ops;
pub mod packing;
mod peers;
mod produced;
mod relation;
mod report;
mod requests;
mod reread;
mod roles;
mod rows;
mod saved;
mod schema;
mod store;
mod stream;
mod sweep;
mod table;
mod table_problems;
mod tables;
mod unchanged;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

pub use marker::{Identity, Marker, MarkerKeys, Ticket, advertised_clock_offset};
pub use requests::{ChunkRead, Effect, Read, Reading};
pub use roles::{Environment, Intent};
pub use saved::{Delta, Progress, Saved, is_refreshing};
pub use store::{Halt, Store};
pub use table::TableEpoch;

use self::changes::Change;
use self::checkpoints::Checkpoints;
use self::frame::Frame;
use self::report::CheckpointAge;
use self::requests::{Requests, Task};
use self::roles::Roles;
use self::rows::Rows;
use self::saved::Transaction;
use self::schema::{Needs, Schema};
use self::stream::StreamPosition;
use self::table::Table;
use self::tables::Tables;
use crate::ids::{ColumnId, Lsn, OpId, Position, RowKey};
use crate::postgres::WalEvent;
use crate::postgres::catalog::Catalog;
use crate::postgres::pgoutput::{self, Message};
use crate::rules::Rules;
use crate::telemetry::status::{AgentStatus, Counters, ErrorKind, Problem};

/// How long the stream waits for a catalog read that explains a change, before the table is copied again.
const CATALOG_PATIENCE_MS: u64 = 5000;
/// A refresh reads this much less at a time, as the stream waits while a chunk is applied.
const REFRESH_CHUNK_SHARE: u64 = 4;
const MAX_WAITING_FORKS: usize = 4;

#[derive(Clone)]
pub struct Settings {
    pub rules: Arc<Rules>,
    pub publication: String,
    pub identity: Identity,
    pub keys: MarkerKeys,
    /// Keys the hashes of rows.
    pub secret: [u8; 16],
    /// Its keys and checksums are those of its lineage. A history of format 1 has its own.
    pub in_lineage: bool,
    pub max_row_bytes: usize,
    /// The most tuple positions in one chunk.
    pub chunk_span: u64,
    /// No further chunk is asked for while this many whole ones are in memory or on their way.
    pub chunks_in_flight: usize,
    pub rollback_window_ms: u64,
    /// What [`Effect::RememberColumns`] has been given in this folder.
    pub known_columns: BTreeSet<ColumnId>,
}

pub enum Event {
    Wal(WalEvent),
    Catalog(Catalog),
    Read {
        oid: u32,
        epoch: u32,
        result: Reading,
    },
    /// Time for a heartbeat.
    Beat,
    /// The agent is stopping. It goes on until [`Core::has_left`].
    Leave,
    /// Live PUTs of a bucket that is crowded with dead ops, to be written again.
    Renew(Vec<LivePut>),
}

pub struct LivePut {
    pub row: RowKey,
    pub op: OpId,
    pub data: Vec<u8>,
}

pub struct Core {
    settings: Settings,
    environment: Environment,
    stream: StreamPosition,
    schema: Schema,
    tables: Tables,
    roles: Roles,
    checkpoints: Checkpoints,
    frame: Frame,
    requests: Requests,
    checkpoint_age: CheckpointAge,
    /// No checkpoint waits for a re-read.
    is_complete: bool,
    /// A change that waits for a catalog read, and since when. The stream waits behind it.
    unexplained: Option<(Bytes, u64)>,
    /// The latest requests for a fork, and whether each still waits for a checkpoint.
    forks: Vec<(Ticket, bool)>,
}

impl Core {
    /// `slot_lsn` is where the slot will start sending, which may be before `resume_from_lsn`.
    pub fn new(settings: Settings, saved: Saved, slot_lsn: Lsn, environment: Environment) -> Result<Self, Halt> {
        let Saved { progress, tables } = saved;
        let rows =
            Rows::new(&settings.secret, settings.rules.value_options(), settings.max_row_bytes, settings.in_lineage);
        let mut core = Self {
            requests: Requests::new(settings.identity.connection, progress.checkpoint.is_some()),
            stream: StreamPosition::new(&progress, slot_lsn),
            schema: Schema::new(settings.rules.clone(), settings.publication.clone(), settings.known_columns.clone()),
            tables: Tables::default(),
            roles: Roles::new(settings.identity.clone(), progress.activations, settings.rollback_window_ms),
            checkpoints: Checkpoints::default(),
            frame: Frame::new(progress, rows),
            checkpoint_age: CheckpointAge::default(),
            is_complete: false,
            unexplained: None,
            forks: Vec::new(),
            settings,
            environment,
        };
        core.requests.push(Effect::ReadCatalog);
        let limit = core.settings.max_row_bytes;
        let has_new_limit = core.frame.progress.max_row_bytes.replace(limit).is_some_and(|old| old != limit);
        for saved in tables.into_values() {
            let mut table = Table::new(saved, &core.settings.rules);
            core.schema.columns.learn_layout(&table.state.layout, &table.plan);
            if has_new_limit {
                core.schema.distrust(&mut table, None, "max_row_bytes changed", &mut core.frame, &mut core.requests);
            }
            copy::resume(&mut table, &mut core.requests);
            core.tables.insert(table, &mut core.frame);
        }
        Ok(core)
    }

    pub fn step(&mut self, event: Event, store: &mut impl Store) -> Result<(), Halt> {
        match event {
            Event::Wal(event) => self.take_wal(event, store)?,
            Event::Catalog(catalog) => {
                self.schema.compare(catalog, &mut self.tables, &mut self.frame, &mut self.requests, store)?;
                self.retry_change(store)?;
                self.settle(store)?;
                // The last commit may have lacked only this for its checkpoint.
                let progress = &self.frame.progress;
                if self.stream.xid().is_none() && self.may_confirm() && progress.checkpoint < Some(progress.position())
                {
                    self.reach(Vec::new(), store)?;
                }
            }
            Event::Read { oid, epoch, result } => {
                let leaves_unread = matches!(result, Reading::Measured { .. } | Reading::TooWide(_));
                self.work_on(oid, epoch, |table, frame, requests| {
                    let fits = copy::receive(table, result, frame, requests, store)?;
                    if !fits && table.is_true() {
                        copy::restart_reads(table);
                        requests.push(Effect::ReadCatalog);
                    }
                    Ok((!fits && !table.is_true()).then_some("it changed while it was being read"))
                })?;
                if leaves_unread {
                    self.settle(store)?;
                }
            }
            Event::Beat => {
                self.retry_change(store)?;
                self.beat();
            }
            Event::Leave => self.roles.leave().into_iter().for_each(|marker| self.requests.push(Effect::Emit(marker))),
            Event::Renew(puts) => {
                let Frame { rows, stored, progress, .. } = &mut self.frame;
                for put in puts {
                    store.get(put.row, stored)?;
                    rows.renew((put.row, stored), put.op, &put.data, &mut progress.last_op, store)?;
                }
            }
        }
        if store.is_full() { self.cut(store) } else { Ok(()) }
    }

    /// While this is false, no [`Event::Wal`] may be given. Each change needs the layout of its time.
    pub fn wants_wal(&self) -> bool {
        self.schema.is_known() && self.unexplained.is_none()
    }

    pub fn set_environment(&mut self, environment: Environment) {
        self.environment = environment;
    }

    pub fn take_effects(&mut self) -> Vec<Effect> {
        if self.schema.columns.take_growth() {
            self.requests.push(Effect::RememberColumns(self.schema.columns.known()));
        }
        self.requests.take()
    }

    /// Whether the slot has shown that it continues our WAL, so that our position may be confirmed.
    pub fn may_confirm(&self) -> bool {
        self.stream.is_verified()
    }

    pub fn clock_offset(&self) -> u64 {
        self.frame.progress.clock_offset
    }

    /// When the latest heartbeat of ours that has come back through the slot was sent.
    pub fn heartbeat_at_ms(&self) -> Option<u64> {
        self.roles.heartbeat_at_ms()
    }

    /// Whether a spare has taken over, if there is one to wait for.
    pub fn has_left(&self) -> bool {
        self.roles.has_left()
    }

    /// Whether the open frame holds anything.
    pub fn has_unlogged(&self) -> bool {
        !self.frame.is_empty()
    }

    /// Whether a client or a copy is waiting for the open frame.
    pub fn is_urgent(&self) -> bool {
        self.frame.urgent
    }

    /// Ends the open frame.
    pub fn cut(&mut self, store: &mut impl Store) -> Result<(), Halt> {
        self.frame.cut(store)
    }

    /// Describes the tables and the roles, and moves the counts since the last call to `status`.
    pub fn report(&mut self, status: &mut AgentStatus) {
        self.checkpoint_age.note(self.frame.progress.checkpoint, self.environment.now_ms);
        status.target = self.roles.is_target(self.environment.intent);
        status.retires_at_ms = self.roles.retires_at_ms(self.environment.intent);
        status.expects_twins |= self.roles.activations().born_at_ms.is_some();
        status.twins.extend(self.roles.twins());
        status.healthy_twins = self.roles.healthy_twins() as u64;
        status.trails_leader = self.roles.trails_leader(self.is_consistent());
        status.received_lsn = self.stream.received();
        status.lost_columns = self.schema.columns.lost_names();
        status.tables = self.tables.iter().map(report::describe).collect();
        self.frame.has_changed_tables = false;
        report::count(&mut self.frame, &mut status.counters);
    }

    /// The part of [`Self::report`] that the open frame changes, which is cheap enough for every commit.
    pub fn report_frame(&mut self, status: &mut AgentStatus) {
        if self.frame.has_changed_tables {
            self.report(status)
        } else {
            report::count(&mut self.frame, &mut status.counters)
        }
    }

    /// `patience` is how long checkpoints may be held before that is one.
    pub fn problems(&self, patience: Duration) -> Vec<Problem> {
        let is_held = !self.is_consistent() && self.checkpoint_age.exceeds(patience, self.environment.now_ms);
        report::problems(&self.schema, &self.tables, is_held, self.settings.max_row_bytes)
    }

    fn take_wal(&mut self, event: WalEvent, store: &mut impl Store) -> Result<(), Halt> {
        assert!(self.wants_wal(), "the stream overtook a change that waits");
        let progress = &mut self.frame.progress;
        match event {
            WalEvent::Begin { commit_lsn, xid } => {
                self.stream.begin(Transaction { commit_lsn, xid }, progress)?;
                // Before that, no client can come to us from a place among these ops.
                if progress.checkpoint.is_some() || progress.is_fork {
                    self.frame.rows.ops.floor = Position(commit_lsn.0.saturating_add(progress.clock_offset)).last_op();
                }
            }
            WalEvent::Data(data) => self.change(data, self.environment.now_ms, store)?,
            WalEvent::Message { .. } if !self.stream.is_new() => {}
            WalEvent::Message { prefix, content } => match self.settings.keys.open(&prefix, &content) {
                Ok(marker) => marker.into_iter().for_each(|marker| self.stream.add_marker(marker)),
                Err(marker::Forged) => *self.frame.counters.errors.entry(ErrorKind::Marker).or_default() += 1,
            },
            WalEvent::Commit { end_lsn } => {
                if let Some(markers) = self.stream.commit(end_lsn, progress)? {
                    self.reach(markers, store)?;
                }
            }
            WalEvent::Keepalive { wal_end } => {
                if self.stream.keepalive(wal_end, progress)? {
                    self.reach(Vec::new(), store)?;
                }
            }
        }
        Ok(())
    }

    fn retry_change(&mut self, store: &mut impl Store) -> Result<(), Halt> {
        self.unexplained.take().map_or(Ok(()), |(data, since_ms)| self.change(data, since_ms, store))
    }

    /// `since_ms` is when the change came.
    fn change(&mut self, data: Bytes, since_ms: u64, store: &mut impl Store) -> Result<(), Halt> {
        let message = pgoutput::decode(&data).map_err(|_| Halt::Unreadable("a change"))?;
        let xid = self.stream.xid().ok_or(Halt::Unreadable("a change outside a transaction"))?;
        let (oid, change) = match message {
            Message::Other => return Ok(()),
            Message::Relation(relation) => {
                self.schema.note_relation(relation, xid, &mut self.tables, &mut self.frame, &mut self.requests);
                return Ok(());
            }
            _ if self.stream.skips_change() => return Ok(()),
            Message::Insert { oid, new } => (oid, Change::Insert(new)),
            Message::Update { oid, old, new } => (oid, Change::Update(old, new)),
            Message::Delete { oid, old } => (oid, Change::Delete(old)),
            Message::Truncate { oids } => {
                for oid in oids {
                    let truncate = |table: &mut Table, frame: &mut Frame| changes::truncate(table, xid, frame, store);
                    self.tables.update(oid, &mut self.frame, truncate).transpose()?;
                }
                self.count_change(|counters| &mut counters.truncates);
                return Ok(());
            }
        };
        let may_wait = self.environment.now_ms.saturating_sub(since_ms) < CATALOG_PATIENCE_MS;
        if self.row_change(oid, xid, change, may_wait, store)? {
            self.count_change(|counters| match change {
                Change::Insert(_) => &mut counters.inserts,
                Change::Update(..) => &mut counters.updates,
                Change::Delete(_) => &mut counters.deletes,
            });
        } else {
            self.requests.push(Effect::ReadCatalog);
            self.unexplained = Some((data.clone(), since_ms));
        }
        Ok(())
    }

    fn count_change(&mut self, counter: impl FnOnce(&mut Counters) -> &mut u64) {
        *counter(&mut self.frame.counters) += 1;
        self.frame.counters.transactions += u64::from(self.stream.count_change(&mut self.frame.progress));
    }

    /// Returns false if the change has to wait for a catalog read. The stream also carries tables
    /// that the rules do not read.
    fn row_change(
        &mut self,
        oid: u32,
        xid: u32,
        change: Change,
        may_wait: bool,
        store: &mut impl Store,
    ) -> Result<bool, Halt> {
        let done = self.tables.update(oid, &mut self.frame, |table, frame| {
            if table.is_stale() {
                return Ok(true);
            }
            let distrusted = match self.schema.admit(table, xid, frame.progress.resume_from_lsn, change.new_row())? {
                Needs::Catalog if may_wait => return Ok(false),
                Needs::Catalog => Some("it changed in a transaction that stayed invisible"),
                Needs::Copy(why) => Some(why),
                Needs::Refresh if !table.is_true() || !table.has_key() => Some("its columns changed"),
                _ if !changes::apply(table, xid, change, frame, store)? => {
                    Some("a change did not fit the rows that we hold")
                }
                Needs::Refresh => {
                    copy::want_refresh(table, "rows were written between two changes to its columns".into());
                    self.requests.push(Effect::ReadCatalog);
                    None
                }
                Needs::Nothing => None,
            };
            if let Some(why) = distrusted {
                self.schema.distrust(table, Some(xid), why, frame, &mut self.requests);
            }
            self.is_complete &= !table.state.lacks_values();
            Ok(true)
        });
        done.unwrap_or(Ok(true))
    }

    /// Does work that was asked for in an epoch of a table, unless that epoch is over. The work may
    /// give a reason to copy the table again.
    fn work_on(
        &mut self,
        oid: u32,
        epoch: u32,
        work: impl FnOnce(&mut Table, &mut Frame, &mut Requests) -> Result<Option<&'static str>, Halt>,
    ) -> Result<(), Halt> {
        let done = self.tables.update(oid, &mut self.frame, |table, frame| {
            if table.state.epoch == epoch
                && let Some(why) = work(table, frame, &mut self.requests)?
            {
                self.schema.distrust(table, None, why, frame, &mut self.requests);
            }
            Ok(())
        });
        done.unwrap_or(Ok(()))
    }

    fn beat(&mut self) {
        let (history, hash) = (self.settings.identity.history, self.settings.rules.hash());
        self.requests.push(Effect::Emit(Marker::Rules { history, hash }));
        let heartbeat = self.roles.beat(&self.environment, self.clock_offset(), self.is_consistent());
        self.requests.push(Effect::Emit(Marker::Heartbeat(heartbeat)));
        if let Some(marker) = self.roles.leading(self.environment.intent) {
            self.requests.push(Effect::Emit(marker));
        }
        // A newcomer listens for a few heartbeats before it activates.
        if self.schema.columns.any_lost() || self.roles.hears_newcomer() {
            self.requests.push(Effect::Emit(Marker::Columns(self.schema.columns.known())));
        }
    }

    /// The stream has sent everything up to `resume_from_lsn`, and these markers last.
    fn reach(&mut self, markers: Vec<Marker>, store: &mut impl Store) -> Result<(), Halt> {
        let has_markers = !markers.is_empty();
        let mut activate = false;
        for marker in markers {
            activate |= self.hear(marker, store);
        }
        self.frame.progress.activations = self.roles.activations();
        self.apply_due(store)?;
        self.settle(store)?;

        let checkpointed = self.is_consistent() && self.checkpoints.make(&mut self.frame, &mut self.requests, store);
        if checkpointed && activate {
            let position = self.frame.progress.position();
            store.activate(position);
            self.roles.activated(position);
            (self.frame.progress.activations, self.frame.urgent) = (self.roles.activations(), true);
            // Until the others hear of it, a new server could take up the version that it replaces.
            self.beat();
        }
        if checkpointed && self.roles.should_activate(&self.environment) {
            let (history, clock_offset) = (self.settings.identity.history, self.clock_offset());
            self.requests.push(Effect::Emit(Marker::Activate { history, clock_offset }));
        }
        for (ticket, waits) in self.forks.iter_mut().filter(|(_, waits)| checkpointed && *waits) {
            store.export(*ticket);
            self.frame.cut(store)?;
            *waits = false;
        }
        if has_markers && self.roles.should_retire(&self.environment) {
            self.requests.push(Effect::Retire);
        }
        Ok(())
    }

    /// Returns whether we are to activate at this marker.
    fn hear(&mut self, marker: Marker, store: &mut impl Store) -> bool {
        let progress = &mut self.frame.progress;
        match marker {
            Marker::Fence { connection, number } => self.requests.fences.pass(connection, number),
            Marker::Wake(clients) => {
                clients.into_iter().for_each(|client| store.wake(client));
                self.frame.urgent = true;
            }
            Marker::Columns(ids) => self.schema.columns.learn(ids),
            Marker::Fork { parent, ticket } => {
                if parent == self.settings.identity.history && self.forks.iter().all(|(known, _)| *known != ticket) {
                    self.forks.insert(0, (ticket, true));
                    self.forks.truncate(MAX_WAITING_FORKS);
                }
            }
            Marker::Heartbeat(heartbeat) => {
                progress.clock_offset = progress.clock_offset.max(heartbeat.clock_offset);
                self.frame.urgent |= self.roles.hear(heartbeat, self.environment.now_ms);
            }
            Marker::Rules { history, hash } if hash != self.settings.rules.hash() => {
                self.roles.hear_other_rules(history)
            }
            Marker::Rules { .. } => {}
            Marker::Leading { name, history, activation } => self.roles.hear_leading(&name, history, activation),
            Marker::Leaving { history } => self.roles.hear_leaving(history),
            Marker::Activate { history, clock_offset } => {
                progress.clock_offset = progress.clock_offset.max(clock_offset);
                return self.roles.hear_activate(history, progress.position(), &self.environment);
            }
        }
        false
    }

    /// Does what waited for the fences that the stream has passed.
    fn apply_due(&mut self, store: &mut impl Store) -> Result<(), Halt> {
        while let Some((oid, epoch, task)) = self.requests.fences.take_due() {
            self.work_on(oid, epoch, |table, frame, requests| {
                frame.urgent = true;
                frame.hold_checkpoints_until(frame.progress.resume_from_lsn);
                match task {
                    Task::Begin => copy::begin(table, requests),
                    Task::Chunk(chunk) => copy::apply_chunk(table, chunk, frame, requests, store)?,
                    Task::Reread(found) => {
                        let all_found = reread::apply(table, found, frame, store)?;
                        return Ok((!all_found).then_some("a row that the stream sent could not be read"));
                    }
                    Task::Sweep(from) => sweep::step(table, from, frame, requests, store)?,
                }
                Ok(None)
            })?;
        }
        Ok(())
    }

    /// Asks for what is still to be read, and notices when nothing is.
    fn settle(&mut self, store: &mut impl Store) -> Result<(), Halt> {
        if !self.schema.is_known() || (self.is_settled() && !self.tables.is_busy) {
            return Ok(());
        }
        let (mut room, mut refresh_room) = (self.settings.chunks_in_flight * ChunkRead::SHARES, 1usize);
        for table in self.tables.iter() {
            let shared = if self.requests.can_wait(table) { &mut refresh_room } else { &mut room };
            *shared = shared.saturating_sub(table.chunks_in_flight.iter().map(|read| read.shares).sum());
            room = room.saturating_sub(usize::from(table.is_rereading) * ChunkRead::SHARES);
        }
        let span = self.settings.chunk_span;
        self.tables.update_all(&mut self.frame, |table, frame| {
            reread::schedule(table, &mut room, frame, &mut self.requests, store)?;
            match self.requests.can_wait(table) {
                true => copy::schedule_chunks(
                    table,
                    &mut refresh_room,
                    span.div_ceil(REFRESH_CHUNK_SHARE),
                    &mut self.requests,
                ),
                false => copy::schedule_chunks(table, &mut room, span, &mut self.requests),
            }
            Ok::<_, Halt>(())
        })?;
        // A fork's tables are true for its parent's definitions before they are for its own.
        let is_copied = if self.requests.has_checkpoint { Table::is_true } else { Table::is_live };
        self.frame.progress.snapshot_done |= self.tables.iter().all(is_copied);
        self.frame.progress.is_refreshing = self.tables.iter().any(|table| table.state.refreshing);
        self.is_complete = !self.tables.iter().any(|table| table.state.lacks_values());
        self.tables.is_busy = !self.is_complete || !self.tables.iter().all(Table::is_live);
        // The store can then put the copy in order before the checkpoint that ends it.
        if self.frame.ends_first_copy() { self.frame.cut(store) } else { Ok(()) }
    }

    fn is_settled(&self) -> bool {
        self.is_complete && self.frame.progress.snapshot_done
    }

    /// Whether what we hold is the source at the last commit.
    fn is_consistent(&self) -> bool {
        self.is_settled()
            && self.frame.progress.resume_from_lsn >= self.frame.progress.no_checkpoint_before
            && self.schema.is_sure()
            && self.environment.catalog_is_recent
    }
}
