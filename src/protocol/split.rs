//! Cuts a stream of bytes into lines.
//!
//! Invariant: the lines do not depend on where the bytes were split, and a line that never ends
//! cannot take more than [`MAX_LINE`] bytes.

use super::{DecodeError, Encoding, Line, bson};

/// Far above the largest row, even with every byte of it escaped.
const MAX_LINE: usize = 256 << 20;

pub struct LineDecoder {
    encoding: Encoding,
    buffer: Vec<u8>,
    /// Where the next line starts.
    start: usize,
    /// How many of its bytes are known to hold no newline.
    searched: usize,
}

impl LineDecoder {
    pub fn new(encoding: Encoding) -> Self {
        Self { encoding, buffer: Vec::new(), start: 0, searched: 0 }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.buffer.drain(..std::mem::take(&mut self.start));
        self.buffer.extend_from_slice(bytes);
    }

    /// The next line of a known kind, or `None` until more bytes are pushed.
    pub fn next_line(&mut self) -> Result<Option<Line>, DecodeError> {
        while let Some(length) = self.next_length()? {
            let bytes = &self.buffer[self.start..][..length];
            self.start += length;
            self.searched = 0;
            let blank = self.encoding == Encoding::Json && bytes.trim_ascii().is_empty();
            if !blank && let Some(line) = Line::decode(self.encoding, bytes)? {
                return Ok(Some(line));
            }
        }
        Ok(None)
    }

    /// Whether part of a line is waiting. If so at the end of a stream, the stream was cut short.
    pub fn is_mid_line(&self) -> bool {
        self.start < self.buffer.len()
    }

    fn next_length(&mut self) -> Result<Option<usize>, DecodeError> {
        let rest = &self.buffer[self.start..];
        let length = match self.encoding {
            Encoding::Bson => bson::declared_length(rest),
            Encoding::Json => {
                self.searched += memchr::memchr(b'\n', &rest[self.searched..]).unwrap_or(rest.len() - self.searched);
                Some(self.searched + 1)
            }
        };
        match length {
            Some(length) if length > MAX_LINE => Err(DecodeError::TooLong(MAX_LINE)),
            length => Ok(length.filter(|&length| length <= rest.len())),
        }
    }
}

/// The documents in a buffer of whole BSON lines.
pub fn bson_lines(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || bytes.split_off(..bson::declared_length(bytes)?.max(1)))
}
