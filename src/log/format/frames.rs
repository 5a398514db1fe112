//! The append-only files that make commits durable.
//!
//! Invariant: a *stamp* is written only after an fsync of everything before it. So a bad frame with
//! a stamp behind it is damage, and one with none is a write that a crash tore, which nobody has seen.
//!
//! A file is a preamble, a [`Start`] record, then frames and stamps, then perhaps zeros. A frame is a
//! fixed header, the public block, and the private block if there is one. The checks in headers and
//! stamps depend on the file's random salt and on the offset, so that no row can imitate them.
//!
//! A *stand-in* is a frame whose ops went straight into a segment. It is the last of its file, and counts
//! only once the manifest names that segment.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::block::{self, Codec};
use crate::codec::{Malformed, Reader};
use crate::ids::{OpId, Position};
use crate::log::files::disk::{self, FORMAT, Folder, Handle, Magic, PREAMBLE_BYTES};
use crate::log::{FrameSeq, LogError, Mark};

pub const SUFFIX: &str = ".frames";
const MAGIC: Magic = b"slotcarF";
const FRAME_TAG: &[u8; 4] = b"FRAM";
const STAMP_TAG: &[u8; 4] = b"SYNC";
const HEADER_BYTES: usize = 52;
const STAMP_BYTES: usize = 12;
/// The content of a stand-in's public block, which is no batch. Format 1 has none.
const STAND_IN: &[u8] = b"\x04";
/// Syncing an overwrite needs no journal commit, which makes it much quicker than syncing an append.
/// So small frames are written over zeros, laid down this many bytes at a time.
const ZEROS_AHEAD: u64 = 256 << 10;
const SCAN_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Start {
    salt: u64,
    pub first: FrameSeq,
    /// The log's mark before the file's first frame.
    pub before: Mark,
}

impl Start {
    pub fn name(&self) -> String {
        disk::numbered(self.first.0, SUFFIX)
    }

    fn check(&self, bytes: &[u8], offset: u64) -> [u8; 8] {
        xxhash_rust::xxh3::xxh3_64_with_seed(bytes, self.salt.wrapping_add(offset)).to_le_bytes()
    }

    fn stamp(&self, offset: u64) -> Vec<u8> {
        [&STAMP_TAG[..], &self.check(STAMP_TAG, offset)].concat()
    }
}

pub fn stand_in() -> Vec<u8> {
    let mut stored = Vec::new();
    block::pack(&mut stored, STAND_IN, Codec::Plain);
    stored
}

pub fn is_stand_in(stored_public: &[u8]) -> bool {
    stored_public.get(block::HEADER_BYTES..) == Some(STAND_IN)
}

fn put_mark(out: &mut Vec<u8>, mark: Mark) {
    let optional = |position: Option<Position>| position.map_or(0, |position| position.0.saturating_add(1));
    for word in [mark.last_op.0, optional(mark.checkpoint), optional(mark.activation)] {
        out.extend_from_slice(&word.to_le_bytes());
    }
}

fn read_mark(reader: &mut Reader) -> Result<Mark, Malformed> {
    let mut word = || reader.array().map(u64::from_le_bytes);
    let optional = |word: u64| word.checked_sub(1).map(Position);
    Ok(Mark { last_op: OpId(word()?), checkpoint: optional(word()?), activation: optional(word()?) })
}

/// A frame's header. Its blocks are read on demand.
#[derive(Clone, Copy, Debug)]
pub struct Frame {
    pub seq: FrameSeq,
    /// The log's mark after this frame.
    pub mark: Mark,
    pub offset: u64,
    private: u64,
    end: u64,
}

enum Record {
    Frame(Frame),
    Stamp,
}

#[derive(Debug)]
pub struct FrameReader {
    pub file: Handle,
    pub start: Start,
    /// Where the next record begins.
    pub offset: u64,
    pub next_seq: FrameSeq,
    /// The end of the last stamp that was passed.
    stamped: u64,
    /// By [`Self::next_whole`].
    pub passed_stand_in: bool,
}

impl FrameReader {
    pub fn open(folder: &Folder, first: FrameSeq, writable: bool) -> Result<Self, LogError> {
        let file = folder.open(&disk::numbered(first.0, SUFFIX), writable)?;
        file.check_preamble(MAGIC)?;
        let (start, offset): (Start, u64) = file.record(PREAMBLE_BYTES)?;
        if start.first != first {
            return Err(LogError::damaged(&file.path, "it holds other frames than its name says"));
        }
        Ok(Self { file, start, offset, next_seq: first, stamped: offset, passed_stand_in: false })
    }

