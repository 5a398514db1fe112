//! Plans one branch: which relations a request walks through, in what order, keyed by what.
//!
//! Invariant: the walk computes the natural join of the branch's relations. Expressions that must
//! be equal share a variable, which the first relation to have it binds and every later one is
//! keyed by. So two conditions on one value intersect, and values from one row stay paired.
//! The order affects only the cost.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::logical::{Branch, Logical, Origin, Sources, Term, Var};
use crate::rules::expr::{Expr, Function};
use crate::rules::plan::{Field, Id, Input, LookupRule, Relation, Step, Walk};
use crate::rules::scan::{Each, Scan};
use crate::rules::sql::MAX_JOINED;

/// The most equalities between sources in one branch.
pub const MAX_EQUALITIES: usize = 256;

/// What is evaluated together: one relation of the join.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Group {
    /// The request's plain values.
    Scalars,
    /// Arrays from the request that some expression reads together, by the lowest one's number.
    Arrays(usize),
    Table(usize),
}

#[derive(Default)]
struct Members<'a> {
    filters: Vec<Logical>,
    /// Each variable that the group has, with its expression there.
    variables: BTreeMap<usize, &'a Logical>,
    /// Sources that must have a row although nothing else reads them.
    witnesses: Vec<&'a Logical>,
}

/// What the walk must end in.
pub enum Goal<'a> {
    /// The key of this table's rows, in whatever order the walk binds it.
    Rows(usize),
    /// These values, in this order, provided that each witness's source has a row.
    Values { values: Vec<&'a Logical>, witnesses: &'a [Logical] },
}

pub struct Planned {
    pub walk: Walk,
    pub lookups: Vec<(Id, LookupRule)>,
    /// For [`Goal::Rows`].
    pub rows: Option<Scan<Field>>,
}

/// Disjoint sets, each known by its lowest member.
struct Classes(BTreeMap<usize, usize>);

impl Classes {
    fn of(&self, mut member: usize) -> usize {
        while let Some(&lower) = self.0.get(&member) {
            member = lower;
        }
        member
    }

    fn merge(&mut self, left: usize, right: usize) {
        let roots = [self.of(left), self.of(right)];
        let lowest = roots[0].min(roots[1]);
        self.0.extend([left, right].into_iter().chain(roots).filter(|member| *member != lowest).map(|m| (m, lowest)));
    }
}

/// Gives `None` if the branch is past [`MAX_JOINED`] or [`MAX_EQUALITIES`].
pub fn plan(sources: &Sources, branch: &Branch, goal: &Goal<'_>) -> Option<Planned> {
    let (output, wanted, witnesses) = match goal {
        Goal::Rows(table) => (Some(Group::Table(*table)), &[][..], &[][..]),
        Goal::Values { values, witnesses } => (None, &values[..], *witnesses),
    };
    let everything = || branch.iter().flat_map(|term| term.sides()).chain(wanted.iter().copied()).chain(witnesses);
    let (mut arrays, mut all_loops) = (Classes(BTreeMap::new()), BTreeSet::new());
    for loops in everything().map(|expr| sources.loops(expr)) {
        loops.iter().zip(loops.iter().skip(1)).for_each(|(left, right)| arrays.merge(*left, *right));
        all_loops.extend(loops);
    }
    let group_of = |expr: &Logical| match (sources.origin(expr), sources.loops(expr).first()) {
        (Origin::Table(table), _) => Group::Table(table),
        (_, Some(each)) => Group::Arrays(arrays.of(*each)),
        (_, None) => Group::Scalars,
    };
    let tables: BTreeSet<_> = everything().map(group_of).filter(|group| matches!(group, Group::Table(_))).collect();
    let equalities = branch.iter().filter(|term| matches!(***term, Term::Equal(..))).count();
    if tables.len() + all_loops.len() > MAX_JOINED || equalities > MAX_EQUALITIES {
        return None;
    }

    let mut groups: BTreeMap<Group, Members<'_>> = BTreeMap::new();
    let mut numbers: BTreeMap<&Logical, usize> = BTreeMap::new();
    let mut number = |expr| {
        let next = numbers.len();
        *numbers.entry(expr).or_insert(next)
    };
    let (mut variables, mut edges) = (Classes(BTreeMap::new()), BTreeSet::new());
    for term in branch {
        match &**term {
            Term::Filter(filter) => groups.entry(group_of(filter)).or_default().filters.push(filter.clone()),
            Term::Equal(left, right) => {
                variables.merge(number(left), number(right));
                edges.extend([(group_of(left), group_of(right)), (group_of(right), group_of(left))]);
            }
        }
    }
    let wanted: Vec<_> = wanted.iter().map(|expr| variables.of(number(expr))).collect();
    for (expr, number) in numbers {
        let members = groups.entry(group_of(expr)).or_default();
        let first = *members.variables.entry(variables.of(number)).or_insert(expr);
        if first != expr {
            members.filters.push(Expr::Call(Function::Equal, vec![first.clone(), expr.clone()]));
        }
    }
    witnesses.iter().for_each(|witness| groups.entry(group_of(witness)).or_default().witnesses.push(witness));

    let rows = output.map(|group| groups.remove(&group).unwrap_or_default());
    let order = order(sources, &groups, &distances(output, &edges));
    let ending = rows.as_ref().map_or_else(|| wanted.clone(), |rows| rows.variables.keys().copied().collect());
    let (steps, lookups, tuple) = steps(sources, order.iter().map(|group| (*group, &groups[group])).collect(), &ending);
    let key = match rows {
        Some(_) => (0..tuple.len()).collect(),
        None => wanted.iter().filter_map(|variable| tuple.iter().position(|bound| bound == variable)).collect(),
    };
    let rows = rows.map(|rows| {
        let key: Vec<_> = tuple.iter().map(|variable| rows.variables[variable]).collect();
        scan(sources, &rows.filters, &key, &[], &[], field)
    });
    Some(Planned { walk: Walk { steps, key }, lookups, rows })
}

