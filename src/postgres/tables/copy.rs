//! Reads table rows with COPY.
//!
//! Invariant: rows are read under a lock, and only after checking under that lock that the table is as
//! its layout says, both now and in the snapshot. An older snapshot would see a rewritten table as
//! empty, with no error.

use std::fmt;
use std::ops::Range;
use std::pin::pin;

use futures_util::TryStreamExt;
use futures_util::future::join;
use postgres_protocol::escape::{escape_identifier, escape_literal};
use serde::{Deserialize, Serialize};
use tokio_postgres::types::Type;

use super::copy_binary::Wire;
use crate::postgres::connect::connection::parse;
use crate::postgres::{Column, Connection, Membership, Snapshot, SourceError, TableShape};

/// All that matters to us about a table.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    pub oid: u32,
    /// Schema and name: its own, then those of the partitioned tables above it.
    pub names: Vec<(String, String)>,
    /// Those that the rules use or that identify a row. With no key, all of them do.
    pub columns: Vec<Column>,
    /// Positions in `columns`.
    pub key: Vec<usize>,
    pub relfilenode: u32,
    pub membership: Membership,
    /// The number and name of every column that the stream carries. Format 1 kept neither this nor the next.
    #[serde(default)]
    pub streamed: Vec<(i16, String)>,
    #[serde(default)]
    pub highest_attnum: Option<i16>,
}

impl Layout {
    pub fn new(shape: &TableShape, used: &[bool]) -> Self {
        let needed = |at: &usize| used[*at] || shape.key.is_empty() || shape.key.contains(at);
        let kept: Vec<usize> = (0..shape.columns.len()).filter(needed).collect();
        Self {
            oid: shape.oid,
            names: shape.names.clone(),
            columns: kept.iter().map(|&at| shape.columns[at].clone()).collect(),
            key: (0..kept.len()).filter(|&at| shape.key.contains(&kept[at])).collect(),
            relfilenode: shape.relfilenode,
            membership: shape.published.clone().unwrap_or_default(),
            streamed: shape.columns.iter().map(|column| (column.attnum, column.name.clone())).collect(),
            highest_attnum: Some(shape.highest_attnum),
        }
    }

    pub fn streams(&self, column: &Column) -> bool {
        self.streamed.iter().any(|(attnum, name)| (*attnum, name) == (column.attnum, &column.name))
    }

    /// Whether a read of one gives what a read of the other would.
    pub fn reads_like(&self, other: &Self) -> bool {
        let read = |column: &Column| (column.attnum, column.name.clone(), column.type_oid, column.typmod);
        (self.oid, self.relfilenode, &self.membership) == (other.oid, other.relfilenode, &other.membership)
            && self.columns.iter().map(read).eq(other.columns.iter().map(read))
    }

    pub fn quoted_name(&self) -> String {
        super::catalog::quote_own(&self.names)
    }

    /// Each line holds the layout's columns and then, `with_places`, the tuple's place.
    fn copy_statement(&self, condition: &str, with_places: bool) -> String {
        let columns = self.columns.iter().map(|column| escape_identifier(&column.name));
        let columns = Vec::from_iter(columns.chain(with_places.then(|| "ctid".into()))).join(", ");
        let filter = self.membership.row_filter.as_deref().unwrap_or("true");
        format!("COPY (SELECT {columns} FROM ONLY {} WHERE ({filter}) AND {condition}) TO STDOUT", self.quoted_name())
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.names.first().map_or(Ok(()), |(schema, name)| write!(f, "{schema}.{name}"))
    }
}

/// The rows of a range of tuple places. A place is a page's number times [`Chunk::PAGE`], plus the
/// tuple's number on that page.
#[derive(Default)]
pub struct Chunk {
    pub text: Vec<u8>,
    /// If `text` is binary.
    pub wires: Option<Vec<Wire>>,
    pub read: Range<u64>,
    /// The rest of the range, if the rows were too wide to take them all.
    pub unread: Range<u64>,
}

impl Chunk {
    /// A place as a SQL literal.
    pub fn tid(place: u64) -> String {
        format!("'({},{})'", place / Self::PAGE, place % Self::PAGE)
    }

