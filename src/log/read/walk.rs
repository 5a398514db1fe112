//! Goes through one bucket's stored ops across parts, and says of each PUT whether it is dead.
//!
//! Invariant: memory is a few blocks of ops, plus one small block of kills for each part, whatever the
//! size of the bucket. Ops and kills both ascend by id, so the two are merged as they are read.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

use bytes::Bytes;

use super::chunks::Chunks;
use super::memtable::Body;
use super::part::{BucketPart, Chunk, malformed_frame};
use crate::codec::{Malformed, Reader};
use crate::log::LogError;
use crate::log::format::op::{Kill, Stored, Tag, Totals};
use crate::log::format::segment::{Extent, Extents, Segment, take};

use crate::ids::OpId;

pub const NO_LIMIT: OpId = OpId(u64::MAX);
/// The kills of one part, by victim.
struct KillList {
    unread: Bytes,
    base: OpId,
    rest: Option<(Arc<Segment>, Extents)>,
}

impl KillList {
    fn new(part: &BucketPart, after: OpId, limit: OpId) -> Result<Option<Self>, LogError> {
        let sealed = |segment: &Arc<Segment>, kills: &Extents| {
            (!kills.is_empty()).then(|| Self {
                unread: Bytes::new(),
                base: OpId(0),
                rest: Some((segment.clone(), kills.clone())),
            })
        };
        Ok(match part {
            BucketPart::Sealed(segment, entry) => sealed(segment, &entry.kills),
            BucketPart::Memory { part, hash, key } => match &*part.read() {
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

/// The kills of several parts by victim, leaving out victims up to `after` and killers past `limit`.
pub struct Kills {
    lists: Vec<KillList>,
    heads: BinaryHeap<Reverse<(Kill, usize)>>,
    after: OpId,
    limit: OpId,
}

impl Kills {
    pub fn new(parts: &[BucketPart], after: OpId, limit: OpId) -> Result<Self, LogError> {
        let mut kills = Self { lists: Vec::new(), heads: BinaryHeap::new(), after, limit };
        for part in parts {
            if let Some(mut list) = KillList::new(part, after, limit)?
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
    pub fn count_across(parts: &[BucketPart], boundary: OpId, limit: OpId) -> Result<i64, LogError> {
        let (mut kills, mut count) = (Self::new(parts, OpId(0), limit)?, 0);
        while let Some(kill) = kills.next()?.filter(|kill| kill.victim <= boundary) {
            count += i64::from(kill.by > boundary);
        }
        Ok(count)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub tag: Tag,
    pub id: OpId,
    pub checksum: u32,
    /// A PUT that is stored whole although an op within the limit supersedes it.
    pub dead: bool,
    pub body_len: usize,
}

impl Step {
    pub fn is_live_put(&self) -> bool {
        self.tag == Tag::Put && !self.dead
    }
}

/// The ops in `after + 1 ..= limit`.
pub struct Walk {
    pub chunks: Chunks,
    /// Why the last step was not taken: the next stretch has this length, which `chunks` does not allow.
    pub too_long: Option<usize>,
    kills: Kills,
    chunk: Bytes,
    read: usize,
    after: OpId,
    limit: OpId,
}

impl Walk {
    pub fn new(parts: Vec<BucketPart>, after: OpId, limit: OpId) -> Result<Self, LogError> {
        let kills = Kills::new(&parts, after, limit)?;
        Ok(Self { chunks: Chunks::new(parts), too_long: None, kills, chunk: Bytes::new(), read: 0, after, limit })
    }

    /// Frees the stretch if all of it has been read.
    pub fn release(&mut self) {
        if self.read == self.chunk.len() {
            (self.chunk, self.read) = (Bytes::new(), 0);
        }
    }

    pub fn next(&mut self) -> Result<Option<Step>, LogError> {
        loop {
            if self.read == self.chunk.len() {
                self.release();
                self.too_long = None;
                match self.chunks.next(self.after, self.limit)? {
                    Chunk::Ops(chunk) => self.chunk = chunk,
                    Chunk::TooLong(len) => self.too_long = Some(len),
                    Chunk::End => return Ok(None),
                }
                if self.too_long.is_some() {
                    return Ok(None);
                }
                continue;
            }
            let mut reader = Reader(&self.chunk[self.read..]);
            let Stored { tag, id, checksum, body, .. } =
                Stored::read(&mut reader, &[]).map_err(|error| self.malformed(error))?;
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

    /// Between two stretches, offers `take` those that come next for as long as no kill names any of their ops.
    /// The ones that it takes are passed unread. The walk must have no limit.
    pub fn pass_unkilled(
        &mut self,
        mut take: impl FnMut(&Segment, &Extent) -> Result<bool, LogError>,
    ) -> Result<(), LogError> {
        let victim = self.kills.peek().map_or(NO_LIMIT, |kill| kill.victim);
        while self.read == self.chunk.len()
            && let Some(last) =
                self.chunks.pass_if(self.after, |segment, extent| Ok(extent.last < victim && take(segment, extent)?))?
        {
            self.after = last;
        }
        Ok(())
    }

    /// The op that `next` has just returned.
    pub fn stored(&self, step: Step) -> Stored<'_> {
        Stored {
            tag: step.tag,
            id: step.id,
            checksum: step.checksum,
            body: &self.chunk[self.read - step.body_len..self.read],
            shared: &[],
        }
    }

    pub fn malformed(&self, error: Malformed) -> LogError {
        self.chunks.malformed(error)
    }
}

/// What one bucket of one segment adds up to at the checkpoint `limit`.
pub fn totals_in(segment: &Arc<Segment>, hash: u64, key: &str, limit: OpId) -> Result<Totals, LogError> {
    let entry = if segment.meta.first <= limit { segment.entry(hash, key)? } else { None };
    let Some(entry) = entry.filter(|entry| entry.totals.first <= limit) else { return Ok(Totals::default()) };
    if entry.totals.last <= limit {
        return Ok(entry.totals);
    }
    // The checkpoint falls inside the part, as when a long transaction has begun since.
    let mut totals = Totals::default();
    let clears = entry.totals.clears;
    let parts = vec![BucketPart::Sealed(segment.clone(), entry)];
    if !clears {
        totals.live -= Kills::count_across(&parts, segment.meta.after, limit)?;
    }
    let mut walk = Walk::new(parts, OpId(0), limit)?;
    while let Some(step) = walk.next()? {
        totals.count(&walk.stored(step));
        totals.live += i64::from(step.is_live_put());
    }
    Ok(totals)
}
