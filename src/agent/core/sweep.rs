//! Ends a copy: removes the rows that it neither read nor saw touched, or else what a fork's rules no longer
//! take from the table.
//!
//! Invariant: it visits the rows in steps, between which the stream has its turn. A crash only repeats work.

use super::entry::{Entry, KeyKind};
use super::frame::Frame;
use super::requests::{Requests, Task};
use super::rows::{Origin, RowState};
use super::saved::Inherited;
use super::store::{Halt, Store};
use super::table::{Phase, Table};
use super::unchanged::{self, PARTS};
use crate::ids::RowKey;

/// How many index entries a step visits.
const SWEPT_AT_ONCE: usize = if cfg!(test) { 7 } else { 40_000 };

pub fn begin(table: &mut Table, requests: &mut Requests) {
    table.enter(Phase::Sweeping);
    requests.after_fence(table, Task::Sweep(None));
}

/// Goes on at `from`. The last step makes soft deletes hard.
pub fn step(
    table: &mut Table,
    from: Option<RowKey>,
    frame: &mut Frame,
    requests: &mut Requests,
    store: &mut impl Store,
) -> Result<(), Halt> {
    assert!(table.is_copying(), "only a copy ends in a sweep");
    table.enter(Phase::Sweeping);
    let prunes = table.state.inherited == Some(Inherited::Prune);
    let next = if prunes {
        prune(table, from, frame, store)?
    } else if table.state.first_epoch != Some(table.state.epoch) {
        remove_unread(table, from, frame, store)?
    } else {
        None
    };
    if next.is_some() {
        requests.after_fence(table, Task::Sweep(next));
        return Ok(());
    }
    frame.sweep(table, KeyKind::Tombstone, |entry: &Entry| entry.is_empty(), store)?;
    (table.state.refreshing, table.state.has_new_file) = (false, false);
    (table.state.reason, table.state.inherited) = (None, None);
    table.enter(Phase::Live);
    if !prunes {
        tracing::info!(table = %table.state.layout, rows = table.state.rows_copied, "copied");
    }
    Ok(())
}

/// Returns where to go on, like [`remove_unread`].
fn prune(
    table: &mut Table,
    from: Option<RowKey>,
    frame: &mut Frame,
    store: &mut impl Store,
) -> Result<Option<RowKey>, Halt> {
    let all = KeyKind::Row.range(table.state.number);
    let mut scan = store.scan(from.unwrap_or(all.start)..all.end);
    for _ in 0..SWEPT_AT_ONCE {
        let Some(key) = store.next(&mut scan, &mut frame.stored)? else { return Ok(None) };
        frame.prune(table, key, store)?;
        frame.cut_if_full(table, store)?;
    }
    Ok(store.next(&mut scan, &mut frame.stored)?)
}

fn remove_unread(
    table: &mut Table,
    from: Option<RowKey>,
    frame: &mut Frame,
    store: &mut impl Store,
) -> Result<Option<RowKey>, Halt> {
    let unswept = unchanged::keys(KeyKind::Row, table, table.state.parts_swept..PARTS);
    let (mut scan, mut earlier) = (store.scan(from.unwrap_or(unswept.start)..unswept.end), Vec::new());
    let mut next = store.next(&mut scan, &mut frame.stored)?;
    for _ in 0..SWEPT_AT_ONCE {
        let Some(key) = next else { break };
        if Entry::read(&frame.stored)?.epoch != table.state.epoch {
            earlier.push(key);
        }
        next = store.next(&mut scan, &mut frame.stored)?;
    }
    for key in unchanged::unlisted(&earlier, table, store)? {
        frame.load(key, store)?;
        frame.write(table, key, RowState::Gone, Origin::Read, store)?;
        frame.cut_if_full(table, store)?;
    }
    (table.state.parts_swept, table.dirty) = (next.map_or(PARTS, unchanged::part_of), true);
    // After a crash, some lists of the parts that were swept before it may be left.
    unchanged::forget(from.map_or(0, unchanged::part_of)..table.state.parts_swept, table, frame, store)?;
    Ok(next)
}
