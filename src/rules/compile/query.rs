//! A parsed query, and the way back from its text to the file it was written in.
//!
//! Invariant: YAML's quoting, folding and indenting change only white space and escapes. So the
//! n-th visible character of the query is the n-th visible character or escape of its scalar.

use super::report::{Place, Report};
use crate::rules::sql::{self, Kind, Select, Span};
use crate::yaml::Node;

pub struct Query {
    pub select: Select,
    pub text: String,
    places: Places,
}

impl Query {
    /// Reports whatever keeps `node` from being a query.
    pub fn parse(node: &Node, report: &Report<'_>) -> Option<Query> {
        let Some(text) = node.as_str() else {
            let hint = "write a SELECT; if it contains `: ` or ` #`, put it in quotes or in a `|` block";
            report.error(node.span.clone(), format!("expected a query, found {}", node.describe()), hint);
            return None;
        };
        if !report.spend(text.len() / 8, || node.span.clone()) {
            return None;
        }
        let places = Places::new(text, report.source(), node.span.clone());
        if text.contains("--") {
            sql::line_comments(text).iter().for_each(|comment| check_comment(places.of(comment), report));
        }
        match sql::parse(text) {
            Ok(select) => Some(Query { select, text: text.to_owned(), places }),
            Err(error) => {
                report.error(places.of(&error.span), error.message, error.hint);
                None
            }
        }
    }

    pub fn place(&self, span: &Span) -> Place {
        self.places.of(span)
    }

    pub fn whole(&self) -> Place {
        self.place(&self.select.span)
    }

    /// Where `bucket.name` first appears.
    pub fn bucket_parameter(&self, wanted: &str) -> Place {
        let is_it = |node: &&sql::Node| matches!(&node.kind, Kind::Column { table: Some(table), name } if table == "bucket" && name == wanted);
        let node = self.select.conditions.iter().flat_map(sql::Node::descendants).find(is_it);
        node.map_or_else(|| self.whole(), |node| self.place(&node.span))
    }
}

/// Outside a `|` block YAML joins lines, so a comment can swallow the `WHERE` below it.
fn check_comment(place: Place, report: &Report<'_>) {
    let mut later = report.source()[place.clone()].lines().skip(1).map(str::trim);
    if later.any(|line| !line.is_empty() && !line.starts_with("--")) {
        let message = "YAML joins these lines, so the lines below this `--` are part of the comment";
        report.warn(place, message, "put the query in a `|` block, or write the comment as /* ... */");
    }
}

struct Places {
    /// For each visible character, its offset in the query and its bytes in the file.
    characters: Vec<(usize, Place)>,
    scalar: Place,
}

impl Places {
    fn new(text: &str, source: &str, scalar: Place) -> Places {
        let (mut rest, quote) = content(&source[scalar.clone()]);
        let written = std::iter::from_fn(|| {
            let (length, is_visible) = next_unit(rest, quote)?;
            let start = scalar.end - rest.len();
            rest = rest.get(length..)?;
            Some(is_visible.then_some(start..start + length))
        });
        let visible = text.char_indices().filter(|(_, character)| !character.is_whitespace()).map(|(at, _)| at);
        Places { characters: visible.zip(written.flatten()).collect(), scalar }
    }

    fn of(&self, span: &Span) -> Place {
        let index = |offset| self.characters.partition_point(|(at, _)| *at < offset);
        let (first, after) = (index(span.start), index(span.end));
        match after.checked_sub(1).map(|last| self.characters[last].1.end) {
            Some(end) if first < after => self.characters[first].1.start..end,
            Some(end) => end..end,
            None => self.scalar.clone(),
        }
    }
}

/// What follows a scalar's tag, anchor, block header or opening quote, and that quote.
fn content(mut written: &str) -> (&str, Option<char>) {
    while written.starts_with(['!', '&', '#']) {
        let is_comment = written.starts_with('#');
        written = written.trim_start_matches(|c: char| c != '\n' && (is_comment || !c.is_whitespace())).trim_start();
    }
    match written.chars().next() {
        Some('|' | '>') => (written.trim_start_matches(|c| c != '\n'), None),
        Some(quote @ ('\'' | '"')) => (&written[1..], Some(quote)),
        _ => (written, None),
    }
}

/// The length of the next character or escape, and whether it stands for a visible character.
fn next_unit(rest: &str, quote: Option<char>) -> Option<(usize, bool)> {
    let mut characters = rest.chars();
    Some(match (quote, characters.next()?, characters.next()) {
        (Some('\''), '\'', Some('\'')) => (2, true),
        (Some('"'), '\\', Some(kind @ ('x' | 'u' | 'U'))) => {
            let length = [4, 6, 10]["xuU".find(kind)?];
            let code = u32::from_str_radix(rest.get(2..length)?, 16).ok()?;
            // Of a surrogate pair, only the first half counts.
            (length, char::from_u32(code).map_or(code < 0xdc00, |character| !character.is_whitespace()))
        }
        (Some('"'), '\\', Some(kind)) => (1 + kind.len_utf8(), !kind.is_whitespace() && !"nrtvf_NLP".contains(kind)),
        (_, character, _) => (character.len_utf8(), !character.is_whitespace()),
    })
}
