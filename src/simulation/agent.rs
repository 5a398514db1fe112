//! The real core, with a model of the loop around it in which anything may happen in any order.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;
use std::sync::{Arc, Weak};

use fastrand::Rng;

use super::audit::Audit;
use super::config::{Definition, SyncConfig};
use super::disk::{Disk, Export};
use super::log::AgentLog;
use super::seen::{Seen, saw, saw_if};
use super::source::{Database, FIRST_XID, Source};
use super::table::Table;
use crate::agent::core::*;
use crate::ids::{HistoryId, Lsn, OpId, Position, SourceTag};
use crate::log::{Additions, Header, Lineage};
use crate::postgres::WalEvent;
use crate::rules::Groups;

pub struct Agent {
    pub config: Rc<SyncConfig>,
    pub settings: Settings,
    pub disk: Disk,
    pub intent: Intent,
    pub retired: bool,
    /// Even if a crash has undone it since.
    pub latest_activation: Option<Position>,
    /// `None` in format 1.
    pub groups: Option<Groups>,
    /// The same, as the model has them.
    pub definitions: BTreeSet<Definition>,
    pub audit: Audit,
    pub renews: bool,
    /// How many turns the stream will miss, while reads and polls go on.
    pub lag: u32,
    /// How many steps it will do nothing at all.
    pub pause: u64,
    confirmed: Lsn,
    slot_created_at: Lsn,
    connection: Option<Connection>,
}

struct Connection {
    core: Core,
    /// The next commit to send, and what is left of the last.
    next_commit: usize,
    sending: VecDeque<WalEvent>,
    described: BTreeMap<u32, Rc<Table>>,
    /// Each with the number of commits that there were when it was asked for.
    reads: Vec<(Weak<TableEpoch>, Read, usize)>,
    /// Results on their way to the core. That of a catalog read comes with what it saw.
    results: VecDeque<(Event, Option<Rc<Database>>)>,
    outbox: VecDeque<Effect>,
    poll: bool,
}

impl Agent {
    /// One of format 1, with a slot that starts at `slot`.
    pub fn new(name: &str, config: Rc<SyncConfig>, intent: Intent, slot: Lsn, random: &mut Rng) -> Self {
        let history = HistoryId(random.u64(..1 << 48));
        let settings = Settings {
            rules: config.rules.clone(),
            publication: "p".into(),
            identity: Identity { name: name.into(), history, born_at_ms: slot.0, connection: 0 },
            keys: MarkerKeys::new("test".into(), b"key", &[]),
            secret: random.u128(..).to_le_bytes(),
            in_lineage: false,
            max_row_bytes: 1 << 20,
            chunk_span: random.u64(4..40),
            chunks_in_flight: random.usize(1..4),
            rollback_window_ms: 3000,
            known_columns: BTreeSet::new(),
        };
        let mut saved = Saved::new(slot, 0);
        // Sometimes the ops have outrun the clock.
        if random.u8(..4) == 0 {
            saved.progress.last_op = OpId((slot.0 + 100_000) * 1024);
        }
        Self {
            config,
            settings,
            disk: Disk::new(saved, random.fork()),
            intent,
            retired: false,
            latest_activation: None,
            groups: None,
            definitions: BTreeSet::new(),
            audit: Audit::default(),
            renews: true,
            lag: 0,
            pause: 0,
            confirmed: slot,
            slot_created_at: slot,
            connection: None,
        }
    }

    /// Gives a new agent format 2, with the groups of `sibling` that still fit.
    pub fn in_lineage(mut self, sibling: Option<&Self>) -> Self {
        let inherited = sibling.and_then(|sibling| sibling.groups.clone()).unwrap_or_default();
        let (rules, groups) = self.config.rules.inherit(&inherited).unwrap();
        self.definitions = self.config.definitions(sibling.iter().flat_map(|sibling| &sibling.definitions));
        self.disk.open.saved.progress.new_definitions = rules.bucket_ids().map(str::to_owned).collect();
        self.disk.durable = self.disk.open.clone();
        (self.settings.rules, self.settings.secret, self.settings.in_lineage) = (Arc::new(rules), [7; 16], true);
        self.groups = Some(groups);
        self
    }

