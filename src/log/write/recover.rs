//! Reads a log's folder back into memory.
//!
//! Invariant: the result is the log as of some whole frame at or after the last sync, or an error.
//! Only the footers of segments and the frames that are not sealed are read, so the time this takes
//! does not depend on the size of the log.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;

use crate::ids::OpId;
use crate::log::files::disk::{self, DRAFT_SUFFIX, Folder};
use crate::log::format::batch::Public;
use crate::log::format::block;
use crate::log::format::frames::{self, FrameReader, Start};
use crate::log::format::manifest::Manifest;
use crate::log::format::segment::{self, Damage, Segment};
use crate::log::read::memtable::Memtable;
use crate::log::read::view::Segments;
use crate::log::shared::{Durable, State};
use crate::log::{FrameSeq, Log, LogError, Mark, Options, superseded};

const RACE_ATTEMPTS: u32 = 8;

/// The files of a log, before any frame is read.
pub struct Files {
    pub manifest: Manifest,
    pub sealed: Arc<Segments>,
    pub frame_files: VecDeque<Start>,
}

impl Files {
    pub fn open(folder: &Folder, damage: &Damage) -> Result<Self, LogError> {
        let manifest = Manifest::read(folder)?;
        let mut segments = Vec::new();
        let mut through = OpId(0);
        for &number in &manifest.segments {
            let segment = Segment::open(folder, number, damage)?;
            if std::mem::replace(&mut through, segment.meta.through) != segment.meta.after {
                return Err(LogError::damaged(
                    &folder.path,
                    format_args!("segment {number} does not follow the one before"),
                ));
            }
            segments.push(segment);
        }
        let mut frame_files = VecDeque::new();
        for first in
            crate::storage::names(&folder.path)?.iter().filter_map(|name| disk::number_of(name, frames::SUFFIX))
        {
            frame_files.push_back(FrameReader::open(folder, FrameSeq(first), false)?.start);
        }
        Ok(Self { manifest, sealed: Segments::new(segments), frame_files })
    }
}

impl Log {
    /// Serves what a folder holds now, and changes nothing in it.
    pub fn open_read_only(dir: &Path) -> Result<Arc<Log>, LogError> {
        let (log, last_file) = despite_races(|| read(dir, Options::default(), false))?;
        // The last writer may have died between a write and its fsync.
        if last_file.has_unstamped_frames() {
            last_file.file.sync()?;
        }
        Ok(log)
    }
}

/// For a reader beside the folder's owner, which may remove a file between our reading its name and
/// opening it. Real damage is still there on the last attempt.
pub fn despite_races<T>(mut open: impl FnMut() -> Result<T, LogError>) -> Result<T, LogError> {
    for _ in 1..RACE_ATTEMPTS {
        match open() {
            Err(LogError::Damaged { .. }) => std::thread::yield_now(),
            outcome => return outcome,
        }
    }
    open()
}

/// Which file holds the first frame with an op after `last_op`.
pub fn file_after(folder: &Folder, files: &VecDeque<Start>, last_op: OpId) -> Result<usize, LogError> {
    let found = files.iter().rposition(|start| start.before.last_op <= last_op);
    found.ok_or_else(|| LogError::damaged(&folder.path, "a frame file is missing"))
}

/// Returns the log, and a reader at the end of its last whole frame.
pub fn read(dir: &Path, options: Options, writable: bool) -> Result<(Arc<Log>, FrameReader), LogError> {
    let folder = Folder::new(dir, &options.faults);
    let damage = Damage::default();
    let Files { manifest, sealed, frame_files } = Files::open(&folder, &damage)?;
    let sealed_op = sealed.through();
    let mut unsealed = frame_files.range(file_after(&folder, &frame_files, sealed_op)?..);

    let mut memtable = Memtable::default();
    let mut reader = FrameReader::open(&folder, unsealed.next().map_or(FrameSeq(1), |start| start.first), writable)?;
    let mut mark = reader.start.before;
    loop {
        while let Some((frame, stored)) = reader.next_whole(sealed_op)? {
            if frame.mark.last_op > sealed_op.max(mark.last_op) {
                let raw = block::unpack(stored).map_err(|_| reader.malformed(&frame))?;
                memtable.insert(&Public::parse(&raw, mark, frame.mark).map_err(|_| reader.malformed(&frame))?);
            }
            mark = frame.mark;
        }
        match unsealed.next() {
            Some(next) if next.first == reader.next_seq => reader = FrameReader::open(&folder, next.first, writable)?,
            Some(_) => return Err(reader.file.damaged_at(reader.offset, "frames are missing")),
            None => break,
        }
    }
    let frame = FrameSeq(reader.next_seq.0 - 1);
    if frame < manifest.sealed_frame {
        return Err(reader.file.damaged_at(reader.offset, "frames are missing"));
    }
    // A copy that has taken whole segments is further on than its frames say.
    let durable = Durable { mark: Mark { last_op: mark.last_op.max(sealed_op), ..mark }, frame };
    let state = State::new(sealed, memtable, frame_files, durable);
    let log = Log::new(folder, options, manifest, state, damage);
    *log.superseded_by.lock() = superseded::read(&log.folder)?;
    Ok((log, reader))
}

/// Removes what a crash left half done: drafts, and segments that `keep` does not name.
pub fn sweep(folder: &Folder, keep: &[u64]) -> Result<(), LogError> {
    for name in crate::storage::names(&folder.path)? {
        let orphan = disk::number_of(&name, segment::SUFFIX).is_some_and(|number| !keep.contains(&number));
        if orphan || name.ends_with(DRAFT_SUFFIX) {
            folder.discard(&name);
        }
    }
    Ok(())
}
