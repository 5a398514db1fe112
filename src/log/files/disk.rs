//! Files and folders.
//!
//! Invariant: every step that changes a log's folder goes through [`Folder`] or [`Handle`], so that
//! tests can fail any one of them.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use serde::de::DeserializeOwned;

use super::faults::Step;
use crate::log::error::Doing;
use crate::log::format::block;
use crate::log::{Faults, LogError};

/// The format version of every file in a log's folder.
pub const FORMAT: u32 = 1;
/// That of the manifest of a history with a lineage, which a reader of format 1 would serve wrongly.
pub const NEWEST_FORMAT: u32 = 2;
pub const PREAMBLE_BYTES: u64 = 16;
pub const DRAFT_SUFFIX: &str = ".draft";
/// Most directory blocks, and most blocks of a small bucket, come with their header in one read.
const FIRST_READ_BYTES: u64 = 8 << 10;

pub type Magic = &'static [u8; 8];

/// The start of every file. It has its own checksum, so that a flipped bit does not pass for a newer format.
pub fn preamble(magic: Magic, version: u32) -> Vec<u8> {
    let mut out = [&magic[..], &version.to_le_bytes()].concat();
    out.extend(crc32fast::hash(&out).to_le_bytes());
    out
}

/// The number in a name such as `000000000012.segment`.
pub fn number_of(name: &str, suffix: &str) -> Option<u64> {
    name.strip_suffix(suffix)?.parse().ok()
}

pub fn numbered(number: u64, suffix: &str) -> String {
    format!("{number:012}{suffix}")
}

#[derive(Clone, Debug)]
pub struct Folder {
    pub path: PathBuf,
    faults: Faults,
}

impl Folder {
    pub fn new(path: &Path, faults: &Faults) -> Self {
        Self { path: path.to_owned(), faults: faults.clone() }
    }

    pub fn make(&self) -> Result<(), LogError> {
        Ok(crate::storage::create_dirs(&self.path, &|dir| self.sync_dir(dir))?)
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        self.faults.check(Step::Sync)?;
        if self.faults.skips_sync() { Ok(()) } else { crate::storage::sync_dir(dir) }
    }

    pub fn create(&self, name: &str) -> Result<Handle, LogError> {
        self.handle(name, OpenOptions::new().read(true).write(true).create(true).truncate(true))
    }

    /// A file that the log names and that is not there counts as damage.
    pub fn open(&self, name: &str, writable: bool) -> Result<Handle, LogError> {
        self.handle(name, OpenOptions::new().read(true).write(writable)).map_err(|error| match error {
            LogError::Io { path, error, .. } if error.kind() == io::ErrorKind::NotFound => {
                LogError::damaged(&path, "the file is missing")
            }
            other => other,
        })
    }

    fn handle(&self, name: &str, options: &OpenOptions) -> Result<Handle, LogError> {
        let path = self.path.join(name);
        Ok(Handle { file: options.open(&path).doing("open", &path)?, path, faults: self.faults.clone() })
    }

    /// Puts a whole file in place, or leaves the name as it was. The name lasts once [`Self::sync`] returns.
    pub fn replace(&self, name: &str, content: &[u8]) -> Result<(), LogError> {
        let draft = self.create(&format!("{name}{DRAFT_SUFFIX}"))?;
        draft.write_at(content, 0)?;
        draft.sync()?;
        let path = self.path.join(name);
        self.faults.check(Step::Name).and_then(|()| fs::rename(&draft.path, &path)).doing("replace", &path)
    }

    pub fn sync(&self) -> Result<(), LogError> {
        self.sync_dir(&self.path).doing("fsync", &self.path)
    }

    /// A file that cannot be removed only wastes space, until the next open tries again.
    pub fn discard(&self, name: &str) {
        let path = self.path.join(name);
        match self.faults.check(Step::Name).and_then(|()| fs::remove_file(&path)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                tracing::warn!("cannot remove {}: {error}", path.display());
            }
            _ => {}
        }
    }
}

#[derive(Debug)]
pub struct Handle {
    file: File,
    pub path: PathBuf,
    faults: Faults,
}

impl Handle {
    pub fn len(&self) -> Result<u64, LogError> {
        Ok(self.file.metadata().doing("read", &self.path)?.len())
    }