    /// Starts a new agent of the lineage from its parent's state.
    pub fn forked(self, parent: &Self, mut export: Export, source: &Source, random: &mut Rng) -> Self {
        let (mut fork, contents) = (self.with_log(), &mut export.contents);
        let forked_at = source.commit_at(contents.saved.progress.position());
        fork.audit.doubted = parent.audit.doubted.range(..=forked_at).copied().collect();
        let new_queries = fork.definitions.difference(&parent.definitions).flatten();
        fork.audit.backfills = new_queries.flat_map(|(query, _)| query.reads()).collect();
        contents.ledger.narrow(&fork.config, &Vec::from_iter(fork.settings.rules.bucket_ids()));
        contents.saved = contents.saved.clone().fork(&parent.settings.rules, &fork.settings.rules);
        fork.disk.import(export, random);
        fork
    }

    /// Makes a new agent write its frames to a real log too.
    pub fn with_log(mut self) -> Self {
        let Identity { name, history, born_at_ms, .. } = self.settings.identity.clone();
        let rules = self.config.text.clone();
        let lineage = self.groups.clone().map(|groups| Lineage { tag: 1, settings: 1, groups });
        self.disk.log = Some(AgentLog::create(Header {
            history,
            name,
            source: SourceTag(1),
            created_at_ms: born_at_ms,
            rules,
            additions: Additions { ids: Some(self.settings.rules.ids()), lineage, ..Additions::default() },
        }));
        self
    }

    pub fn history(&self) -> HistoryId {
        self.settings.identity.history
    }

    pub fn crash(&mut self) {
        saw(Seen::AgentCrash);
        self.connection = None;
        self.disk.crash();
        saw_if(self.disk.open.saved.tables.values().any(|table| table.state.refreshing), Seen::CrashDuringRefresh);
    }

    /// Loses the connection and nothing else. A crash of Postgres can also take the slot back.
    pub fn disconnect(&mut self, slot_falls_back: u64) {
        if let Some(mut connection) = self.connection.take() {
            saw(Seen::SourceDisconnect);
            connection.core.cut(&mut self.disk).unwrap();
            self.disk.sync(usize::MAX);
        }
        self.confirmed = Lsn(self.confirmed.0.saturating_sub(slot_falls_back)).max(self.slot_created_at);
    }

    pub fn lose_slot(&mut self) {
        saw(Seen::SlotLost);
        self.disconnect(0);
        self.disk.open.ledger.unsettle();
        self.disk.amend(Saved::lose_slot);
    }

    fn take_slot(&mut self, source: &mut Source) {
        let progress = &self.disk.open.saved.progress;
        self.audit.doubted.extend(source.commit_at(progress.position())..source.wal.len());
        // The model's positions are LSNs, so it moves the WAL past every op where an agent would move its clock.
        source.skip((progress.last_op.0 / Position::OPS_PER_BYTE + 1).saturating_sub(source.end.0));
        source.reveal(usize::MAX);
        self.disk.amend(|saved| saved.take_slot(source.end, 0));
        (self.confirmed, self.slot_created_at) = (source.end, source.end);
    }

    /// Stops for good, and loses its disk.
    pub fn remove(&mut self) {
        (self.retired, self.connection, self.disk.log) = (true, None, None);
    }

