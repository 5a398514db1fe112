//! What an agent keeps beside its log: the metadata (sled) and the row index (fjall).
//!
//! Invariant: both trail the log. The log's frames hold the redo for everything after the
//! metadata's recovery point, so neither store is ever needed to confirm an LSN.

mod filters;
mod folder;
mod index;
mod layers;
mod metadata;
mod overlay;
mod records;

use std::io;
use std::path::PathBuf;

pub use folder::Folder;
pub use index::{Entries, NewLayer, RowIndex, Scan};
pub use metadata::Metadata;
pub use records::{Deployment, HistoryRecord, RecoveryPoint, Rollout, SourceIdentity, VersionRecord};

use crate::codec::Malformed;
use crate::log::LogError;
use crate::storage::PathError;

/// The version of the metadata, the row index and the private part of a frame.
const FORMAT: u32 = 2;

#[derive(Debug, thiserror::Error)]
pub enum StateError {
    #[error("cannot use {what}: {source}")]
    Io { what: &'static str, source: io::Error },
    #[error("{what} is damaged: {why}")]
    Damaged { what: &'static str, why: String },
    #[error(
        "{} has storage format {found}, and this slotcar reads up to format {FORMAT}; \
         run the newer slotcar that wrote it, or use an empty folder",
        folder.display()
    )]
    NewerFormat { folder: PathBuf, found: u32 },
    #[error(transparent)]
    Log(#[from] LogError),
}

impl StateError {
    pub fn damaged(what: &'static str, why: impl ToString) -> Self {
        Self::Damaged { what, why: why.to_string() }
    }

    pub fn io(what: &'static str) -> impl Fn(io::Error) -> Self {
        move |source| Self::Io { what, source }
    }

    /// Whether stored data is wrong or gone, so that trying again cannot help.
    pub fn is_damage(&self) -> bool {
        matches!(self, Self::Damaged { .. } | Self::Log(LogError::Damaged { .. }))
    }

    pub fn is_full_disk(&self) -> bool {
        let (Self::Io { source: error, .. } | Self::Log(LogError::Io { error, .. })) = self else { return false };
        matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
    }

    pub fn is_newer_format(&self) -> bool {
        matches!(self, Self::NewerFormat { .. } | Self::Log(LogError::NewerFormat { .. }))
    }
}

impl From<PathError> for StateError {
    fn from(error: PathError) -> Self {
        Self::Log(error.into())
    }
}

impl From<Malformed> for StateError {
    fn from(error: Malformed) -> Self {
        Self::damaged("the row index", error)
    }
}

/// Copies of a folder that lack each one of its entries, and then random sets of them.
#[cfg(test)]
fn remnants(whole: &std::path::Path) -> impl Iterator<Item = (Vec<PathBuf>, tempfile::TempDir)> {
    let (mut entries, mut unread) = (Vec::new(), vec![PathBuf::new()]);
    while let Some(dir) = unread.pop() {
        for entry in std::fs::read_dir(whole.join(&dir)).unwrap() {
            entries.push(dir.join(entry.unwrap().file_name()));
            unread.extend(entries.last().filter(|path| whole.join(path).is_dir()).cloned());
        }
    }
    entries.sort();
    let mut random = fastrand::Rng::with_seed(1);
    let mut sets: Vec<_> = entries.iter().map(|entry| vec![entry.clone()]).collect();
    sets.extend((0..entries.len()).map(|_| entries.iter().filter(|_| random.u8(..4) == 0).cloned().collect()));
    sets.into_iter().map(move |lacking| {
        let copy = tempfile::tempdir().unwrap();
        for entry in entries.iter().filter(|entry| !lacking.iter().any(|gone| entry.starts_with(gone))) {
            let (from, to) = (whole.join(entry), copy.path().join(entry));
            if from.is_dir() { std::fs::create_dir(to) } else { std::fs::copy(from, to).map(drop) }.unwrap();
        }
        (lacking, copy)
    })
}
