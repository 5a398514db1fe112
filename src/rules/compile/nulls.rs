//! Warns where NULL makes a query give fewer rows here than in PowerSync.
//!
//! Invariant: a negation draws a warning unless nothing under it can be NULL, or the query tests
//! for that NULL itself. An app that moves over must not lose rows without having been told.

use std::collections::BTreeSet;

use super::query::Query;
use super::report::Report;
use crate::rules::expr::{Function, Literal};
use crate::rules::sql::{Kind, Node, Select, Source};

/// In edition 3, PowerSync builds `!=` on its `NOT` too.
pub fn warn(query: &Query, is_edition_3: bool, report: &Report<'_>) {
    Check { query, is_edition_3, report }.select(&query.select);
}

struct Check<'a> {
    query: &'a Query,
    is_edition_3: bool,
    report: &'a Report<'a>,
}

impl Check<'_> {
    fn select(&self, select: &Select) {
        for from in &select.from {
            if let Source::Derived(inner) = &from.source {
                self.select(inner);
            }
        }
        let nodes = select.conditions.iter().flat_map(Node::descendants);
        let tests = nodes.filter(|node| matches!(node.kind, Kind::Operator(Function::IsNull, _)));
        let tested = tests.map(|test| self.spelling(&test.children()[0])).collect();
        select.conditions.iter().for_each(|condition| self.condition(condition, &tested));
    }

    fn condition(&self, node: &Node, tested: &BTreeSet<String>) {
        let operand = match &node.kind {
            Kind::Subquery(select) => return self.select(select),
            Kind::Operator(Function::Not, operand) => &operand[0],
            Kind::Operator(Function::NotEqual, _) if self.is_edition_3 => node,
            // These give NULL a meaning of their own.
            Kind::Operator(Function::IsTrue | Function::IsFalse, _) => return,
            _ => return node.children().iter().for_each(|child| self.condition(child, tested)),
        };
        let mut nullable = Vec::new();
        collect_nullable(operand, &mut nullable);
        nullable.retain(|value| !tested.contains(&self.spelling(value)));
        let Some(first) = nullable.first() else { return };
        let (whole, value) = (self.text(node), self.text(first));
        let is_simple = nullable.len() == 1 && !matches!(operand.kind, Kind::Operator(Function::And | Function::Or, _));
        let rewrite =
            if is_simple { format!("({whole} OR {value} IS NULL)") } else { format!("({whole}) IS NOT FALSE") };
        self.report.warn(
            self.query.place(&node.span),
            format!("nothing passes this when `{value}` is NULL, as in SQL; PowerSync takes a negated NULL for true"),
            format!("to let NULL pass, write `{rewrite}`; to keep it out, add `AND {value} IS NOT NULL`"),
        );
    }

    fn text(&self, node: &Node) -> String {
        self.query.text[node.span.clone()].split_whitespace().collect::<Vec<_>>().join(" ")
    }

    /// Equal for two spellings of one value, as nearly as a warning needs.
    fn spelling(&self, node: &Node) -> String {
        match &node.kind {
            Kind::Column { name, .. } => name.clone(),
            _ => self.text(node).to_lowercase().replace([' ', '(', ')'], ""),
        }
    }
}

/// The values whose being NULL can make `node` NULL.
fn collect_nullable<'n>(node: &'n Node, found: &mut Vec<&'n Node>) {
    let can_be_null = |node| {
        let mut inner = Vec::new();
        collect_nullable(node, &mut inner);
        !inner.is_empty()
    };
    match &node.kind {
        Kind::Literal(Literal::Null) | Kind::Column { .. } => found.push(node),
        Kind::Literal(_) | Kind::Subquery(_) => {}
        Kind::Operator(Function::IsNull | Function::IsTrue | Function::IsFalse, _) => {}
        Kind::Operator(Function::Arrow { .. } | Function::Case | Function::CaseOf, _) => found.push(node),
        Kind::Operator(_, children) | Kind::List(children) => {
            children.iter().for_each(|child| collect_nullable(child, found))
        }
        Kind::Call { name, args, .. } => match name.as_str() {
            "user_id" | "typeof" | "hex" | "base64" | "json_valid" | "table_name" | "table_suffix" | "schema" => {}
            "upper" | "lower" | "length" | "substring" | "instr" => {
                args.iter().for_each(|arg| collect_nullable(arg, found))
            }
            "ifnull" | "coalesce" if !args.iter().all(can_be_null) => {}
            _ => found.push(node),
        },
    }
}
