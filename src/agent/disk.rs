//! The core's store on disk: the log, the row index and the recovery point.
//!
//! Invariant: each step waits until the one before it is on disk. First the frames, then the index
//! layer that they are the redo for, then the recovery point past that layer. Only then may the log
//! let the frames go.
//!
//! The core's thread only fills frames. [`super::disk_threads`] do the writing.

use std::cell::Cell;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::mpsc::{Receiver, channel, sync_channel};
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::core::{Delta, Progress, Saved, Store, Ticket};
use super::disk_threads::{Appender, Flush, Flusher, Frame, LayerEnd, QUEUED_FRAMES, Worker};
use super::entries::Entries;
use super::fork::export::Exports;
use super::reporter::Reporter;
use crate::ids::{ClientHash, Position, RowKey};
use crate::log::{Batch, BucketRef, FrameSeq, Header, Log, NewOp, Writer};
use crate::rules::Rules;
use crate::state::{Folder, HistoryRecord, RecoveryPoint, RowIndex, Scan, StateError};

const FRAME_BYTES: usize = 1 << 20;
/// Nobody reads a first copy before it ends, so its ops gather into frames that become segments at once. That
/// spares writing them twice. A crash loses the one that is gathering, and the one that is being written.
const GATHERED_BYTES: usize = 28 << 20;
/// Of those, for the row index. It is also held in the overlay, and counts there only when the frame is cut.
const GATHERED_REDO_BYTES: usize = 10 << 20;
/// Only after this much, so that a copy which is often cut short still gets on.
const GATHER_AFTER: usize = 8 << 20;
const GATHER_FOR: Duration = Duration::from_millis(500);
/// Less goes by way of the memtable, or a slow copy would leave many small segments.
const SEAL_FROM: usize = 12 << 20;
/// A frame that would take those not yet written past this waits for them, however few they are.
const UNWRITTEN_BYTES: usize = 8 << 20;
/// The most log that a restart has to replay, in full overlays. A frame counts as at least `FRAME_WEIGHT`.
const REDO_OVERLAYS: usize = 5;
/// The same in bytes at the end of a copy, after which the log may stay quiet for long.
const REDO_AFTER_COPY: usize = 4 << 20;
const FRAME_WEIGHT: usize = 512;

/// What has reached the disk.
#[derive(Clone)]
pub struct Durable {
    pub frame: u64,
    pub progress: Progress,
    pub heartbeat_at_ms: Option<u64>,
}

pub struct Disk {
    // Dropped in this order, so that the writer's last layer is still ingested.
    writer: Worker<Frame>,
    flusher: Worker<Flush>,
    entries: Entries,
    log: Arc<Log>,
    /// In the groups that the log was written with.
    rules: Arc<Rules>,
    batch: Batch,
    last_cut: Instant,
    export: Option<Ticket>,
    /// Gives back the batch of each frame that has been written.
    written: Receiver<Batch>,
    /// As of the last frame that was cut.
    saved: Saved,
    frames_cut: u64,
    /// In the frames that were cut since it was opened.
    cut_bytes: usize,
    /// The sizes of the frames that the log's thread has yet to write, oldest first.
    unwritten: VecDeque<usize>,
    redo_bytes: usize,
    /// Gives a message for each layer that is ingested.
    ingested: Receiver<()>,
    flushing: bool,
    durable: watch::Receiver<Durable>,
    /// Travels with the next frame.
    pub heartbeat_at_ms: Option<u64>,
    scanned: Cell<u32>,
    reporter: Reporter,
    stop: CancellationToken,
}

impl Disk {
    /// The recovery point comes last, and shows that the history is whole.
    pub fn create(folder: &Folder, header: Header, saved: Saved) -> Result<(), StateError> {
        let id = header.history;
        folder.create_history(id)?;
        drop(Writer::create(&folder.log_dir(id), header)?);
        folder.metadata.put_recovery_point(id, &RecoveryPoint { frame: 0, state: saved.encode() })
    }