    /// Does one of the things that could happen next.
    pub fn act(&mut self, source: &mut Source, now_ms: u64, random: &mut Rng) {
        if self.retired {
            return;
        }
        if self.disk.open.saved.progress.needs_slot {
            if random.u8(..40) == 0 {
                self.take_slot(source);
            }
            return;
        }
        let environment = Environment { now_ms, intent: self.intent, catalog_is_recent: true, disk_keeps_up: true };
        let mut connection = self.connection.take().unwrap_or_else(|| self.connect(source, environment, random));
        connection.core.set_environment(environment);
        for _ in 0..if random.u8(..8) == 0 { 12 } else { 1 } {
            let had_checkpoint = self.disk.open.checkpoint.is_some();
            if let Some(event) = self.next_event(&mut connection, source, random) {
                self.disk.is_renewing = matches!(event, Event::Renew(_));
                let is_wal = matches!(event, Event::Wal(_));
                connection.core.step(event, &mut self.disk).unwrap();
                saw_if(is_wal && !connection.core.wants_wal(), Seen::StreamAheadOfCatalog);
                self.audit.note_doubt(connection.next_commit - 1, &self.disk.open, source);
            }
            for effect in connection.core.take_effects() {
                let holds = had_checkpoint && matches!(effect, Effect::Read(..));
                match effect {
                    Effect::ReadCatalog => connection.poll = true,
                    Effect::Read(table, read) | Effect::Refresh(table, read) => {
                        if let Some(table) = table.upgrade().filter(|_| !matches!(read, Read::Again { .. })) {
                            self.audit.check_read(table.layout.oid, holds, &self.disk.open, source);
                        }
                        connection.reads.push((table, read, source.wal.len()))
                    }
                    Effect::Retire => self.retired = true,
                    emit => connection.outbox.push_back(emit),
                }
            }
            self.latest_activation = self.latest_activation.max(self.disk.open.activation);
            if !self.disk.checkpoints.is_empty() {
                let bucket_ids = Vec::from_iter(self.settings.rules.bucket_ids());
                self.audit.compare(&mut connection.core, &mut self.disk, &self.config, &bucket_ids, source);
            }
        }
        self.connection = Some(connection);
    }

    pub fn leave(&mut self) {
        self.connection.iter_mut().for_each(|connection| connection.core.step(Event::Leave, &mut self.disk).unwrap());
    }

    pub fn has_left(&self) -> bool {
        self.connection.as_ref().is_none_or(|connection| connection.core.has_left())
    }

    pub fn beat(&mut self) {
        if let Some(connection) = self.connection.as_mut().filter(|_| !self.retired) {
            connection.core.step(Event::Beat, &mut self.disk).unwrap();
            connection.poll = true;
        }
    }

    fn connect(&mut self, source: &Source, environment: Environment, random: &mut Rng) -> Connection {
        self.settings.identity.connection = random.u64(..);
        let saved = self.disk.open.saved.clone();
        assert!(self.confirmed <= saved.progress.resume_from_lsn, "a position was confirmed and then lost");
        Connection {
            core: Core::new(self.settings.clone(), saved, self.confirmed, environment).unwrap(),
            next_commit: source.wal.partition_point(|commit| commit.lsn < self.confirmed),
            sending: VecDeque::new(),
            described: BTreeMap::new(),
            reads: Vec::new(),
            results: VecDeque::new(),
            outbox: VecDeque::new(),
            poll: false,
        }
    }

