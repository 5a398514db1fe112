//! Every operator and function, and what each does to its arguments.
//!
//! Invariant: a result depends on the arguments alone, so a copy and the stream agree on every row.

use std::cmp::Ordering;
use std::ops::RangeInclusive;

use base64::Engine;
use serde::Serialize;

use super::convert::{Type, arithmetic, cast, compare, to_bytes, to_integer, to_text};
use super::{EvalError, Outcome, geometry, json, logical, text, time, truth};
use crate::value::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Function {
    And,
    Or,
    Not,
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    Between,
    IsNull,
    IsTrue,
    IsFalse,
    /// The subject, then the items.
    InList,
    InJson,
    Overlap,
    /// The text, the pattern and the escape character.
    Like,
    /// Pairs of condition and result, then the default.
    Case,
    /// The subject, pairs of candidate and result, then the default.
    CaseOf,
    Coalesce,
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
    BitAnd,
    Concat,
    Cast(Type),
    /// `->` or `->>`. `fixed` is the option `fixed_json_extract`.
    Arrow {
        as_json: bool,
        fixed: bool,
    },
    JsonExtract {
        fixed: bool,
    },
    JsonArrayLength,
    JsonKeys,
    JsonValid,
    Upper,
    Lower,
    Length,
    Substring,
    Instr,
    Hex,
    Base64,
    UuidBlob,
    Typeof,
    Unixepoch,
    Datetime,
    StX,
    StY,
    StAsText,
    StAsGeoJson,
}

/// The functions that a query can call by name, and how many arguments each takes.
pub const FUNCTIONS: &[(&str, Function, RangeInclusive<usize>)] = &[
    ("base64", Function::Base64, 1..=1),
    ("coalesce", Function::Coalesce, 1..=usize::MAX),
    ("datetime", Function::Datetime, 1..=3),
    ("hex", Function::Hex, 1..=1),
    ("ifnull", Function::Coalesce, 2..=2),
    ("iif", Function::Case, 3..=3),
    ("instr", Function::Instr, 2..=2),
    ("json_array_length", Function::JsonArrayLength, 1..=2),
    ("json_extract", Function::JsonExtract { fixed: true }, 2..=2),
    ("json_keys", Function::JsonKeys, 1..=1),
    ("json_valid", Function::JsonValid, 1..=1),
    ("length", Function::Length, 1..=1),
    ("lower", Function::Lower, 1..=1),
    ("st_asgeojson", Function::StAsGeoJson, 1..=1),
    ("st_astext", Function::StAsText, 1..=1),
    ("st_x", Function::StX, 1..=1),
    ("st_y", Function::StY, 1..=1),
    ("substring", Function::Substring, 2..=3),
    ("typeof", Function::Typeof, 1..=1),
    ("unixepoch", Function::Unixepoch, 1..=3),
    ("upper", Function::Upper, 1..=1),
    ("uuid_blob", Function::UuidBlob, 1..=1),
];

impl Function {
    /// This function under a config's `fixed_json_extract`.
    pub fn with_json_option(self, fixed: bool) -> Function {
        match self {
            Function::Arrow { as_json, .. } => Function::Arrow { as_json, fixed },
            Function::JsonExtract { .. } => Function::JsonExtract { fixed },
            other => other,
        }
    }

    /// For functions that evaluate all their arguments, of which there are at most three.
    pub(super) fn apply<'a>(
        self,
        first: Value<'a>,
        second: Option<Value<'a>>,
        third: Option<Value<'a>>,
    ) -> Outcome<'a> {
        let owned = |text: String| Value::Text(text.into());
        let has_null = first == Value::Null || second == Some(Value::Null) || third == Some(Value::Null);
        let has_second = second.is_some();
        let second = second.unwrap_or_default();
        let ordered = |test: fn(Ordering) -> bool| compare(&first, &second).map(|order| logical(order.map(test)));
        Ok(match self {
            Function::IsNull => logical(Some(has_null)),
            Function::IsTrue => logical(Some(truth(&first) == Some(true))),
            Function::IsFalse => logical(Some(truth(&first) == Some(false))),
            Function::InJson => logical(json::contains(&first, &second)?),
            Function::JsonValid => logical(Some(!has_null && json::parse(&to_text(first)).is_ok())),
            Function::Hex => owned(text::hex(&to_bytes(first))),
            Function::Base64 => owned(base64::engine::general_purpose::STANDARD.encode(to_bytes(first))),
            Function::Typeof => Value::Text(type_name(&first).into()),

            _ if has_null => Value::Null,

            Function::Not => logical(truth(&first).map(|is| !is)),
            Function::Equal => ordered(Ordering::is_eq)?,
            Function::NotEqual => ordered(Ordering::is_ne)?,
            Function::Less => ordered(Ordering::is_lt)?,
            Function::LessOrEqual => ordered(Ordering::is_le)?,
            Function::Greater => ordered(Ordering::is_gt)?,
            Function::GreaterOrEqual => ordered(Ordering::is_ge)?,
            Function::Between => {
                let bounds = compare(&first, &second)?.zip(compare(&first, &third.unwrap_or_default())?);
                logical(bounds.map(|(low, high)| low.is_ge() && high.is_le()))
            }
            Function::Overlap => logical(Some(json::overlap(&first, &second)?)),
            Function::Like => {
                let escape = third.and_then(|escape| to_text(escape).chars().next());
                logical(Some(text::like(&to_text(first), &to_text(second), escape)?))
            }
            Function::Add | Function::Subtract | Function::Multiply | Function::Divide | Function::Remainder => {
                arithmetic(self, first, second)
            }
            Function::BitAnd => Value::Integer(to_integer(first) & to_integer(second)),
            Function::Concat => owned(to_text(first).into_owned() + &to_text(second)),
            Function::Cast(target) => cast(first, target)?,
            Function::Arrow { as_json, fixed } => json::extract(&to_text(first), second, as_json, fixed)?,
            Function::JsonExtract { fixed } => json::extract(&to_text(first), json::rooted(second)?, false, fixed)?,
            Function::JsonArrayLength => {
                json::array_length(&to_text(first), if has_second { second } else { Value::Text("$".into()) })?
            }
            Function::JsonKeys => json::keys(&to_text(first))?,
            Function::Upper => owned(to_text(first).to_uppercase()),
            Function::Lower => owned(to_text(first).to_lowercase()),
            Function::Length => Value::Integer(text::length(first) as i64),
            Function::Substring => owned(text::substring(&to_text(first), to_integer(second), third.map(to_integer))),
            Function::Instr => Value::Integer(text::instr(first, second) as i64),
            Function::UuidBlob => Value::Blob(text::uuid_blob(&to_text(first)).ok_or(EvalError::NotAUuid)?.into()),
            Function::Unixepoch | Function::Datetime => {
                let modifiers = has_second.then_some(second).into_iter().chain(third).map(to_text);
                let moment = time::Moment::read(&first, modifiers);
                moment.map_or(Value::Null, |at| if self == Function::Datetime { at.text() } else { at.epoch() })
            }
            Function::StX | Function::StY | Function::StAsText | Function::StAsGeoJson => geometry::apply(self, first)?,
            Function::And
            | Function::Or
            | Function::InList
            | Function::Case
            | Function::CaseOf
            | Function::Coalesce => {
                unreachable!("{self:?} chooses its arguments")
            }
        })
    }
}

fn type_name(value: &Value<'_>) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Integer(_) => "integer",
        Value::Real(_) => "real",
        Value::Text(_) => "text",
        Value::Blob(_) => "blob",
    }
}
