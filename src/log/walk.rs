//! Goes through one bucket's stored ops across parts, and says of each PUT whether it is dead.
//!
//! Invariant: memory is a few blocks of ops, plus one small block of kills for each part, whatever the
//! size of the bucket. Ops and kills both ascend by id, so the two are merged as they are read.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;

use super::LogError;
use super::chunks::Chunks;
use super::memtable::{Body, Part};
use super::op::{Kill, Stored, Tag, Totals};
use super::segment::{Entry, Extents, Segment, take};
use crate::codec::{Malformed, Reader};
use crate::ids::OpId;

pub(super) const NO_LIMIT: OpId = OpId(u64::MAX);
const MEMORY_READ_BYTES: usize = 64 << 10;

pub(super) fn malformed_frame(error: Malformed) -> LogError {
    LogError::damaged(Path::new("a frame"), error)
}

/// One bucket's share of one part.
#[derive(Clone)]
pub(super) enum Run {
    Sealed(Arc<Segment>, Entry),
    Memory { part: Arc<Part>, hash: u64, key: Arc<str> },
}

impl Run {
    pub fn sealed(entries: Vec<(Arc<Segment>, Entry)>) -> Vec<Run> {
        entries.into_iter().map(|(segment, entry)| Run::Sealed(segment, entry)).collect()
    }

    /// Drops the runs that a CLEAR at or below `limit` stands for.
    pub fn drop_cleared(runs: &mut Vec<Run>, limit: OpId) {
        let clears =
            |run: &Run| matches!(run, Run::Sealed(_, entry) if entry.totals.clears && entry.totals.first <= limit);
        runs.drain(..runs.iter().rposition(clears).unwrap_or(0));
    }

    /// The next stretch of ops that reaches past `after`.
    pub fn read(&mut self, after: OpId, limit: OpId) -> Result<Option<Bytes>, LogError> {
        let (segment, entry) = match self {
            Run::Sealed(segment, entry) => return segment.next_extent(&mut entry.ops, after),
            Run::Memory { part, hash, key } => match &*part.clone().read() {
                Body::Sealed(segment) => (segment.clone(), segment.entry(*hash, key)?),
                Body::Memory(memtable) => {
                    let ops = memtable.read(key, after, limit, MEMORY_READ_BYTES).map_err(malformed_frame)?;
                    return Ok((!ops.is_empty()).then(|| ops.into()));
                }
            },
        };
        let Some(entry) = entry else { return Ok(None) };
        *self = Run::Sealed(segment, entry);
        self.read(after, limit)
    }
}

/// The kills of one run, by victim.
struct KillList {
    unread: Bytes,
    base: OpId,
    rest: Option<(Arc<Segment>, Extents)>,
}

impl KillList {
    fn new(run: &Run, after: OpId, limit: OpId) -> Result<Option<Self>, LogError> {
        let sealed = |segment: &Arc<Segment>, kills: &Extents| {
            (!kills.is_empty()).then(|| Self {
                unread: Bytes::new(),
                base: OpId(0),
                rest: Some((segment.clone(), kills.clone())),
            })
        };
        Ok(match run {
            Run::Sealed(segment, entry) => sealed(segment, &entry.kills),
            Run::Memory { part, hash, key } => match &*part.read() {
                Body::Sealed(segment) => segment.entry(*hash, key)?.and_then(|entry| sealed(segment, &entry.kills)),
                Body::Memory(memtable) => {
                    Some(Self { unread: memtable.kills(key, after, limit).into(), base: OpId(0), rest: None })
                }
            },
        })
    }

    fn next(&mut self, after: OpId, limit: OpId) -> Result<Option<Kill>, LogError> {
        loop {
            if self.unread.is_empty() {
                let Some((segment, extents)) = &mut self.rest else { return Ok(None) };
                let Some(extent) = segment.next_extent(extents, after)? else { return Ok(None) };
                (self.unread, self.base) = (extent, OpId(0));
            }
            let kill = take(&mut self.unread, |reader| Kill::read(reader, self.base));
            let kill = match (kill, &self.rest) {
                (Err(error), Some((segment, _))) => return Err(segment.malformed(error)),
                (kill, _) => kill.map_err(malformed_frame)?,
            };
            self.base = kill.victim;
            if kill.victim > after && kill.by <= limit {
                return Ok(Some(kill));
            }
        }
    }
}

/// The kills of several runs by victim, leaving out victims up to `after` and killers past `limit`.
pub(super) struct Kills {
    lists: Vec<KillList>,
    heads: BinaryHeap<Reverse<(Kill, usize)>>,
    after: OpId,
    limit: OpId,
}

