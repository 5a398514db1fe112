//! The loop around the core, for one connection to Postgres.
//!
//! Invariant: only a position that the log has synced is confirmed. Postgres may discard what we
//! confirm, so confirming early loses rows. Confirming late only causes a replay, which is skipped.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{Notify, mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Interval, MissedTickBehavior};

use super::attach::Link;
use super::control::StopReason;
use super::core::{Core, Effect, Environment, Event, Identity, LivePut, Settings};
use super::disk::{Disk, Durable};
use super::host::Host;
use super::housekeeping;
use super::lifecycle::Agent;
use super::markers::{self, Outbox};
use super::reads::TableReader;
use super::reporter::Topic;
use crate::ids::{OpId, Position, random_bytes, unix_ms};
use crate::log::{BucketRef, Log, OpKind};
use crate::postgres::copy::Chunk;
use crate::postgres::{Connection, WalStream, catalog};
use crate::rules::Rules;
use crate::state::{HistoryRecord, StateError};
use crate::telemetry::status::AgentStatus;

const TICK: Duration = Duration::from_millis(100);
/// The longest that the stream may keep the loop from everything else.
const BURST: Duration = Duration::from_millis(10);
/// How late a catalog poll may be before checkpoints wait for it.
const POLL_GRACE: Duration = Duration::from_secs(2);
/// How long a write may wait for the disk before the agent calls itself unhealthy.
const SLOW_DISK: Duration = Duration::from_secs(3);
/// How long a leader that is stopping goes on for a spare to take over.
const HANDOVER: Duration = Duration::from_secs(5);

pub fn run(agent: &mut Agent, link: Link) -> StopReason {
    let opened = agent.history.as_mut().and_then(|history| Some((history.record.clone(), history.disk.take()?)));
    let Some((record, mut disk)) = opened else {
        return StopReason::Rebuild("the history has no recovery point".into());
    };
    let (why, in_step) = match Session::start(agent, record, &mut disk, link) {
        Ok(mut session) => {
            let Err(why) = session.turn_until_broken();
            // A core that halted may have stopped in the middle of a change.
            let in_step = !session.halted && !matches!(why, StopReason::Storage(_)) && session.finish().is_ok();
            // A helper that is blocked in place would otherwise run on into a runtime that is shutting down.
            session.events.close();
            Handle::current().block_on(session.helpers.shutdown());
            if session.core.heartbeat_at_ms().is_some() {
                agent.silences = 0;
            }
            (why, in_step)
        }
        Err(why) => (why, false),
    };
    match agent.history.as_mut().filter(|_| in_step) {
        Some(history) => history.disk = Some(disk),
        None => agent.host.close(disk),
    }
    why
}

struct Session<'a> {
    agent: &'a Agent,
    disk: &'a mut Disk,
    core: Core,
    halted: bool,
    wal: WalStream,
    events: mpsc::Receiver<Event>,
    event_sender: mpsc::Sender<Event>,
    durable: watch::Receiver<Durable>,
    /// As the host was last told.
    latest_activation: Option<Position>,
    outbox: Arc<Outbox>,
    poll: Arc<Poll>,
    reader: Arc<TableReader>,
    /// These end only by failing, but for the renewal of crowded buckets.
    helpers: JoinSet<Result<(), StopReason>>,
    renewing: Option<tokio::task::AbortHandle>,
    reads: JoinSet<()>,
    tick: Interval,
    beat: Interval,
    /// Counted in ticks, so that time in which we were not reading is left out.
    silent_for: Duration,
    /// How long the disk has had work and finished none, counted the same way.
    writing_for: Duration,
    /// Since when the agent has been stopping.
    leaving_since: Option<Instant>,
}

enum Input {
    Event(Event),
    Durable,
    Tick,
}

/// The catalog poll.
#[derive(Default)]
struct Poll {
    asked: Notify,
    /// When the latest read began and ended.
    latest: Mutex<Option<(Instant, Instant)>>,
}

