//! Turns one row, or one request, into keys and values: filter, expand arrays, spell.
//!
//! Invariant: an entry's parts all come from one choice of array elements, and none is NULL.
//! Buckets, lookups and request values all go through here, so their spellings agree.

use serde::Serialize;

use super::expr::{Context, EvalError, Expr, Fuel, Row, json, truth};
use super::key;
use crate::value::Value;

/// The most entries that one row or one request array may yield.
const MAX_ENTRIES: usize = 100_000;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Scan<V> {
    pub filters: Vec<Expr<V>>,
    /// Nested loops, outermost first. [`Expr::Element`] counts into these.
    pub each: Vec<Each<V>>,
    pub key: Vec<Expr<V>>,
    pub value: Vec<Expr<V>>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Each<V> {
    pub json: Expr<V>,
    /// Off, a JSON null reads as the text `null`.
    pub keeps_null: bool,
    /// Those that need this loop's element and no later one's.
    pub filters: Vec<Expr<V>>,
}

/// The result of a scan, in one buffer that is used again.
#[derive(Debug, Default)]
pub struct Entries {
    text: String,
    /// Where each entry starts, where its value starts, and where it ends.
    bounds: Vec<[usize; 3]>,
}

impl Entries {
    pub fn is_empty(&self) -> bool {
        self.bounds.is_empty()
    }

    /// Each key, as `prefix[part,part]`, with its value.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.bounds.iter().map(|&[start, middle, end]| (&self.text[start..middle], &self.text[middle..end]))
    }
}

impl<V> Scan<V> {
    pub fn map<W>(&self, var: &mut impl FnMut(&V) -> Expr<W>) -> Scan<W> {
        let mut all = |list: &[Expr<V>]| list.iter().map(|expr| expr.map(var, &|each| each)).collect::<Vec<_>>();
        let (filters, key, value) = (all(&self.filters), all(&self.key), all(&self.value));
        let each = self.each.iter().map(|each| Each {
            json: each.json.map(var, &|each| each),
            keeps_null: each.keeps_null,
            filters: each.filters.iter().map(|filter| filter.map(var, &|each| each)).collect(),
        });
        Scan { filters, each: each.collect(), key, value }
    }

    /// Replaces the content of `out`. After an error, that content means nothing.
    pub fn run<R: Row<V> + ?Sized>(
        &self,
        prefix: &str,
        row: &R,
        fuel: &Fuel,
        out: &mut Entries,
    ) -> Result<(), EvalError> {
        out.text.clear();
        out.bounds.clear();
        self.expand(prefix, row, fuel, &mut Vec::new(), out)
    }

    fn expand<R: Row<V> + ?Sized>(
        &self,
        prefix: &str,
        row: &R,
        fuel: &Fuel,
        elements: &mut Vec<[Value<'static>; 2]>,
        out: &mut Entries,
    ) -> Result<(), EvalError> {
        let context = Context { row, elements, fuel };
        let level = elements.len();
        for filter in level.checked_sub(1).map_or(&self.filters, |outer| &self.each[outer].filters) {
            if truth(&filter.eval(&context)?) != Some(true) {
                return Ok(());
            }
        }
        let Some(each) = self.each.get(level) else {
            return self.emit(prefix, &context, out);
        };
        let source = match each.json.eval(&context)? {
            Value::Null => return Ok(()),
            Value::Text(text) => text.into_owned(),
            _ => return Err(EvalError::NotJsonText),
        };
        for (key, member) in json::members(&source)? {
            fuel.burn(1)?;
            elements.push([key, json::to_value(member, each.keeps_null)?]);
            self.expand(prefix, row, fuel, elements, out)?;
            elements.pop();
        }
        Ok(())
    }

    fn emit<R: Row<V> + ?Sized>(
        &self,
        prefix: &str,
        context: &Context<'_, R>,
        out: &mut Entries,
    ) -> Result<(), EvalError> {
        let spell = |parts: &[Expr<V>], separator, text: &mut String| {
            for (index, part) in parts.iter().enumerate() {
                if index > 0 {
                    text.push(separator);
                }
                if !key::write(text, &part.eval(context)?) {
                    return Ok(false);
                }
            }
            Ok::<_, EvalError>(true)
        };
        let start = out.text.len();
        out.text.push_str(prefix);
        out.text.push('[');
        let has_key = spell(&self.key, ',', &mut out.text)?;
        out.text.push(']');
        let middle = out.text.len();
        if !has_key || !spell(&self.value, key::VALUE_SEPARATOR, &mut out.text)? {
            out.text.truncate(start);
        } else if out.bounds.len() < MAX_ENTRIES {
            out.bounds.push([start, middle, out.text.len()]);
        } else {
            return Err(EvalError::TooMuchWork);
        }
        Ok(())
    }
}