    /// The next frame, if there is a sound header.
    pub fn next(&mut self) -> Result<Option<Frame>, LogError> {
        loop {
            let mut header = [0; HEADER_BYTES];
            let len = self.file.read_up_to(&mut header, self.offset)?;
            match self.parse(&header[..len]) {
                Ok(Record::Stamp) => {
                    self.offset += STAMP_BYTES as u64;
                    self.stamped = self.offset;
                }
                Ok(Record::Frame(frame)) => {
                    (self.offset, self.next_seq) = (frame.end, FrameSeq(frame.seq.0 + 1));
                    return Ok(Some(frame));
                }
                Err(Malformed) => return Ok(None),
            }
        }
    }

    fn parse(&self, bytes: &[u8]) -> Result<Record, Malformed> {
        if bytes.starts_with(STAMP_TAG) && bytes.starts_with(&self.start.stamp(self.offset)) {
            return Ok(Record::Stamp);
        }
        let mut reader = Reader(bytes);
        let tag: [u8; 4] = reader.array()?;
        let seq = FrameSeq(u64::from_le_bytes(reader.array()?));
        let mark = read_mark(&mut reader)?;
        let private = self.offset + HEADER_BYTES as u64 + u64::from(u32::from_le_bytes(reader.array()?));
        let end = private + u64::from(u32::from_le_bytes(reader.array()?));
        let check = reader.array()?;
        let sound = tag == *FRAME_TAG
            && seq == self.next_seq
            && check == self.start.check(&bytes[..HEADER_BYTES - 8], self.offset);
        sound.then_some(Record::Frame(Frame { seq, mark, offset: self.offset, private, end })).ok_or(Malformed)
    }

    /// The next frame that is whole, with its public block as stored. For reading to the end of a file
    /// whose end is not known: after a crash, or while another process writes it. `sealed` is where the
    /// manifest's segments end.
    pub fn next_whole(&mut self, sealed: OpId) -> Result<Option<(Frame, Bytes)>, LogError> {
        match self.next_undamaged()? {
            Some((frame, public)) if is_stand_in(&public) && frame.mark.last_op > sealed => {
                (self.offset, self.next_seq) = (frame.offset, frame.seq);
                Ok(None)
            }
            found => {
                self.passed_stand_in |= found.as_ref().is_some_and(|(_, public)| is_stand_in(public));
                Ok(found)
            }
        }
    }

    fn next_undamaged(&mut self) -> Result<Option<(Frame, Bytes)>, LogError> {
        if let Some(found) = self.try_whole()? {
            return Ok(Some(found));
        }
        loop {
            let bad = self.offset;
            if !self.is_stamp_after(bad)? {
                return Ok(None);
            }
            // A running writer may have finished the frame and its stamp since we looked.
            match self.try_whole()? {
                Some(found) => return Ok(Some(found)),
                None if self.offset == bad => {
                    return Err(self.file.damaged_at(bad, "a bad frame that had been synced"));
                }
                None => {}
            }
        }
    }

