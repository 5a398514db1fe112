//! Rewrites neighbouring segments as one.
//!
//! Invariant: at every checkpoint from the new segment's floor on, each bucket keeps its sum at every
//! op id that a client can hold. So a superseded PUT shrinks to a stub but keeps its id and checksum,
//! and stubs are never joined. Only a CLEAR replaces several ops, as it is right for a client anywhere.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

use crate::ids::OpId;
use crate::log::LogError;
use crate::log::format::op::{Stored, Tag, Totals};
use crate::log::format::segment::{Directory, Entry, Listing, Segment};
use crate::log::format::segment_writer::SegmentWriter;
use crate::log::read::part::BucketPart;
use crate::log::read::view;
use crate::log::read::walk::{Kills, NO_LIMIT, Walk};

/// A bucket is crowded when it has this many dead ops for each live row. Writing the rows again then
/// adds at most a quarter to what its clients download.
pub const CROWDED_RATIO: u64 = 4;
pub const MAX_CROWDED: usize = 10_000;

pub struct Compaction<'a> {
    /// The segments before the inputs.
    pub earlier: &'a [Arc<Segment>],
    pub crowded_ops: u64,
}

/// Writes the ops of `inputs` that lie after `out.meta.after`, which may be inside the first of them.
/// With a `compaction`, the inputs must lie within the log's checkpoint; without, nothing is lost.
/// Returns the keys of the buckets that seem most crowded.
pub fn rewrite(
    inputs: &[Arc<Segment>],
    compaction: Option<Compaction>,
    out: &mut SegmentWriter,
) -> Result<Vec<String>, LogError> {
    let mut merge = Merge { after: out.meta.after, compaction, out, kills_across: 0, crowded: BinaryHeap::new() };
    let mut directory = Directory::new(inputs)?;
    while let Some(Listing { hash, key, mut entries }) = directory.next()? {
        entries.retain(|(_, entry)| entry.totals.last > merge.after);
        if entries.iter().all(|(_, entry)| holds_only_rows(entry) && entry.totals.first > merge.after) {
            entries.into_iter().try_for_each(|(segment, entry)| merge.out.puts_from(&segment, entry))?;
            merge.out.end_bucket(hash, &key, merge.out.totals().live)?;
        } else {
            merge.bucket(hash, &key, BucketPart::sealed(entries))?;
        }
    }

    let Merge { compaction, out, kills_across, crowded, .. } = merge;
    let metas = || inputs.iter().map(|segment| segment.meta);
    let meta = &mut out.meta;
    meta.floor =
        if compaction.is_some() { meta.through } else { metas().map(|input| input.floor).max().unwrap_or_default() };
    meta.unapplied =
        if meta.after == OpId(0) || metas().any(|input| input.after < meta.after && meta.after < input.through) {
            meta.dead_puts + kills_across
        } else {
            // A CLEAR drops kills whose victims are still stored in earlier segments, so counting kills would miss those.
            let dropped = metas().map(|input| input.puts).sum::<u64>().saturating_sub(meta.puts);
            metas().map(|input| input.unapplied).sum::<u64>().saturating_sub(dropped)
        };
    Ok(crowded.into_iter().map(|Reverse((_, key))| key).collect())
}

/// As after a first copy, or in a table that is only added to.
fn holds_only_rows(entry: &Entry) -> bool {
    entry.kills.is_empty() && entry.totals.live == entry.totals.ops.cast_signed()
}

struct Merge<'a, 'b> {
    after: OpId,
    compaction: Option<Compaction<'a>>,
    out: &'a mut SegmentWriter<'b>,
    kills_across: u64,
    /// With their dead ops, the fewest on top.
    crowded: BinaryHeap<Reverse<(u64, String)>>,
}

