//! The two threads behind [`super::disk::Disk`]. One writes and syncs frames, so that commits group behind
//! a slow sync, and the other feeds the index.
//!
//! Invariant: a layer's files may be written beside its last frame, but it counts only once that is on disk.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, Sender, SyncSender, channel, sync_channel};
use std::thread::JoinHandle;
use std::time::Instant;

use tokio::sync::watch;

use super::core::{Saved, Ticket};
use super::disk::Durable;
use super::fork::export::{Export, Exports, Head};
use crate::ids::HistoryId;
use crate::log::{Batch, FrameSeq, Snapshot, Writer};
use crate::state::{Folder, NewLayer, RecoveryPoint, StateError};
use crate::telemetry::metrics;

pub const QUEUED_FRAMES: usize = 3;

pub struct Frame {
    pub batch: Batch,
    pub private: Vec<u8>,
    pub is_segment: bool,
    pub then: Durable,
    pub ends_layer: Option<LayerEnd>,
}

/// Goes with the last frame of a layer.
pub struct LayerEnd {
    pub tell: Sender<OnDisk>,
    pub is_exported: bool,
    /// It ends the first copy, whose frames go before the version can be activated. Its clients all begin to
    /// download at that moment, and would share the cores with this work.
    pub clears_frames: bool,
}

pub struct OnDisk {
    /// The log's part of an export.
    log: Option<Snapshot>,
    /// Dropped once the recovery point has moved.
    _done: Sender<()>,
}

pub struct Flush {
    pub layer: NewLayer,
    pub point: RecoveryPoint,
    /// A fork wants the state as of this layer.
    pub export: Option<(Ticket, Saved)>,
    /// It closes if the layer's frames cannot be written.
    pub on_disk: Receiver<OnDisk>,
}

pub struct Appender {
    pub writer: Writer,
    /// The frame of the recovery point.
    pub released: Arc<AtomicU64>,
    pub publish: watch::Sender<Durable>,
    pub give_back: Sender<Batch>,
}

impl Appender {
    pub fn run(mut self, frames: &Receiver<Frame>) -> Result<(), StateError> {
        let version = self.writer.log().header().name.clone();
        while let Ok(first) = frames.recv() {
            let began = Instant::now();
            let (mut durable, mut ends_layer) = (first.then.clone(), None);
            for mut frame in std::iter::once(first).chain(frames.try_iter().take(2 * QUEUED_FRAMES)) {
                let append = if frame.is_segment { Writer::append_sealed } else { Writer::append };
                append(&mut self.writer, &mut frame.batch, &frame.private)?;
                drop(frame.private);
                self.give_back.send(frame.batch).ok();
                (durable, ends_layer) = (frame.then, frame.ends_layer);
                if frame.is_segment || ends_layer.is_some() {
                    break;
                }
            }
            self.writer.sync()?;
            self.publish.send_replace(durable);
            metrics::observe_commit(&version, began.elapsed());
            ends_layer.map_or(Ok(()), |end| self.end_layer(&end))?;
            self.release();
        }
        Ok(())
    }

    fn end_layer(&mut self, end: &LayerEnd) -> Result<(), StateError> {
        let (_done, is_done) = channel();
        let log = end.is_exported.then(|| self.writer.snapshot()).transpose()?;
        // If that thread has failed, `collect_layer` reports it.
        end.tell.send(OnDisk { log, _done }).ok();
        if end.clears_frames {
            self.writer.seal_all()?;
            is_done.recv().ok();
            self.release();
            self.writer.remove_spent_files();
        }
        Ok(())
    }

    fn release(&mut self) {
        self.writer.release(FrameSeq(self.released.load(Ordering::Acquire)));
    }
}

pub struct Flusher {
    pub folder: Arc<Folder>,
    pub id: HistoryId,
    pub secret: [u8; 16],
    pub exports: Arc<Exports>,
    pub released: Arc<AtomicU64>,
    pub report_ingested: SyncSender<()>,
}

impl Flusher {
    pub fn run(self, flushes: Receiver<Flush>) -> Result<(), StateError> {
        let metadata = &self.folder.metadata;
        for Flush { layer, point, export, on_disk } in flushes {
            // Without its frames, the log's thread has the failure to tell.
            let Some(on_disk) = layer.ingest(FrameSeq(point.frame), || on_disk.recv().ok())? else { continue };
            metadata.put_recovery_point(self.id, &point)?;
            self.released.store(point.frame, Ordering::Release);
            if let Some(((ticket, saved), log)) = export.zip(on_disk.log) {
                let known_columns = metadata.known_columns()?.into_iter().collect();
                let head = Head { saved, secret: self.secret, segments: log.segments(), known_columns };
                self.exports.keep(ticket, Export { head, log, index: layer.entries() });
            }
            drop(layer);
            self.report_ingested.send(()).ok();
        }
        Ok(())
    }
}

/// A thread that takes work from a queue until that closes or something fails.
pub struct Worker<T> {
    queue: Option<SyncSender<T>>,
    thread: Option<JoinHandle<Result<(), StateError>>>,
}

impl<T: Send + 'static> Worker<T> {
    pub fn spawn(
        name: &str,
        depth: usize,
        work: impl FnOnce(Receiver<T>) -> Result<(), StateError> + Send + 'static,
    ) -> Result<Self, StateError> {
        let (queue, jobs) = sync_channel(depth);
        let thread = std::thread::Builder::new().name(name.to_owned()).spawn(move || work(jobs));
        Ok(Self { queue: Some(queue), thread: Some(thread.map_err(StateError::io("a new thread"))?) })
    }

    pub fn send(&mut self, job: T) -> Result<(), StateError> {
        match self.queue.as_ref().map(|queue| queue.send(job)) {
            Some(Ok(())) => Ok(()),
            _ => Err(self.failure()),
        }
    }

    /// Why the thread has ended.
    pub fn failure(&mut self) -> StateError {
        self.queue = None;
        let error = self.thread.take().and_then(|thread| thread.join().ok()?.err());
        error.unwrap_or_else(|| StateError::io("the storage folder")(std::io::Error::other("its writer has stopped")))
    }
}

impl<T> Drop for Worker<T> {
    fn drop(&mut self) {
        self.queue = None;
        if let Some(Ok(Err(error))) = self.thread.take().map(JoinHandle::join) {
            tracing::warn!("while closing a history: {error}");
        }
    }
}
