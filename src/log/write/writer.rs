//! The one writer of a log.
//!
//! Invariant: no reader, server or segment gets anything from a frame before that frame is synced.
//! After a failed write or fsync nobody knows what is on disk, so the writer refuses all further work
//! and the log must be opened again.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::JoinHandle;
use std::time::Instant;

use bytes::Bytes;
use foldhash::HashSet;

use super::recover;
use crate::ids::ClientHash;
use crate::log::compact::upkeep;
use crate::log::files::disk::{FORMAT, Folder};
use crate::log::format::batch::Public;
use crate::log::format::block::{self, Codec, MAX_RAW_BYTES};
use crate::log::format::frames::{self, FrameReader, FrameWriter};
use crate::log::format::manifest::{self, Generation, Manifest};
use crate::log::format::segment::{self, Segment};
use crate::log::format::segment_writer::SegmentWriter;
use crate::log::read::memtable::{Body, Memtable};
use crate::log::shared::{Durable, State};
use crate::log::{Batch, Commit, FrameSeq, Header, Log, LogError, Mark, Options, Touched};

/// Past this many changed buckets or wakes between two checkpoints, everyone is woken instead.
const MAX_CHANGES: usize = 100_000;

pub struct Writer {
    log: Arc<Log>,
    file: FrameWriter,
    /// With what has been appended and not synced.
    written: Durable,
    /// What the next sync will announce, if a checkpoint has been appended since the last.
    due: Option<Changes>,
    /// What lies beyond the last checkpoint that was appended.
    beyond: Changes,
    threads: Vec<JoinHandle<()>>,
}

#[derive(Default)]
struct Changes {
    buckets: HashSet<u64>,
    wakes: Vec<ClientHash>,
    everything: bool,
}

impl Changes {
    fn add(&mut self, buckets: impl IntoIterator<Item = u64>, wakes: &[ClientHash]) {
        if !self.everything {
            self.buckets.extend(buckets);
            self.wakes.extend_from_slice(wakes);
        }
        if self.buckets.len() + self.wakes.len() > MAX_CHANGES {
            *self = Self { everything: true, ..Self::default() };
        }
    }
}

impl Writer {
    pub fn create(dir: &Path, header: Header) -> Result<Writer, LogError> {
        Self::create_with(dir, header, Options::default())
    }

    pub fn create_with(dir: &Path, header: Header, options: Options) -> Result<Writer, LogError> {
        Self::create_from(dir, Manifest::new(header, Generation::random()), options)
    }

    pub(in crate::log) fn create_from(dir: &Path, manifest: Manifest, options: Options) -> Result<Writer, LogError> {
        let folder = Folder::new(dir, &options.faults);
        folder.make()?;
        let names = crate::storage::names(dir)?;
        if names.iter().any(|name| name == manifest::NAME) {
            return Err(LogError::io("create a log in", dir, io::ErrorKind::AlreadyExists.into()));
        }
        // The manifest comes last, so these can only be left from an attempt that did not finish.
        names.iter().filter(|name| name.ends_with(frames::SUFFIX)).for_each(|name| folder.discard(name));
        FrameWriter::create(&folder, FrameSeq(1), Mark::default(), options.frame_file_bytes)?;
        manifest.write(&folder)?;
        Self::resume(dir, options)
    }

    /// Gives a closed log of the first release the ids that it lacks.
    pub fn store_ids(dir: &Path, ids: Vec<String>) -> Result<(), LogError> {
        let folder = Folder::new(dir, &Options::default().faults);
        let mut manifest = Manifest::read(&folder)?;
        if manifest.header.additions.ids.is_some() {
            return Ok(());
        }
        manifest.header.additions.ids = Some(ids);
        manifest.write(&folder)
    }

    /// Cuts off what a crash has torn.
    pub fn open(dir: &Path) -> Result<Writer, LogError> {
        Self::open_with(dir, Options::default())
    }

    pub fn open_with(dir: &Path, options: Options) -> Result<Writer, LogError> {
        let writer = Self::resume(dir, options)?;
        writer.change_manifest(|manifest| manifest.begin_generation(writer.written.mark))?;
        Ok(writer)
    }

