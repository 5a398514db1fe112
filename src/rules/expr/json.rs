//! Reads JSON text without building a tree.
//!
//! Invariant: numbers are read from their digits, so no integer passes through a real, and no
//! depth of nesting uses the stack.

use std::borrow::Cow;
use std::collections::HashSet;
use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::convert::{leading_number, to_text};
use super::{EvalError, Outcome, any, equal};
use crate::rules::key;
use crate::value::{Value, write_json_real, write_json_string};

/// One JSON value that is known to be well formed, without surrounding space.
#[derive(Clone, Copy)]
pub struct Json<'a>(&'a str);

fn read<'a, T: Deserialize<'a>>(text: &'a str) -> Result<T, EvalError> {
    serde_json::from_str(text).map_err(|_| EvalError::MalformedJson)
}

pub fn parse(text: &str) -> Result<Json<'_>, EvalError> {
    read::<&RawValue>(text).map(|raw| Json(raw.get()))
}

#[derive(Deserialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

struct Object<'a>(Vec<(Cow<'a, str>, Json<'a>)>);

impl<'a> Deserialize<'a> for Object<'a> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Object(Vec::new()))
    }
}

impl<'a> Visitor<'a> for Object<'a> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((Name(name), value)) = map.next_entry::<_, &RawValue>()? {
            self.0.push((name, Json(value.get())));
        }
        Ok(self)
    }
}

enum Shape<'a> {
    Array(Vec<&'a RawValue>),
    Object(Vec<(Cow<'a, str>, Json<'a>)>),
    Scalar(Json<'a>),
}

fn shape(text: &str) -> Result<Shape<'_>, EvalError> {
    match text.trim_ascii_start().as_bytes().first() {
        Some(b'[') => read(text).map(Shape::Array),
        Some(b'{') => read(text).map(|Object(members)| Shape::Object(members)),
        _ => parse(text).map(Shape::Scalar),
    }
}

type Members<'a> = Box<dyn Iterator<Item = (Value<'static>, Json<'a>)> + 'a>;

/// The rows of `json_each`: each key with its value.
pub fn members(text: &str) -> Result<Members<'_>, EvalError> {
    Ok(match shape(text)? {
        Shape::Array(items) => Box::new((0..).zip(items).map(|(at, item)| (Value::Integer(at), Json(item.get())))),
        Shape::Object(members) => {
            Box::new(members.into_iter().map(|(name, value)| (Value::Text(name.into_owned().into()), value)))
        }
        Shape::Scalar(value) => Box::new([(Value::Null, value)].into_iter()),
    })
}

/// As `->>` gives it. Without `keeps_null`, JSON's null is the text `null`.
pub fn to_value(Json(text): Json<'_>, keeps_null: bool) -> Outcome<'static> {
    Ok(match text.as_bytes().first() {
        Some(b'"') => Value::Text(read::<String>(text)?.into()),
        Some(b't') => Value::Integer(1),
        Some(b'f') => Value::Integer(0),
        Some(b'n') if keeps_null => Value::Null,
        Some(b'n' | b'[' | b'{') => Value::Text(compact(Json(text))?.into()),
        _ => leading_number(text),
    })
}

/// Writes the value again without spaces, with strings and numbers as they are in rows.
fn compact(Json(mut rest): Json<'_>) -> Result<String, EvalError> {
    let mut out = String::with_capacity(rest.len());
    while let Some(first) = rest.bytes().next() {
        let length = match first {
            b'"' => {
                let mut strings = serde_json::Deserializer::from_str(rest).into_iter::<Name<'_>>();
                let Some(Ok(Name(text))) = strings.next() else { return Err(EvalError::MalformedJson) };
                write_json_string(&mut out, &text);
                strings.byte_offset()
            }
            b'-' | b'0'..=b'9' => {
                let length = rest.bytes().take_while(|byte| b"+-.eE0123456789".contains(byte)).count();
                match leading_number(&rest[..length]) {
                    Value::Real(real) if real.is_finite() && rest[..length].contains(['.', 'e', 'E']) => {
                        write_json_real(&mut out, real);
                    }
                    _ => out.push_str(&rest[..length]),
                }
                length
            }
            _ => {
                out.extend((!first.is_ascii_whitespace()).then_some(char::from(first)));
                1
            }
        };
        rest = &rest[length..];
    }
    Ok(out)
}

enum Step<'a> {
    /// A key, which can also spell an array's index.
    Key(&'a str),
    /// Negative ones count from the end.
    Index(i64),
}

fn descend<'a>(text: &'a str, step: &Step<'_>) -> Result<Option<Json<'a>>, EvalError> {
    Ok(match (shape(text)?, step) {
        (Shape::Object(members), Step::Key(key)) => members.iter().rfind(|(name, _)| name == key).map(|found| found.1),
        (Shape::Array(items), step) => {
            let index = match *step {
                Step::Key(key) => key.parse::<usize>().ok().filter(|index| index.to_string() == key),
                Step::Index(index) => usize::try_from(if index < 0 { index + items.len() as i64 } else { index }).ok(),
            };
            index.and_then(|index| items.get(index)).map(|item| Json(item.get()))
        }
        _ => None,
    })
}

/// The steps after a `$`: `.key`, `."any key"`, `[2]` and `[#-1]`. `None` if it is no such path.
fn rooted_steps(path: &str) -> Option<Vec<Step<'_>>> {
    let mut rest = path.strip_prefix('$')?;
    let mut steps = Vec::new();
    while !rest.is_empty() {
        let (step, after) = if let Some(quoted) = rest.strip_prefix(".\"") {
            quoted.split_once('"').map(|(key, after)| (Step::Key(key), after))?
        } else if let Some(bare) = rest.strip_prefix('.') {
            let (key, after) = bare.split_at(bare.find(['.', '[']).unwrap_or(bare.len()));
            (Step::Key(key), after)
        } else {
            let (index, after) = rest.strip_prefix('[')?.split_once(']')?;
            let index = index.strip_prefix('#').filter(|from_end| from_end.starts_with('-')).unwrap_or(index);
            (Step::Index(index.parse().ok()?), after)
        };
        steps.push(step);
        rest = after;
    }
    Some(steps)
}

