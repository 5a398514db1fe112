//! Sends a log to a server, from wherever the server's copy ends.
//!
//! Invariant: only what is synced is sent, and never a frame's private part. Everything is read from
//! disk as it is needed, so a slow server costs a buffer and an open file.
//!
//! A copy that ends before the log's sealed ops do gets segments. If it ends inside one, it gets the
//! rest of that one, cut out on the way. From there on it gets frames, up to the next stand-in.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use crate::log::compact::merge;
use crate::log::error::Doing;
use crate::log::files::disk::{self, FORMAT, PREAMBLE_BYTES};
use crate::log::format::block::{self, Codec};
use crate::log::format::frames::{self, FrameReader};
use crate::log::format::segment::{self, Segment};
use crate::log::format::segment_writer::SegmentWriter;
use crate::log::shared::Durable;
use crate::log::write::recover;
use crate::log::{Batch, Event, FrameSeq, Log, LogError, Mark, Message, Resume};

const CHUNK_BYTES: usize = 256 << 10;

/// Takes the next bytes of the stream, and may block.
type Send<'a> = &'a mut dyn FnMut(Vec<u8>) -> io::Result<()>;

pub struct Shipper {
    log: Arc<Log>,
    sent: Mark,
    partial: Option<(u64, u64)>,
    reader: Option<FrameReader>,
    /// Up to this frame, the copy may already have what the reader finds.
    overlap: FrameSeq,
    /// The last frame that was durable when we last looked.
    seen: FrameSeq,
    buffer: Vec<u8>,
}

impl Shipper {
    /// Fails with the whole reply if the copy is not a prefix of this log.
    pub fn new(log: Arc<Log>, from: Resume) -> Result<Self, Vec<u8>> {
        let mut buffer = Vec::new();
        let manifest = log.manifest.lock();
        if !manifest.is_ancestor(from.generation, from.mark, log.mark()) {
            Message::write(&mut buffer, &Event::Parted, &[]);
            return Err(buffer);
        }
        let hello = Event::Hello { header: log.header().clone(), generation: manifest.generation.0 };
        Message::write(&mut buffer, &hello, &log.header().additions.encode());
        drop(manifest);
        Ok(Self {
            log,
            sent: from.mark,
            partial: from.partial,
            reader: None,
            overlap: FrameSeq(0),
            seen: FrameSeq(0),
            buffer,
        })
    }

    /// Returns when there is more to send, or after `timeout`.
    pub fn wait(&self, timeout: Duration) {
        let mut state = self.log.state.lock();
        self.log.synced.wait_while_for(&mut state, |state| state.durable.frame == self.seen, timeout);
    }

    /// Sends all that is on disk now, and then [`Event::CaughtUp`].
    pub fn send_new(&mut self, send: Send) -> Result<(), LogError> {
        let durable = loop {
            let durable = self.log.state.lock().durable;
            if self.reader.is_none() {
                self.find_place(send)?;
            } else if self.send_frames(durable, send)? {
                break durable;
            }
        };
        self.seen = durable.frame;
        if !self.sent.covers(&durable.mark) {
            // The latest checkpoint came in a frame whose ops the copy already had.
            let mut empty = Vec::new();
            block::pack(&mut empty, &Batch::default().encode(false), Codec::Plain);
            self.push(Event::Frame { mark: durable.mark }, &empty, send)?;
            self.sent = durable.mark;
        }
        Message::write(&mut self.buffer, &Event::CaughtUp, &[]);
        self.flush(send)
    }

    /// Sends one segment, or else opens the frame file that the copy ends in.
    fn find_place(&mut self, send: Send) -> Result<(), LogError> {
        let state = self.log.state.lock();
        let segments = &state.sealed.list;
        if let Some(segment) = segments.iter().find(|segment| segment.meta.through > self.sent.last_op).cloned() {
            drop(state);
            return self.send_segment(&segment, send);
        }
        let first = state.files[recover::file_after(&self.log.folder, &state.files, self.sent.last_op)?].first;
        self.overlap = state.durable.frame;
        drop(state);
        self.open_file(first)?;
        self.push(Event::Skipped, &[], send)
    }