    pub const PAGE: u64 = 1 << 16;
    /// In nearly every build of Postgres. It only sizes chunks.
    pub const PAGE_BYTES: u64 = 8192;
}

pub struct Reread {
    pub snapshot: Snapshot,
    pub text: Vec<u8>,
    /// The keys asked for, unless the rows were too wide to take them all.
    pub exhausted_keys: Vec<Vec<Option<String>>>,
}

/// A transaction that holds a write lock on a table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Writer {
    pub transaction: String,
    /// `None` for a prepared transaction.
    pub pid: Option<i32>,
}

/// The transactions that have written to the table and may have committed without being visible.
///
/// A commit can be streamed long before others see it, as when it waits for a synchronous standby.
/// It keeps its locks until they do. One that is idle has not committed.
pub async fn writers(connection: &Connection, oid: u32) -> Result<Vec<Writer>, SourceError> {
    let sql = "SELECT DISTINCT l.virtualtransaction, l.pid FROM pg_locks l LEFT JOIN pg_stat_activity a USING (pid)
               WHERE l.locktype = 'relation' AND l.relation = $1 AND l.granted
                 AND l.database = (SELECT oid FROM pg_database WHERE datname = current_database())
                 AND l.mode IN ('RowExclusiveLock', 'AccessExclusiveLock')
                 AND coalesce(a.state, '') NOT LIKE 'idle in transaction%'";
    let rows = connection.query(&connection.prepared(sql).await?, &[&oid]).await?;
    rows.iter().map(|row| Ok(Writer { transaction: row.try_get(0)?, pid: row.try_get(1)? })).collect()
}

/// A snapshot, if the table held no row even after it. This needs no privilege on the table.
pub async fn snapshot_if_empty(connection: &Connection, oid: u32) -> Result<Option<Snapshot>, SourceError> {
    let snapshot = Snapshot::current(connection).await?;
    let row = connection.query_typed_one("SELECT pg_relation_size($1::regclass)", &[(&oid, Type::OID)]).await?;
    Ok((row.try_get::<_, Option<i64>>(0)? == Some(0)).then_some(snapshot))
}

/// A read-only transaction on a table that is locked and as its layout says.
///
/// Each read ends it. Where a read gives no connection back, it stopped early, and closing the
/// connection is what cancels the rest.
pub struct Locked<'a> {
    connection: Connection,
    layout: &'a Layout,
    pub snapshot: Snapshot,
    /// The place after the table's last tuple.
    pub end: u64,
}

impl<'a> Locked<'a> {
    /// `None` if the table has changed. With `row_security` off, a policy is an error, not a shorter copy.
    pub async fn new(
        connection: Connection,
        layout: &'a Layout,
        row_security: bool,
    ) -> Result<Option<Self>, SourceError> {
        const MAY_LOCK: &str = "SELECT has_table_privilege($1::oid, 'SELECT') IS TRUE";
        // The last two tests are of the present, where pg_class and pg_attribute show the snapshot.
        const SHAPE: &str = "
            SELECT pg_current_snapshot()::text, c.oid::text, c.relfilenode::text,
                   (pg_relation_size(c.oid) / current_setting('block_size')::int)::text,
                   a.attnum::text, a.attname::text, a.atttypid::text, a.atttypmod::text
            FROM pg_class c LEFT JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
            WHERE c.oid = $1::text::regclass AND c.relfilenode = pg_relation_filenode(c.oid)
              AND a.attname::text IS NOT DISTINCT FROM
                  (pg_identify_object_as_address(c.tableoid, c.oid, a.attnum)).object_names[3]";
        let (may_lock, shape) = (connection.prepared(MAY_LOCK).await?, connection.prepared(SHAPE).await?);
        let table = layout.quoted_name();
        // A role with single columns may not use LOCK. A query takes the same lock, but its snapshot first.
        let lock = match connection.query_one(&may_lock, &[&layout.oid]).await?.try_get(0)? {
            true => format!("LOCK TABLE ONLY {table} IN ACCESS SHARE MODE"),
            false => format!("SELECT FROM ONLY {table} LIMIT 0"),
        };
        let begin =
            format!("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL row_security = {row_security}; {lock}");
        // They are sent together, and run in this order.
        let (begun, reply) = join(connection.batch_execute(&begin), connection.query(&shape, &[&table])).await;
        let reply = match begun.and(reply).map_err(SourceError::from) {
            // No such table, no such schema, or no longer a table.
            Err(error) if matches!(error.code(), Some("42P01" | "3F000" | "42809")) => return Ok(None),
            reply => reply?,
        };
        let rows: Vec<[&str; 8]> =
            reply.iter().map(|row| std::array::from_fn(|at| row.try_get(at).unwrap_or(""))).collect();
        let Some(&[snapshot, oid, relfilenode, pages, ..]) = rows.first() else { return Ok(None) };
        let is_there = |column: &Column| {
            let wanted = [
                column.attnum.to_string(),
                column.name.clone(),
                column.type_oid.to_string(),
                column.typmod.to_string(),
            ];
            rows.iter().any(|row| row[4..] == wanted)
        };
        let same_file = (parse(oid)?, parse(relfilenode)?) == (layout.oid, layout.relfilenode);
        if !same_file || !layout.columns.iter().all(is_there) {
            return Ok(None);
        }
        Ok(Some(Self { connection, layout, snapshot: parse(snapshot)?, end: parse::<u64>(pages)? * Chunk::PAGE }))
    }

