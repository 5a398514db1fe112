//! Collects what goes into one frame, and reads it back. This is the frame's public part.
//!
//! Invariant: a group lies wholly within the frame's checkpoint or wholly beyond it, so the totals of
//! a bucket at any checkpoint are a sum of whole groups.
//!
//! Layout: a byte of flags; two length-prefixed lists of wakes (up to the checkpoint, and after it); the
//! shared JSON, if the flag says so; then groups, each a length-prefixed bucket key, ops and kills.

use std::ops::Range;

use bytes::Bytes;
use foldhash::HashMap;

use super::op::{self, Kill, NewOp, Stored, Tag, Totals};
use super::segment_writer::SegmentWriter;
use crate::codec::{Malformed, Reader, put_bytes, put_varint};
use crate::ids::{ClientHash, OpId, Position};
use crate::log::{BucketRef, LogError, Mark};

/// Buffers that one huge batch has grown past this are not kept.
const KEEP_BYTES: usize = 2 << 20;
const KEEP_BUCKETS: usize = 4096;
/// A reader finds its place within a group by scanning it.
const GROUP_OPS: usize = 512;
/// Data of this size is held once in a frame. A shorter row cannot name many buckets.
const SHARE_FROM: usize = 1024;

const COMMITS: u8 = 1;
/// Never set in format 1.
const SHARES: u8 = 2;

/// A frame's public part, while it is being filled.
#[derive(Default)]
pub struct Batch {
    /// Encoded ops, as they came.
    arena: Vec<u8>,
    ops: Vec<Pushed>,
    /// Large data, each once, and where it is by its hash.
    shared: Vec<u8>,
    places: HashMap<u64, Range<usize>>,
    /// How much longer the ops would be with their own copies.
    spared: usize,
    /// Each bucket's key, and its number in the order of first use.
    buckets: HashMap<Box<str>, usize>,
    key: String,
    key_bytes: usize,
    wakes: Vec<ClientHash>,
    /// With how many wakes there were at the time.
    checkpoint: Option<(Position, usize)>,
    activation: Option<Position>,
}

struct Pushed {
    id: OpId,
    bucket: usize,
    bytes: Range<usize>,
    supersedes: Option<OpId>,
}

impl Batch {
    /// Ops come in ascending id.
    pub fn push(&mut self, bucket: BucketRef, op: NewOp) {
        bucket.write_key(&mut self.key);
        let bucket = match self.buckets.get(self.key.as_str()) {
            Some(&number) => number,
            None => {
                let number = self.buckets.len();
                self.buckets.insert(self.key.as_str().into(), number);
                self.key_bytes += self.key.len();
                number
            }
        };
        let start = self.arena.len();
        match op.data.filter(|data| data.len() >= SHARE_FROM) {
            Some(data) => {
                let place = self.share(data);
                op::write_sharing(&mut self.arena, &op, place);
            }
            None => op::write_new(&mut self.arena, &op),
        }
        self.ops.push(Pushed { id: op.id, bucket, bytes: start..self.arena.len(), supersedes: op.supersedes });
    }

    fn share(&mut self, data: &[u8]) -> Range<usize> {
        let place = self.places.entry(xxhash_rust::xxh3::xxh3_64(data)).or_default();
        if self.shared[place.clone()] == *data {
            self.spared += data.len();
        } else {
            *place = self.shared.len()..self.shared.len() + data.len();
            self.shared.extend_from_slice(data);
        }
        place.clone()
    }

    /// The client's sessions are woken at this batch's checkpoint, or else at the next one.
    pub fn wake(&mut self, client: ClientHash) {
        self.wakes.push(client);
    }

    /// Covers all ops so far. Ops pushed afterwards lie beyond it. The last call wins.
    pub fn checkpoint(&mut self, at: Position) {
        self.checkpoint = Some((at, self.wakes.len()));
    }

    /// Comes with a checkpoint at or after `at`.
    pub fn activate(&mut self, at: Position) {
        self.activation = Some(at);
    }

    /// About how much memory the batch would hold if no data were shared, which is also what sealing it costs.
    pub fn bytes(&self) -> usize {
        let (buckets, data) = (self.key_bytes + self.buckets.len() * 64, self.shared.len() + self.spared);
        self.arena.len() + data + self.ops.len() * size_of::<Pushed>() + buckets + self.wakes.len() * 8
    }

    pub fn clear(&mut self) {
        self.reset();
        self.arena.shrink_to(KEEP_BYTES);
        self.shared.shrink_to(KEEP_BYTES);
        self.ops.shrink_to(KEEP_BYTES / size_of::<Pushed>());
        // Clearing and walking a table cost its capacity, which every small commit would pay.
        self.places.shrink_to(KEEP_BUCKETS);
        self.buckets.shrink_to(KEEP_BUCKETS);
    }

