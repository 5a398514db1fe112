//! Applies the plan to the rows of one table.
//!
//! Invariant: a rule that fails on a row yields nothing for it, and every other rule is unaffected.
//! Names are turned into positions when the table is bound, so a row costs no search and, for
//! ordinary queries, no allocation.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::TablePattern;
use super::expr::{Context, EvalError, Expr, Fuel, Function, Literal, Row};
use super::plan::{Field, Id, Output, OutputColumn, Plan};
use super::scan::{Entries, Scan};
use crate::value::{Value, write_json_real, write_json_string};

/// Enough to read the largest row dozens of times; only nested `json_each` loops come near it.
pub(super) const FUEL_PER_RULE: usize = 20_000_000;

/// Takes what a row produces. A call may repeat with equal arguments.
pub trait Sink {
    fn row(&mut self, bucket: &str, table: &str, id: &str, json: &str);
    /// Comes before the rows with this `json`, and says where its members are that are not null.
    fn members(&mut self, _json: &str, _members: &[Range<usize>]) {}
    fn lookup(&mut self, key: &str, value: &str);
    /// `id` is that of the bucket or lookup whose rule failed.
    fn error(&mut self, id: &str, error: &EvalError);
}

/// Buffers that [`TablePlan::evaluate`] uses again.
#[derive(Debug, Default)]
pub struct Scratch {
    entries: Entries,
    json: String,
    members: Vec<Range<usize>>,
    id: String,
}

#[derive(Clone, Debug, Default)]
pub struct TablePlan {
    outputs: Vec<(Projection, Vec<Target>)>,
    lookups: Vec<Target>,
    used: Vec<bool>,
    missing: Vec<String>,
    deciding: BTreeSet<String>,
    /// The streams behind each of its ids.
    streams: BTreeMap<String, Vec<String>>,
}

#[derive(Clone, Debug)]
struct Target {
    id: Id,
    scan: Scan<usize>,
}

#[derive(Clone, Debug, PartialEq)]
struct Projection {
    table: String,
    /// Each key as `,"name":`.
    columns: Vec<(String, Expr<usize>)>,
    id: Option<usize>,
}

impl Row<usize> for [Value<'_>] {
    #[inline]
    fn read(&self, position: &usize) -> Value<'_> {
        self.get(*position).map_or(Value::Null, super::expr::borrow)
    }
}

impl TablePlan {
    pub(super) fn bind(
        plan: &Plan,
        streams: &BTreeMap<String, Vec<String>>,
        names: &[(&str, &str)],
        columns: &[&str],
    ) -> Option<TablePlan> {
        let mut binder = Binder { columns, used: vec![false; columns.len()], ..Binder::default() };
        let mut outputs: Vec<(Projection, Vec<Target>)> = Vec::new();
        for (id, rule) in plan.buckets.iter().flat_map(|(id, rules)| rules.iter().map(move |rule| (id, rule))) {
            let Some(table) = Matched::of(&rule.table, names) else { continue };
            let target = Target { id: id.clone(), scan: binder.scan(&table, &rule.scan) };
            let projection = binder.projection(&table, &rule.output);
            let has_id =
                |(_, targets): &(_, Vec<Target>)| plan.keeps_rule_order && targets.iter().any(|own| own.id == *id);
            let earliest = outputs.iter().rposition(has_id).unwrap_or(0);
            match outputs[earliest..].iter_mut().find(|(known, _)| *known == projection) {
                Some((_, targets)) => targets.push(target),
                None => outputs.push((projection, vec![target])),
            }
        }
        let lookups = plan.lookups.iter().filter_map(|(id, rule)| {
            let table = Matched::of(&rule.table, names)?;
            Some(Target { id: id.clone(), scan: binder.scan(&table, &rule.scan) })
        });
        let lookups = lookups.collect();
        let Binder { used, missing, deciding, .. } = binder;
        let missing = missing.into_iter().collect();
        let mut bound = TablePlan { outputs, lookups, used, missing, deciding, streams: BTreeMap::new() };
        if !bound.feeds_rows() && !bound.feeds_lookups() {
            return None;
        }
        bound.streams = bound.ids().filter_map(|id| Some((id.to_owned(), streams.get(id)?.clone()))).collect();
        Some(bound)
    }