    pub async fn release(self) -> Result<Connection, SourceError> {
        self.connection.batch_execute("COMMIT").await?;
        Ok(self.connection)
    }

    /// Stops after the row that takes the text to `max_bytes`. To tell where that was, it must read `with_places`,
    /// which costs Postgres a sixth more. Without them it then gives no chunk.
    pub async fn chunk(
        self,
        range: Range<u64>,
        max_bytes: usize,
        with_places: bool,
    ) -> Result<(Option<Chunk>, Option<Connection>), SourceError> {
        // Leaves only the plans that give tuples in the order of their places.
        const IN_ORDER: &str = "SET LOCAL enable_seqscan = off; SET LOCAL enable_tidscan = on;
            SET LOCAL enable_indexscan = off; SET LOCAL enable_bitmapscan = off;
            SET LOCAL max_parallel_workers_per_gather = 0; SET LOCAL synchronize_seqscans = off";
        self.connection.batch_execute(IN_ORDER).await?;
        let condition = format!("ctid >= {} AND ctid < {}", Chunk::tid(range.start), Chunk::tid(range.end));
        let wires =
            if with_places { None } else { self.layout.columns.iter().map(Wire::of).collect::<Option<Vec<_>>>() };
        let format = if wires.is_some() { " (FORMAT binary)" } else { "" };
        let statement = self.layout.copy_statement(&condition, with_places) + format;
        let stored_bytes = (range.end - range.start) / Chunk::PAGE * Chunk::PAGE_BYTES;
        let expected_bytes = max_bytes.min((stored_bytes + stored_bytes / 4) as usize);
        let (text, connection) = self.up_to(&statement, Vec::with_capacity(expected_bytes), max_bytes).await?;
        let end = match connection {
            Some(_) => range.end,
            None if !with_places => return Ok((None, None)),
            None => last_place(&text).filter(|last| range.contains(last)).ok_or(crate::codec::Malformed)? + 1,
        };
        Ok((Some(Chunk { text, wires, read: range.start..end, unread: end..range.end }), connection))
    }

    pub async fn by_keys(
        self,
        keys: &[Vec<Option<String>>],
        max_bytes: usize,
    ) -> Result<(Reread, Option<Connection>), SourceError> {
        let comparisons = self.key_comparisons().await?;
        let equal = |(text, (start, kind)): (&Option<String>, &(String, String))| {
            format!("{start} {}::{kind}", text.as_deref().map_or("NULL".to_owned(), escape_literal))
        };
        let is_row = |key: &Vec<_>| key.iter().zip(&comparisons).map(equal).collect::<Vec<_>>().join(" AND ");
        let wanted = keys.iter().map(is_row).collect::<Vec<_>>().join(" OR ");
        let snapshot = self.snapshot.clone();
        let statement = self.layout.copy_statement(&format!("({wanted})"), false);
        let (text, connection) = self.up_to(&statement, Vec::new(), max_bytes).await?;
        let exhausted_keys = if connection.is_some() { keys.to_vec() } else { Vec::new() };
        Ok((Reread { snapshot, text, exhausted_keys }, connection))
    }

