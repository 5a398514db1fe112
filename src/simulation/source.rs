//! A model of Postgres: two tables, a WAL, and commits that are streamed before they are visible.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use fastrand::Rng;

use super::table::{KEYED, KEYLESS, Row, Table};
use super::transaction::Transaction;
use crate::ids::{Lsn, Position};
use crate::postgres::catalog::Catalog;
use crate::postgres::copy::{Chunk, Layout, Reread};
use crate::postgres::{Snapshot, WalEvent};

pub const IDS: u32 = 24;

#[derive(Clone)]
pub struct Database {
    /// By table, then by the tuple's place.
    pub rows: BTreeMap<(u32, u64), Row>,
    pub tables: BTreeMap<u32, Rc<Table>>,
}

impl Database {
    pub fn table(&self, oid: u32) -> impl Iterator<Item = (u64, &Row)> {
        let end = if self.tables[&oid].is_renamed { oid } else { oid + 1 };
        self.rows.range((oid, 0)..(end, 0)).map(|((_, place), row)| (*place, row))
    }
}

/// With the table that it changes, as that was then.
pub type Streamed = (Option<Rc<Table>>, WalEvent);

pub struct Commit {
    pub lsn: Lsn,
    /// Between Begin and Commit.
    pub events: Vec<Streamed>,
    pub after: Rc<Database>,
}

impl Commit {
    pub fn end(&self) -> Lsn {
        Lsn(self.lsn.0 + 2)
    }
}

pub struct Source {
    /// A commit's xid is its index plus `FIRST_XID`.
    pub wal: Vec<Commit>,
    /// How many of the commits a new snapshot sees.
    visible: usize,
    /// Readers wait for a lock until this many are visible.
    locked_until: usize,
    pub end: Lsn,
}

pub const FIRST_XID: u32 = 1000;

impl Source {
    pub fn new(random: &mut Rng) -> Self {
        let tables = [KEYED, KEYLESS].map(|oid| (oid, Rc::new(Table::new(oid)))).into();
        let after = Rc::new(Database { rows: BTreeMap::new(), tables });
        let first = Commit { lsn: Lsn(10), events: Vec::new(), after };
        let mut source = Self { end: first.end(), wal: vec![first], visible: 1, locked_until: 0 };
        (0..random.usize(..60)).for_each(|_| source.write(random));
        source
    }

    /// The index of the last commit that a checkpoint there covers.
    pub fn commit_at(&self, position: Position) -> usize {
        self.wal.partition_point(|commit| commit.end().0 <= position.0) - 1
    }

    pub fn at(&self, position: Position) -> &Database {
        &self.wal[self.commit_at(position)].after
    }

    pub fn visible(&self) -> &Rc<Database> {
        &self.wal[self.visible - 1].after
    }

    pub fn latest(&self) -> &Rc<Database> {
        &self.wal[self.wal.len() - 1].after
    }

    pub fn is_locked(&self) -> bool {
        !self.sees(self.locked_until)
    }

    pub fn sees(&self, commits: usize) -> bool {
        self.visible >= commits
    }

    pub fn reveal(&mut self, commits: usize) {
        self.visible = self.wal.len().min(self.visible.saturating_add(commits));
    }

    pub fn snapshot(&self) -> Snapshot {
        format!("{0}:{0}:", FIRST_XID as usize + self.visible).parse().unwrap()
    }

    /// WAL that is not streamed.
    pub fn skip(&mut self, bytes: u64) {
        self.end.0 += bytes;
    }

    pub fn emit(&mut self, prefix: &str, content: Vec<u8>) {
        let message = WalEvent::Message { prefix: prefix.to_owned(), content: content.into() };
        self.commit(vec![(None, message)], self.latest().clone());
    }

    /// One transaction of random changes.
    pub fn write(&mut self, random: &mut Rng) {
        self.transact(|transaction| {
            for _ in 0..random.usize(1..5) {
                let oid = if random.u8(..4) == 0 { KEYLESS } else { KEYED };
                if random.u16(..400) == 0 { transaction.truncate(oid) } else { transaction.change(oid, random) }
            }
        });
    }

    pub fn transact(&mut self, work: impl FnOnce(&mut Transaction)) {
        let (xid, database) = (FIRST_XID + self.wal.len() as u32, Database::clone(self.latest()));
        let mut transaction = Transaction { xid, database, events: Vec::new(), is_exclusive: false };
        work(&mut transaction);
        // It gets its locks only once those who held them are visible.
        if transaction.is_exclusive {
            self.reveal(usize::MAX);
        }
        self.visible = self.visible.max(self.locked_until);
        self.commit(transaction.events, Rc::new(transaction.database));
        if transaction.is_exclusive {
            self.locked_until = self.wal.len();
        }
    }

    pub fn catalog(&self) -> Catalog {
        let tables = self.visible().tables.values().filter(|table| !table.is_renamed).map(|table| table.shape());
        Catalog { snapshot: self.snapshot(), wal_end: self.end, publication_oid: 1, tables: tables.collect() }
    }

    pub fn chunk(&self, layout: &Layout, range: Range<u64>, most: usize) -> Chunk {
        let rows = self.visible().table(layout.oid).filter(|(place, _)| range.contains(place));
        let rows = Vec::from_iter(rows.take(most));
        let end = if rows.len() == most { rows[most - 1].0 + 1 } else { range.end };
        let text = Vec::from_iter(rows.iter().map(|(_, row)| row.line(layout))).concat();
        Chunk { text, wires: None, read: range.start..end, unread: end..range.end }
    }

    pub fn reread(&self, layout: &Layout, keys: &[Vec<Option<String>>]) -> Reread {
        let rows = self.visible().table(KEYED).filter(|(_, row)| keys.contains(&vec![Some(row.id.to_string())]));
        let text = Vec::from_iter(rows.map(|(_, row)| row.line(layout))).concat();
        Reread { snapshot: self.snapshot(), text, exhausted_keys: keys.to_vec() }
    }

    fn commit(&mut self, events: Vec<Streamed>, after: Rc<Database>) {
        let commit = Commit { lsn: self.end, events, after };
        self.end = commit.end();
        self.wal.push(commit);
    }
}
