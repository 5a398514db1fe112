//! From the text of a sync config to its plan.
//!
//! Invariant: a plan is returned only if nothing in the file was an error. After an error the work
//! goes on with a placeholder, so that one run reports everything, and its result is thrown away.
//!
//! `document` reads the YAML and parses each query. `scope`, `scalar` and `condition` lower a query
//! to an OR of ANDs over numbered sources. `planner` turns each AND into a row rule, lookups and a
//! walk. `definition` does this for whole streams and bucket definitions.

mod condition;
mod definition;
mod document;
mod events;
mod logical;
mod nulls;
mod output;
mod planner;
mod query;
mod report;
mod scalar;
mod scope;
mod slips;

use std::collections::BTreeSet;

use super::{Diagnostics, Rules};
use report::Report;

pub fn compile(source: &str) -> Result<Rules, Diagnostics> {
    let report = Report::new(source);
    let Some(document) = document::read(source, &report) else { return Err(report.finish()) };
    let (plan, references) = definition::plan(&document, &report);
    let doubts = report.doubts.take().into();
    let diagnostics = report.finish();
    if diagnostics.errors().next().is_some() {
        return Err(diagnostics);
    }
    let outputs = plan.buckets.values().flatten().map(|rule| &rule.table);
    let tables: BTreeSet<_> = outputs.chain(plan.lookups.values().map(|rule| &rule.table)).cloned().collect();
    let values = document.options.values;
    Ok(Rules {
        streams_by_id: Default::default(),
        source: source.to_owned(),
        fingerprint: plan.fingerprint(values),
        plan,
        value_options: values,
        tables: tables.into_iter().collect(),
        references,
        warnings: diagnostics.0,
        doubts,
    })
}