    /// Keeps its memory.
    pub(in crate::log) fn reset(&mut self) {
        self.arena.clear();
        self.shared.clear();
        self.places.clear();
        self.spared = 0;
        self.ops.clear();
        self.buckets.clear();
        self.key_bytes = 0;
        self.wakes.clear();
        self.checkpoint = None;
        self.activation = None;
    }

    /// The mark of a log that was at `before` and then took this batch.
    pub(in crate::log) fn mark_after(&self, before: Mark) -> Mark {
        Mark {
            last_op: self.ops.last().map_or(before.last_op, |op| op.id),
            checkpoint: self.checkpoint.map(|(at, _)| at).or(before.checkpoint),
            activation: self.activation.max(before.activation),
        }
    }

    /// Whether it can become a segment. Its wakes can be left out, as everyone is woken after one.
    pub fn can_seal(&self) -> bool {
        !self.ops.is_empty() && self.checkpoint.is_none() && self.activation.is_none()
    }

    /// Whether its ops are in order, and may come next in a log that is at `mark`.
    pub(in crate::log) fn follows(&self, mark: Mark) -> bool {
        let ids = self.ops.iter().map(|op| op.id);
        [mark.last_op.max(mark.horizon())].into_iter().chain(ids).is_sorted_by(|a, b| a < b)
            && self.ops.iter().all(|op| op.supersedes < Some(op.id))
    }

    /// Writes what sealing a memtable with these ops would.
    pub(in crate::log) fn seal(&self, out: &mut SegmentWriter) -> Result<(), LogError> {
        const WHOLE: &str = "`push` writes whole keys and ops";
        let hashed = |(key, &number): (_, _)| (BucketRef::from_key(key).expect(WHOLE).hash(), key, number);
        let mut buckets = Vec::from_iter(self.buckets.iter().map(|(key, number)| hashed((&**key, number))));
        buckets.sort_unstable();
        let (order, ends) = self.by_bucket();
        let mut kills = Vec::new();
        for (hash, key, number) in buckets {
            let mut puts = 0;
            for few in order[number.checked_sub(1).map_or(0, |before| ends[before])..ends[number]].chunks(64) {
                op::warm(few.iter().map(|op| &self.arena[op.bytes.clone()]));
                for Pushed { id, bytes, supersedes, .. } in few {
                    let op = Stored::read(&mut Reader(&self.arena[bytes.clone()]), &self.shared).expect(WHOLE);
                    puts += i64::from(op.tag == Tag::Put);
                    kills.extend(supersedes.map(|victim| Kill { victim, by: *id }));
                    out.op(&op)?;
                }
            }
            out.fresh_kills(&mut kills)?;
            out.end_bucket(hash, key, puts - kills.len() as i64)?;
            kills.clear();
        }
        Ok(())
    }

    /// The ops by the number of their bucket and then by id, and where those of each bucket end.
    fn by_bucket(&self) -> (Vec<&Pushed>, Vec<usize>) {
        let mut next = vec![0; self.buckets.len()];
        self.ops.iter().for_each(|op| next[op.bucket] += 1);
        let mut start = 0;
        next.iter_mut().for_each(|count| start += std::mem::replace(count, start));
        let mut order = Vec::from_iter(&self.ops);
        for op in &self.ops {
            order[next[op.bucket]] = op;
            next[op.bucket] += 1;
        }
        (order, next)
    }

    /// Unless it `may_share`, every op gets its own copy of its data, as format 1 has it.
    pub(in crate::log) fn encode(&self, may_share: bool) -> Bytes {
        let mut keys = vec![""; self.buckets.len()];
        for (key, &number) in &self.buckets {
            keys[number] = key;
        }
        let kills = self.ops.iter().filter(|op| op.supersedes.is_some()).count();
        let framing = self.key_bytes + keys.len() * 8 + kills * 12 + self.wakes.len() * 8 + 16;
        let (shares, expands) = (may_share && !self.shared.is_empty(), !may_share && !self.shared.is_empty());
        let data = self.shared.len() + if expands { self.spared } else { 0 };
        let mut out = Vec::with_capacity(self.arena.len() + data + framing);

        out.push(if self.checkpoint.is_some() { COMMITS } else { 0 } | if shares { SHARES } else { 0 });
        let (early, late) = self.wakes.split_at(self.checkpoint.map_or(0, |(_, wakes)| wakes));
        for wakes in [early, late] {
            put_varint(&mut out, wakes.len() as u64 * 8);
            out.extend(wakes.iter().flat_map(|client| client.0.to_le_bytes()));
        }
        if shares {
            put_bytes(&mut out, &self.shared);
        }

        let horizon = self.checkpoint.map_or(OpId(0), |(at, _)| at.last_op());
        let (order, _) = self.by_bucket();
        let is_alike = |a: &&Pushed, b: &&Pushed| a.bucket == b.bucket && (a.id > horizon) == (b.id > horizon);
        let (mut kills, mut expanded) = (Vec::new(), Vec::new());
        for group in order.chunk_by(is_alike).flat_map(|ops| ops.chunks(GROUP_OPS)) {
            let ops = group.iter();
            put_bytes(&mut out, keys[group[0].bucket].as_bytes());
            let encoded = ops.clone().map(|op| &self.arena[op.bytes.clone()]);
            if expands {
                expanded.clear();
                let read = |op| Stored::read(&mut Reader(op), &self.shared).expect("`push` writes whole ops");
                encoded.for_each(|op| read(op).write(&mut expanded));
                put_bytes(&mut out, &expanded);
            } else {
                put_varint(&mut out, encoded.clone().map(|op| op.len() as u64).sum());
                encoded.for_each(|op| out.extend_from_slice(op));
            }
            kills.clear();
            for op in ops {
                if let Some(victim) = op.supersedes {
                    Kill { victim, by: op.id }.write(&mut kills, OpId(0));
                }
            }
            put_bytes(&mut out, &kills);
        }
        out.into()
    }
}