    /// Names the streams behind some of its [ids](Self::ids), for a message.
    pub fn describe_streams<'a>(&self, ids: impl IntoIterator<Item = &'a String>) -> String {
        let streams = BTreeSet::from_iter(ids.into_iter().filter_map(|id| self.streams.get(id)).flatten());
        let names = Vec::from_iter(streams.iter().map(|name| format!("`{name}`")));
        format!("stream{} {}", if names.len() == 1 { "" } else { "s" }, names.join(", "))
    }

    /// For each bound column, whether any rule reads it.
    pub fn used_columns(&self) -> &[bool] {
        &self.used
    }

    /// The columns that rules name and the table lacks. They read as NULL.
    pub fn missing_columns(&self) -> &[String] {
        &self.missing
    }

    /// The columns, there or not, that decide who gets a row or a value, or which row it is: those in
    /// a filter, a bucket's key, a lookup, the `id`, or the condition of a `CASE`.
    pub fn deciding_columns(&self) -> &BTreeSet<String> {
        &self.deciding
    }

    /// Of the buckets and lookups that the table feeds. Some may repeat.
    pub fn ids(&self) -> impl Iterator<Item = &str> {
        self.outputs.iter().flat_map(|(_, targets)| targets).chain(&self.lookups).map(|target| target.id.as_str())
    }

    pub fn feeds_rows(&self) -> bool {
        !self.outputs.is_empty()
    }

    pub fn feeds_lookups(&self) -> bool {
        !self.lookups.is_empty()
    }

    /// `row` has one value for each bound column; unused ones may be NULL.
    pub fn evaluate(&self, row: &[Value<'_>], scratch: &mut Scratch, sink: &mut impl Sink) {
        for (projection, targets) in &self.outputs {
            let mut rendered = false;
            for target in targets {
                if !target.run(row, &mut scratch.entries, sink) {
                    continue;
                }
                if !std::mem::replace(&mut rendered, true) {
                    if let Err(error) = projection.render(row, scratch) {
                        sink.error(target.id.as_str(), &error);
                        break;
                    }
                    sink.members(&scratch.json, &scratch.members);
                }
                for (bucket, _) in scratch.entries.iter() {
                    sink.row(bucket, &projection.table, &scratch.id, &scratch.json);
                }
            }
        }
        for target in &self.lookups {
            if target.run(row, &mut scratch.entries, sink) {
                scratch.entries.iter().for_each(|(key, value)| sink.lookup(key, value));
            }
        }
    }
}

impl Target {
    /// Whether the row yields any entry.
    fn run(&self, row: &[Value<'_>], entries: &mut Entries, sink: &mut impl Sink) -> bool {
        let result = self.scan.run(self.id.as_str(), row, &Fuel::new(FUEL_PER_RULE), entries);
        result.inspect_err(|error| sink.error(self.id.as_str(), error)).is_ok() && !entries.is_empty()
    }
}

impl Projection {
    fn render(&self, row: &[Value<'_>], Scratch { json, members, id, .. }: &mut Scratch) -> Result<(), EvalError> {
        let context = Context { row, elements: &[], fuel: &Fuel::new(FUEL_PER_RULE) };
        id.clear();
        members.clear();
        json.clear();
        json.push('{');
        for (index, (key, expr)) in self.columns.iter().enumerate() {
            let computed;
            let value = match expr {
                Expr::Var(position) if *position < row.len() => &row[*position],
                _ => {
                    computed = expr.eval(&context)?;
                    &computed
                }
            };
            if matches!(value, Value::Blob(_)) {
                continue;
            }
            json.push_str(if json.len() == 1 { &key[1..] } else { key });
            let start = json.len();
            match value {
                Value::Text(text) => write_json_string(json, text),
                Value::Integer(integer) => json.push_str(itoa::Buffer::new().format(*integer)),
                Value::Real(real) => write_json_real(json, *real),
                Value::Null | Value::Blob(_) => json.push_str("null"),
            }
            if !matches!(value, Value::Null) {
                members.push(start + 1 - key.len()..json.len());
            }
            if self.id == Some(index) {
                match value {
                    Value::Text(text) => id.push_str(text),
                    Value::Integer(_) => id.push_str(&json[start..]),
                    Value::Real(real) => id.push_str(ryu_js::Buffer::new().format(*real)),
                    Value::Null | Value::Blob(_) => {}
                }
            }
        }
        json.push('}');
        Ok(())
    }
}

/// The name under which a rule reads the table.
struct Matched<'a> {
    schema: &'a str,
    name: &'a str,
    suffix: &'a str,
}

impl<'a> Matched<'a> {
    fn of(pattern: &TablePattern, names: &'a [(&str, &str)]) -> Option<Self> {
        pattern.pick(names).map(|(schema, name)| Matched { schema, name, suffix: pattern.suffix(name) })
    }
}

#[derive(Default)]
struct Binder<'a> {
    columns: &'a [&'a str],
    used: Vec<bool>,
    missing: BTreeSet<String>,
    deciding: BTreeSet<String>,
}

