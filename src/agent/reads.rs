//! Carries out the core's reads of tables, on a few connections that exist only while there is work.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use postgres_protocol::escape::escape_identifier;
use tokio::sync::{Semaphore, mpsc};
use tokio::time::sleep;

use super::core::{ChunkRead, Event, Read, Reading, TableEpoch};
use super::host::Host;
use super::reporter::{Reporter, Topic};
use crate::postgres::copy::{self, Layout, Locked};
use crate::postgres::{Connection, Snapshot, SourceError, access, catalog, review, slots};
use crate::rules::TablePattern;
use crate::telemetry::status::{ErrorKind, Level, Problem};

const RETRY: Duration = Duration::from_secs(1);
/// How long a wait may last before it is reported.
const QUIET_WAIT: Duration = Duration::from_secs(2);

pub struct TableReader {
    host: Arc<Host>,
    reporter: Reporter,
    events: mpsc::Sender<Event>,
    permits: Semaphore,
    /// Keeps hundreds of tables that are yet to be measured from all queueing ahead of the first chunk.
    measure_permits: Semaphore,
    /// For a refresh, which may wait for a lock for as long as it likes.
    background_permit: Semaphore,
    idle: Mutex<Vec<Connection>>,
}

/// One read, which nobody wants once its table is gone.
struct Job<'a> {
    reader: &'a TableReader,
    table: Weak<TableEpoch>,
    epoch: u32,
    layout: Layout,
    /// No checkpoint waits for it.
    in_background: bool,
    measures: bool,
}

impl TableReader {
    pub fn new(host: Arc<Host>, reporter: Reporter, events: mpsc::Sender<Event>) -> Arc<Self> {
        let [permits, measure_permits] = [host.config.copy_workers; 2].map(Semaphore::new);
        Arc::new(Self {
            host,
            reporter,
            events,
            permits,
            measure_permits,
            background_permit: Semaphore::new(1),
            idle: Mutex::default(),
        })
    }

    pub fn close_idle(&self) {
        self.idle.lock().clear();
    }

    pub async fn perform(self: Arc<Self>, table: Weak<TableEpoch>, read: Read, in_background: bool) {
        let Some((epoch, layout)) = table.upgrade().map(|table| (table.number, table.layout.clone())) else { return };
        let job = Job { reader: &self, table, epoch, layout, in_background, measures: matches!(read, Read::Measure) };
        let topic = Topic::Read(job.layout.oid);
        while job.is_wanted() {
            let mut began = false;
            match job.attempt(&read, &mut began).await {
                Ok(reading) => {
                    job.deliver(reading).await;
                    break;
                }
                Err(error) => {
                    self.reporter.count(ErrorKind::Source);
                    self.reporter.set(topic, [job.weigh(job.problem(&error).await)]);
                    sleep(RETRY).await;
                    // Some of its rows are counted already, so it has to start afresh.
                    if began {
                        job.deliver(Reading::Outdated).await;
                        break;
                    }
                }
            }
        }
        self.reporter.clear(topic);
    }

    /// A fence says nothing about what another server has shown us.
    async fn connect(&self) -> Result<Connection, SourceError> {
        let slot = self.reporter.status().slot_name.clone();
        let connection = self.host.source.connect().await?;
        slots::need_same_server(&connection, &slot).await?;
        Ok(connection)
    }
}

