//! A model of the store, which checks each op and loses unsynced frames in a crash. Its frames can
//! go to a real log as well, which then decides how many survive.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::rc::Rc;

use fastrand::Rng;

use super::audit::Ledger;
use super::log::{AgentLog, LogExport};
use super::seen::{Seen, saw, saw_if};
use crate::agent::core::entry::KeyKind;
use crate::agent::core::{Delta, Saved, Store, Ticket};
use crate::ids::{ClientHash, OpId, Position, RowKey};
use crate::log::{BucketRef, NewOp, Space};
use crate::state::StateError;

/// A live PUT's place: whether it is a lookup's, then bucket, table, id and subkey.
pub type Place = (bool, String, String, String, RowKey);
pub type Live = BTreeMap<Rc<Place>, (OpId, Rc<[u8]>)>;

#[derive(Clone, Default)]
pub struct Contents {
    pub index: Rc<BTreeMap<RowKey, Rc<[u8]>>>,
    pub live: Rc<Live>,
    pub saved: Saved,
    last_op: OpId,
    pub checkpoint: Option<Position>,
    pub activation: Option<Position>,
    pub ledger: Ledger,
}

pub struct Export {
    pub contents: Contents,
    pub log: LogExport,
}

pub struct Disk {
    pub open: Contents,
    unsynced: VecDeque<Contents>,
    pub durable: Contents,
    /// Checkpoints that are yet to be compared with the source.
    pub checkpoints: Vec<(Position, Rc<Live>)>,
    pub log: Option<AgentLog>,
    /// Only then may a PUT repeat what its bucket holds.
    pub is_renewing: bool,
    /// For the next cut.
    ticket: Option<Ticket>,
    exports: Vec<(Ticket, Export)>,
    random: RefCell<Rng>,
}

impl Disk {
    pub fn new(saved: Saved, random: Rng) -> Self {
        let durable = Contents { saved, ..Contents::default() };
        Self {
            open: durable.clone(),
            unsynced: VecDeque::new(),
            durable,
            checkpoints: Vec::new(),
            log: None,
            is_renewing: false,
            ticket: None,
            exports: Vec::new(),
            random: RefCell::new(random),
        }
    }

    /// Changes the saved state for good, between two connections.
    pub fn amend(&mut self, change: impl FnOnce(&mut Saved)) {
        let mut saved = self.open.saved.clone();
        change(&mut saved);
        let tables = saved.tables.into_iter().map(|(oid, table)| (oid, Some(table))).collect();
        self.cut(Delta { progress: saved.progress, tables }).unwrap();
        self.sync(usize::MAX);
    }

    pub fn take_export(&mut self, ticket: Ticket) -> Option<Export> {
        let at = self.exports.iter().position(|(own, _)| *own == ticket)?;
        Some(self.exports.remove(at).1)
    }

    /// Fills a new disk, whose log is empty.
    pub fn import(&mut self, Export { contents, log }: Export, random: &mut Rng) {
        let delta = Delta { progress: contents.saved.progress.clone(), tables: Vec::new() };
        self.log.as_mut().unwrap().import(log, &delta.encode(), random);
        self.open = Contents { checkpoint: None, activation: None, ..contents };
        self.durable = self.open.clone();
    }

    /// Makes at least this many frames durable.
    pub fn sync(&mut self, frames: usize) {
        self.log.iter_mut().for_each(AgentLog::sync);
        self.keep(if self.log.is_some() { usize::MAX } else { frames });
    }

    fn keep(&mut self, frames: usize) {
        if let Some(last) = self.unsynced.drain(..frames.min(self.unsynced.len())).next_back() {
            self.durable = last;
        }
    }