impl Merge<'_, '_> {
    fn bucket(&mut self, hash: u64, key: &str, mut parts: Vec<BucketPart>) -> Result<(), LogError> {
        BucketPart::drop_cleared(&mut parts, NO_LIMIT);
        let across = Kills::count_across(&parts, self.after, NO_LIMIT)?;
        self.kills_across += across as u64;
        let mut walk = Walk::new(parts.clone(), self.after, NO_LIMIT)?;
        let (mut read, input) = (Totals::default(), self.totals_if_whole(&parts, across));
        let mut advance = |walk: &mut Walk| {
            let step = walk.next()?;
            step.inspect(|step| read.count(&walk.stored(*step)));
            Ok::<_, LogError>(step)
        };
        let mut next = advance(&mut walk)?;

        if let (Some(compaction), Some(first)) = (&self.compaction, next.filter(|first| !first.is_live_put())) {
            let before = match first.tag {
                Tag::Clear => Some(Totals::default()),
                _ => Some(view::sum(compaction.earlier, hash, key, NO_LIMIT)?).filter(|before| before.live == across),
            };
            if let Some(before) = before {
                let mut clear = Stored::bare(Tag::Clear, first.id, before.checksum);
                while let Some(step) = next.filter(|step| !step.is_live_put()) {
                    (clear.id, clear.checksum) = (step.id, clear.checksum.wrapping_add(step.checksum));
                    next = advance(&mut walk)?;
                }
                self.out.op(&clear)?;
            }
        }

        let mut live = 0;
        while let Some(step) = next {
            live += i64::from(step.is_live_put());
            if step.dead && self.compaction.is_some() {
                self.out.op(&Stored::bare(Tag::Stub, step.id, step.checksum))?;
            } else {
                self.out.meta.dead_puts += u64::from(step.dead);
                self.out.op(&walk.stored(step))?;
            }
            if input.is_some() {
                walk.pass_unkilled(|segment, extent| self.out.copy_block(segment, extent))?;
            }
            next = advance(&mut walk)?;
        }
        // What the copied blocks hold is whatever of the input was not read.
        if let Some(input) = input.filter(|input| input.ops > read.ops) {
            let (checksum, ops) = (input.checksum.wrapping_sub(read.checksum), input.ops - read.ops);
            let puts = input.live.saturating_sub(live).max(0);
            self.out.count_copied(Totals { checksum, ops, live: puts, clears: false, ..input });
            live += puts;
        }
        debug_assert!(input.is_none_or(|input| input.live == live));

        // Kills stay although they have been applied: a copy that stops inside this range still needs them.
        let written = self.out.totals();
        let stored_after = if written.clears { written.first } else { self.after };
        let mut kills = Kills::new(&parts, OpId(0), NO_LIMIT)?;
        while let Some(kill) = kills.next()? {
            if kill.by > stored_after {
                self.out.kill(kill)?;
            }
        }
        let totals = Totals { live: if written.clears { live } else { live - across }, ..written };
        self.out.end_bucket(hash, key, totals.live)?;
        self.note_if_crowded(hash, key, totals, written.ops - live as u64)
    }

    /// The parts' totals, with `live` as the number of their live PUTs. `None` if some of their ops are to be left out.
    fn totals_if_whole(&self, parts: &[BucketPart], kills_across: i64) -> Option<Totals> {
        let totals = parts.iter().try_fold(Totals::default(), |totals, part| match part {
            BucketPart::Sealed(_, entry) if entry.totals.first > self.after => Some(totals.then(entry.totals)),
            _ => None,
        })?;
        Some(Totals { live: totals.live + if totals.clears { 0 } else { kills_across }, ..totals })
    }

    fn note_if_crowded(&mut self, hash: u64, key: &str, totals: Totals, dead: u64) -> Result<(), LogError> {
        let Some(compaction) = &self.compaction else { return Ok(()) };
        if dead >= compaction.crowded_ops {
            let whole = view::sum(compaction.earlier, hash, key, NO_LIMIT)?.then(totals);
            let live = whole.live.max(0) as u64;
            let dead = whole.ops.saturating_sub(live);
            if dead > live * CROWDED_RATIO {
                self.crowded.push(Reverse((dead, key.to_owned())));
            }
            if self.crowded.len() > MAX_CROWDED {
                self.crowded.pop();
            }
        }
        Ok(())
    }
}
