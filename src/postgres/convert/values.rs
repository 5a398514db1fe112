//! Turns Postgres's text into the values that rules see.
//!
//! Invariant: conversion never fails. Text that does not read as its type, as when a type was
//! altered behind a backlog, is passed on as text, so no value can stall replication.

use std::borrow::Cow;

use super::literals;
use crate::ids::Lsn;
use crate::postgres::PgType;
use crate::value::{Value, ValueOptions};

/// Appends what [`convert`] gives. The common types are made in place, as moving a value costs more than making it.
#[inline]
pub fn push<'a>(row: &mut Vec<Value<'a>>, kind: &PgType, text: &'a str, options: ValueOptions) {
    match kind {
        PgType::Text | PgType::Json | PgType::Enum(_) => row.push(Value::Text(Cow::Borrowed(text))),
        PgType::Integer if let Ok(integer) = text.parse() => row.push(Value::Integer(integer)),
        PgType::Bool => row.push(Value::Integer((text == "t").into())),
        _ => row.push(convert(kind, text, options)),
    }
}

#[inline]
pub fn convert<'a>(kind: &PgType, text: &'a str, options: ValueOptions) -> Value<'a> {
    let converted = match kind {
        PgType::Text | PgType::Json | PgType::Enum(_) => None,
        PgType::Integer => text.parse().ok().map(Value::Integer),
        PgType::Real => text.parse().ok().map(Value::Real),
        PgType::Bool => Some(Value::Integer((text == "t").into())),
        PgType::Bytea => bytea(text).map(|bytes| Value::Blob(bytes.into())),
        PgType::Date => match text {
            "infinity" => Some(Value::Text("9999-12-31".into())),
            "-infinity" => Some(Value::Text("0000-01-01".into())),
            _ => None,
        },
        PgType::Time if options.timestamps_iso8601 => Some(Value::Text(iso(None, text, "", options).into())),
        PgType::Time => None,
        PgType::Timestamp => timestamp(text, false, options),
        PgType::TimestampTz => timestamp(text, true, options),
        PgType::Lsn => {
            text.parse().ok().map(|Lsn(lsn)| Value::Text(format!("{:08X}/{:08X}", lsn >> 32, lsn as u32).into()))
        }
        PgType::Array { .. } | PgType::Composite(_) | PgType::Range(_) | PgType::Multirange(_) => {
            literals::to_json(kind, text, options).map(|json| Value::Text(json.into()))
        }
    };
    converted.unwrap_or(Value::Text(Cow::Borrowed(text)))
}

fn bytea(text: &str) -> Option<Vec<u8>> {
    let (pairs, []) = text.strip_prefix("\\x")?.as_bytes().as_chunks::<2>() else { return None };
    let digit = |byte: u8| char::from(byte).to_digit(16);
    let mut bytes = Vec::with_capacity(pairs.len());
    for &[high, low] in pairs {
        bytes.push((digit(high)? << 4 | digit(low)?) as u8);
    }
    Some(bytes)
}

/// Connections are pinned to UTC, so a zone is always `+00`.
fn timestamp(text: &str, zoned: bool, options: ValueOptions) -> Option<Value<'_>> {
    let plain = match text {
        "infinity" => "9999-12-31 23:59:59",
        "-infinity" => "0000-01-01 00:00:00",
        _ if text.ends_with(" BC") => return Some(Value::Null),
        _ if zoned => text.strip_suffix("+00")?,
        _ => text,
    };
    let space = plain.bytes().position(|byte| byte == b' ')?;
    if zoned && space > "9999-12-31".len() {
        return Some(Value::Null);
    }
    Some(Value::Text(match (options.timestamps_iso8601, zoned) {
        (true, _) => iso(Some(&plain[..space]), &plain[space + 1..], if zoned { "Z" } else { "" }, options).into(),
        (false, true) => [plain, "Z"].concat().into(),
        (false, false) => plain.into(),
    }))
}

fn iso(date: Option<&str>, time: &str, zone: &str, options: ValueOptions) -> String {
    let mut out = String::with_capacity(32);
    if let Some(date) = date {
        out.push_str(date);
        out.push('T');
    }
    let (seconds, fraction) = time.split_at_checked("00:00:00".len()).unwrap_or((time, ""));
    out.push_str(seconds);
    let digits = usize::from(options.timestamp_digits.min(6));
    if digits > 0 {
        // Postgres's fraction comes with its dot, or not at all.
        let fraction = fraction.get(..=digits).unwrap_or(fraction);
        out.push_str(fraction);
        out.push_str(".000000".get(fraction.len()..=digits).unwrap_or_default());
    }
    out.push_str(zone);
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    fn converted(kind: PgType, text: &str, timestamps_iso8601: bool, timestamp_digits: u8) -> Value<'_> {
        convert(&kind, text, ValueOptions { timestamps_iso8601, timestamp_digits, custom_postgres_types: true })
    }

    #[test]
    fn fractions_are_cut_or_padded_to_the_precision() {
        for (kind, text, iso, digits, expected) in [
            (PgType::TimestampTz, "2031-03-09 08:05:03.5+00", false, 6, "2031-03-09 08:05:03.5Z"),
            (PgType::TimestampTz, "2031-03-09 08:05:03.5+00", true, 6, "2031-03-09T08:05:03.500000Z"),
            (PgType::TimestampTz, "2031-03-09 08:05:03.999999+00", true, 3, "2031-03-09T08:05:03.999Z"),
            (PgType::TimestampTz, "2031-03-09 08:05:03.9+00", true, 0, "2031-03-09T08:05:03Z"),
            (PgType::Timestamp, "2031-03-09 08:05:03", true, 3, "2031-03-09T08:05:03.000"),
            (PgType::Timestamp, "infinity", true, 0, "9999-12-31T23:59:59"),
            (PgType::Time, "08:05:03.12", true, 3, "08:05:03.120"),
        ] {
            assert_eq!(converted(kind, text, iso, digits), Value::Text(expected.into()));
        }
    }

    #[test]
    fn text_that_does_not_fit_its_type_is_passed_on() {
        for kind in [PgType::Integer, PgType::Real, PgType::Bytea, PgType::TimestampTz, PgType::Lsn] {
            assert_eq!(converted(kind, "héllo", true, 6), Value::Text("héllo".into()));
        }
        assert_eq!(converted(PgType::Bytea, "\\x00ff", true, 6), Value::Blob(vec![0, 255].into()));
    }
}