impl<'a> Session<'a> {
    fn start(agent: &'a Agent, record: HistoryRecord, disk: &'a mut Disk, link: Link) -> Result<Self, StopReason> {
        let (host, config) = (&agent.host, &agent.host.config);
        let settings = Settings {
            rules: disk.rules().clone(),
            in_lineage: disk.log().header().additions.lineage.is_some(),
            publication: config.publication.clone(),
            identity: Identity {
                name: record.version.clone(),
                history: record.id,
                born_at_ms: agent.version.born_at_ms,
                connection: u64::from_le_bytes(random_bytes()),
            },
            keys: host.keys.clone(),
            secret: record.secret,
            max_row_bytes: config.max_row_bytes,
            chunk_span: (config.copy_chunk_bytes / Chunk::PAGE_BYTES).max(1) * Chunk::PAGE,
            chunks_in_flight: config.copy_workers + 1,
            rollback_window_ms: config.rollback_window.as_millis().try_into().unwrap_or(u64::MAX),
            known_columns: host.folder.metadata.known_columns()?,
        };
        let poll = Arc::new(Poll::default());
        let core = Core::new(settings, disk.saved().clone(), link.slot_lsn, environment(agent, &poll, Duration::ZERO))?;

        let (event_sender, events) = mpsc::channel(4);
        let outbox = Arc::new(Outbox::default());
        outbox.clock_offset.store(core.clock_offset(), Ordering::Relaxed);
        let connection = Arc::new(link.connection);
        let mut helpers = JoinSet::new();
        helpers.spawn(markers::emit(host.clone(), outbox.clone()));
        let (rules, publication) = (agent.rules.clone(), record.source.publication_oid);
        helpers.spawn(poll.clone().run(host.clone(), rules, publication, connection.clone(), event_sender.clone()));
        helpers.spawn(housekeeping::keep(
            host.clone(),
            record,
            connection,
            agent.desired.clone(),
            agent.reporter.clone(),
        ));
        Ok(Self {
            agent,
            durable: disk.durable(),
            disk,
            core,
            halted: false,
            latest_activation: None,
            wal: link.wal,
            reader: TableReader::new(host.clone(), agent.reporter.clone(), event_sender.clone()),
            events,
            event_sender,
            outbox,
            poll,
            helpers,
            renewing: None,
            reads: JoinSet::new(),
            tick: interval(TICK),
            beat: interval(config.heartbeat_interval),
            silent_for: Duration::ZERO,
            writing_for: Duration::ZERO,
            leaving_since: None,
        })
    }

    fn turn_until_broken(&mut self) -> Result<std::convert::Infallible, StopReason> {
        let runtime = Handle::current();
        loop {
            self.perform_effects()?;
            if self.leaving_since.is_some_and(|since| self.core.has_left() || since.elapsed() > HANDOVER) {
                return Err(StopReason::Stopped);
            }
            let input = runtime.block_on(self.next_input())?;
            self.core.set_environment(environment(self.agent, &self.poll, self.writing_for));
            let ticked = matches!(input, Input::Tick);
            match input {
                Input::Event(event) => self.step(event)?,
                Input::Durable => self.note_durable(),
                Input::Tick => self.on_tick()?,
            }
            self.drain_stream()?;
            self.disk.heartbeat_at_ms = self.core.heartbeat_at_ms();
            // While a sync is under way, commits gather in the open frame.
            if (self.core.is_urgent() || (ticked && self.core.has_unlogged())) && self.disk.wants_frame() {
                // Counted first, or a client could hold this frame's rows a tick before the status shows them.
                self.core.report_frame(&mut self.agent.reporter.status());
                self.core.cut(self.disk)?;
            }
        }
    }

    /// Every branch is cancel safe.
    async fn next_input(&mut self) -> Result<Input, StopReason> {
        loop {
            return Ok(tokio::select! {
                biased;
                () = self.agent.stop.cancelled(), if self.leaving_since.is_none() => {
                    self.leaving_since = Some(Instant::now());
                    Input::Event(Event::Leave)
                }
                changed = self.durable.changed() => changed.map(|()| Input::Durable).map_err(|_| self.disk.failure())?,
                _ = self.tick.tick() => Input::Tick,
                _ = self.beat.tick() => Input::Event(Event::Beat),
                Some(ended) = self.helpers.join_next() => match ended {
                    Ok(Ok(())) => continue,
                    Ok(Err(why)) => return Err(why),
                    Err(_) => return Err(StopReason::Stopped),
                },
                Some(event) = self.events.recv() => Input::Event(event),
                event = self.wal.next(), if self.core.wants_wal() => Input::Event(Event::Wal(event?)),
            });
        }
    }

