//! Completes rows whose update lacked a TOASTed value that we did not hold.
//!
//! Invariant: a field that is still missing has not changed since the transaction named in the
//! row's entry, which is the one that gave the row its key or first left the field out. A read that
//! sees that transaction, and whose fence the stream has passed, therefore holds the right value.

use std::collections::BTreeSet;

use super::changes::fill;
use super::copy::read;
use super::entry::{Entry, Field, Shelf};
use super::rows::{Origin, Version};
use super::saved::Phase;
use super::{Core, Halt, Read, Store};
use crate::postgres::copy::Reread;

const KEYS_PER_READ: usize = 500;

impl Core {
    /// Re-reads wait for the end of a copy, as no checkpoint could come earlier.
    pub(super) fn schedule_rereads(&mut self, store: &mut impl Store) -> Result<(), Halt> {
        let mut in_flight: usize = self.tables.values().map(|table| table.reads).sum();
        for table in self.tables.values_mut() {
            let wanted = table.state.phase == Phase::Live && table.state.incomplete > 0 && table.reads == 0;
            if !wanted || in_flight >= self.settings.chunks_in_flight {
                continue;
            }
            let (mut keys, mut xids) = (Vec::new(), BTreeSet::new());
            let mut scan = store.scan(Shelf::Incomplete.range(table.state.number));
            while keys.len() < KEYS_PER_READ
                && let Some(listed) = store.next(&mut scan, &mut self.stored)?
            {
                store.get(Shelf::Rows.moved(listed), &mut self.stored)?;
                let entry = Entry::read(&self.stored)?;
                let fields = Field::read_all(entry.held)?;
                let key = table.state.layout.key.iter().map(|&at| Some(fields.get(at)?.text()?.to_owned()));
                keys.push(key.collect());
                xids.extend(entry.incomplete);
            }
            if keys.is_empty() {
                return Err(crate::codec::Malformed.into());
            }
            table.reads += 1;
            in_flight += 1;
            self.effects.push(read(table, Read::Again { keys, xids: xids.into_iter().collect() }));
        }
        Ok(())
    }

    pub(super) fn apply_reread(&mut self, oid: u32, reread: Reread, store: &mut impl Store) -> Result<(), Halt> {
        let is_settled_by = |entry: &Entry| entry.incomplete.is_some_and(|xid| reread.snapshot.sees(xid));
        self.for_each_row(oid, &reread.text, store, |core, found, store| {
            let Some(table) = core.tables.get_mut(&oid) else { return Ok(()) };
            let key = core.rows.key(table, found).ok_or(Halt::Unreadable("a copied row"))?;
            store.get(key, &mut core.stored)?;
            let entry = Entry::read(&core.stored)?;
            if is_settled_by(&entry) {
                let mut fields = Field::read_all(entry.held)?;
                fill(&mut fields, found);
                if !fields.contains(&Field::Missing) {
                    core.counters.rereads += 1;
                    // If each new row needed a re-read, one would always be pending and hold the checkpoint.
                    let bytes: usize = fields.iter().filter_map(|field| field.text()).map(str::len).sum();
                    if bytes < table.toastable_row_bytes {
                        table.toastable_row_bytes = bytes / 2;
                    }
                    core.rows.write(table, key, &core.stored, Version::Whole(&fields), Origin::Read, store)?;
                }
            }
            Ok(())
        })?;

        let Some(table) = self.tables.get_mut(&oid) else { return Ok(()) };
        table.reads -= 1;
        // A row that the read should have completed was not there, though the stream never removed it.
        for asked in &reread.exhausted_keys {
            let mut fields = vec![Field::Missing; table.state.layout.columns.len()];
            table.state.layout.key.iter().zip(asked).for_each(|(&at, text)| fields[at] = text.as_deref().into());
            let Some(key) = self.rows.key(table, &fields) else { continue };
            store.get(key, &mut self.stored)?;
            if is_settled_by(&Entry::read(&self.stored)?) {
                self.distrust(oid, None, "a row that the stream sent could not be read");
                break;
            }
        }
        Ok(())
    }
}
