//! Decides which segments to merge next.
//!
//! Invariant: every merge either leaves fewer segments or removes garbage, so merging ends. No merge
//! crosses the latest checkpoint: only ops within it may supersede others.

use std::ops::Range;

use super::segment::Meta;
use crate::ids::OpId;

/// Bounds the memory of one merge.
const MAX_INPUTS: usize = 64;
/// A quiet log is tidied down to about this many segments.
const QUIET_SEGMENTS: usize = 8;
/// Beyond the checkpoint, as in a first copy, nothing is read and nothing can be dropped, and the
/// CPU has better uses. Segments there are merged only to save file descriptors.
const UNREAD_PATIENCE: usize = 6;
/// A merge must be this many times its largest input, which keeps rewrites of one op logarithmic.
const GROWTH: u64 = 3;

#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    pub bytes: u64,
    pub meta: Meta,
}

pub(super) fn choose(segments: &[Shape], horizon: OpId, quiet: bool, max_segments: usize) -> Option<Range<usize>> {
    let within = &segments[..segments.partition_point(|segment| segment.meta.through <= horizon)];
    let beyond_start = within.len() + segments[within.len()..].partition_point(|segment| segment.meta.first <= horizon);
    let beyond = &segments[beyond_start..];

    if garbage_share(within) >= if quiet { 0.1 } else { 0.4 } {
        return Some(if within.len() <= MAX_INPUTS { 0..within.len() } else { lightest(within) });
    }
    // A few hot rows fill whole segments with their own garbage, which readers would have to skip.
    let hot = |segment: &Shape| segment.meta.dead_puts > 0 && segment.meta.dead_puts >= segment.meta.puts / 2;
    if let Some(at) = within.iter().position(hot) {
        return Some(at..at + 1);
    }
    let limit = if quiet { QUIET_SEGMENTS.min(max_segments) } else { max_segments };
    if within.len() > limit
        && let Some(range) = tier(within)
    {
        return Some(range);
    }
    let range = (beyond.len() > max_segments * UNREAD_PATIENCE).then(|| tier(beyond))??;
    Some(beyond_start + range.start..beyond_start + range.end)
}

/// About how much a merge of them all would free: by count, or by size if the changing rows are the large ones.
fn garbage_share(segments: &[Shape]) -> f64 {
    let total = |of: &dyn Fn(&Shape) -> f64| segments.iter().map(of).sum::<f64>();
    let by_count = total(&|s| s.meta.unapplied as f64) / total(&|s| s.meta.puts as f64).max(1.0);
    let replaced = total(&|s| s.bytes as f64 * s.meta.unapplied.min(s.meta.puts) as f64 / s.meta.puts.max(1) as f64);
    by_count.max(replaced / total(&|s| s.bytes as f64).max(1.0))
}

fn lightest(segments: &[Shape]) -> Range<usize> {
    let weight = |start: &usize| segments[*start..][..MAX_INPUTS].iter().map(|segment| segment.bytes).sum::<u64>();
    let start = (0..=segments.len() - MAX_INPUTS).min_by_key(weight).unwrap_or(0);
    start..start + MAX_INPUTS
}

/// The neighbours of like size that cost the fewest bytes for each segment that merging them removes.
fn tier(segments: &[Shape]) -> Option<Range<usize>> {
    let mut best: Option<(u64, Range<usize>)> = None;
    for start in 0..segments.len() {
        let (mut total, mut largest) = (0, 0);
        for (removed, segment) in segments[start..].iter().take(MAX_INPUTS).enumerate() {
            (total, largest) = (total + segment.bytes, largest.max(segment.bytes));
            let cost = total / removed.max(1) as u64;
            if removed > 0 && total >= largest * GROWTH && best.as_ref().is_none_or(|best| cost < best.0) {
                best = Some((cost, start..start + removed + 1));
            }
        }
    }
    best.map(|(_, range)| range)
}
