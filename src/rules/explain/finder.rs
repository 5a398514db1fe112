//! Finds the source rows behind a table and an id that a client knows.
//!
//! Invariant: the real evaluator works out each id, with the query's conditions taken away.

use super::SourceRow;
use crate::rules::expr::{EvalError, Expr, Function, Type};
use crate::rules::plan::{Field, Id, Output, OutputColumn, Plan, RowRule};
use crate::rules::scan::Scan;
use crate::rules::{Rules, Scratch, Sink, TablePlan};
use crate::value::Value;

/// Tells which rows of one source table have an id.
pub struct Finder {
    plan: TablePlan,
    scratch: Scratch,
    /// For each query, the columns that its id must hold. They only narrow a search.
    pub id_parts: Vec<Vec<IdPart>>,
}

/// A column whose text is in an id.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IdPart {
    pub column: String,
    /// The id is nothing else.
    pub is_whole: bool,
}

impl Rules {
    /// `None` if no query sends this source table as `table`.
    pub fn finder(&self, table: &str, names: &[(String, String)], columns: &[String]) -> Option<Finder> {
        let rules = Vec::from_iter(self.row_rules().filter(|rule| reads_as(rule, names, table)));
        let mut id_parts = Vec::from_iter(rules.iter().map(|rule| id_parts(&rule.output, columns)));
        id_parts.dedup();
        let plan = bind(rules.into_iter().map(|rule| unfiltered(rule, true)).collect(), names, columns)?;
        Some(Finder { plan, scratch: Scratch::default(), id_parts })
    }
}

impl Finder {
    pub fn has_id(&mut self, row: &[Value<'_>], id: &str) -> bool {
        let mut made = Made::default();
        self.plan.evaluate(row, &mut self.scratch, &mut made);
        made.rows.iter().any(|(own, _)| own == id)
    }
}

pub fn gives_id(rule: &RowRule, row: &SourceRow, table: &str, id: &str) -> bool {
    reads_as(rule, &row.names, table) && make(unfiltered(rule, true), row).rows.iter().any(|(own, _)| own == id)
}

/// The row as the query sends it.
pub fn render(rule: &RowRule, row: &SourceRow) -> Result<String, EvalError> {
    let Made { mut rows, error } = make(unfiltered(rule, false), row);
    error.map_or_else(|| Ok(rows.pop().unwrap_or_default().1), Err)
}

fn reads_as(rule: &RowRule, names: &[(String, String)], table: &str) -> bool {
    rule.table.pick(names).is_some_and(|(_, name)| rule.output.alias.as_deref().unwrap_or(name) == table)
}

/// With `only_id`, no other column that could fail is left.
fn unfiltered(rule: &RowRule, only_id: bool) -> RowRule {
    let mut output = rule.output.clone();
    output.columns.retain(|column| !only_id || !matches!(column, OutputColumn::Named(name, _) if name != "id"));
    let scan = Scan { filters: Vec::new(), each: Vec::new(), key: Vec::new(), value: Vec::new() };
    RowRule { table: rule.table.clone(), scan, output }
}

fn bind(rules: Vec<RowRule>, names: &[(String, String)], columns: &[String]) -> Option<TablePlan> {
    let plan = Plan { buckets: [(Id::of(&()), rules)].into(), ..Plan::default() };
    let names = Vec::from_iter(names.iter().map(|(schema, name)| (schema.as_str(), name.as_str())));
    TablePlan::bind(&plan, &plan.streams_by_id(), &names, &Vec::from_iter(columns.iter().map(String::as_str)))
}

fn make(rule: RowRule, row: &SourceRow) -> Made {
    let mut made = Made::default();
    if let Some(plan) = bind(vec![rule], &row.names, &row.columns) {
        plan.evaluate(&row.values, &mut Scratch::default(), &mut made);
    }
    made
}

#[derive(Default)]
struct Made {
    /// Each id, with its JSON.
    rows: Vec<(String, String)>,
    error: Option<EvalError>,
}

impl Sink for Made {
    fn row(&mut self, _: &str, _: &str, id: &str, json: &str) {
        self.rows.push((id.to_owned(), json.to_owned()));
    }

    fn lookup(&mut self, _: &str, _: &str) {}

    fn error(&mut self, _: &str, error: &EvalError) {
        self.error = Some(*error);
    }
}

fn id_parts(output: &Output, columns: &[String]) -> Vec<IdPart> {
    let own = Expr::Var(Field::Column("id".into()));
    let has_own = columns.iter().any(|column| column == "id");
    let mut id = None;
    for column in &output.columns {
        id = match column {
            OutputColumn::Named(name, expr) if name == "id" => Some(expr),
            // Either of the two may give the id.
            OutputColumn::Remaining if has_own && id.is_some_and(|earlier| *earlier != own) => return Vec::new(),
            OutputColumn::All | OutputColumn::Remaining if has_own => Some(&own),
            _ => id,
        };
    }
    let (mut parts, mut pending) = (Vec::new(), Vec::from_iter(id.map(|id| (id, true))));
    while let Some((expr, is_whole)) = pending.pop() {
        match expr {
            Expr::Var(Field::Column(name)) => parts.push(IdPart { column: name.clone(), is_whole }),
            Expr::Call(Function::Cast(Type::Text), args) => pending.extend(args.iter().map(|arg| (arg, is_whole))),
            Expr::Call(Function::Concat, args) => pending.extend(args.iter().map(|arg| (arg, false))),
            _ => {}
        }
    }
    parts
}
