//! The sync config: YAML and SQL compiled to one plan, and that plan applied to rows and requests.
//!
//! Invariant: the buckets that [`Rules::resolve`] names for a request hold exactly the rows that
//! SQL would return for it. Where that cannot be worked out, a request gets fewer rows, never more.
//! Nothing here does I/O or depends on the clock.

mod canonical;
mod changes;
mod compile;
mod diagnostic;
pub mod doubts;
mod explain;
mod expr;
mod follow;
mod groups;
mod key;
mod pattern;
mod plan;
mod resolve;
mod scan;
mod sql;
mod table;
#[cfg(test)]
mod tests;
mod user_id;
mod write_checkpoints;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

pub use diagnostic::{Diagnostic, Diagnostics, Severity};
pub use explain::{Cause, Finder, Finding, IdPart, SourceRow};
pub use expr::EvalError;
pub use follow::{Followed, Follower, LookupChanges};
pub use groups::Groups;
pub use key::id_of;
pub use pattern::TablePattern;
pub use resolve::{
    LOWEST_PRIORITY, Limits, Lookups, Reason, Request, ResolveError, Resolved, ResolvedBucket, ResolvedStream,
    Subscription,
};
pub use table::{Scratch, Sink, TablePlan};

use crate::telemetry::status::StreamChanges;
use crate::value::ValueOptions;

/// Rises with any change to the bytes that a rule makes of a row, which starts a new lineage.
pub const EVALUATOR_REVISION: u32 = 1;

/// A sync config that compiled.
#[derive(Debug)]
pub struct Rules {
    source: String,
    plan: plan::Plan,
    value_options: ValueOptions,
    fingerprint: u128,
    tables: Vec<TablePattern>,
    references: Vec<TableReference>,
    warnings: Vec<Diagnostic>,
    doubts: Arc<doubts::Doubts>,
    /// Of the plan. Every catalog poll binds every table, and must not work it out each time.
    streams_by_id: OnceLock<BTreeMap<String, Vec<String>>>,
}

/// One place where a query names a table, with the columns it reads there. Spans are bytes of the source.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TableReference {
    pub table: TablePattern,
    pub span: Range<usize>,
    pub columns: Vec<(String, Range<usize>)>,
    /// Whether its rows go to clients, rather than only deciding who gets what.
    pub is_output: bool,
    /// Whether those rows get their `id` from `*` alone.
    pub needs_id_column: bool,
}

impl Rules {
    /// On failure, every error and warning in the file.
    pub fn compile(source: &str) -> Result<Rules, Diagnostics> {
        compile::compile(source)
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    pub fn warnings(&self) -> &[Diagnostic] {
        &self.warnings
    }

    pub fn doubts(&self) -> &doubts::Doubts {
        &self.doubts
    }

    /// Equal for configs that differ only in comments, spacing or the order of definitions.
    pub fn fingerprint(&self) -> u128 {
        self.fingerprint
    }

    /// The fingerprint as operators see it.
    pub fn hash(&self) -> String {
        format!("{:032x}", self.fingerprint)
    }

    /// What the names of its buckets and lookups start with, sorted within each kind.
    pub fn ids(&self) -> Vec<String> {
        self.plan.buckets.keys().chain(self.plan.lookups.keys()).map(|id| id.as_str().to_owned()).collect()
    }

    /// Those of bucket definitions too.
    pub fn stream_names(&self) -> impl Iterator<Item = &str> {
        self.plan.streams.keys().map(String::as_str)
    }

    pub fn bucket_ids(&self) -> impl Iterator<Item = &str> {
        self.plan.buckets.keys().map(plan::Id::as_str)
    }

    /// The streams that use each bucket or lookup, by [its id](id_of).
    pub fn streams_by_id(&self) -> BTreeMap<String, Vec<String>> {
        self.plan.streams_by_id()
    }

    /// The table that a lookup indexes.
    pub fn lookup_table(&self, name: &str) -> Option<&TablePattern> {
        self.plan.lookups.get(id_of(name)).map(|rule| &rule.table)
    }

    /// The same rules under ids that spelling does not change, in as many of `parent`'s groups as
    /// still fit. `None` if two ids would collide.
    pub fn inherit(&self, parent: &Groups) -> Option<(Rules, Groups)> {
        groups::inherit(&self.plan, parent).map(|(plan, groups)| (self.with_plan(plan), groups))
    }

    /// The rules that [`Self::inherit`] gave with these groups. `None` if it gave others.
    pub fn in_groups(&self, stored: &Groups) -> Option<Rules> {
        groups::restore(&self.plan, stored).map(|(plan, _)| self.with_plan(plan))
    }

    /// Both must be as compiled, and not in groups.
    pub fn changes_from(&self, old: &Rules) -> StreamChanges {
        changes::compare(&old.plan, &self.plan)
    }

    fn with_plan(&self, plan: plan::Plan) -> Rules {
        let (tables, references, warnings) = (self.tables.clone(), self.references.clone(), self.warnings.clone());
        let (source, doubts, streams_by_id) = (self.source.clone(), self.doubts.clone(), OnceLock::new());
        Rules { source, plan, tables, references, warnings, doubts, streams_by_id, ..*self }
    }

    pub fn value_options(&self) -> ValueOptions {
        self.value_options
    }

    /// The tables to replicate, sorted, each once.
    pub fn tables(&self) -> &[TablePattern] {
        &self.tables
    }

    pub fn references(&self) -> &[TableReference] {
        &self.references
    }

    /// Prepares to evaluate one table's rows, or gives `None` if no rule reads it.
    /// `names` holds the table's own schema and name, then those of its partition ancestors.
    pub fn bind(&self, names: &[(&str, &str)], columns: &[&str]) -> Option<TablePlan> {
        TablePlan::bind(&self.plan, self.streams_by_id.get_or_init(|| self.plan.streams_by_id()), names, columns)
    }

    /// Finds the buckets of one request. Its time and memory are bounded by `limits`, whatever it holds.
    pub fn resolve<L: Lookups>(
        &self,
        request: &Request,
        lookups: &mut L,
        limits: Limits,
    ) -> Result<Resolved, ResolveError<L::Error>> {
        resolve::resolve(&self.plan, request, lookups, limits)
    }

    /// Gives what `resolve` would, and a way to keep that up to date. `None` if it cannot be followed.
    pub fn follower<L: LookupChanges>(
        &self,
        request: &Request,
        lookups: &mut L,
        limits: Limits,
    ) -> Result<Option<(Follower, Followed)>, L::Error> {
        Follower::new(&self.plan, request, lookups, limits)
    }
}

/// Compiles `data`, and renders what is said about it.
#[cfg(any(test, fuzzing))]
pub fn fuzz(data: &[u8]) {
    let text = String::from_utf8_lossy(data);
    let diagnostics = match Rules::compile(&text) {
        Ok(rules) => Diagnostics(rules.warnings),
        Err(diagnostics) => diagnostics,
    };
    assert!(diagnostics.iter().all(|diagnostic| text.get(diagnostic.span.clone()).is_some()));
    diagnostics.render("fuzz.yaml", &text);
}
