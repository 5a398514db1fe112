//! Completes rows whose update lacked a TOASTed value that we did not hold.
//!
//! Invariant: a field that is still missing has not changed since the transaction named in the
//! row's entry, which is the one that gave the row its key or first left the field out. A read that
//! sees that transaction, and whose fence the stream has passed, therefore holds the right value.

use std::collections::BTreeSet;

use super::changes::fill;
use super::entry::{Entry, Field, KeyKind};
use super::frame::Frame;
use super::requests::{ChunkRead, Read, Requests};
use super::rows::{Origin, RowState};
use super::store::{Halt, Store};
use super::table::Table;
use crate::postgres::copy::Reread;

const KEYS_PER_READ: usize = 500;

/// Re-reads wait for the end of a copy, unless checkpoints go on during it.
pub fn schedule(
    table: &mut Table,
    room: &mut usize,
    frame: &mut Frame,
    requests: &mut Requests,
    store: &impl Store,
) -> Result<(), Halt> {
    if !table.is_true() || table.state.incomplete == 0 || table.is_rereading || *room == 0 {
        return Ok(());
    }
    let (mut keys, mut xids) = (Vec::new(), BTreeSet::new());
    let mut scan = store.scan(KeyKind::Incomplete.range(table.state.number));
    while keys.len() < KEYS_PER_READ
        && let Some(listed) = store.next(&mut scan, &mut frame.stored)?
    {
        let entry = frame.load(KeyKind::Row.of(listed), store)?;
        let fields = table.read_held(entry.held)?;
        let key = table.state.layout.key.iter().map(|&at| Some(fields.get(at)?.text()?.to_owned()));
        keys.push(key.collect());
        xids.extend(entry.incomplete);
    }
    if keys.is_empty() {
        return Err(crate::codec::Malformed.into());
    }
    table.is_rereading = true;
    *room = room.saturating_sub(ChunkRead::SHARES);
    requests.read(table, Read::Again { keys, xids: xids.into_iter().collect() });
    Ok(())
}

/// Returns false if a row that the stream sent could not be read.
pub fn apply(table: &mut Table, reread: Reread, frame: &mut Frame, store: &mut impl Store) -> Result<bool, Halt> {
    let is_settled_by = |entry: &Entry| entry.incomplete.is_some_and(|xid| reread.snapshot.sees(xid));
    frame.for_each_row(table, (&reread.text, None), store, |frame, table, found, store| {
        let key = frame.rows.key(table, found).ok_or(Halt::Unreadable("a copied row"))?;
        let Some(held) = Some(frame.load(key, store)?).filter(is_settled_by).map(|entry| entry.held.to_vec()) else {
            return Ok(());
        };
        let mut fields = table.read_held(&held)?;
        fill(&mut fields, found);
        // What is still missing is NULL, in a column that the layout has gained since.
        fields.iter_mut().filter(|field| **field == Field::Missing).for_each(|field| *field = Field::Null);
        frame.counters.rereads += 1;
        // If each new row needed a re-read, one would always be pending and hold the checkpoint.
        let bytes: usize = fields.iter().filter_map(|field| field.text()).map(str::len).sum();
        if bytes < table.toastable_row_bytes {
            table.toastable_row_bytes = bytes / 2;
        }
        frame.write(table, key, RowState::Whole(&fields), Origin::Reread, store)
    })?;

    table.is_rereading = false;
    // A row that the read should have completed was not there, though the stream never removed it.
    for asked in &reread.exhausted_keys {
        let mut fields = vec![Field::Missing; table.state.layout.columns.len()];
        table.state.layout.key.iter().zip(asked).for_each(|(&at, text)| fields[at] = text.as_deref().into());
        let Some(key) = frame.rows.key(table, &fields) else { continue };
        if is_settled_by(&frame.load(key, store)?) {
            return Ok(false);
        }
    }
    Ok(true)
}
