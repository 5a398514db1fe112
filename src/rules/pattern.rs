//! Which source tables a name in `FROM` stands for.
//!
//! Invariant: only a final `%` is special. Everything else, `_` included, matches exactly.

use std::fmt;

use serde::Serialize;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct TablePattern {
    pub schema: String,
    pub name: String,
}

impl TablePattern {
    pub fn matches(&self, schema: &str, name: &str) -> bool {
        let is_system = schema.starts_with("pg_") || schema == "information_schema";
        fits(&self.schema, schema) && fits(&self.name, name) && (!is_system || self.schema == schema)
    }

    /// Whether the schema or the name ends in `%`.
    pub fn is_wildcard(&self) -> bool {
        self.schema.ends_with('%') || self.name.ends_with('%')
    }

    /// The name under which this reads a table, given the table's own name and then its partition
    /// ancestors'. A wildcard name matches partitions themselves, so it never matches an ancestor.
    pub fn pick<'a, S: AsRef<str>>(&self, names: &'a [(S, S)]) -> Option<(&'a str, &'a str)> {
        let candidates = if self.name.ends_with('%') { 1 } else { names.len() };
        let names = names.iter().take(candidates).map(|(schema, name)| (schema.as_ref(), name.as_ref()));
        names.into_iter().find(|(schema, name)| self.matches(schema, name))
    }

    /// The part of `name` that `%` matched.
    pub(super) fn suffix<'a>(&self, name: &'a str) -> &'a str {
        self.name.strip_suffix('%').and_then(|prefix| name.strip_prefix(prefix)).unwrap_or_default()
    }
}

fn fits(pattern: &str, name: &str) -> bool {
    pattern.strip_suffix('%').map_or(pattern == name, |prefix| name.starts_with(prefix))
}

impl fmt::Display for TablePattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.schema, self.name)
    }
}