fn find<'a>(text: &'a str, path: Value<'_>, fixed: bool) -> Result<Option<Json<'a>>, EvalError> {
    if let Value::Integer(index) = path {
        return descend(text, &Step::Index(index));
    }
    let path = to_text(path);
    let steps = rooted_steps(&path)
        .unwrap_or_else(|| if fixed { vec![Step::Key(&path)] } else { path.split('.').map(Step::Key).collect() });
    let Some((first, others)) = steps.split_first() else { return parse(text).map(Some) };
    others.iter().try_fold(descend(text, first)?, |found, step| found.map_or(Ok(None), |json| descend(json.0, step)))
}

pub fn extract(text: &str, path: Value<'_>, as_json: bool, fixed: bool) -> Outcome<'static> {
    match find(text, path, fixed)? {
        None => Ok(Value::Null),
        Some(Json("null")) if as_json && !fixed => Ok(Value::Null),
        Some(found) if as_json => Ok(Value::Text(compact(found)?.into())),
        Some(found) => to_value(found, fixed),
    }
}

pub fn rooted(path: Value<'_>) -> Outcome<'_> {
    if matches!(&path, Value::Text(text) if text.starts_with('$')) { Ok(path) } else { Err(EvalError::JsonPath) }
}

pub fn array_length(text: &str, path: Value<'_>) -> Outcome<'static> {
    Ok(match find(text, path, true)?.map(|found| shape(found.0)).transpose()? {
        Some(Shape::Array(items)) => Value::Integer(items.len() as i64),
        Some(_) => Value::Integer(0),
        None => Value::Null,
    })
}

pub fn keys(text: &str) -> Outcome<'static> {
    let Shape::Object(members) = shape(text)? else { return Err(EvalError::NotAnObject) };
    let mut seen = HashSet::new();
    let mut out = String::from("[");
    for (name, _) in members.iter().filter(|(name, _)| seen.insert(name)) {
        out.extend((out.len() > 1).then_some(','));
        write_json_string(&mut out, name);
    }
    Ok(Value::Text((out + "]").into()))
}

fn elements<'a>(array: &'a Value<'_>) -> Result<impl Iterator<Item = Outcome<'static>> + 'a, EvalError> {
    let Value::Text(text) = array else { return Err(EvalError::NotJsonText) };
    Ok(members(text)?.map(|(_, member)| to_value(member, true)))
}

/// SQL's `IN`. A NULL array gives NULL, so that `NOT IN` grants nothing for a missing claim.
pub fn contains(subject: &Value<'_>, array: &Value<'_>) -> Result<Option<bool>, EvalError> {
    if *array == Value::Null {
        return Ok(None);
    }
    any(elements(array)?.map(|element| equal(subject, &element?)))
}

pub fn overlap(left: &Value<'_>, right: &Value<'_>) -> Result<bool, EvalError> {
    let spellings = |array| {
        let mut all = HashSet::new();
        for element in elements(array)? {
            let mut spelling = String::new();
            if key::write(&mut spelling, &element?) {
                all.insert(spelling);
            }
        }
        Ok::<_, EvalError>(all)
    };
    Ok(!spellings(left)?.is_disjoint(&spellings(right)?))
}