    /// `None` if the history's creation was never finished.
    pub fn open(
        folder: &Arc<Folder>,
        &HistoryRecord { id, secret, .. }: &HistoryRecord,
        rules: &Rules,
        exports: Arc<Exports>,
        reporter: Reporter,
        stop: CancellationToken,
    ) -> Result<Option<Self>, StateError> {
        let Some(RecoveryPoint { frame, state }) = folder.metadata.recovery_point(id)? else { return Ok(None) };
        let mut saved = Saved::decode(&state).map_err(|error| StateError::damaged("the metadata", error))?;
        Writer::store_ids(&folder.log_dir(id), rules.ids())?;
        let mut writer = Writer::open(&folder.log_dir(id))?;
        let rules = Arc::new(writer.log().header().compile().map_err(|error| StateError::damaged("the log", error))?);
        let frames_cut = writer.last_frame().0;
        if frames_cut < frame {
            return Err(StateError::damaged("the log", format!("it ends at frame {frames_cut}, before frame {frame}")));
        }
        if frame == 0 {
            // Nothing in it is needed yet, and its creation may have been cut short.
            folder.remove_index(id)?;
        }
        let mut index = RowIndex::open(&folder.index_dir(id), FrameSeq(frame))?;
        let mut redo_bytes = 0;
        writer.replay(FrameSeq(frame), |_, private| {
            let (delta, redo) = Delta::decode(private).map_err(|error| StateError::damaged("the log", error))?;
            saved.apply(delta);
            redo_bytes += private.len() + FRAME_WEIGHT;
            index.replay(redo)
        })?;
        writer.release(FrameSeq(frame));

        let released = Arc::new(AtomicU64::new(frame));
        let (report_ingested, ingested) = sync_channel(1);
        let flusher =
            Flusher { folder: folder.clone(), id, secret, exports, released: released.clone(), report_ingested };

        let log = writer.log();
        let start = Durable { frame: frames_cut, progress: saved.progress.clone(), heartbeat_at_ms: None };
        let (publish, durable) = watch::channel(start);
        // It holds no more than `unwritten` lists.
        let (give_back, written) = channel();
        let appender = Appender { writer, released, publish, give_back };
        Ok(Some(Self {
            writer: Worker::spawn("log", QUEUED_FRAMES, move |frames| appender.run(&frames))?,
            flusher: Worker::spawn("index", 1, move |flushes| flusher.run(flushes))?,
            entries: Entries::new(index)?,
            log,
            rules,
            batch: Batch::default(),
            last_cut: Instant::now(),
            export: None,
            written,
            unwritten: VecDeque::new(),
            saved,
            frames_cut,
            cut_bytes: 0,
            redo_bytes,
            ingested,
            flushing: false,
            durable,
            heartbeat_at_ms: None,
            scanned: Cell::new(0),
            reporter,
            stop,
        }))
    }

    pub fn log(&self) -> &Arc<Log> {
        &self.log
    }

    pub fn rules(&self) -> &Arc<Rules> {
        &self.rules
    }

    /// Changes the saved state between sessions, and returns once that is on disk.
    pub async fn amend(&mut self, change: impl FnOnce(&mut Saved)) -> Result<(), StateError> {
        let mut saved = self.saved.clone();
        change(&mut saved);
        let tables = saved.tables.into_iter().map(|(oid, table)| (oid, Some(table))).collect();
        self.cut(Delta { progress: saved.progress, tables })?;
        let (mut durable, frame) = (self.durable(), self.frames_cut);
        let is_written = durable.wait_for(|durable| durable.frame == frame).await.is_ok();
        if is_written { Ok(()) } else { Err(self.failure()) }
    }

    pub fn saved(&self) -> &Saved {
        &self.saved
    }

    /// It closes if a write fails; [`Self::failure`] then says why.
    pub fn durable(&self) -> watch::Receiver<Durable> {
        self.durable.clone()
    }

    pub fn failure(&mut self) -> StateError {
        self.writer.failure()
    }

    /// Whether every frame that was cut is on disk.
    pub fn is_idle(&self) -> bool {
        self.durable.borrow().frame == self.frames_cut
    }

    /// Whether a frame that is not full should be cut now.
    pub fn wants_frame(&self) -> bool {
        self.is_idle() && !(self.gathers() && self.batch.can_seal() && self.last_cut.elapsed() < GATHER_FOR)
    }

    fn gathers(&self) -> bool {
        let progress = &self.saved.progress;
        let is_first_copy = !progress.snapshot_done && progress.checkpoint.is_none();
        is_first_copy && self.cut_bytes >= GATHER_AFTER && self.log.header().additions.lineage.is_some()
    }

    /// Waits until a frame of this size may be queued. Returns an empty batch.
    fn make_room(&mut self, bytes: usize) -> Result<Batch, StateError> {
        let mut spare = None;
        while !self.unwritten.is_empty() {
            spare = Some(match self.written.try_recv() {
                Ok(batch) => batch,
                Err(_) if self.unwritten.iter().sum::<usize>() + bytes <= UNWRITTEN_BYTES => break,
                Err(_) => self.written.recv().map_err(|_| self.writer.failure())?,
            });
            self.unwritten.pop_front();
        }
        Ok(spare.unwrap_or_default())
    }

