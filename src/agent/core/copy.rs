//! Copies a table while the stream runs.
//!
//! Invariant: a copied row is stored only after the stream has passed a fence emitted after the
//! read, and only under a key that the stream has not touched since the copy began. Such a row is
//! therefore right as of the stream's position, whenever it was read.
//!
//! A *refresh* is a copy of a table that stays true meanwhile: the stream's changes are applied
//! before it as well as during it, so checkpoints need not wait.

use std::ops::Range;

use super::changes::count_row;
use super::digests::Digests;
use super::entry::{Entry, Field};
use super::frame::Frame;
use super::requests::{ChunkRead, Read, Reading, Requests, Task};
use super::rows::{Origin, RowState};
use super::store::{Halt, Store};
use super::table::{Chunks, Phase, Table};
use super::{sweep, unchanged};
use crate::postgres::Snapshot;
use crate::postgres::copy::Chunk;

/// Picks up a copy that an earlier connection left unfinished.
pub fn resume(table: &mut Table, requests: &mut Requests) {
    match table.phase {
        // Its snapshot ended with the connection.
        Phase::Measuring { .. } if !table.has_key() && !table.is_true() => table.distrust("its copy broke off".into()),
        Phase::Measuring { .. } => requests.read(table, Read::Measure),
        _ => {}
    }
}

/// Starts again whatever is under way. The layout must be one that the catalog has shown.
pub fn want_refresh(table: &mut Table, why: String) {
    assert!(table.is_true(), "only a table that is true can be refreshed");
    if !table.state.refreshing {
        tracing::info!(table = %table.state.layout, "refreshing a table behind the stream: {why}");
    }
    (table.state.refreshing, table.state.reason, table.state.inherited) = (true, Some(why), None);
    table.state.is_kept = false;
    table.new_epoch(Phase::Due);
}

/// Voids the reads in flight of a table that is true, which no longer fit its layout.
pub fn restart_reads(table: &mut Table) {
    table.new_epoch(if table.state.refreshing { Phase::Due } else { Phase::Live });
}

/// Call it just after a catalog read, so that the fence comes after all that it showed.
pub fn start_if_due(table: &mut Table, requests: &mut Requests) {
    if matches!(table.phase, Phase::Due) {
        table.phase = Phase::Beginning;
        requests.after_fence(table, Task::Begin);
    }
}

/// From here on, the stream has the last word on each key that it touches.
pub fn begin(table: &mut Table, requests: &mut Requests) {
    assert!(matches!(table.phase, Phase::Beginning), "a copy began twice in one epoch");
    (table.state.rows_copied, table.state.parts_swept) = (0, 0);
    if table.state.refreshing {
        table.new_epoch(Phase::Measuring { pristine: false });
        return requests.read(table, Read::Measure);
    }
    let pristine = *table.state.first_epoch.get_or_insert(table.state.epoch) == table.state.epoch;
    if table.has_key() {
        table.enter(Phase::Measuring { pristine });
        requests.read(table, Read::Measure);
    } else {
        table.enter(Phase::AwaitingSnapshot { early: Vec::new(), bytes: 0 });
        requests.read(table, Read::Whole);
    }
}

/// Takes the result of a read of this epoch. Returns false if the table has changed under it.
pub fn receive(
    table: &mut Table,
    result: Reading,
    frame: &mut Frame,
    requests: &mut Requests,
    store: &mut impl Store,
) -> Result<bool, Halt> {
    match result {
        Reading::Outdated => return Ok(false),
        Reading::Measured { end } => {
            let Phase::Measuring { pristine } = table.phase else {
                unreachable!("a table is measured once in an epoch")
            };
            let remaining = Some(0..end).into_iter().filter(|range| !range.is_empty()).collect();
            table.enter(Phase::Chunks(Chunks::new(end, remaining, pristine)));
        }
        Reading::Chunk(chunk) => requests.after_fence(table, Task::Chunk(chunk)),
        Reading::TooWide(range) => {
            table.chunks_in_flight.retain(|read| read.range != range);
            chunks(table).is_wide = true;
            chunks(table).unread.push_front(range);
        }
        Reading::Again(reread) => requests.after_fence(table, Task::Reread(reread)),
        Reading::WholeBegan(snapshot) => begin_whole(table, snapshot, frame, store)?,
        Reading::WholeRows(text) => {
            frame.for_each_row(table, (&text, None), store, |frame, table, fields, store| {
                count_copied(table, frame);
                count_row(table, fields, 1, frame, store).map(drop)
            })?
        }
        Reading::WholeEnded => requests.after_fence(table, Task::Sweep(None)),
    }
    Ok(true)
}

