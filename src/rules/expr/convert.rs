//! Comparison, truth, arithmetic and casts, as SQLite defines them.
//!
//! Invariant: no type affinity. A value changes type only where the query asks for it.

use std::borrow::Cow;
use std::cmp::Ordering;

use serde::Serialize;

use super::{EvalError, Function, Outcome, text};
use crate::value::{Value, write_json_real};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Type {
    Text,
    Integer,
    Real,
    Numeric,
    Blob,
    Boolean,
    Uuid,
}

/// 2^63, the first real above every integer.
const INTEGER_END: f64 = -(i64::MIN as f64);

#[inline]
pub fn borrow<'a>(value: &'a Value<'_>) -> Value<'a> {
    match value {
        Value::Null => Value::Null,
        Value::Integer(integer) => Value::Integer(*integer),
        Value::Real(real) => Value::Real(*real),
        Value::Text(text) => Value::Text(Cow::Borrowed(text)),
        Value::Blob(bytes) => Value::Blob(Cow::Borrowed(bytes)),
    }
}

/// The integer that `real` equals, if there is one.
pub fn whole(real: f64) -> Option<i64> {
    (real.fract() == 0.0 && (-INTEGER_END..INTEGER_END).contains(&real)).then_some(real as i64)
}

/// `None` is SQL's unknown.
pub fn truth(value: &Value<'_>) -> Option<bool> {
    match value {
        Value::Null => None,
        Value::Integer(integer) => Some(*integer != 0),
        Value::Real(real) => (!real.is_nan()).then_some(*real != 0.0),
        Value::Text(text) => truth(&leading_number(text)),
        Value::Blob(_) => Some(false),
    }
}

/// Numbers sort before text, and text before blobs. NULL and NaN have no order.
pub fn compare(left: &Value<'_>, right: &Value<'_>) -> Result<Option<Ordering>, EvalError> {
    // Exact, though the integer may have no real that equals it.
    let mixed = |integer: i64, real: f64| match whole(real) {
        Some(other) => Some(integer.cmp(&other)),
        None if real >= INTEGER_END => Some(Ordering::Less),
        None => (integer as f64).partial_cmp(&real),
    };
    Ok(match (left, right) {
        (Value::Null, _) | (_, Value::Null) => None,
        (Value::Text(left), Value::Text(right)) => Some(left.cmp(right)),
        (Value::Integer(left), Value::Integer(right)) => Some(left.cmp(right)),
        (Value::Real(left), Value::Real(right)) => left.partial_cmp(right),
        (Value::Integer(left), Value::Real(right)) => mixed(*left, *right),
        (Value::Real(left), Value::Integer(right)) => mixed(*right, *left).map(Ordering::reverse),
        (Value::Blob(_), Value::Blob(_)) => return Err(EvalError::BlobComparison),
        (Value::Blob(_), _) | (Value::Text(_), Value::Integer(_) | Value::Real(_)) => Some(Ordering::Greater),
        (_, Value::Blob(_) | Value::Text(_)) => Some(Ordering::Less),
    })
}