    /// Frees the overlay of a layer that has been ingested. With `wait`, blocks until it has.
    pub fn collect_layer(&mut self, wait: bool) -> Result<(), StateError> {
        use std::sync::mpsc::RecvTimeoutError::{Disconnected, Timeout};
        let patience = Duration::from_millis(if wait { 100 } else { 0 });
        while self.flushing {
            match self.ingested.recv_timeout(patience) {
                Ok(()) => {
                    self.entries.index.layer_ingested();
                    self.flushing = false;
                }
                Err(Disconnected) => return Err(self.flusher.failure()),
                Err(Timeout) if self.durable.has_changed().is_err() => return Err(self.failure()),
                Err(Timeout) if wait => self.reporter.touch(),
                Err(Timeout) => break,
            }
        }
        Ok(())
    }
}

impl Store for Disk {
    type Scan = Scan;

    fn get(&self, key: RowKey, value: &mut Vec<u8>) -> Result<(), StateError> {
        self.entries.get(key, value)
    }

    fn set(&mut self, key: RowKey, value: Option<&[u8]>) {
        self.entries.set(key, value);
    }

    fn scan(&self, range: Range<RowKey>) -> Scan {
        self.entries.index.scan(range)
    }

    /// A scan of a large table is the one long step of the core, so it shows life and heeds a shutdown.
    fn next(&self, scan: &mut Scan, value: &mut Vec<u8>) -> Result<Option<RowKey>, StateError> {
        self.scanned.set(self.scanned.get().wrapping_add(1));
        if self.scanned.get().is_multiple_of(1 << 14) {
            self.reporter.touch();
            if self.stop.is_cancelled() {
                return Err(StateError::io("the row index")(std::io::ErrorKind::Interrupted.into()));
            }
        }
        self.entries.next(scan, value)
    }

    fn push(&mut self, bucket: BucketRef<'_>, op: NewOp<'_>) {
        self.batch.push(bucket, op);
    }

    fn wake(&mut self, client: ClientHash) {
        self.batch.wake(client);
    }

    fn checkpoint(&mut self, at: Position) {
        self.batch.checkpoint(at);
    }

    fn activate(&mut self, at: Position) {
        self.batch.activate(at);
    }

    fn export(&mut self, ticket: Ticket) {
        self.export = Some(ticket);
    }

    fn is_full(&self) -> bool {
        let redo = self.entries.index.redo_bytes();
        let bytes = self.batch.bytes() + redo;
        bytes >= FRAME_BYTES && (bytes >= GATHERED_BYTES || redo >= GATHERED_REDO_BYTES || !self.gathers())
    }

    fn cut(&mut self, delta: Delta) -> Result<(), StateError> {
        let mut private = delta.encode();
        private.extend_from_slice(self.entries.index.take_redo());
        let copy_ended = delta.progress.snapshot_done && !self.saved.progress.snapshot_done;
        let (is_first_copy, gathers) = (self.saved.progress.checkpoint.is_none(), self.gathers());
        if copy_ended {
            self.entries.index.end_copy(!is_first_copy);
        }
        self.saved.apply(delta);
        self.frames_cut += 1;
        let bytes = private.len() + self.batch.bytes();
        self.cut_bytes = self.cut_bytes.saturating_add(bytes);
        let clears_frames = copy_ended && is_first_copy && self.cut_bytes >= REDO_AFTER_COPY;
        let is_segment = gathers && self.batch.can_seal() && (clears_frames || bytes >= SEAL_FROM);
        self.redo_bytes += FRAME_WEIGHT + if is_segment { private.len() } else { bytes };

        let index = &self.entries.index;
        let must_flush = clears_frames || self.export.is_some() || index.overlay_bytes() >= index.overlay_limit();
        self.collect_layer(must_flush)?;
        let redo_limit = if copy_ended { REDO_AFTER_COPY } else { REDO_OVERLAYS * self.entries.index.overlay_limit() };
        let mut ends_layer = None;
        if !self.flushing && (must_flush || self.redo_bytes >= redo_limit) {
            (self.flushing, self.redo_bytes) = (true, 0);
            let point = RecoveryPoint { frame: self.frames_cut, state: self.saved.encode() };
            let export = self.export.take().map(|ticket| (ticket, self.saved.clone()));
            let (tell, on_disk) = channel();
            ends_layer = Some(LayerEnd { tell, is_exported: export.is_some(), clears_frames });
            self.flusher.send(Flush { layer: self.entries.index.freeze(), point, export, on_disk })?;
        }

        let spare = self.make_room(bytes)?;
        let batch = std::mem::replace(&mut self.batch, spare);
        let progress = self.saved.progress.clone();
        let then = Durable { frame: self.frames_cut, progress, heartbeat_at_ms: self.heartbeat_at_ms };
        self.unwritten.push_back(bytes);
        self.writer.send(Frame { batch, private, is_segment, then, ends_layer })?;
        self.last_cut = Instant::now();
        // Nor is the next frame made while a huge one is being written.
        if bytes > UNWRITTEN_BYTES + if is_segment { GATHERED_BYTES } else { 0 } {
            self.make_room(0).map(drop)
        } else {
            Ok(())
        }
    }
}