    /// Leaves no reader if the file has been sealed and removed.
    fn open_file(&mut self, first: FrameSeq) -> Result<(), LogError> {
        self.reader = match FrameReader::open(&self.log.folder, first, false) {
            Ok(reader) => Some(reader),
            Err(_) if self.log.state.lock().files.front().is_some_and(|oldest| oldest.first > first) => None,
            Err(error) => return Err(self.note(error)),
        };
        Ok(())
    }

    /// A log whose writer is gone may have lost files to the next one, which is no damage.
    fn note(&self, error: LogError) -> LogError {
        if self.log.is_closed() { error } else { segment::note(&self.log.damage, error) }
    }

    /// Returns false if the frames run out before `durable`.
    fn send_frames(&mut self, durable: Durable, send: Send) -> Result<bool, LogError> {
        while let Some(reader) = &mut self.reader {
            if reader.next_seq > durable.frame {
                return Ok(true);
            }
            match reader.next()? {
                Some(frame) if frame.seq <= self.overlap && frame.mark.last_op <= self.sent.last_op => {}
                Some(frame) => {
                    let public = reader.stored_public(&frame).map_err(|error| self.note(error))?;
                    if frames::is_stand_in(&public) {
                        self.reader = None;
                        break;
                    }
                    self.push(Event::Frame { mark: frame.mark }, &public, send)?;
                    (self.sent, self.overlap) = (frame.mark, FrameSeq(0));
                }
                None if reader.next_seq == reader.start.first => {
                    let error = reader.file.damaged_at(reader.offset, "a bad frame that had been synced");
                    return Err(self.note(error));
                }
                None => {
                    let next = reader.next_seq;
                    self.open_file(next)?;
                }
            }
        }
        Ok(false)
    }

    fn send_segment(&mut self, segment: &Arc<Segment>, send: Send) -> Result<(), LogError> {
        let (meta, partial) = (segment.meta, self.partial.take());
        if meta.after == self.sent.last_op {
            let resumed = partial.filter(|&(id, offset)| id == meta.id && segment.has_block_at(offset));
            let mut offset = resumed.map_or(0, |(_, offset)| offset);
            self.push(Event::Segment { id: Some(meta.id), offset }, &[], send)?;
            let mut chunk = Vec::new();
            if offset == 0 {
                (chunk, offset) = (disk::preamble(segment::MAGIC, FORMAT), PREAMBLE_BYTES);
            }
            while offset < segment.bytes {
                let block = segment.stored_block(offset)?;
                offset += block.len() as u64;
                chunk.extend_from_slice(&block);
                if chunk.len() >= self.log.options.block_bytes * 4 || offset == segment.bytes {
                    self.push(Event::SegmentBytes, &chunk, send)?;
                    chunk.clear();
                }
            }
        } else {
            self.push(Event::Segment { id: None, offset: 0 }, &[], send)?;
            let (after, block_bytes) = (self.sent.last_op, self.log.options.block_bytes);
            let mut output = |bytes: &[u8]| self.push(Event::SegmentBytes, bytes, send);
            let mut out = SegmentWriter::new(after, meta.through, block_bytes, &mut output);
            merge::rewrite(std::slice::from_ref(segment), None, &mut out)?;
            out.finish()?;
        }
        self.sent.last_op = meta.through;
        self.push(Event::SegmentEnd, &[], send)
    }

    fn push(&mut self, event: Event, payload: &[u8], send: Send) -> Result<(), LogError> {
        Message::write(&mut self.buffer, &event, payload);
        if self.buffer.len() >= CHUNK_BYTES { self.flush(send) } else { Ok(()) }
    }

    fn flush(&mut self, send: Send) -> Result<(), LogError> {
        send(std::mem::take(&mut self.buffer)).doing("send", &self.log.folder.path)
    }
}