/// Asks for as many chunks as there is `room` for, in shares, each of at most `max_span` tuple positions.
pub fn schedule_chunks(table: &mut Table, room: &mut usize, max_span: u64, requests: &mut Requests) {
    while *room > 0
        && let Phase::Chunks(Chunks { unread, span, is_wide, .. }) = &mut table.phase
        && let Some(range) = unread.pop_front()
    {
        *span = max_span.min(*span);
        let cut = range.end.min(range.start + *span);
        if cut < range.end {
            unread.push_front(cut..range.end);
        }
        let counted = if *is_wide { max_span } else { cut - range.start };
        let shares = (counted * ChunkRead::SHARES as u64).div_ceil(max_span) as usize;
        let read = ChunkRead { range: range.start..cut, shares, is_wide: *is_wide };
        *room = room.saturating_sub(shares);
        table.chunks_in_flight.push(read.clone());
        requests.read(table, Read::Chunk(read));
    }
    if matches!(&table.phase, Phase::Chunks(chunks) if chunks.remaining.is_empty()) {
        sweep::begin(table, requests);
    }
}

pub fn apply_chunk(
    table: &mut Table,
    chunk: Chunk,
    frame: &mut Frame,
    requests: &mut Requests,
    store: &mut impl Store,
) -> Result<(), Halt> {
    let mut digests = std::mem::take(&mut chunks(table).digests);
    frame.for_each_row(table, (&chunk.text, chunk.wires.as_deref()), store, |frame, table, fields, store| {
        copy_row(frame, table, fields, &digests, store)
    })?;
    let unchanged_rows = frame.rows.unchanged.len();
    unchanged::list(std::mem::take(&mut frame.rows.unchanged), table, chunk.read.start, store);

    let Chunks { remaining, unread, span, .. } = chunks(table);
    // Wide rows cut a chunk short. Ask for less from then on, and slowly for more again.
    if chunk.unread.is_empty() {
        *span = span.saturating_add(*span / 8 + 1);
    } else {
        *span = ((chunk.read.end - chunk.read.start) / 2).max(Chunk::PAGE);
        unread.push_front(chunk.unread);
    }
    subtract(remaining, &chunk.read);
    let is_done = remaining.is_empty();
    table.chunks_in_flight.retain(|read| read.range.start != chunk.read.start);
    table.dirty = true;
    if is_done {
        drop(digests);
        return sweep::step(table, None, frame, requests, store);
    }
    digests.read_more(unchanged_rows, table, store)?;
    chunks(table).digests = digests;
    Ok(())
}

fn chunks(table: &mut Table) -> &mut Chunks {
    let Phase::Chunks(chunks) = &mut table.phase else {
        unreachable!("a copy ends only with its last chunk, or with its epoch")
    };
    chunks
}

fn copy_row(
    frame: &mut Frame,
    table: &mut Table,
    fields: &[Field],
    digests: &Digests,
    store: &mut impl Store,
) -> Result<(), Halt> {
    count_copied(table, frame);
    let key = frame.rows.key(table, fields).ok_or(Halt::Unreadable("a copied row"))?;
    if digests.covers(key) && table.has_key() && !frame.rows.may_be_touched(key) {
        let state = RowState::Whole(fields);
        frame.rows.prepare(table, state);
        if !frame.rows.recognise(key, digests) && frame.load(key, store)?.epoch != table.state.epoch {
            frame.rows.commit(table, (key, &frame.stored), state, Origin::Chunk, &mut frame.progress.last_op, store)?;
        }
        return Ok(());
    }
    let entry = match table.phase {
        Phase::Chunks(Chunks { pristine: true, .. }) if !frame.rows.may_be_touched(key) => {
            frame.stored.clear();
            Entry::default()
        }
        _ => frame.load(key, store)?,
    };
    // A row with no key is known by its values, so the count that we hold is that of this very row.
    let state =
        if table.has_key() { RowState::Whole(fields) } else { RowState::Counted { fields, copies: entry.copies } };
    if entry.epoch != table.state.epoch {
        frame.write(table, key, state, Origin::Chunk, store)?;
    }
    Ok(())
}

fn count_copied(table: &mut Table, frame: &mut Frame) {
    frame.counters.snapshot_rows += 1;
    table.state.rows_copied += 1;
}

fn begin_whole(table: &mut Table, snapshot: Snapshot, frame: &mut Frame, store: &mut impl Store) -> Result<(), Halt> {
    let Phase::AwaitingSnapshot { early, .. } = std::mem::replace(&mut table.phase, Phase::Whole(snapshot.clone()))
    else {
        unreachable!("a whole copy begins once in an epoch")
    };
    for change in early.iter().filter(|change| !snapshot.sees(change.xid)) {
        count_row(table, &Field::read_all(&change.fields)?, change.copies, frame, store)?;
        frame.cut_if_full(table, store)?;
    }
    Ok(())
}

fn subtract(ranges: &mut Vec<Range<u64>>, done: &Range<u64>) {
    let parts = |range: &Range<u64>| [range.start..range.end.min(done.start), range.start.max(done.end)..range.end];
    *ranges = ranges.iter().flat_map(parts).filter(|part| !part.is_empty()).collect();
}
