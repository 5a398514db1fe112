//! The catalog: versions, histories with their slots, and recovery points.
//!
//! Invariant: a write has reached the disk when its method returns. A slot is recorded before it is
//! created and forgotten only after it is dropped, so none is ever left behind unknown.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::StateError;
use crate::ids::{HistoryId, random_bytes};

const WHAT: &str = "the catalog";

pub struct Catalog {
    /// `None` after a failure: sled then refuses all work until it is opened again. The lock also
    /// keeps another thread's write from changing the files between a flush and their fsync.
    db: Mutex<Option<sled::Db>>,
    dir: PathBuf,
}

/// What `run` keeps about the folder as a whole.
#[derive(Clone, Serialize, Deserialize)]
pub struct Deployment {
    pub id: String,
    pub marker_key: [u8; 32],
    pub versions_made: u64,
    pub target: Option<String>,
    /// The fingerprint of the configured rules when they were last read. A version deployed through
    /// the API stays the target until this changes.
    pub configured: Option<u128>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VersionRecord {
    pub name: String,
    pub rules: String,
    /// Survives a rebuild, so that a rebuilt version does not pass for the newest.
    pub born_at_ms: u64,
    pub retired: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct HistoryRecord {
    pub id: HistoryId,
    pub version: String,
    pub slot: String,
    pub source: SourceIdentity,
    /// Keys the hashes of rows, so that subkeys reveal nothing and collisions cannot be crafted.
    pub secret: [u8; 16],
    /// It will not replicate again. Its slot is to be dropped; its log serves until it is replaced.
    pub ended: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SourceIdentity {
    pub system_id: u64,
    pub timeline: u32,
    pub database_oid: u32,
    pub publication_oid: u32,
}

/// Where a restart begins: the row index holds everything up to `frame`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RecoveryPoint<S> {
    pub frame: u64,
    /// `resume_from_lsn`, copy progress and table layouts, as of that frame.
    pub state: S,
}

impl Catalog {
    pub fn open(dir: &Path) -> Result<Self, StateError> {
        let catalog = Self { db: Mutex::new(None), dir: dir.to_owned() };
        catalog.versions()?;
        catalog.histories()?;
        Ok(catalog)
    }

    /// Makes one up at the first call.
    pub fn deployment(&self) -> Result<Deployment, StateError> {
        if let Some(deployment) = self.get("deployment")? {
            return Ok(deployment);
        }
        let id = format!("{:032x}", u128::from_le_bytes(random_bytes()));
        let deployment =
            Deployment { id, marker_key: random_bytes(), versions_made: 0, target: None, configured: None };
        self.put_deployment(&deployment)?;
        Ok(deployment)
    }

    pub fn put_deployment(&self, deployment: &Deployment) -> Result<(), StateError> {
        self.put("deployment", deployment)
    }

    /// Oldest first.
    pub fn versions(&self) -> Result<Vec<VersionRecord>, StateError> {
        let mut versions: Vec<VersionRecord> = self.list("version/")?;
        versions.sort_by_key(|version| version.born_at_ms);
        Ok(versions)
    }

    pub fn put_version(&self, version: &VersionRecord) -> Result<(), StateError> {
        self.put(&format!("version/{}", version.name), version)
    }

    pub fn remove_version(&self, name: &str) -> Result<(), StateError> {
        self.write(|batch| batch.remove(format!("version/{name}").as_str()))
    }

    pub fn histories(&self) -> Result<Vec<HistoryRecord>, StateError> {
        self.list("history/")
    }

    pub fn put_history(&self, history: &HistoryRecord) -> Result<(), StateError> {
        self.put(&format!("history/{}", history.id), history)
    }

    pub fn remove_history(&self, id: HistoryId) -> Result<(), StateError> {
        self.write(|batch| {
            batch.remove(format!("history/{id}").as_str());
            batch.remove(format!("recovery/{id}").as_str());
        })
    }

    pub fn recovery_point<S: DeserializeOwned>(&self, id: HistoryId) -> Result<Option<RecoveryPoint<S>>, StateError> {
        self.get(&format!("recovery/{id}"))
    }

    pub fn put_recovery_point<S: Serialize>(&self, id: HistoryId, point: &RecoveryPoint<S>) -> Result<(), StateError> {
        self.put(&format!("recovery/{id}"), point)
    }

    fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, StateError> {
        self.with_db(|db| db.get(key))?.map(|value| decode(&value)).transpose()
    }

    fn list<T: DeserializeOwned>(&self, prefix: &str) -> Result<Vec<T>, StateError> {
        let values: Vec<_> = self.with_db(|db| db.scan_prefix(prefix).values().collect())?;
        values.iter().map(|value| decode(value)).collect()
    }

    fn put(&self, key: &str, value: &impl Serialize) -> Result<(), StateError> {
        let value = postcard::to_stdvec(value).map_err(|error| StateError::damaged(WHAT, error))?;
        self.write(|batch| batch.insert(key, value))
    }

    fn write(&self, fill: impl FnOnce(&mut sled::Batch)) -> Result<(), StateError> {
        let mut batch = sled::Batch::default();
        fill(&mut batch);
        self.with_db(|db| {
            db.apply_batch(batch)?;
            db.flush()?;
            // On Linux sled's flush is a `sync_file_range`, which leaves the drive's cache alone.
            Ok(sync_tree(&self.dir)?)
        })
    }

    fn with_db<T>(&self, work: impl FnOnce(&sled::Db) -> sled::Result<T>) -> Result<T, StateError> {
        let mut held = self.db.lock();
        let db = held.take().map_or_else(|| open_sled(&self.dir), Ok).map_err(failure)?;
        let result = work(&db).map_err(failure)?;
        *held = Some(db);
        Ok(result)
    }
}

fn open_sled(dir: &Path) -> sled::Result<sled::Db> {
    // sled takes a snapshot that it was killed while writing for a finished one, and then refuses to open.
    for file in files(dir)?.iter().filter(|file| file.extension().is_some_and(|extension| extension == "generating")) {
        fs::remove_file(file)?;
    }
    sled::Config::new().path(dir).cache_capacity(1 << 20).flush_every_ms(None).open()
}

fn decode<T: DeserializeOwned>(value: &[u8]) -> Result<T, StateError> {
    postcard::from_bytes(value).map_err(|error| StateError::damaged(WHAT, error))
}

fn files(dir: &Path) -> io::Result<Vec<PathBuf>> {
    match fs::read_dir(dir) {
        Ok(entries) => entries.map(|entry| Ok(entry?.path())).collect(),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        Err(error) => Err(error),
    }
}

fn sync_tree(path: &Path) -> io::Result<()> {
    if path.is_dir() {
        files(path)?.iter().try_for_each(|file| sync_tree(file))?;
    }
    match File::open(path) {
        Ok(file) => file.sync_all(),
        // sled deletes replaced blobs in the background.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error),
    }
}

fn failure(error: sled::Error) -> StateError {
    use io::ErrorKind::{InvalidData, NotFound, UnexpectedEof};
    match error {
        sled::Error::Io(source) if !matches!(source.kind(), NotFound | UnexpectedEof | InvalidData) => {
            StateError::Io { what: WHAT, source }
        }
        other => StateError::damaged(WHAT, other),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn opens_whole_after_a_kill_during_sleds_snapshot() {
        let (dir, killed) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let catalog = Catalog::open(dir.path()).unwrap();
        let id = catalog.deployment().unwrap().id;
        let point = RecoveryPoint { frame: 4, state: 9u8 };
        catalog.put_recovery_point(HistoryId(1), &point).unwrap();

        for file in files(dir.path()).unwrap().iter().filter(|file| file.is_file()) {
            fs::copy(file, killed.path().join(file.file_name().unwrap())).unwrap();
        }
        fs::write(killed.path().join("snap.00000000FFFFFFFF.generating"), "half a snapshot").unwrap();

        let catalog = Catalog::open(killed.path()).unwrap();
        assert_eq!(catalog.deployment().unwrap().id, id);
        assert_eq!(catalog.recovery_point(HistoryId(1)).unwrap(), Some(point));
    }
}
