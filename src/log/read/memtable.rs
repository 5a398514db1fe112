//! Ops that are not sealed yet, by bucket.
//!
//! Invariant: readers copy out of a memtable and hold it only through its [`Part`], so sealing frees
//! the memory however slow they are.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::RwLock;

use super::part::Chunk;
use crate::codec::Reader;
use crate::ids::OpId;
use crate::log::LogError;
use crate::log::format::batch::Public;
use crate::log::format::op::{self, Kill, Stored, Totals};
use crate::log::format::segment::Segment;
use crate::log::format::segment_writer::SegmentWriter;

/// A range of op ids: first in memory, later on disk.
pub type Part = RwLock<Body>;

pub enum Body {
    Memory(Memtable),
    Sealed(Arc<Segment>),
}

#[derive(Default)]
pub struct Memtable {
    /// Each with its shared JSON.
    frames: Vec<(Bytes, Bytes)>,
    buckets: HashMap<Box<str>, Bucket>,
    bytes: usize,
}

struct Bucket {
    hash: u64,
    pieces: Vec<Piece>,
    /// Ascending by `by`.
    kills: Vec<Kill>,
}

/// One group of one frame.
struct Piece {
    frame: u32,
    ops: Range<u32>,
    /// Of this piece and those before it.
    totals: Totals,
}

impl Memtable {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// At most how much memory `public` will take. Shared data counts for each of its ops, as it will in a segment.
    pub fn cost(public: &Public) -> usize {
        let keys: usize = public.groups.iter().map(|group| group.key.len()).sum();
        Self::cost_in_known_buckets(public) + keys + public.groups.len() * Self::BUCKET_BYTES
    }

    /// Vectors and tables grow by doubling, hence the factors.
    const BUCKET_BYTES: usize = 2 * size_of::<(Box<str>, Bucket)>() + 32;

    fn cost_in_known_buckets(public: &Public) -> usize {
        let indexes = public.groups.len() * size_of::<Piece>() + public.kills.len() * size_of::<Kill>();
        public.expanded_len.max(public.raw.len()) + 160 + indexes * 3 / 2
    }

    pub fn insert(&mut self, public: &Public) {
        let frame = self.frames.len() as u32;
        self.frames.push((public.raw.clone(), public.raw.slice_ref(public.shared)));
        self.bytes += Self::cost_in_known_buckets(public);
        for group in &public.groups {
            let add = |bucket: &mut Bucket| {
                let before = bucket.pieces.last().map(|piece| piece.totals).unwrap_or_default();
                let ops = group.ops.start as u32..group.ops.end as u32;
                bucket.pieces.push(Piece { frame, ops, totals: before.then(group.totals) });
                bucket.kills.extend_from_slice(&public.kills[group.kills.clone()]);
            };
            if let Some(bucket) = self.buckets.get_mut(group.key) {
                add(bucket);
            } else {
                let mut bucket = Bucket { hash: group.hash, pieces: Vec::with_capacity(1), kills: Vec::new() };
                add(&mut bucket);
                self.buckets.insert(group.key.into(), bucket);
                self.bytes += group.key.len() + Self::BUCKET_BYTES;
            }
        }
    }

    /// The pieces that end in `after + 1 ..= limit`.
    fn pieces(&self, key: &str, after: OpId, limit: OpId) -> &[Piece] {
        let pieces = self.buckets.get(key).map_or(&[][..], |bucket| &bucket.pieces);
        let pieces = &pieces[..pieces.partition_point(|piece| piece.totals.last <= limit)];
        &pieces[pieces.partition_point(|piece| piece.totals.last <= after)..]
    }

    fn bytes_of(&self, piece: &Piece) -> &[u8] {
        &self.frames[piece.frame as usize].0[piece.ops.start as usize..piece.ops.end as usize]
    }

    fn ops(&self, piece: &Piece) -> impl Iterator<Item = Stored<'_>> {
        let (mut ops, shared) = (Reader(self.bytes_of(piece)), &self.frames[piece.frame as usize].1);
        // They were checked on the way in, so this stops only at the end.
        std::iter::from_fn(move || Stored::read(&mut ops, shared).ok())
    }

    /// `limit` is a checkpoint, here and below.
    pub fn totals(&self, key: &str, limit: OpId) -> Totals {
        self.pieces(key, OpId(0), limit).last().map(|piece| piece.totals).unwrap_or_default()
    }

    /// The hash and key of each bucket that has an op within `limit`.
    pub fn keys(&self, limit: OpId) -> impl Iterator<Item = (u64, String)> {
        let within = move |bucket: &Bucket| bucket.pieces.first().is_some_and(|piece| piece.totals.last <= limit);
        self.buckets
            .iter()
            .filter(move |(_, bucket)| within(bucket))
            .map(|(key, bucket)| (bucket.hash, key.to_string()))
    }

    /// A copy of about `bytes` of the ops that follow `after`, up to one that is longer than `longest`.
    pub fn read(&self, key: &str, after: OpId, limit: OpId, bytes: usize, longest: usize) -> Chunk {
        let mut out = Vec::new();
        for op in self.pieces(key, after, limit).iter().flat_map(|piece| self.ops(piece)).filter(|op| op.id > after) {
            if op.body_len() > longest && out.is_empty() {
                return Chunk::TooLong(op.body_len());
            } else if op.body_len() > longest || out.len() >= bytes {
                break;
            }
            op.write(&mut out);
        }
        if out.is_empty() { Chunk::End } else { Chunk::Ops(out.into()) }
    }

    /// The kills whose victim and killer both lie in `after + 1 ..= limit`, sorted and encoded.
    pub fn kills(&self, key: &str, after: OpId, limit: OpId) -> Vec<u8> {
        let kills = self.buckets.get(key).map_or(&[][..], |bucket| &bucket.kills);
        let later = kills[kills.partition_point(|kill| kill.by <= after)..].iter().copied();
        let mut kills: Vec<Kill> =
            later.take_while(|kill| kill.by <= limit).filter(|kill| kill.victim > after).collect();
        kills.sort_unstable();
        let (mut out, mut base) = (Vec::new(), OpId(0));
        for kill in kills {
            kill.write(&mut out, base);
            base = kill.victim;
        }
        out
    }

    /// Writes every op and kill as it is.
    pub fn seal(&self, out: &mut SegmentWriter) -> Result<(), LogError> {
        let mut buckets: Vec<_> = self.buckets.iter().map(|(key, bucket)| (bucket.hash, &**key, bucket)).collect();
        buckets.sort_unstable_by_key(|&(hash, key, _)| (hash, key));
        let mut kills = Vec::new();
        for (hash, key, bucket) in buckets {
            op::warm(bucket.pieces.iter().take(64).map(|piece| self.bytes_of(piece)));
            bucket.pieces.iter().flat_map(|piece| self.ops(piece)).try_for_each(|op| out.op(&op))?;
            kills.clone_from(&bucket.kills);
            out.fresh_kills(&mut kills)?;
            out.end_bucket(hash, key, bucket.pieces.last().map_or(0, |piece| piece.totals.live))?;
        }
        Ok(())
    }
}