/// How many joins, as they were written, separate each table from the output.
fn distances(output: Option<Group>, edges: &BTreeSet<(Group, Group)>) -> BTreeMap<Group, usize> {
    let mut distances: BTreeMap<_, _> = output.map(|group| (group, 0)).into_iter().collect();
    for distance in 0..MAX_JOINED {
        for (from, to) in edges {
            if distances.get(from) == Some(&distance) && matches!(to, Group::Table(_)) {
                distances.entry(*to).or_insert(distance + 1);
            }
        }
    }
    distances
}

/// The request's own values first, since they narrow every lookup. Then pure checks, which only
/// remove tuples; then tables that have a key to be looked up by, from the farthest inwards.
fn order(sources: &Sources, groups: &BTreeMap<Group, Members<'_>>, distances: &BTreeMap<Group, usize>) -> Vec<Group> {
    let (mut tables, mut order): (Vec<_>, Vec<_>) = groups.keys().partition(|group| matches!(group, Group::Table(_)));
    order.sort_by_key(|group| if let Group::Arrays(each) = group { Some(&sources.each[*each].json) } else { None });
    let mut bound: BTreeSet<usize> = order.iter().flat_map(|group| groups[group].variables.keys().copied()).collect();
    while let Some(next) = tables.iter().copied().max_by_key(|group: &Group| {
        let variables = &groups[group].variables;
        let keyed = variables.keys().filter(|variable| bound.contains(variable)).count();
        let distance = distances.get(group).copied().unwrap_or(usize::MAX);
        (keyed == variables.len(), keyed > 0, distance, keyed, Reverse(*group))
    }) {
        tables.retain(|group| *group != next);
        bound.extend(groups[&next].variables.keys());
        order.push(next);
    }
    order
}

/// The steps, the lookups they read, and the variables left in the tuple. Variables are placed by
/// when and how they are bound, so queries that are reached the same way get equal walks.
fn steps(
    sources: &Sources,
    groups: Vec<(Group, &Members<'_>)>,
    ending: &[usize],
) -> (Vec<Step>, Vec<(Id, LookupRule)>, Vec<usize>) {
    let (mut steps, mut lookups, mut tuple) = (Vec::new(), Vec::new(), Vec::new());
    for (index, (group, members)) in groups.iter().enumerate() {
        let key: Vec<_> = (0..tuple.len()).filter(|at| members.variables.contains_key(&tuple[*at])).collect();
        let key_parts: Vec<_> = key.iter().map(|at| members.variables[&tuple[*at]]).collect();
        let mut fresh: Vec<_> = members.variables.iter().filter(|(variable, _)| !tuple.contains(*variable)).collect();
        fresh.sort_by_key(|(_, expr)| **expr);
        let value: Vec<_> = fresh.iter().map(|(_, expr)| **expr).collect();
        tuple.extend(fresh.iter().map(|(variable, _)| **variable));

        let is_needed = |variable: &usize| {
            ending.contains(variable)
                || groups[index + 1..].iter().any(|(_, later)| later.variables.contains_key(variable))
        };
        let keep = (0..tuple.len()).filter(|at| is_needed(&tuple[*at])).collect();
        tuple.retain(is_needed);

        let relation = if let Group::Table(table) = group {
            let scan = scan(sources, &members.filters, &key_parts, &value, &members.witnesses, field);
            let rule = LookupRule { table: sources.tables[*table].reference.table.clone(), scan };
            let id = Id::of(&rule);
            lookups.push((id.clone(), rule));
            Relation::Lookup(id)
        } else {
            Relation::Request(scan(sources, &members.filters, &key_parts, &value, &members.witnesses, input))
        };
        steps.push(Step { relation, key, keep });
    }
    (steps, lookups, tuple)
}

/// For expressions whose origin is a table.
pub fn field(var: &Var) -> Expr<Field> {
    if let Var::Field(_, field) = var { Expr::Var(field.clone()) } else { Expr::NULL }
}

fn input(var: &Var) -> Expr<Input> {
    if let Var::Input(input) = var { Expr::Var(*input) } else { Expr::NULL }
}

/// Puts expressions of one origin into a scan, each filter in the outermost loop that can decide it.
pub fn scan<V>(
    sources: &Sources,
    filters: &[Logical],
    key: &[&Logical],
    value: &[&Logical],
    witnesses: &[&Logical],
    var: fn(&Var) -> Expr<V>,
) -> Scan<V> {
    let all = filters.iter().chain([key, value, witnesses].into_iter().flatten().copied());
    let loops: Vec<_> = all.flat_map(|expr| sources.loops(expr)).collect::<BTreeSet<_>>().into_iter().collect();
    let convert = |expr: &Logical| expr.map(&mut { var }, &|each| loops.partition_point(|other| *other < each));
    let mut by_loop: BTreeMap<Option<usize>, Vec<Expr<V>>> = BTreeMap::new();
    for filter in filters {
        by_loop.entry(sources.loops(filter).last().copied()).or_default().push(convert(filter));
    }
    let mut filters_in = |each| by_loop.remove(&each).unwrap_or_default();
    Scan {
        filters: filters_in(None),
        each: (loops.iter().map(|&number| (number, &sources.each[number])))
            .map(|(number, each)| Each {
                json: convert(&each.json),
                keeps_null: each.keeps_null,
                filters: filters_in(Some(number)),
            })
            .collect(),
        key: key.iter().copied().map(convert).collect(),
        value: value.iter().copied().map(convert).collect(),
    }
}