impl Binder<'_> {
    fn column(&mut self, name: &str) -> Option<Expr<usize>> {
        let position = self.columns.iter().position(|column| *column == name);
        match position {
            Some(position) => self.used[position] = true,
            None => drop(self.missing.insert(name.to_owned())),
        }
        position.map(Expr::Var)
    }

    fn field(&mut self, table: &Matched<'_>, field: &Field) -> Expr<usize> {
        match field {
            Field::Column(name) => self.column(name).unwrap_or(Expr::Literal(Literal::Null)),
            Field::Schema => Expr::text(table.schema),
            Field::TableName => Expr::text(table.name),
            Field::TableSuffix => Expr::text(table.suffix),
        }
    }

    fn scan(&mut self, table: &Matched<'_>, scan: &Scan<Field>) -> Scan<usize> {
        scan.map(&mut |field| {
            self.deciding.extend(field.column());
            self.field(table, field)
        })
    }

    fn note_deciding(&mut self, output: &Output) {
        let mut names_id = false;
        for column in &output.columns {
            let OutputColumn::Named(name, expr) = column else { continue };
            names_id |= name == "id";
            let deciders = if name == "id" { vec![expr] } else { expr.nodes().flat_map(Expr::conditions).collect() };
            let fields = deciders.into_iter().flat_map(Expr::nodes);
            self.deciding
                .extend(fields.filter_map(|node| if let Expr::Var(field) = node { field.column() } else { None }));
        }
        // A column that the table gains under such a name takes the output's place.
        let stars = output.columns.iter().rposition(|column| *column == OutputColumn::All);
        for column in &output.columns[..stars.unwrap_or(0)] {
            if let OutputColumn::Named(name, expr) = column
                && *expr != Expr::Var(Field::Column(name.clone()))
            {
                self.deciding.insert(name.clone());
            }
        }
        if !names_id && output.columns.iter().any(|column| !matches!(column, OutputColumn::Named(..))) {
            self.deciding.insert("id".into());
        }
    }

    fn projection(&mut self, table: &Matched<'_>, output: &Output) -> Projection {
        self.note_deciding(output);
        // A bare column that the table lacks keeps its place here, in case `*` or a later entry fills it.
        let mut entries: Vec<(&str, Option<Expr<usize>>)> = Vec::new();
        let mut put = |name, value: Option<Expr<usize>>, replace: bool| {
            let Some((_, entry)) = entries.iter_mut().find(|(known, _)| *known == name) else {
                return entries.push((name, value));
            };
            *entry = match (entry.take(), value) {
                (Some(old), Some(new)) if !replace && old != new => {
                    Some(Expr::Call(Function::Coalesce, vec![old, new]))
                }
                (_, value) => value,
            };
        };
        for column in &output.columns {
            match column {
                OutputColumn::Named(name, Expr::Var(Field::Column(source))) => {
                    put(name.as_str(), self.column(source), true);
                }
                OutputColumn::Named(name, expr) => {
                    put(name.as_str(), Some(expr.map(&mut |field| self.field(table, field), &|each| each)), true);
                }
                OutputColumn::All | OutputColumn::Remaining => {
                    let all = *column == OutputColumn::All;
                    for &name in self.columns.iter().filter(|name| all || !name.starts_with('_')) {
                        put(name, self.column(name), all);
                    }
                }
            }
        }
        let entries: Vec<_> = entries.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
        let id = entries.iter().position(|(name, _)| *name == "id");
        let columns = entries.into_iter().map(|(name, value)| {
            let mut key = String::from(",");
            write_json_string(&mut key, name);
            (key + ":", value)
        });
        Projection { table: output.alias.as_deref().unwrap_or(table.name).to_owned(), columns: columns.collect(), id }
    }
}