    /// For each column of the key, a comparison up to its right side, and that side's type.
    ///
    /// A bare `=` would not do: an extension's operator is not on our search path, and a domain over
    /// an enum has none.
    async fn key_comparisons(&self) -> Result<Vec<(String, String)>, SourceError> {
        const SQL: &str = "
            WITH RECURSIVE key AS (
                SELECT * FROM unnest($1) WITH ORDINALITY AS given(oid, place)
                UNION ALL SELECT typbasetype, place FROM key JOIN pg_type USING (oid) WHERE typtype = 'd')
            SELECT format_type(t.oid, -1), coalesce((
                SELECT format('OPERATOR(%s.%s)', o.oprnamespace::regnamespace, o.oprname)
                FROM pg_opclass c JOIN pg_am am ON am.oid = c.opcmethod AND am.amname = 'btree'
                JOIN pg_amop m ON (m.amopfamily, m.amoplefttype, m.amoprighttype, m.amopstrategy) = (c.opcfamily, t.oid, t.oid, 3)
                JOIN pg_operator o ON o.oid = m.amopopr
                WHERE c.opcintype = t.oid AND c.opcdefault), '=')
            FROM key JOIN pg_type t USING (oid) WHERE t.typtype <> 'd' ORDER BY place";
        let columns = || self.layout.key.iter().map(|&at| &self.layout.columns[at]);
        let types: Vec<u32> = columns().map(|column| column.type_oid).collect();
        let rows = self.connection.query_typed(SQL, &[(&types, Type::OID_ARRAY)]).await?;
        let comparison = |(column, row): (&Column, &tokio_postgres::Row)| {
            let (kind, operator): (String, &str) = (row.try_get(0)?, row.try_get(1)?);
            Ok((format!("{}::{kind} {operator}", escape_identifier(&column.name)), kind))
        };
        columns().zip(&rows).map(comparison).collect()
    }

    /// Hands over every row, about `batch_bytes` at a time, until `deliver` says to stop.
    pub async fn whole<F: Future<Output = bool>>(
        self,
        batch_bytes: usize,
        mut deliver: impl FnMut(Vec<u8>) -> F,
    ) -> Result<Option<Connection>, SourceError> {
        let mut rows = pin!(self.connection.copy_out(&self.layout.copy_statement("true", false)).await?);
        let mut text = Vec::new();
        while let Some(row) = rows.try_next().await? {
            text.extend_from_slice(&row);
            if is_full(&text, batch_bytes) && !deliver(std::mem::take(&mut text)).await {
                return Ok(None);
            }
        }
        let connection = self.release().await?;
        Ok(deliver(text).await.then_some(connection))
    }

    async fn up_to(
        self,
        statement: &str,
        mut text: Vec<u8>,
        max_bytes: usize,
    ) -> Result<(Vec<u8>, Option<Connection>), SourceError> {
        let mut rows = pin!(self.connection.copy_out(statement).await?);
        while let Some(row) = rows.try_next().await? {
            text.extend_from_slice(&row);
            if text.len() >= max_bytes {
                return Ok((text, None));
            }
        }
        Ok((text, Some(self.release().await?)))
    }
}

fn is_full(text: &[u8], limit: usize) -> bool {
    text.len() >= limit && text.ends_with(b"\n")
}

/// The place of the last line's tuple, which the line ends with as `(page,number)`.
fn last_place(text: &[u8]) -> Option<u64> {
    let place = text.strip_suffix(b")\n")?.rsplit(|&byte| byte == b'(').next()?;
    let (page, number) = str::from_utf8(place).ok()?.split_once(',')?;
    Some(u64::from(page.parse::<u32>().ok()?) * Chunk::PAGE + u64::from(number.parse::<u16>().ok()?))
}