    fn drain_stream(&mut self) -> Result<(), StopReason> {
        let began = Instant::now();
        for count in 1u32.. {
            let Some(event) = self.core.wants_wal().then(|| self.wal.next().now_or_never()).flatten() else { break };
            self.step(Event::Wal(event?))?;
            if count.is_multiple_of(64) && began.elapsed() > BURST {
                break;
            }
        }
        Ok(())
    }

    fn step(&mut self, event: Event) -> Result<(), StopReason> {
        if matches!(event, Event::Wal(_)) {
            self.silent_for = Duration::ZERO;
        }
        let stepped = self.core.step(event, self.disk);
        self.halted = stepped.is_err();
        Ok(stepped?)
    }

    /// Leaves everything on disk, where the next session starts from.
    fn finish(&mut self) -> Result<(), StopReason> {
        self.core.cut(self.disk)?;
        while !self.disk.is_idle() {
            Handle::current().block_on(self.durable.changed()).map_err(|_| self.disk.failure())?;
        }
        self.note_durable();
        self.core.report(&mut self.agent.reporter.status());
        Ok(())
    }

    fn perform_effects(&mut self) -> Result<(), StopReason> {
        for effect in self.core.take_effects() {
            match effect {
                Effect::Emit(marker) => self.outbox.push(marker),
                Effect::Pad(bytes) => self.outbox.pad(bytes),
                Effect::ReadCatalog => self.poll.asked.notify_one(),
                Effect::Read(table, read) => drop(self.reads.spawn(self.reader.clone().perform(table, read, false))),
                Effect::Refresh(table, read) => drop(self.reads.spawn(self.reader.clone().perform(table, read, true))),
                Effect::RememberColumns(ids) => self.agent.host.folder.metadata.add_known_columns(&ids)?,
                Effect::Retire => return Err(StopReason::Retire),
            }
        }
        self.outbox.clock_offset.store(self.core.clock_offset(), Ordering::Relaxed);
        Ok(())
    }

    fn note_durable(&mut self) {
        let durable = self.durable.borrow_and_update().clone();
        self.writing_for = Duration::ZERO;
        if self.core.may_confirm() {
            self.wal.confirm(durable.progress.resume_from_lsn);
        }
        let latest = durable.progress.activations.latest_activation();
        if std::mem::replace(&mut self.latest_activation, latest) != latest {
            self.agent.host.note_activation(self.disk.log().header().source, latest);
        }
        let mut status = self.agent.reporter.status();
        let (state, checkpoint) = (status.state, status.checkpoint);
        durable.describe(&mut status);
        if status.checkpoint != checkpoint {
            status.checkpoint_at_ms = Some(unix_ms());
        }
        if status.state != state {
            tracing::info!(version = %status.name, at = %durable.progress.resume_from_lsn, "now {:?}", status.state);
        }
    }

    fn on_tick(&mut self) -> Result<(), StopReason> {
        // Postgres is also silent while it decodes a large transaction, which a reconnect would only
        // start again. So we wait twice as long each time.
        let patience = self.agent.host.config.source_timeout * (1 << self.agent.silences.min(8));
        self.silent_for += if self.core.wants_wal() { TICK } else { Duration::ZERO };
        if self.silent_for > patience {
            return Err(StopReason::Silence(patience));
        }
        self.writing_for += if self.disk.is_idle() { Duration::ZERO } else { TICK };
        self.disk.collect_layer(false)?;
        self.agent.host.exports.expire();
        if let Some(damage) = self.disk.log().damage() {
            return Err(StateError::damaged("the log", damage).into());
        }
        while self.reads.try_join_next().is_some() {}
        if self.reads.is_empty() {
            self.reader.close_idle();
        }
        if self.renewing.as_ref().is_none_or(|task| task.is_finished()) {
            let crowded = self.disk.log().take_crowded_buckets();
            if !crowded.is_empty() {
                let (log, events) = (self.disk.log().clone(), self.event_sender.clone());
                self.renewing = Some(self.helpers.spawn_blocking(move || {
                    let mut buckets = crowded.iter().map(|(space, name)| BucketRef { space: *space, name });
                    Ok(buckets.try_for_each(|bucket| renew(&log, bucket, &events))?)
                }));
            }
        }

        let reporter = &self.agent.reporter;
        reporter.touch();
        self.core.report(&mut reporter.status());
        reporter.set(Topic::Tables, self.core.problems(self.agent.host.config.source_timeout));
        let durable = self.durable.borrow();
        if durable.heartbeat_at_ms.is_some() {
            reporter.clear(Topic::Storage);
        }
        if durable.progress.snapshot_done
            && durable.progress.checkpoint
                >= Some(Position(durable.progress.no_checkpoint_before.0 + durable.progress.clock_offset))
        {
            reporter.clear(Topic::Rebuild);
        }
        Ok(())
    }
}