    pub fn write_at(&self, bytes: &[u8], offset: u64) -> Result<(), LogError> {
        self.faults.check(Step::Write).and_then(|()| self.file.write_all_at(bytes, offset)).doing("write", &self.path)
    }

    pub fn truncate(&self, len: u64) -> Result<(), LogError> {
        self.faults.check(Step::Write).and_then(|()| self.file.set_len(len)).doing("truncate", &self.path)
    }

    pub fn sync(&self) -> Result<(), LogError> {
        self.faults.check(Step::Sync).doing("fsync", &self.path)?;
        if self.faults.skips_sync() { Ok(()) } else { self.file.sync_data().doing("fsync", &self.path) }
    }

    /// Has the disk begin on what was written, so that the next [`Self::sync`] is short. That also reports any failure.
    pub fn begin_sync(&self) {
        #[cfg(target_os = "linux")]
        if !self.faults.skips_sync() {
            use std::os::fd::AsRawFd;
            // SAFETY: the descriptor is open, and the call takes no pointer.
            unsafe { libc::sync_file_range(self.file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
        }
    }

    /// Fills `buffer`, unless the file ends first. Returns how much it read.
    pub fn read_up_to(&self, buffer: &mut [u8], offset: u64) -> Result<usize, LogError> {
        let mut done = 0;
        while done < buffer.len() {
            match self.file.read_at(&mut buffer[done..], offset + done as u64) {
                Ok(0) => break,
                Ok(count) => done += count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(LogError::io("read", &self.path, error)),
            }
        }
        Ok(done)
    }

    pub fn read_exact(&self, buffer: &mut [u8], offset: u64) -> Result<(), LogError> {
        match self.read_up_to(buffer, offset)? == buffer.len() {
            true => Ok(()),
            false => Err(self.damaged_at(offset, "the file ends early")),
        }
    }

    pub fn check_preamble(&self, magic: Magic) -> Result<(), LogError> {
        let mut found = [0; PREAMBLE_BYTES as usize];
        self.read_exact(&mut found, 0)?;
        match u32::from_le_bytes([found[8], found[9], found[10], found[11]]) {
            version if found[..] != preamble(magic, version) => Err(self.damaged_at(0, "a bad file header")),
            found if found > NEWEST_FORMAT => {
                Err(LogError::NewerFormat { path: self.path.clone(), found, known: NEWEST_FORMAT })
            }
            _ => Ok(()),
        }
    }

    /// The block at `offset` as it is stored, with its checksum checked. It must end by `end`.
    pub fn stored_block(&self, offset: u64, end: u64) -> Result<Bytes, LogError> {
        let mut stored = vec![0; FIRST_READ_BYTES.min(end.saturating_sub(offset)) as usize];
        let read = self.read_up_to(&mut stored, offset)?;
        let len = stored[..read].first_chunk().map(block::stored_len);
        let len = len.filter(|len| offset.saturating_add(*len as u64) <= end);
        stored.resize(len.ok_or_else(|| self.damaged_at(offset, "a bad block length"))?, 0);
        if let Some(rest) = stored.get_mut(read..) {
            self.read_exact(rest, offset + read as u64)?;
        }
        block::check(&stored).map_err(|_| self.damaged_at(offset, "a bad checksum"))?;
        Ok(stored.into())
    }

    pub fn block(&self, offset: u64, end: u64) -> Result<Bytes, LogError> {
        block::unpack(self.stored_block(offset, end)?).map_err(|_| self.damaged_at(offset, "a malformed block"))
    }

    /// A block that [`block::pack_record`] wrote, and where it ends.
    pub fn record<T: DeserializeOwned>(&self, offset: u64) -> Result<(T, u64), LogError> {
        let stored = self.stored_block(offset, self.len()?)?;
        let end = offset + stored.len() as u64;
        let record = block::unpack(stored).ok().and_then(|raw| postcard::from_bytes(&raw).ok());
        Ok((record.ok_or_else(|| self.damaged_at(offset, "a malformed record"))?, end))
    }

    pub fn damaged_at(&self, offset: u64, what: &str) -> LogError {
        LogError::damaged(&self.path, format_args!("{what} at byte {offset}"))
    }
}