    pub(in crate::log) fn resume(dir: &Path, options: Options) -> Result<Writer, LogError> {
        let (log, reader) = recover::read(dir, options, true)?;
        // The manifest that we read must be the one that lasts, before files that it omits are removed.
        log.folder.sync()?;
        recover::sweep(&log.folder, &log.manifest.lock().segments)?;
        let ends_in_stand_in = reader.passed_stand_in;
        let file = FrameWriter::resume(reader, log.options.frame_file_bytes)?;
        let written = log.state.lock().durable;
        let beyond = Changes { everything: written.mark.last_op > written.mark.horizon(), ..Changes::default() };
        let mut writer = Writer { log, file, written, due: None, beyond, threads: Vec::new() };
        if ends_in_stand_in {
            writer.next_file()?;
        }
        if writer.log.options.background {
            upkeep::start(&writer.log, &mut writer.threads)?;
        }
        Ok(writer)
    }

    pub(in crate::log) fn change_manifest(&self, change: impl FnOnce(&mut Manifest)) -> Result<(), LogError> {
        let mut manifest = self.log.manifest.lock();
        let mut changed = manifest.clone();
        change(&mut changed);
        self.log.save(&mut manifest, changed)
    }

    pub fn log(&self) -> Arc<Log> {
        self.log.clone()
    }

    /// The last frame that was appended, synced or not.
    pub fn last_frame(&self) -> FrameSeq {
        self.written.frame
    }

    pub(in crate::log) fn mark(&self) -> Mark {
        self.written.mark
    }

    /// Writes one frame, and leaves `batch` empty. `private` is kept for [`Self::replay`] alone.
    ///
    /// When the memtable or the frame file is full, this first syncs the frames before, and waits
    /// if the sealer has fallen behind.
    pub fn append(&mut self, batch: &mut Batch, private: &[u8]) -> Result<FrameSeq, LogError> {
        let may_share = self.log.header().format() > FORMAT;
        let (raw, mark) = (batch.encode(may_share), batch.mark_after(self.written.mark));
        batch.clear();
        self.check_size(raw.len().max(private.len()))?;
        let mut stored = Vec::new();
        block::pack(&mut stored, &raw, Codec::Lz4);
        self.append_public(&raw, &stored, mark, private)
    }

    /// Like [`Self::append`] and [`Self::sync`] for a large batch that [`Batch::can_seal`], in a log of format 2. Its
    /// ops are written once, as a segment. The batch keeps its memory.
    pub fn append_sealed(&mut self, batch: &mut Batch, private: &[u8]) -> Result<FrameSeq, LogError> {
        assert!(batch.can_seal(), "a segment holds nothing but ops");
        let appended = self.try_append_sealed(batch, private).map_err(|error| self.log.poison(error));
        batch.reset();
        appended
    }

    fn try_append_sealed(&mut self, batch: &Batch, private: &[u8]) -> Result<FrameSeq, LogError> {
        self.check_size(private.len())?;
        self.freeze(0)?;
        let before = self.written.mark;
        let after = Durable { mark: batch.mark_after(before), frame: FrameSeq(self.written.frame.0 + 1) };
        if !batch.follows(before) {
            return Err(self.out_of_order(after.mark));
        }
        self.file.append(after.frame, after.mark, &frames::stand_in(), private)?;
        self.file.begin_sync();
        let fill = |out: &mut SegmentWriter| batch.seal(out);
        let (segment, ()) = upkeep::write_segment(&self.log, before.last_op, after.mark.last_op, None, fill)?;
        self.file.sync()?;
        self.log.install(&segment, after.frame, |state| (state.durable, state.last_op_at) = (after, Instant::now()))?;
        tracing::debug!(history = %self.log.header().history, bytes = segment.bytes, "sealed a frame at once");
        self.written = after;
        self.log.synced.notify_all();
        self.forget_changes();
        self.next_file()?;
        Ok(after.frame)
    }

    fn check_size(&self, part: usize) -> Result<(), LogError> {
        if part > MAX_RAW_BYTES {
            let error = io::Error::new(io::ErrorKind::FileTooLarge, "one frame would be larger than 2 GiB");
            return Err(self.log.poison(LogError::io("write to", &self.log.folder.path, error)));
        }
        Ok(())
    }

    fn out_of_order(&self, mark: Mark) -> LogError {
        let reason = format_args!("a frame that ends at {mark:?} is out of order after {:?}", self.written.mark);
        segment::note(&self.log.damage, LogError::damaged(&self.log.folder.path, reason))
    }

