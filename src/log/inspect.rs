//! Reads what a log's folder holds, for people.
//!
//! Invariant: it takes no lock and writes nothing, so it can run beside the process that owns the
//! folder. Each op is shown once: sealed ones bucket by bucket, the rest in the order they were written.

use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;

use super::files::disk::Folder;
use super::format::batch::Public;
use super::format::block;
use super::format::frames::{Frame, FrameReader};
use super::format::manifest::{self, Manifest};
use super::format::op::Stored;
use super::format::segment::{Damage, Directory, Segment};
use super::read::part::BucketPart;
use super::read::walk::{NO_LIMIT, Walk};
use super::write::recover::{self, Files};
use super::{BucketRef, Faults, Header, LogError, Mark, Op};
use crate::codec::{Malformed, Reader};
use crate::ids::Position;

/// One thing that the inspector found.
#[derive(Clone, Copy, Debug)]
pub enum Record<'a> {
    /// As stored: a superseded PUT is shown whole until compaction has made it a MOVE.
    Op(BucketRef<'a>, Op<'a>),
    /// Checkpoints that cover no new op are left out, as there is one every second.
    Checkpoint(Position),
    Activation(Position),
}

/// Reads a log as it is stored.
pub struct Inspector {
    folder: Folder,
    header: Header,
    wanted: Box<dyn Fn(BucketRef) -> bool>,
    seen: Mark,
    /// Ops have been shown that no shown checkpoint covers, or no checkpoint has been shown yet.
    owes_checkpoint: bool,
    reader: Option<FrameReader>,
}

type Each<'a, E> = &'a mut dyn FnMut(Record) -> Result<(), E>;

impl Inspector {
    pub fn exists(dir: &Path) -> bool {
        dir.join(manifest::NAME).exists()
    }

    pub fn open(dir: &Path, wanted: Box<dyn Fn(BucketRef) -> bool>) -> Result<Self, LogError> {
        let folder = Folder::new(dir, &Faults::default());
        let header = Manifest::read(&folder)?.header;
        Ok(Self { folder, header, wanted, seen: Mark::default(), owes_checkpoint: true, reader: None })
    }

    /// Decodes the private part of the latest frame, which holds the agent's progress. `None` if there is none.
    pub fn latest_private<T>(dir: &Path, decode: fn(&[u8]) -> Result<T, Malformed>) -> Result<Option<T>, LogError> {
        let folder = Folder::new(dir, &Faults::default());
        recover::despite_races(|| {
            let Files { sealed, frame_files, .. } = Files::open(&folder, &Damage::default())?;
            for file in frame_files.iter().rev() {
                let (mut reader, mut latest) = (FrameReader::open(&folder, file.first, false)?, None);
                while let Some((frame, _)) = reader.next_whole(sealed.through())? {
                    latest = Some(frame);
                }
                if let Some(frame) = latest {
                    let private = Some(reader.private(&frame)?).filter(|private| !private.is_empty());
                    return private.map(|private| decode(&private).map_err(|_| reader.malformed(&frame))).transpose();
                }
            }
            Ok(None)
        })
    }

    pub fn header(&self) -> &Header {
        &self.header
    }

    /// Shows what has been written since the last call.
    pub fn read_new<E: From<LogError>>(&mut self, each: Each<E>) -> Result<(), E> {
        let (segments, readers) = recover::despite_races(|| self.open_files())?;
        for segment in segments {
            self.show_segment(&segment, each)?;
        }
        for reader in readers {
            // The ops in between are in a segment that was added just now.
            if reader.start.before.last_op > self.seen.last_op {
                break;
            }
            let mut reader = self.reader.take().filter(|own| own.start.first == reader.start.first).unwrap_or(reader);
            if reader.start.before.last_op == self.seen.last_op {
                self.show_mark(reader.start.before, each)?;
            }
            while let Some((frame, stored)) = reader.next_whole(self.seen.last_op)? {
                if frame.mark.last_op > self.seen.last_op {
                    self.show_frame(&reader, &frame, stored, each)?;
                } else if frame.mark.last_op == self.seen.last_op {
                    self.show_mark(frame.mark, each)?;
                }
            }
            self.reader = Some(reader);
        }
        Ok(())
    }