impl Durable {
    pub(super) fn describe(&self, status: &mut AgentStatus) {
        let progress = &self.progress;
        status.state = progress.activations.state(progress.checkpoint.is_some());
        status.checkpoint = progress.checkpoint;
        status.activation = progress.activations.activation;
        status.resume_from_lsn = progress.resume_from_lsn;
        status.snapshot_done = progress.snapshot_done;
        status.heartbeat_at_ms = self.heartbeat_at_ms.unwrap_or(status.heartbeat_at_ms);
    }
}

impl Poll {
    async fn run(
        self: Arc<Self>,
        host: Arc<Host>,
        rules: Arc<Rules>,
        publication_oid: u32,
        connection: Arc<Connection>,
        events: mpsc::Sender<Event>,
    ) -> Result<(), StopReason> {
        loop {
            tokio::time::timeout(host.config.catalog_poll_interval, self.asked.notified()).await.ok();
            let began = Instant::now();
            let catalog = catalog::read(&connection, &host.source, rules.tables()).await?;
            if catalog.publication_oid != publication_oid {
                return Err(StopReason::Rebuild("the publication was replaced".into()));
            }
            let ended = Instant::now();
            *self.latest.lock() = Some((began, ended));
            if events.send(Event::Catalog(catalog)).await.is_err() {
                return Ok(());
            }
            // However often the core asks, the poll leaves Postgres alone for half of the time.
            tokio::time::sleep((ended - began).max(Duration::from_millis(5))).await;
        }
    }
}

fn environment(agent: &Agent, poll: &Poll, writing_for: Duration) -> Environment {
    let interval = agent.host.config.catalog_poll_interval;
    let is_recent = |(began, ended): (Instant, Instant)| ended.elapsed() < interval + (ended - began) * 3 + POLL_GRACE;
    Environment {
        now_ms: unix_ms(),
        intent: agent.desired.borrow().intent,
        catalog_is_recent: poll.latest.lock().is_some_and(is_recent),
        disk_keeps_up: writing_for < SLOW_DISK,
    }
}

/// Hands a bucket's live PUTs to the core, which writes again those that are still current.
fn renew(log: &Log, bucket: BucketRef, events: &mpsc::Sender<Event>) -> Result<(), StateError> {
    let Some(view) = log.view() else { return Ok(()) };
    let mut cursor = view.cursor(bucket, OpId(0))?;
    let (mut puts, mut bytes) = (Vec::new(), 0);
    while let Some(op) = cursor.next()? {
        if let OpKind::Put { row, data, .. } = op.kind {
            bytes += size_of::<LivePut>() + data.len();
            puts.push(LivePut { row, op: op.id, data: data.to_vec() });
        }
        if bytes > 256 << 10 {
            bytes = 0;
            if events.blocking_send(Event::Renew(std::mem::take(&mut puts))).is_err() {
                return Ok(());
            }
        }
    }
    events.blocking_send(Event::Renew(puts)).ok();
    Ok(())
}

fn interval(period: Duration) -> Interval {
    let mut interval = tokio::time::interval(period);
    interval.set_missed_tick_behavior(MissedTickBehavior::Delay);
    interval
}
