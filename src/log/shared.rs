//! What a log's writer, its background threads and its readers share.
//!
//! Invariant: `sealed`, `frozen` and `open` together hold every appended op exactly once, and a view
//! reads them only up to `durable`'s checkpoint. No I/O is done under the lock.

use std::collections::{BTreeSet, VecDeque};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::{Condvar, Mutex};

use super::files::disk::Folder;
use super::format::frames::Start;
use super::format::manifest::Manifest;
use super::format::segment::{Damage, Segment};
use super::pinned::Pinned;
use super::read::memtable::{Body, Memtable, Part};
use super::read::view::Segments;
use super::{BucketRef, FrameSeq, Header, LogError, Mark, Options, Space, View};
use crate::ids::{ClientHash, OpId, Position};

/// A checkpoint that has just become visible.
#[derive(Clone)]
pub struct Commit {
    pub view: Arc<View>,
    pub touched: Touched,
    pub wakes: Vec<ClientHash>,
}

/// The buckets that a commit changed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Touched {
    /// [`BucketRef::hash`] of each bucket that has changed since the previous commit.
    Buckets(Vec<u64>),
    /// Too much to list, or not known. Wakes may be missing too, so every session should be woken.
    Everything,
}

type Listener = Box<dyn Fn(&Commit) + Send + Sync>;

/// The listener is called until this is dropped.
pub struct ListenGuard {
    _listener: Arc<Listener>,
}

pub struct Log {
    header: Header,
    pub(super) folder: Folder,
    pub(super) options: Options,
    pub(super) state: Mutex<State>,
    /// Signals the sealer, the compactor, and a writer that waits for room.
    pub(super) work: Condvar,
    /// Signals those who send the log to servers.
    pub(super) synced: Condvar,
    /// Held while the manifest on disk, and with it the sealed, is changed. Taken before `state`.
    pub(super) manifest: Mutex<Manifest>,
    pub(super) next_segment: AtomicU64,
    /// It wraps. Merges watch how fast it grows.
    pub(super) appended_bytes: AtomicUsize,
    pub(super) damage: Damage,
    pinned: Mutex<Pinned>,
    pub(super) superseded_by: Mutex<Option<Position>>,
    /// Its writer is gone.
    pub(super) closed: AtomicBool,
    listeners: Mutex<Vec<Weak<Listener>>>,
}

pub(super) struct State {
    pub sealed: Arc<Segments>,
    /// Full memtables, oldest first. All their frames are synced.
    pub frozen: VecDeque<Frozen>,
    pub open: Arc<Part>,
    pub open_bytes: usize,
    /// The open memtable has ops whose frames are not synced, so it must not be frozen.
    pub open_is_dirty: bool,
    pub last_op_at: Instant,
    pub files: VecDeque<Start>,
    pub durable: Durable,
    pub released: FrameSeq,
    pub view: Option<Arc<View>>,
    /// Why the sealer's last attempt failed. It keeps trying.
    pub seal_failure: Option<LogError>,
    /// What is on disk is no longer known, and nothing more may be written until the log is reopened.
    pub poison: Option<LogError>,
    pub crowded: BTreeSet<String>,
}

/// The end of what has been synced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Durable {
    pub mark: Mark,
    pub frame: FrameSeq,
}

#[derive(Clone)]
pub(super) struct Frozen {
    pub part: Arc<Part>,
    pub through: OpId,
    pub frame: FrameSeq,
}

impl State {
    pub fn new(sealed: Arc<Segments>, memtable: Memtable, files: VecDeque<Start>, durable: Durable) -> Self {
        let mut state = Self {
            sealed,
            frozen: VecDeque::new(),
            open_bytes: memtable.bytes(),
            open: Arc::new(Part::new(Body::Memory(memtable))),
            open_is_dirty: false,
            last_op_at: Instant::now(),
            files,
            durable,
            released: FrameSeq(0),
            view: None,
            seal_failure: None,
            poison: None,
            crowded: BTreeSet::new(),
        };
        state.renew_view();
        state
    }

    /// Views that are no longer current let go of their files when their last reader does.
    pub fn renew_view(&mut self) {
        self.view = self.durable.mark.checkpoint.map(|position| {
            let recent = self.frozen.iter().map(|frozen| &frozen.part).chain([&self.open]).cloned().collect();
            Arc::new(View { position, sealed: self.sealed.clone(), recent })
        });
    }

    pub fn can_freeze(&self) -> bool {
        self.open_bytes > 0 && !self.open_is_dirty
    }

    pub fn freeze(&mut self) {
        if self.can_freeze() {
            let held = self.frozen.back().map_or(self.sealed.through(), |frozen| frozen.through);
            assert!(held < self.durable.mark.last_op, "a memtable must hold ops that no other part does");
            let part = std::mem::replace(&mut self.open, Arc::new(Part::new(Body::Memory(Memtable::default()))));
            self.frozen.push_back(Frozen { part, through: self.durable.mark.last_op, frame: self.durable.frame });
            self.open_bytes = 0;
        }
    }

    /// Whether the oldest frame file is both sealed and released.
    pub fn has_spent_file(&self) -> bool {
        let spent = |next: &Start| next.before.last_op <= self.sealed.through() && next.first.0 - 1 <= self.released.0;
        self.files.get(1).is_some_and(spent)
    }

    pub fn check_poison(&self) -> Result<(), LogError> {
        self.poison.as_ref().map_or(Ok(()), |error| Err(error.duplicate()))
    }
}