/// NULL gives the empty text; callers that pass NULL on check for it first.
pub fn to_text(value: Value<'_>) -> Cow<'_, str> {
    match value {
        Value::Null => "".into(),
        Value::Text(text) => text,
        Value::Integer(integer) => integer.to_string().into(),
        Value::Real(real) if !real.is_finite() => ryu_js::Buffer::new().format(real).to_owned().into(),
        Value::Real(real) => {
            let mut text = String::new();
            write_json_real(&mut text, real);
            text.into()
        }
        Value::Blob(bytes) => String::from_utf8_lossy(&bytes).into_owned().into(),
    }
}

pub fn to_bytes(value: Value<'_>) -> Cow<'_, [u8]> {
    match value {
        Value::Blob(bytes) => bytes,
        other => match to_text(other) {
            Cow::Borrowed(text) => text.as_bytes().into(),
            Cow::Owned(text) => text.into_bytes().into(),
        },
    }
}

pub fn to_integer(value: Value<'_>) -> i64 {
    match value {
        Value::Integer(integer) => integer,
        Value::Real(real) => real as i64,
        other => {
            let text = to_text(other);
            let text = text.trim_ascii_start();
            let digits = &text[..signed_digits(text.as_bytes())];
            digits.parse().unwrap_or_else(|_| digits.parse::<f64>().map_or(0, |huge| huge as i64))
        }
    }
}

pub fn to_real(value: Value<'_>) -> f64 {
    match to_number(value) {
        Value::Integer(integer) => integer as f64,
        Value::Real(real) => real,
        _ => 0.0,
    }
}

fn to_number(value: Value<'_>) -> Value<'_> {
    match value {
        Value::Text(_) | Value::Blob(_) => leading_number(&to_text(value)),
        number => number,
    }
}

/// The length of an optional sign and the digits after it.
fn signed_digits(bytes: &[u8]) -> usize {
    let sign = usize::from(matches!(bytes.first(), Some(b'+' | b'-')));
    sign + bytes[sign..].iter().take_while(|byte| byte.is_ascii_digit()).count()
}

/// The longest prefix that is a number, or 0. It is a real if written as one or too big for an integer.
pub fn leading_number(text: &str) -> Value<'static> {
    let text = text.trim_ascii_start();
    let bytes = text.as_bytes();
    let mut end = signed_digits(bytes);
    if bytes.get(end) == Some(&b'.') {
        end += 1 + bytes[end + 1..].iter().take_while(|byte| byte.is_ascii_digit()).count();
    }
    if matches!(bytes.get(end), Some(b'e' | b'E')) {
        let exponent = end + signed_digits(&bytes[end + 1..]);
        if bytes[exponent].is_ascii_digit() {
            end = exponent + 1;
        }
    }
    let number = &text[..end];
    number.parse().map(Value::Integer).or_else(|_| number.parse().map(Value::Real)).unwrap_or(Value::Integer(0))
}

/// Integers stay integers unless the result overflows. Neither operand is NULL.
pub fn arithmetic(operator: Function, left: Value<'_>, right: Value<'_>) -> Value<'static> {
    let (left, right) = (to_number(left), to_number(right));
    let integers = matches!((&left, &right), (Value::Integer(_), Value::Integer(_)));
    if operator == Function::Remainder {
        return match (to_integer(left), to_integer(right)) {
            (_, 0) => Value::Null,
            (left, right) if integers => Value::Integer(left.wrapping_rem(right)),
            (left, right) => Value::Real(left.wrapping_rem(right) as f64),
        };
    }
    type Operation<T, Result> = fn(T, T) -> Result;
    let (exact, rounded): (Operation<i64, Option<i64>>, Operation<f64, f64>) = match operator {
        Function::Add => (i64::checked_add, |a, b| a + b),
        Function::Subtract => (i64::checked_sub, |a, b| a - b),
        Function::Multiply => (i64::checked_mul, |a, b| a * b),
        _ => (i64::checked_div, |a, b| if b == 0.0 { f64::NAN } else { a / b }),
    };
    if let (Value::Integer(left), Value::Integer(right)) = (&left, &right)
        && let Some(result) = exact(*left, *right)
    {
        return Value::Integer(result);
    }
    let result = rounded(to_real(left), to_real(right));
    if result.is_nan() { Value::Null } else { Value::Real(result) }
}

/// `value` is not NULL.
pub fn cast(value: Value<'_>, target: Type) -> Outcome<'_> {
    let is_number = matches!(value, Value::Integer(_) | Value::Real(_));
    Ok(match target {
        Type::Text => Value::Text(to_text(value)),
        Type::Integer => Value::Integer(to_integer(value)),
        Type::Real => Value::Real(to_real(value)),
        Type::Blob => Value::Blob(to_bytes(value)),
        Type::Numeric if is_number => value,
        Type::Numeric => match to_number(value) {
            // Beyond 2^51, SQLite no longer trusts that the text meant a whole number.
            Value::Real(real) if real.abs() < 2f64.powi(51) => whole(real).map_or(Value::Real(real), Value::Integer),
            number => number,
        },
        Type::Boolean if is_number => super::logical(truth(&value)),
        Type::Boolean => match to_text(value).trim().to_ascii_lowercase().as_str() {
            "true" | "t" | "yes" | "y" | "on" | "1" => Value::Integer(1),
            "false" | "f" | "no" | "n" | "off" | "0" => Value::Integer(0),
            _ => return Err(EvalError::NotABoolean),
        },
        Type::Uuid => {
            let text = to_text(value);
            Value::Text(text::canonical_uuid(&text).map_or(text, Cow::Owned))
        }
    })
}