    /// `stored` is `raw` as a block, and `mark` is the log's after it.
    pub(in crate::log) fn append_public(
        &mut self,
        raw: &Bytes,
        stored: &[u8],
        mark: Mark,
        private: &[u8],
    ) -> Result<FrameSeq, LogError> {
        self.try_append(raw, stored, mark, private).map_err(|error| self.log.poison(error))
    }

    fn try_append(&mut self, raw: &Bytes, stored: &[u8], mark: Mark, private: &[u8]) -> Result<FrameSeq, LogError> {
        let before = self.written.mark;
        let public = Public::parse(raw, before, mark).map_err(|_| self.out_of_order(mark))?;
        self.make_room(&public)?;
        let seq = FrameSeq(self.written.frame.0 + 1);
        self.file.append(seq, mark, stored, private)?;
        self.written = Durable { mark, frame: seq };
        self.log.appended_bytes.fetch_add(raw.len(), Ordering::Relaxed);

        if !public.groups.is_empty() {
            let part = {
                let mut state = self.log.state.lock();
                (state.open_is_dirty, state.last_op_at) = (true, Instant::now());
                state.open.clone()
            };
            let mut bytes = 0;
            if let Body::Memory(memtable) = &mut *part.write() {
                memtable.insert(&public);
                bytes = memtable.bytes();
            }
            self.log.state.lock().open_bytes = bytes;
        }

        let hashes = |within: bool| {
            let groups = public.groups.iter().filter(move |group| (group.totals.last <= mark.horizon()) == within);
            groups.map(|group| group.hash)
        };
        if mark.checkpoint != before.checkpoint || public.commits && mark.checkpoint.is_some() {
            let earlier = std::mem::take(&mut self.beyond);
            let due = self.due.get_or_insert_default();
            due.everything |= earlier.everything;
            due.add(earlier.buckets, &earlier.wakes);
            due.add(hashes(true), &public.early_wakes);
            // A late wake may be for this checkpoint or for the next, and one too many does no harm.
            due.add([], &public.late_wakes);
            // A copy may learn of a checkpoint only after it has taken ops that lie beyond it.
            self.beyond.everything = before.last_op > mark.horizon();
        }
        self.beyond.add(hashes(false), &public.late_wakes);
        Ok(seq)
    }

    fn make_room(&mut self, public: &Public) -> Result<(), LogError> {
        let options = &self.log.options;
        let (open_bytes, sealed) = {
            let state = self.log.state.lock();
            state.check_poison()?;
            (state.open_bytes, state.sealed.through())
        };
        let file_bytes = options.frame_file_bytes;
        let memtable_is_full =
            open_bytes > 0 && !public.groups.is_empty() && open_bytes + Memtable::cost(public) > options.memtable_bytes;
        // Only a file that is no longer written can go, so a quiet log leaves its sealed frames early.
        let last_op = self.written.mark.last_op;
        let is_sealed = self.file.start.before.last_op < last_op && last_op <= sealed;
        let file_is_full = self.file.end >= if is_sealed { file_bytes / 128 } else { file_bytes };

        if memtable_is_full {
            self.freeze(1)?;
        }
        if memtable_is_full || file_is_full { self.next_file() } else { Ok(()) }
    }

    fn next_file(&mut self) -> Result<(), LogError> {
        if self.file.start.first <= self.written.frame {
            self.sync()?;
            let (first, file_bytes) = (FrameSeq(self.written.frame.0 + 1), self.log.options.frame_file_bytes);
            self.file = FrameWriter::create(&self.log.folder, first, self.written.mark, file_bytes)?;
            self.log.state.lock().files.push_back(self.file.start);
        }
        Ok(())
    }

    /// Returns when every op is in a segment, so that all frames so far can go once they are released.
    pub fn seal_all(&mut self) -> Result<(), LogError> {
        self.next_file().and_then(|()| self.freeze(0)).map_err(|error| self.log.poison(error))
    }

    /// Does at once what the sealer would do soon.
    pub fn remove_spent_files(&self) {
        upkeep::remove_spent_files(&self.log);
    }

    /// Hands the open memtable to the sealer, and returns when at most `max_frozen` wait for it.
    pub(in crate::log) fn freeze(&mut self, max_frozen: usize) -> Result<(), LogError> {
        self.sync()?;
        self.wait_for_sealer(0)?;
        self.log.state.lock().freeze();
        self.log.work.notify_all();
        if self.log.options.background { self.wait_for_sealer(max_frozen) } else { upkeep::run_now(&self.log, false) }
    }