    fn try_whole(&mut self) -> Result<Option<(Frame, Bytes)>, LogError> {
        let Some(frame) = self.next()? else { return Ok(None) };
        match self.stored_private(&frame).and_then(|_| self.stored_public(&frame)) {
            Ok(public) => Ok(Some((frame, public))),
            Err(LogError::Damaged { .. }) => {
                (self.offset, self.next_seq) = (frame.offset, frame.seq);
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    fn is_stamp_after(&self, mut offset: u64) -> Result<bool, LogError> {
        let mut buffer = vec![0; (self.file.len()?.saturating_sub(offset) as usize).clamp(STAMP_BYTES, SCAN_BYTES)];
        loop {
            let len = self.file.read_up_to(&mut buffer, offset)?;
            let chunk = &buffer[..len];
            let is_stamp = |at: usize| chunk[at..].starts_with(&self.start.stamp(offset + at as u64));
            if memchr::memmem::find_iter(chunk, STAMP_TAG).any(is_stamp) {
                return Ok(true);
            }
            if len < SCAN_BYTES {
                return Ok(false);
            }
            offset += (len - STAMP_BYTES) as u64;
        }
    }

    pub fn has_unstamped_frames(&self) -> bool {
        self.stamped < self.offset
    }

    pub fn stored_public(&self, frame: &Frame) -> Result<Bytes, LogError> {
        self.file.stored_block(frame.offset + HEADER_BYTES as u64, frame.private)
    }

    fn stored_private(&self, frame: &Frame) -> Result<Option<Bytes>, LogError> {
        (frame.private < frame.end).then(|| self.file.stored_block(frame.private, frame.end)).transpose()
    }

    pub fn private(&self, frame: &Frame) -> Result<Bytes, LogError> {
        let raw = self.stored_private(frame)?.map_or(Ok(Bytes::new()), block::unpack);
        raw.map_err(|_| self.malformed(frame))
    }

    pub fn malformed(&self, frame: &Frame) -> LogError {
        self.file.damaged_at(frame.offset, "a malformed frame")
    }
}

#[derive(Debug)]
pub struct FrameWriter {
    file: Handle,
    pub start: Start,
    pub end: u64,
    /// Everything before this has been synced, but for the last stamp.
    pub synced: u64,
    zeroed: u64,
    zeros_ahead: u64,
}

impl FrameWriter {
    pub fn create(folder: &Folder, first: FrameSeq, before: Mark, file_bytes: u64) -> Result<Self, LogError> {
        let start = Start { salt: super::random_id(), first, before };
        let mut content = disk::preamble(MAGIC, FORMAT);
        block::pack_record(&mut content, &start);
        folder.replace(&start.name(), &content)?;
        folder.sync()?;
        Ok(Self::new(folder.open(&start.name(), true)?, start, content.len() as u64, file_bytes))
    }

    fn new(file: Handle, start: Start, end: u64, file_bytes: u64) -> Self {
        Self { file, start, end, synced: end, zeroed: end, zeros_ahead: ZEROS_AHEAD.min(file_bytes / 4) }
    }

    /// Cuts the file where the reader stopped, and makes the rest durable.
    pub fn resume(reader: FrameReader, file_bytes: u64) -> Result<Self, LogError> {
        let FrameReader { file, start, offset: end, stamped, .. } = reader;
        file.truncate(end)?;
        // After a failed fsync, Linux may serve pages from memory that it will never write. Writing
        // them again is the only way to be sure of them.
        let mut buffer = vec![0; SCAN_BYTES];
        for offset in (stamped.saturating_sub(STAMP_BYTES as u64)..end).step_by(SCAN_BYTES) {
            let len = file.read_up_to(&mut buffer, offset)?;
            file.write_at(&buffer[..len], offset)?;
        }
        let mut writer = Self::new(file, start, end, file_bytes);
        writer.sync()?;
        Ok(writer)
    }

    /// `public` is a stored block.
    pub fn append(&mut self, seq: FrameSeq, mark: Mark, public: &[u8], private: &[u8]) -> Result<(), LogError> {
        let private_header = block::header(private, private.len(), Codec::Plain);
        let private_header = if private.is_empty() { &[][..] } else { &private_header };
        let mut header = FRAME_TAG.to_vec();
        header.extend_from_slice(&seq.0.to_le_bytes());
        put_mark(&mut header, mark);
        header.extend_from_slice(&(public.len() as u32).to_le_bytes());
        header.extend_from_slice(&((private_header.len() + private.len()) as u32).to_le_bytes());
        header.extend(self.start.check(&header, self.end));

        let parts = [&header[..], public, private_header, private];
        let len = parts.iter().map(|part| part.len() as u64).sum::<u64>();
        if len > self.zeros_ahead / 16 {
            return parts.iter().filter(|part| !part.is_empty()).try_for_each(|part| self.write(part));
        }
        let end = self.end + len;
        if end + STAMP_BYTES as u64 > self.zeroed {
            self.file.write_at(&vec![0; self.zeros_ahead as usize], end)?;
            self.zeroed = end + self.zeros_ahead;
        }
        self.write(&parts.concat())
    }

    fn write(&mut self, bytes: &[u8]) -> Result<(), LogError> {
        self.file.write_at(bytes, self.end)?;
        self.end += bytes.len() as u64;
        Ok(())
    }

    pub fn begin_sync(&self) {
        self.file.begin_sync();
    }

    pub fn sync(&mut self) -> Result<(), LogError> {
        self.file.sync()?;
        self.write(&self.start.stamp(self.end))?;
        self.synced = self.end;
        Ok(())
    }

    /// Zeros a random choice of what has not been synced, and perhaps cuts it short.
    #[cfg(test)]
    pub fn lose_unsynced(&self, rng: &mut fastrand::Rng) {
        let file = std::fs::OpenOptions::new().write(true).open(&self.file.path).unwrap();
        let end = file.metadata().unwrap().len();
        let losses = rng.f32().powi(3);
        for offset in (self.synced..end).step_by(64).filter(|_| rng.f32() < losses) {
            std::os::unix::fs::FileExt::write_all_at(&file, &[0; 64], offset).unwrap();
        }
        if rng.bool() {
            file.set_len(rng.u64(self.synced..=end)).unwrap();
        }
    }
}
