//! An agent's real log, small enough to seal and compact all the time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fastrand::Rng;
use tempfile::TempDir;

use super::seen::{Seen, saw_if};
use crate::agent::core::LivePut;
use crate::ids::OpId;
use crate::log::{Batch, BucketRef, Header, Log, NewOp, OpKind, Options, Snapshot, Writer};

/// In memory where that is possible: the logs replace thousands of files, which takes a disk as long as all else.
pub fn folder() -> TempDir {
    TempDir::new_in("/dev/shm").or_else(|_| TempDir::new()).unwrap()
}

pub struct AgentLog {
    /// The open frame.
    pub batch: Batch,
    /// `None` only in the middle of a crash.
    writer: Option<Writer>,
    pub shared: Arc<Log>,
    /// The ids of each bucket's ops, dead or live.
    ops: BTreeMap<String, BTreeSet<OpId>>,
    folder: TempDir,
}

/// What a fork takes of a log.
pub struct LogExport {
    snapshot: Snapshot,
    ops: BTreeMap<String, BTreeSet<OpId>>,
}

impl AgentLog {
    pub fn create(header: Header) -> Self {
        let folder = folder();
        let writer = Writer::create_with(folder.path(), header, Options::tiny()).unwrap();
        Self { batch: Batch::default(), shared: writer.log(), writer: Some(writer), ops: BTreeMap::new(), folder }
    }

    pub fn export(&mut self) -> LogExport {
        LogExport { snapshot: self.writer.as_mut().unwrap().snapshot().unwrap(), ops: self.ops.clone() }
    }

    /// Begins a new log with another's, from this machine or from a peer.
    pub fn import(&mut self, LogExport { snapshot, ops }: LogExport, private: &[u8], random: &mut Rng) {
        let writer = self.writer.as_mut().unwrap();
        if random.bool() {
            writer.link(&snapshot).unwrap();
        } else {
            let mut pieces = snapshot.pieces();
            (0..snapshot.segments()).for_each(|_| writer.import_segment(&mut pieces).unwrap());
        }
        self.ops = ops;
        self.append(private);
        self.sync();
        assert_eq!(self.crash(random), 0);
    }

    pub fn push(&mut self, bucket: BucketRef<'_>, op: NewOp<'_>) {
        self.ops.entry(bucket.name.to_owned()).or_default().insert(op.id);
        self.batch.push(bucket, op);
    }

    pub fn append(&mut self, private: &[u8]) {
        let before = self.shared.compacted_through();
        let writer = self.writer.as_mut().unwrap();
        let is_segment = self.batch.can_seal() && writer.last_frame().0.is_multiple_of(5);
        let append = if is_segment { Writer::append_sealed } else { Writer::append };
        append(writer, &mut self.batch, private).unwrap();
        saw_if(self.shared.compacted_through() > before, Seen::AgentCompaction);
    }

    /// The row index is a model that needs no redo, so the frames are let go at once.
    pub fn sync(&mut self) {
        let writer = self.writer.as_mut().unwrap();
        writer.sync().unwrap();
        writer.release(writer.last_frame());
    }

    /// Seals and compacts as a quiet log does.
    pub fn settle(&mut self) {
        self.writer.as_mut().unwrap().settle().unwrap();
    }

    /// Cuts the power and opens the log again. Returns how many frames were lost.
    pub fn crash(&mut self, random: &mut Rng) -> usize {
        let old = self.writer.take().unwrap();
        let appended = old.last_frame();
        old.lose_power(&mut random.fork());
        let writer = self.writer.insert(Writer::open_with(self.folder.path(), Options::tiny()).unwrap());
        self.shared = writer.log();
        self.batch.clear();
        let last_op = self.shared.mark().last_op;
        self.ops.values_mut().for_each(|ids| ids.retain(|id| *id <= last_op));
        (appended.0 - writer.last_frame().0) as usize
    }

    /// The live PUTs of the buckets that compaction has found crowded, if there are any.
    pub fn crowded_puts(&self) -> Option<Vec<LivePut>> {
        let (view, mut puts) = (self.shared.view()?, Vec::new());
        for (space, name) in self.shared.take_crowded_buckets() {
            let mut cursor = view.cursor(BucketRef { space, name: &name }, OpId(0)).unwrap();
            while let Some(op) = cursor.next().unwrap() {
                if let OpKind::Put { row, data, .. } = op.kind {
                    puts.push(LivePut { row, op: op.id, data: data.to_vec() });
                }
            }
        }
        saw_if(!puts.is_empty(), Seen::Renewal);
        (!puts.is_empty()).then_some(puts)
    }

    /// How many ops the bucket has had after `after`, up to `through`.
    pub fn count_ops(&self, bucket: &str, after: OpId, through: OpId) -> usize {
        let later = self.ops.get(bucket).into_iter().flat_map(|ids| ids.range(OpId(after.0 + 1)..));
        later.take_while(|id| **id <= through).count()
    }
}