    fn wait_for_sealer(&self, max_frozen: usize) -> Result<(), LogError> {
        let mut state = self.log.state.lock();
        while self.log.options.background && state.frozen.len() > max_frozen {
            state.check_poison()?;
            if let Some(error) = &state.seal_failure {
                return Err(error.duplicate());
            }
            self.log.work.wait(&mut state);
        }
        Ok(())
    }

    /// Makes every appended frame durable with one fsync, and then shows their last checkpoint.
    pub fn sync(&mut self) -> Result<(), LogError> {
        self.log.state.lock().check_poison()?;
        if self.file.synced == self.file.end {
            return Ok(());
        }
        self.file.sync().map_err(|error| self.log.poison(error))?;
        let due = self.due.take();
        let view = {
            let mut state = self.log.state.lock();
            assert!(self.written.mark.covers(&state.durable.mark), "the log ran backwards");
            (state.durable, state.open_is_dirty) = (self.written, false);
            if due.is_some() {
                state.renew_view();
            }
            state.view.clone()
        };
        self.log.synced.notify_all();
        if let (Some(Changes { buckets, wakes, everything }), Some(view)) = (due, view) {
            let touched =
                if everything { Touched::Everything } else { Touched::Buckets(buckets.into_iter().collect()) };
            self.log.announce(&Commit { view, touched, wakes });
        }
        Ok(())
    }

    /// Calls `each` with the private part of every frame after `after`.
    pub fn replay<E: From<LogError>>(
        &self,
        after: FrameSeq,
        mut each: impl FnMut(FrameSeq, &[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let files = self.log.state.lock().files.clone();
        let mut done = after;
        let from = files.iter().rposition(|file| file.first.0 <= after.0.saturating_add(1)).unwrap_or(files.len());
        for file in files.range(from..) {
            if file.first.0 - 1 > done.0 {
                break;
            }
            let mut reader = FrameReader::open(&self.log.folder, file.first, false)?;
            while let Some(frame) = reader.next()? {
                if frame.seq > done {
                    each(frame.seq, &reader.private(&frame)?)?;
                    done = frame.seq;
                }
            }
        }
        if done != self.written.frame {
            let reason =
                format_args!("frame {} is needed for recovery and is missing", done.0.min(self.written.frame.0) + 1);
            return Err(LogError::damaged(&self.log.folder.path, reason).into());
        }
        Ok(())
    }

    /// The private parts up to `through` are no longer needed. A frame file goes once it is released and sealed.
    pub fn release(&mut self, through: FrameSeq) {
        let mut state = self.log.state.lock();
        state.released = state.released.max(through);
        if state.has_spent_file() {
            self.log.work.notify_all();
        }
    }

    /// Makes the next commit wake everyone, because frames have been skipped.
    pub(in crate::log) fn forget_changes(&mut self) {
        self.beyond.everything = true;
    }

    /// Adds a synced segment that begins where this log ends.
    pub(in crate::log) fn append_segment(&mut self, segment: &Arc<Segment>) -> Result<(), LogError> {
        self.freeze(0).map_err(|error| self.log.poison(error))?;
        let through = segment.meta.through;
        self.log.install(segment, self.written.frame, |state: &mut State| {
            (state.durable.mark.last_op, state.last_op_at) = (through, Instant::now());
        })?;
        self.written.mark.last_op = through;
        self.forget_changes();
        Ok(())
    }

    /// Seals and compacts as if the log had fallen quiet. For a log without background threads.
    #[cfg(test)]
    pub fn settle(&mut self) -> Result<(), LogError> {
        self.freeze(0)?;
        upkeep::run_now(&self.log, true)
    }

    /// Ends as a power cut would: some of what was not synced is lost.
    #[cfg(test)]
    pub fn lose_power(self, rng: &mut fastrand::Rng) {
        self.file.lose_unsynced(rng);
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        // Under the lock, so that no thread can miss it between looking and waiting.
        let state = self.log.state.lock();
        self.log.closed.store(true, Ordering::Relaxed);
        drop(state);
        self.log.work.notify_all();
        self.log.synced.notify_all();
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}