impl Log {
    pub(super) fn new(folder: Folder, options: Options, manifest: Manifest, state: State, damage: Damage) -> Arc<Self> {
        Arc::new(Self {
            header: manifest.header.clone(),
            folder,
            options,
            state: Mutex::new(state),
            work: Condvar::new(),
            synced: Condvar::new(),
            next_segment: AtomicU64::new(manifest.segments.iter().max().map_or(1, |last| last + 1)),
            manifest: Mutex::new(manifest),
            appended_bytes: AtomicUsize::new(0),
            damage,
            pinned: Mutex::default(),
            superseded_by: Mutex::default(),
            closed: AtomicBool::new(false),
            listeners: Mutex::default(),
        })
    }

    pub fn header(&self) -> &Header {
        &self.header
    }

    /// Whether a server made it, by tailing an agent.
    pub fn is_copy(&self) -> bool {
        self.manifest.lock().is_copy
    }

    /// At the latest checkpoint that is on disk.
    pub fn view(&self) -> Option<Arc<View>> {
        self.state.lock().view.clone()
    }

    /// How far the log on disk has got.
    pub fn mark(&self) -> Mark {
        self.state.lock().durable.mark
    }

    pub fn activation(&self) -> Option<Position> {
        self.mark().activation
    }

    /// Set once any reader or the compactor has met a bad checksum. The log's owner should then rebuild it.
    pub fn damage(&self) -> Option<String> {
        self.damage.get().cloned()
    }

    /// The size of the files that compaction has deleted and readers still hold open.
    pub fn pinned_bytes(&self) -> u64 {
        self.pinned.lock().bytes()
    }

    /// `listener` is called on the writer's thread at each checkpoint, once [`Self::view`] shows it.
    pub fn listen(&self, listener: Listener) -> ListenGuard {
        let listener = Arc::new(listener);
        let mut listeners = self.listeners.lock();
        listeners.retain(|listener| listener.strong_count() > 0);
        listeners.push(Arc::downgrade(&listener));
        ListenGuard { _listener: listener }
    }

    pub(super) fn announce(&self, commit: &Commit) {
        let listeners: Vec<_> = self.listeners.lock().iter().filter_map(Weak::upgrade).collect();
        for listener in listeners {
            listener(commit);
        }
    }

    /// Buckets whose dead ops far outnumber their rows. Writing those rows again lets everything
    /// before them become one CLEAR.
    pub fn take_crowded_buckets(&self) -> Vec<(Space, String)> {
        let keys = std::mem::take(&mut self.state.lock().crowded);
        let buckets = keys.iter().filter_map(|key| BucketRef::from_key(key).ok());
        buckets.map(|bucket| (bucket.space, bucket.name.to_owned())).collect()
    }

    /// Whether every op is in a segment.
    #[cfg(test)]
    pub fn is_sealed(&self) -> bool {
        let state = self.state.lock();
        state.sealed.through() >= state.durable.mark.last_op
    }

    /// How far compaction has used the kills.
    #[cfg(test)]
    pub fn compacted_through(&self) -> OpId {
        self.state.lock().sealed.floor()
    }

    pub(super) fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Relaxed)
    }

    pub(super) fn poison(&self, error: LogError) -> LogError {
        self.state.lock().poison.get_or_insert_with(|| error.duplicate());
        self.work.notify_all();
        error
    }

    /// Changes the manifest on disk, then in memory.
    pub(super) fn save(&self, current: &mut Manifest, changed: Manifest) -> Result<(), LogError> {
        self.state.lock().check_poison()?;
        changed.write(&self.folder)?;
        // Either manifest may be the one that survives a crash now, so no file of either may go.
        self.folder.sync().map_err(|error| self.poison(error))?;
        *current = changed;
        Ok(())
    }

    /// Puts a synced segment on the sealed, in place of those whose ops it stands for. `also` changes
    /// the state in the same step.
    pub(super) fn install(
        &self,
        segment: &Arc<Segment>,
        sealed_frame: FrameSeq,
        also: impl FnOnce(&mut State),
    ) -> Result<(), LogError> {
        let mut manifest = self.manifest.lock();
        let mut segments = self.state.lock().sealed.list.clone();
        let start = segments.partition_point(|other| other.meta.through <= segment.meta.after);
        let end = segments.partition_point(|other| other.meta.through <= segment.meta.through);
        let replaced: Vec<_> = segments.splice(start..end, [segment.clone()]).collect();
        assert!(segments.is_sorted_by(|a, b| a.meta.through == b.meta.after), "segments must hold every op once");
        let changed = Manifest {
            segments: segments.iter().map(|segment| segment.number).collect(),
            sealed_frame: manifest.sealed_frame.max(sealed_frame),
            ..manifest.clone()
        };
        if let Err(error) = self.folder.sync().and_then(|()| self.save(&mut manifest, changed)) {
            if self.state.lock().poison.is_none() {
                self.folder.discard(&Segment::name(segment.number));
            }
            return Err(error);
        }

        self.pinned.lock().add(&replaced, segments.iter().map(|segment| segment.bytes).sum());
        let mut state = self.state.lock();
        // Dropping these may free a memtable or a large file, which should not happen under the lock.
        let old = (std::mem::replace(&mut state.sealed, Segments::new(segments)), state.view.take());
        also(&mut state);
        state.renew_view();
        drop((state, manifest, old));
        self.work.notify_all();
        for segment in replaced {
            self.folder.discard(&Segment::name(segment.number));
        }
        Ok(())
    }
}