impl Kills {
    pub fn new(runs: &[Run], after: OpId, limit: OpId) -> Result<Self, LogError> {
        let mut kills = Self { lists: Vec::new(), heads: BinaryHeap::new(), after, limit };
        for run in runs {
            if let Some(mut list) = KillList::new(run, after, limit)?
                && let Some(head) = list.next(after, limit)?
            {
                kills.heads.push(Reverse((head, kills.lists.len())));
                kills.lists.push(list);
            }
        }
        Ok(kills)
    }

    fn peek(&self) -> Option<Kill> {
        self.heads.peek().map(|Reverse((kill, _))| *kill)
    }

    pub fn next(&mut self) -> Result<Option<Kill>, LogError> {
        let Some(Reverse((kill, list))) = self.heads.pop() else { return Ok(None) };
        self.heads.extend(self.lists[list].next(self.after, self.limit)?.map(|head| Reverse((head, list))));
        Ok(Some(kill))
    }

    /// How many PUTs at or below `boundary` are superseded by ops in `boundary + 1 ..= limit`.
    pub fn count_across(runs: &[Run], boundary: OpId, limit: OpId) -> Result<i64, LogError> {
        let (mut kills, mut count) = (Self::new(runs, OpId(0), limit)?, 0);
        while let Some(kill) = kills.next()?.filter(|kill| kill.victim <= boundary) {
            count += i64::from(kill.by > boundary);
        }
        Ok(count)
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Step {
    pub tag: Tag,
    pub id: OpId,
    pub checksum: u32,
    /// A PUT that is stored whole although an op within the limit supersedes it.
    pub dead: bool,
    body_len: usize,
}

impl Step {
    pub fn is_live_put(&self) -> bool {
        self.tag == Tag::Put && !self.dead
    }
}

/// The ops in `after + 1 ..= limit`.
pub(super) struct Walk {
    pub chunks: Chunks,
    kills: Kills,
    chunk: Bytes,
    read: usize,
    after: OpId,
    limit: OpId,
}

impl Walk {
    pub fn new(runs: Vec<Run>, after: OpId, limit: OpId) -> Result<Self, LogError> {
        let kills = Kills::new(&runs, after, limit)?;
        Ok(Self { chunks: Chunks::new(runs), kills, chunk: Bytes::new(), read: 0, after, limit })
    }

    pub fn next(&mut self) -> Result<Option<Step>, LogError> {
        loop {
            if self.read == self.chunk.len() {
                (self.chunk, self.read) = (Bytes::new(), 0);
                let Some(chunk) = self.chunks.next(self.after, self.limit)? else { return Ok(None) };
                self.chunk = chunk;
                continue;
            }
            let mut reader = Reader(&self.chunk[self.read..]);
            let Stored { tag, id, checksum, body } =
                Stored::read(&mut reader).map_err(|error| self.malformed(error))?;
            self.read = self.chunk.len() - reader.0.len();
            if id > self.limit {
                self.chunks.end();
                self.read = self.chunk.len();
            } else if id > self.after {
                self.after = id;
                let mut dead = false;
                while let Some(kill) = self.kills.peek().filter(|kill| kill.victim <= id) {
                    dead = kill.victim == id && tag == Tag::Put;
                    self.kills.next()?;
                }
                return Ok(Some(Step { tag, id, checksum, dead, body_len: body.len() }));
            }
        }
    }

    /// The op that `next` has just returned.
    pub fn stored(&self, step: Step) -> Stored<'_> {
        Stored {
            tag: step.tag,
            id: step.id,
            checksum: step.checksum,
            body: &self.chunk[self.read - step.body_len..self.read],
        }
    }

    pub fn malformed(&self, error: Malformed) -> LogError {
        self.chunks.malformed(error)
    }
}

/// What one bucket of one segment adds up to at the checkpoint `limit`.
pub(super) fn totals_in(segment: &Arc<Segment>, hash: u64, key: &str, limit: OpId) -> Result<Totals, LogError> {
    let entry = if segment.meta.first <= limit { segment.entry(hash, key)? } else { None };
    let Some(entry) = entry.filter(|entry| entry.totals.first <= limit) else { return Ok(Totals::default()) };
    if entry.totals.last <= limit {
        return Ok(entry.totals);
    }
    // The checkpoint falls inside the run, as when a long transaction has begun since.
    let mut totals = Totals::default();
    let clears = entry.totals.clears;
    let runs = vec![Run::Sealed(segment.clone(), entry)];
    if !clears {
        totals.live -= Kills::count_across(&runs, segment.meta.after, limit)?;
    }
    let mut walk = Walk::new(runs, OpId(0), limit)?;
    while let Some(step) = walk.next()? {
        totals.count(&walk.stored(step));
        totals.live += i64::from(step.is_live_put());
    }
    Ok(totals)
}