    /// The segments and frame files that hold what has not been shown.
    fn open_files(&self) -> Result<(Vec<Arc<Segment>>, Vec<FrameReader>), LogError> {
        let Files { sealed, frame_files, .. } = Files::open(&self.folder, &Damage::default())?;
        let from = recover::file_after(&self.folder, &frame_files, sealed.through().max(self.seen.last_op))?;
        let readers = frame_files.range(from..).map(|file| FrameReader::open(&self.folder, file.first, false));
        let unseen = sealed.list.iter().filter(|segment| segment.meta.through > self.seen.last_op);
        Ok((unseen.cloned().collect(), readers.collect::<Result<_, _>>()?))
    }

    fn show_segment<E: From<LogError>>(&mut self, segment: &Arc<Segment>, each: Each<E>) -> Result<(), E> {
        let mut directory = Directory::new(std::slice::from_ref(segment))?;
        while let Some(listing) = directory.next()? {
            let bucket = BucketRef::from_key(&listing.key).map_err(|error| segment.malformed(error))?;
            if !(self.wanted)(bucket) {
                continue;
            }
            let mut walk = Walk::new(BucketPart::sealed(listing.entries), self.seen.last_op, NO_LIMIT)?;
            while let Some(step) = walk.next()? {
                each(Record::Op(bucket, walk.stored(step).decode().map_err(|error| segment.malformed(error))?))?;
                self.owes_checkpoint = true;
            }
        }
        self.seen.last_op = segment.meta.through;
        Ok(())
    }

    fn show_frame<E: From<LogError>>(
        &mut self,
        reader: &FrameReader,
        frame: &Frame,
        stored: Bytes,
        each: Each<E>,
    ) -> Result<(), E> {
        let raw = block::unpack(stored).map_err(|_| reader.malformed(frame))?;
        let ops = self.ops_of(&raw, frame.mark).map_err(|_| reader.malformed(frame))?;
        let (within, beyond) = ops.split_at(ops.partition_point(|(_, op)| op.id <= frame.mark.horizon()));
        self.seen.last_op = frame.mark.last_op;
        within.iter().try_for_each(|&(bucket, op)| each(Record::Op(bucket, op)))?;
        self.owes_checkpoint |= !within.is_empty();
        self.show_mark(frame.mark, each)?;
        beyond.iter().try_for_each(|&(bucket, op)| each(Record::Op(bucket, op)))?;
        self.owes_checkpoint |= !beyond.is_empty();
        Ok(())
    }

    fn ops_of<'a>(&self, raw: &'a Bytes, mark: Mark) -> Result<Vec<(BucketRef<'a>, Op<'a>)>, Malformed> {
        let mut ops = Vec::new();
        let Public { groups, shared, .. } = Public::parse(raw, Mark::default(), mark)?;
        for group in groups {
            let (bucket, mut unread) = (BucketRef::from_key(group.key)?, Reader(&raw[group.ops]));
            while !unread.is_empty() && (self.wanted)(bucket) {
                ops.push((bucket, Stored::read(&mut unread, shared)?.decode()?));
            }
        }
        ops.sort_unstable_by_key(|(_, op)| op.id);
        Ok(ops)
    }

    fn show_mark<E>(&mut self, mark: Mark, each: Each<E>) -> Result<(), E> {
        if let Some(checkpoint) = mark.checkpoint.filter(|_| mark.checkpoint > self.seen.checkpoint) {
            self.seen.checkpoint = mark.checkpoint;
            if std::mem::take(&mut self.owes_checkpoint) {
                each(Record::Checkpoint(checkpoint))?;
            }
        }
        if let Some(activation) = mark.activation.filter(|_| mark.activation > self.seen.activation) {
            self.seen.activation = mark.activation;
            each(Record::Activation(activation))?;
        }
        Ok(())
    }
}