impl Job<'_> {
    /// Runs `work` on a connection, and keeps that for later if it is given back.
    async fn with_connection<T, F>(&self, work: impl FnOnce(Connection) -> F) -> Result<T, SourceError>
    where
        F: Future<Output = Result<(T, Option<Connection>), SourceError>>,
    {
        let reader = self.reader;
        let _turn =
            if self.measures && !self.in_background { reader.measure_permits.acquire().await.ok() } else { None };
        let _permit = if self.in_background { &reader.background_permit } else { &reader.permits }.acquire().await;
        let idle = reader.idle.lock().pop().filter(|connection| !connection.is_closed());
        let connection = match idle {
            Some(connection) => connection,
            None => reader.connect().await?,
        };
        let (result, connection) = work(connection).await?;
        reader.idle.lock().extend(connection);
        Ok(result)
    }

    /// An error means that checkpoints are held.
    fn weigh(&self, problem: Problem) -> Problem {
        if self.in_background { Problem { level: Level::Warning, ..problem } } else { problem }
    }

    fn is_wanted(&self) -> bool {
        self.table.strong_count() > 0
    }

    async fn deliver(&self, result: Reading) -> bool {
        let event = Event::Read { oid: self.layout.oid, epoch: self.epoch, result };
        self.is_wanted() && self.reader.events.send(event).await.is_ok()
    }

    async fn attempt(&self, read: &Read, began: &mut bool) -> Result<Reading, SourceError> {
        match read {
            Read::Measure | Read::Whole => self.await_writers().await?,
            Read::Again { xids, .. } => self.await_visibility(xids).await?,
            Read::Chunk(_) => {}
        }
        let config = &self.reader.host.config;
        let chunk_bytes = config.copy_chunk_bytes as usize;
        let work = |connection| async move {
            let Some(table) = Locked::new(connection, &self.layout, config.allow_row_level_security).await? else {
                // The catalog may take a moment to show what has changed.
                sleep(Duration::from_millis(20)).await;
                return Ok((Reading::Outdated, None));
            };
            Ok(match read {
                Read::Measure => (Reading::Measured { end: table.end }, Some(table.release().await?)),
                Read::Chunk(ChunkRead { range, shares, is_wide }) => {
                    let max_bytes = 2 * chunk_bytes * shares / ChunkRead::SHARES;
                    let (chunk, connection) = table.chunk(range.clone(), max_bytes, *is_wide).await?;
                    (chunk.map_or_else(|| Reading::TooWide(range.clone()), Reading::Chunk), connection)
                }
                Read::Again { keys, .. } => {
                    let (reread, connection) = table.by_keys(keys, 2 * chunk_bytes).await?;
                    (Reading::Again(reread), connection)
                }
                Read::Whole => {
                    *began = self.deliver(Reading::WholeBegan(table.snapshot.clone())).await;
                    let rows = |text| self.deliver(Reading::WholeRows(text));
                    (Reading::WholeEnded, table.whole(chunk_bytes / 4, rows).await?)
                }
            })
        };
        match self.with_connection(work).await {
            Err(denied @ SourceError::Denied(_)) => self.read_if_empty(read).await?.ok_or(denied),
            result => result,
        }
    }

    /// A table with no rows, such as a new partition, can be copied before our role may read it.
    async fn read_if_empty(&self, read: &Read) -> Result<Option<Reading>, SourceError> {
        let look =
            |connection| async { Ok((copy::snapshot_if_empty(&connection, self.layout.oid).await?, Some(connection))) };
        Ok(match (read, self.with_connection(look).await?) {
            (Read::Measure, Some(_)) => Some(Reading::Measured { end: 0 }),
            (Read::Whole, Some(snapshot)) => {
                self.deliver(Reading::WholeBegan(snapshot)).await;
                Some(Reading::WholeEnded)
            }
            _ => None,
        })
    }

    /// Waits until every change to the table that has been streamed so far is visible.
    async fn await_writers(&self) -> Result<(), SourceError> {
        let list = || {
            self.with_connection(|connection| async {
                Ok((copy::writers(&connection, self.layout.oid).await?, Some(connection)))
            })
        };
        let (mut awaited, began) = (list().await?, Instant::now());
        while let Some(writer) = awaited.first().filter(|_| self.is_wanted()) {
            let holder = writer.pid.map_or("a prepared transaction".to_owned(), |pid| format!("process {pid}"));
            let fix = match writer.pid {
                Some(pid) => format!("Let it finish, or end it: SELECT pg_terminate_backend({pid});"),
                None => "Commit it or roll it back; pg_prepared_xacts lists it.".to_owned(),
            };
            self.pause(began, format!("the copy of {} waits for {holder}, which is writing to it", self.layout), fix)
                .await;
            let writers = list().await?;
            awaited.retain(|writer| writers.contains(writer));
        }
        Ok(())
    }

    async fn await_visibility(&self, xids: &[u32]) -> Result<(), SourceError> {
        let began = Instant::now();
        while self.is_wanted() {
            let look = |connection| async { Ok((Snapshot::current(&connection).await?, Some(connection))) };
            let snapshot = self.with_connection(look).await?;
            let Some(xid) = xids.iter().find(|xid| !snapshot.sees(**xid)) else { break };
            let message = format!("a row of {} cannot be read until transaction {xid} is visible", self.layout);
            self.pause(began, message, "It has committed, so it is probably waiting for a synchronous standby.".into())
                .await;
        }
        Ok(())
    }

    /// Looks again soon at first, as most waits are over at once.
    async fn pause(&self, began: Instant, message: String, fix: String) {
        if began.elapsed() > QUIET_WAIT {
            self.reader.reporter.set(Topic::Read(self.layout.oid), [self.weigh(Problem::error(message, fix))]);
        }
        sleep((began.elapsed() / 4).clamp(Duration::from_millis(1), Duration::from_millis(250))).await;
    }

    async fn problem(&self, error: &SourceError) -> Problem {
        let grants = if matches!(error, SourceError::Denied(_)) { self.missing_grants().await } else { None };
        Problem::error(format!("cannot copy {}: {error}", self.layout), grants.unwrap_or_else(|| error.fix()))
    }

    async fn missing_grants(&self) -> Option<String> {
        let host = &self.reader.host;
        let role = escape_identifier(&host.config.source.as_ref()?.user);
        let (schema, name) = self.layout.names.first()?.clone();
        let look = |connection| async {
            Ok((catalog::tables(&connection, &host.source, &[TablePattern { schema, name }]).await?, Some(connection)))
        };
        let shape = self.with_connection(look).await.ok()?.into_iter().find(|shape| shape.oid == self.layout.oid)?;
        let bypass = shape.row_security.then(|| review::bypass_row_security(&role));
        access::missing_grants(&shape, &self.layout, &role).or(bypass)
    }
}
