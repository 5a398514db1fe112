//! A query after its names are resolved: numbered sources, and an OR of ANDs over them.
//!
//! Invariant: every filter, and each side of every equality, has one [`Origin`]. That is what lets
//! rows be sorted into buckets before anyone asks for them.

use std::collections::BTreeSet;
use std::rc::Rc;

use crate::rules::TableReference;
use crate::rules::expr::{Context, EvalError, Expr, Fuel, Literal, Row};
use crate::rules::plan::{Field, Input};
use crate::value::Value;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Var {
    /// Of the table with this number.
    Field(usize, Field),
    Input(Input),
    /// `bucket.name`, in a bucket definition's data query.
    Bucket(String),
}

pub type Logical = Expr<Var>;

/// What must be at hand to evaluate an expression. A `json_each` has the origin of its argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    Constant,
    Request,
    Table(usize),
    Bucket,
    Mixed,
}

impl Origin {
    pub fn and(self, other: Origin) -> Origin {
        match (self, other) {
            (Origin::Constant, only) | (only, Origin::Constant) => only,
            // A bucket parameter combines with nothing, not even another.
            _ if self == other && self != Origin::Bucket => self,
            _ => Origin::Mixed,
        }
    }
}

#[derive(Debug)]
pub enum Term {
    Filter(Logical),
    /// Its sides have different origins. A bucket parameter stands alone, on the right.
    Equal(Logical, Logical),
}

impl Term {
    pub fn sides(&self) -> impl Iterator<Item = &Logical> {
        match self {
            Term::Filter(filter) => [Some(filter), None],
            Term::Equal(left, right) => [Some(left), Some(right)],
        }
        .into_iter()
        .flatten()
    }
}

/// An AND. With no terms it is true.
pub type Branch = Vec<Rc<Term>>;
/// An OR. With no branches it is false.
pub type Condition = Vec<Branch>;

pub struct Table {
    pub reference: TableReference,
    pub alias: Option<String>,
}

pub struct EachSource {
    /// It reads only sources with lower numbers.
    pub json: Logical,
    pub origin: Origin,
    pub keeps_null: bool,
}

#[derive(Default)]
pub struct Sources {
    pub tables: Vec<Table>,
    pub each: Vec<EachSource>,
}

impl Sources {
    pub fn origin(&self, expr: &Logical) -> Origin {
        match expr {
            Expr::Literal(_) => Origin::Constant,
            Expr::Var(Var::Field(table, _)) => Origin::Table(*table),
            Expr::Var(Var::Input(_)) => Origin::Request,
            Expr::Var(Var::Bucket(_)) => Origin::Bucket,
            Expr::Element(each, _) => self.each[*each].origin,
            Expr::Call(_, args) => match args.iter().map(|arg| self.origin(arg)).fold(Origin::Constant, Origin::and) {
                Origin::Bucket => Origin::Mixed,
                origin => origin,
            },
        }
    }

    /// The `json_each` loops that must be running for `expr` to have a value.
    pub fn loops(&self, expr: &Logical) -> BTreeSet<usize> {
        let (mut loops, mut pending) = (BTreeSet::new(), vec![expr]);
        while let Some(next) = pending.pop() {
            for node in next.nodes() {
                if let Expr::Element(each, _) = node
                    && loops.insert(*each)
                {
                    pending.push(&self.each[*each].json);
                }
            }
        }
        loops
    }
}

/// What a copy of `expr` costs, in terms.
pub fn weight<V>(expr: &Expr<V>) -> usize {
    expr.nodes().map(|node| if let Expr::Literal(Literal::Text(text)) = node { 1 + text.len() / 32 } else { 1 }).sum()
}

/// Evaluates an expression whose origin is [`Origin::Constant`].
pub fn constant<T>(expr: &Logical, read: impl FnOnce(&Value<'_>) -> T) -> Result<T, EvalError> {
    struct Nothing;
    impl Row<Var> for Nothing {
        fn read(&self, _: &Var) -> Value<'_> {
            Value::Null
        }
    }
    expr.eval(&Context { row: &Nothing, elements: &[], fuel: &Fuel::new(64 + 8 * weight(expr)) })
        .map(|value| read(&value))
}
