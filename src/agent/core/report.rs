//! What the core tells operators.

use super::Core;
use super::saved::Phase;
use super::table::Table;
use crate::telemetry::status::{AgentStatus, ErrorKind, Problem, TableStatus};

impl Core {
    /// When the latest heartbeat of ours that has come back through the slot was sent.
    pub fn heartbeat_at_ms(&self) -> Option<u64> {
        self.roles.heartbeat_at_ms()
    }

    /// Describes the tables and the roles, and moves the counts since the last call to `status`.
    pub fn report(&mut self, status: &mut AgentStatus) {
        status.target = self.roles.is_target(self.surroundings.intent);
        status.retires_at_ms = self.roles.retires_at_ms(self.surroundings.intent);
        status.received_lsn = self.received;
        status.tables = self.tables.values().map(describe).collect();

        let (mut new, total) = (std::mem::take(&mut self.counters), &mut status.counters);
        total.transactions += new.transactions;
        total.inserts += new.inserts;
        total.updates += new.updates;
        total.deletes += new.deletes;
        total.truncates += new.truncates;
        total.snapshot_rows += new.snapshot_rows;
        total.rereads += new.rereads;
        new.errors.insert(ErrorKind::Evaluation, std::mem::take(&mut self.rows.evaluation_errors));
        new.errors.insert(ErrorKind::OversizedRow, std::mem::take(&mut self.rows.oversized_rows));
        for (kind, count) in new.errors {
            *total.errors.entry(kind).or_default() += count;
        }
    }

    pub fn problems(&self) -> Vec<Problem> {
        let mut problems = self.schema.problems.clone();
        for Table { state, evaluation_error, .. } in self.tables.values() {
            if state.oversized > 0 {
                problems.push(Problem::warning(
                    format!(
                        "{} row(s) of {} are left out for being larger than {} bytes, most recently the one with {}",
                        state.oversized, state.layout, self.settings.max_row_bytes, state.oversized_key
                    ),
                    "Make the rows smaller, and they sync again. Or select fewer columns in the sync config.",
                ));
            }
            problems.extend(evaluation_error.iter().map(|error| {
                Problem::warning(
                    format!("a query failed on a row of {}, and yields nothing for it: {error}", state.layout),
                    "Correct the row, or make the query allow for it.",
                )
            }));
        }
        problems
    }
}

fn describe(table: &Table) -> TableStatus {
    let (state, layout) = (&table.state, &table.state.layout);
    let (schema, name) = layout.names.first().cloned().unwrap_or_default();
    TableStatus {
        schema,
        name,
        key: layout.key.iter().map(|&at| layout.columns[at].name.clone()).collect(),
        feeds_rows: table.plan.feeds_rows(),
        feeds_lookups: table.plan.feeds_lookups(),
        copying: state.phase != Phase::Live,
        progress: match &state.phase {
            Phase::Stale => 0.0,
            Phase::Live => 1.0,
            Phase::Copying { remaining: None, .. } => {
                (state.rows_copied as f64 / table.rows_estimated.max(1) as f64).min(0.99)
            }
            Phase::Copying { end, remaining: Some(remaining) } => {
                1.0 - remaining.iter().map(|range| range.end - range.start).sum::<u64>() as f64 / (*end).max(1) as f64
            }
        },
        rows_copied: state.rows_copied,
        rows_estimated: table.rows_estimated,
    }
}