    pub fn crash(&mut self) {
        let (random, unsynced) = (self.random.get_mut(), self.unsynced.len());
        let survivors = match &mut self.log {
            Some(log) => unsynced.checked_sub(log.crash(random)).expect("the log lost a synced frame"),
            None => random.usize(..=unsynced),
        };
        if survivors < unsynced {
            saw(Seen::FrameLost);
        }
        self.keep(survivors);
        self.unsynced.clear();
        self.exports.clear();
        self.open = self.durable.clone();
        for table in self.open.saved.tables.values().filter(|table| table.state.parts_swept > 0) {
            let mut lists = self.open.index.range(KeyKind::Unchanged.range(table.state.number));
            saw_if(lists.next().is_some(), Seen::CrashDuringSweep);
        }
    }
}

impl Store for Disk {
    type Scan = Range<RowKey>;

    fn get(&self, key: RowKey, value: &mut Vec<u8>) -> Result<(), StateError> {
        *value = self.open.index.get(&key).map_or(Vec::new(), |entry| entry.to_vec());
        Ok(())
    }

    fn set(&mut self, key: RowKey, value: Option<&[u8]>) {
        saw_if(KeyKind::Unchanged.of(key) == key, Seen::RowUnchanged);
        match value {
            Some(value) => Rc::make_mut(&mut self.open.index).insert(key, value.into()),
            None => Rc::make_mut(&mut self.open.index).remove(&key),
        };
    }

    fn scan(&self, range: Range<RowKey>) -> Range<RowKey> {
        range
    }

    fn next(&self, scan: &mut Range<RowKey>, value: &mut Vec<u8>) -> Result<Option<RowKey>, StateError> {
        let Some((key, entry)) = self.open.index.range(scan.clone()).next() else { return Ok(None) };
        (*value, scan.start) = (entry.to_vec(), RowKey(key.0 + 1));
        Ok(Some(*key))
    }

    fn push(&mut self, bucket: BucketRef<'_>, op: NewOp<'_>) {
        assert!(op.id > self.open.last_op, "op ids must rise, and lie beyond the last checkpoint");
        self.open.last_op = op.id;
        let lookup = matches!(bucket.space, Space::Lookup);
        let place = Rc::new((lookup, bucket.name.to_owned(), op.table.to_owned(), op.object_id.to_owned(), op.row));
        let replaced = match op.data {
            Some(data) => Rc::make_mut(&mut self.open.live).insert(place, (op.id, data.into())),
            None => Rc::make_mut(&mut self.open.live).remove(&place),
        };
        assert!(op.data.is_some() || replaced.is_some(), "a REMOVE of nothing");
        let repeats = replaced.as_ref().is_some_and(|(_, before)| Some(&**before) == op.data);
        assert!(!repeats || self.is_renewing, "a row was written again as it was");
        assert_eq!(replaced.map(|(id, _)| id), op.supersedes);
        self.log.iter_mut().for_each(|log| log.push(bucket, op));
    }

    fn wake(&mut self, _: ClientHash) {}

    fn checkpoint(&mut self, at: Position) {
        assert!(Some(at) > self.open.checkpoint && at.last_op() >= self.open.last_op);
        (self.open.checkpoint, self.open.last_op) = (Some(at), at.last_op());
        self.checkpoints.push((at, self.open.live.clone()));
        self.log.iter_mut().for_each(|log| log.batch.checkpoint(at));
    }

    fn activate(&mut self, at: Position) {
        assert_eq!(self.open.checkpoint, Some(at), "activated with no consistent checkpoint");
        self.open.activation = Some(at);
        self.log.iter_mut().for_each(|log| log.batch.activate(at));
    }

    fn export(&mut self, ticket: Ticket) {
        self.ticket = Some(ticket);
    }

    fn is_full(&self) -> bool {
        self.random.borrow_mut().u8(..8) == 0
    }

    fn cut(&mut self, delta: Delta) -> Result<(), StateError> {
        let bytes = delta.encode();
        self.open.saved.apply(Delta::decode(&bytes).unwrap().0);
        self.unsynced.push_back(self.open.clone());
        self.log.iter_mut().for_each(|log| log.append(&bytes));
        if let Some((ticket, log)) = self.ticket.take().zip(self.log.as_mut()) {
            self.exports.push((ticket, Export { contents: self.open.clone(), log: log.export() }));
            self.sync(usize::MAX);
        }
        Ok(())
    }
}