    fn next_event(&mut self, connection: &mut Connection, source: &mut Source, random: &mut Rng) -> Option<Event> {
        match random.u8(..24) {
            0 => connection.core.cut(&mut self.disk).unwrap(),
            1 => self.disk.sync(random.usize(1..9)),
            2 if connection.core.may_confirm() => self.confirmed = self.disk.durable.saved.progress.resume_from_lsn,
            3 | 4 => match connection.outbox.pop_front()? {
                Effect::Emit(marker) => source.emit("test", self.settings.keys.seal(&marker)),
                Effect::Pad(bytes) => source.skip(bytes),
                _ => {}
            },
            5 if std::mem::take(&mut connection.poll) => {
                let mut catalog = source.catalog();
                catalog.tables.retain(|table| self.config.reads(table.oid));
                connection.results.push_back((Event::Catalog(catalog), Some(source.visible().clone())));
            }
            6 | 7 => self.read(connection, source, random),
            8..=10 => {
                let (event, seen) = connection.results.pop_front()?;
                if let (Event::Catalog(catalog), Some(seen)) = (&event, seen) {
                    self.audit.catalog = Some((seen, catalog.wal_end));
                }
                return Some(event);
            }
            11 if !self.renews => {}
            11 if self.disk.log.is_some() => return self.disk.log.as_ref()?.crowded_puts().map(Event::Renew),
            11 if random.u8(..10) == 0 => {
                let puts = self.disk.durable.live.iter().filter(|_| random.u8(..4) == 0);
                let puts = puts.map(|(place, (op, data))| LivePut { row: place.4, op: *op, data: data.to_vec() });
                return Some(Event::Renew(puts.collect()));
            }
            _ if !connection.core.wants_wal() => {}
            _ if self.lag > 0 => self.lag -= 1,
            _ => return Some(Event::Wal(connection.stream(source, random))),
        }
        None
    }

    fn read(&mut self, connection: &mut Connection, source: &Source, random: &mut Rng) {
        if connection.reads.is_empty() || source.is_locked() {
            return;
        }
        let (table, read, asked_after) = connection.reads.swap_remove(random.usize(..connection.reads.len()));
        let Some(wanted) = table.upgrade() else { return };
        let (layout, oid, epoch) = (&wanted.layout, wanted.layout.oid, wanted.number);
        let results = match &read {
            _ if !source.visible().tables[&oid].fits(layout) => vec![Reading::Outdated],
            Read::Measure | Read::Whole if !source.sees(asked_after) => {
                return connection.reads.push((table, read, asked_after));
            }
            Read::Measure => {
                vec![Reading::Measured { end: source.visible().table(oid).last().map_or(0, |(place, _)| place + 1) }]
            }
            Read::Chunk(ChunkRead { range, is_wide: false, .. }) if random.u8(..8) == 0 => {
                vec![Reading::TooWide(range.clone())]
            }
            Read::Chunk(ChunkRead { range, .. }) => {
                saw(Seen::Chunk);
                vec![Reading::Chunk(source.chunk(layout, range.clone(), random.usize(1..12)))]
            }
            // It does not wait for its transactions, so that the core's own check is tested.
            Read::Again { keys, .. } => {
                saw(Seen::Reread);
                vec![Reading::Again(source.reread(layout, keys))]
            }
            Read::Whole => {
                let rows = source.visible().table(oid).map(|(_, row)| Reading::WholeRows(row.line(layout)));
                [Reading::WholeBegan(source.snapshot())].into_iter().chain(rows).chain([Reading::WholeEnded]).collect()
            }
        };
        connection.results.extend(results.into_iter().map(|result| (Event::Read { oid, epoch, result }, None)));
    }
}

impl Connection {
    fn stream(&mut self, source: &Source, random: &mut Rng) -> WalEvent {
        if let Some(event) = self.sending.pop_front() {
            return event;
        }
        let Some(commit) = source.wal.get(self.next_commit) else { return WalEvent::Keepalive { wal_end: source.end } };
        if random.u8(..10) == 0 {
            return WalEvent::Keepalive { wal_end: commit.lsn };
        }
        for (table, event) in &commit.events {
            if let Some(table) = table
                && self.described.insert(table.oid, table.clone()).is_none_or(|before| !Rc::ptr_eq(&before, table))
            {
                self.sending.push_back(table.relation());
            }
            self.sending.push_back(event.clone());
        }
        self.sending.push_back(WalEvent::Commit { end_lsn: commit.end() });
        self.next_commit += 1;
        WalEvent::Begin { commit_lsn: commit.lsn, xid: FIRST_XID + self.next_commit as u32 - 1 }
    }
}