/// A public part that has been checked against the marks before and after it.
pub struct Public<'a> {
    pub raw: &'a Bytes,
    pub shared: &'a [u8],
    /// The length of `raw` if no data were shared.
    pub expanded_len: usize,
    pub commits: bool,
    pub early_wakes: Vec<ClientHash>,
    pub late_wakes: Vec<ClientHash>,
    pub groups: Vec<Group<'a>>,
    pub kills: Vec<Kill>,
}

pub struct Group<'a> {
    pub key: &'a str,
    pub hash: u64,
    /// Where its ops lie in `raw`.
    pub ops: Range<usize>,
    /// Which of `kills` are its own. They ascend by `by`.
    pub kills: Range<usize>,
    pub totals: Totals,
}

impl<'a> Public<'a> {
    pub fn parse(raw: &'a Bytes, before: Mark, after: Mark) -> Result<Self, Malformed> {
        let mut reader = Reader(raw);
        let flags = reader.byte()?;
        let mut wakes = || -> Result<Vec<ClientHash>, Malformed> {
            Ok(reader.bytes()?.as_chunks().0.iter().map(|bytes| ClientHash(u64::from_le_bytes(*bytes))).collect())
        };
        let (early_wakes, late_wakes) = (wakes()?, wakes()?);
        let shared = if flags & SHARES != 0 { reader.bytes()? } else { &[] };
        let mut public = Self {
            raw,
            shared,
            expanded_len: raw.len() - shared.len(),
            commits: flags & COMMITS != 0,
            early_wakes,
            late_wakes,
            groups: Vec::new(),
            kills: Vec::new(),
        };
        while !reader.is_empty() {
            public.read_group(&mut reader, before, after)?;
        }
        let last_op = public.groups.iter().map(|group| group.totals.last).max().unwrap_or(before.last_op);
        let fits = last_op == after.last_op && after.covers(&before) && after.activation <= after.checkpoint;
        fits.then_some(public).ok_or(Malformed)
    }

    fn read_group(&mut self, reader: &mut Reader<'a>, before: Mark, after: Mark) -> Result<(), Malformed> {
        let key = reader.str()?;
        let hash = BucketRef::from_key(key)?.hash();
        let mut ops = Reader(reader.bytes()?);
        let end = self.raw.len() - reader.0.len();
        let range = end - ops.0.len()..end;

        // A checkpoint that is out never gains an op.
        let floor = before.last_op.max(before.horizon());
        let mut totals = Totals::default();
        while !ops.is_empty() {
            let op = Stored::read(&mut ops, self.shared)?;
            self.expanded_len += op.shared.len();
            if op.id <= floor.max(totals.last) || !matches!(op.tag, Tag::Put | Tag::Remove) {
                return Err(Malformed);
            }
            totals.count(&op);
            totals.live += i64::from(op.tag == Tag::Put);
        }
        if totals.ops == 0 || (totals.first..totals.last).contains(&after.horizon()) {
            return Err(Malformed);
        }

        let mut kills = Reader(reader.bytes()?);
        let first_kill = self.kills.len();
        while !kills.is_empty() {
            let kill = Kill::read(&mut kills, OpId(0))?;
            if kill.victim == kill.by || !(totals.first..=totals.last).contains(&kill.by) {
                return Err(Malformed);
            }
            self.kills.push(kill);
            totals.live -= 1;
        }
        self.groups.push(Group { key, hash, ops: range, kills: first_kill..self.kills.len(), totals });
        Ok(())
    }
}
