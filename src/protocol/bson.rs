//! The part of BSON that JSON can express.
//!
//! Invariant: a whole number is written as an int32 whenever it fits, because SDKs refuse wider
//! types in some fields. Reading never recurses deeper than [`MAX_DEPTH`].

use ::bson::raw::{RawBsonRef, RawDocument};
use serde_json::Value;

use super::{DecodeError, MAX_DEPTH};

const DOUBLE: u8 = 0x01;
const STRING: u8 = 0x02;
pub const DOCUMENT: u8 = 0x03;
pub const ARRAY: u8 = 0x04;
const BOOL: u8 = 0x08;
const NULL: u8 = 0x0a;
const INT32: u8 = 0x10;
const INT64: u8 = 0x12;

/// Starts a document or array, and returns the place that [`close`] needs.
#[inline]
pub fn open(out: &mut Vec<u8>) -> usize {
    out.extend_from_slice(&[0; 4]);
    out.len() - 4
}

#[inline]
pub fn close(out: &mut Vec<u8>, start: usize) {
    out.push(0);
    let length = (out.len() - start) as u32;
    out[start..start + 4].copy_from_slice(&length.to_le_bytes());
}

#[inline]
pub fn put_key(out: &mut Vec<u8>, kind: u8, key: &str) {
    out.push(kind);
    out.extend_from_slice(key.as_bytes());
    out.push(0);
}

#[inline]
pub fn put_text(out: &mut Vec<u8>, key: &str, text: &[u8]) {
    put_key(out, STRING, key);
    out.extend_from_slice(&(text.len() as u32 + 1).to_le_bytes());
    out.extend_from_slice(text);
    out.push(0);
}

#[inline]
pub fn put_int32(out: &mut Vec<u8>, key: &str, number: i32) {
    put_key(out, INT32, key);
    out.extend_from_slice(&number.to_le_bytes());
}

pub fn put_bool(out: &mut Vec<u8>, key: &str, value: bool) {
    put_key(out, BOOL, key);
    out.push(value.into());
}

pub fn put_null(out: &mut Vec<u8>, key: &str) {
    put_key(out, NULL, key);
}

/// Appends an object or array as a document.
pub fn put_document(out: &mut Vec<u8>, value: &Value) {
    let start = open(out);
    for (key, field) in value.as_object().into_iter().flatten() {
        put_value(out, key, field);
    }
    for (index, item) in value.as_array().into_iter().flatten().enumerate() {
        put_value(out, itoa::Buffer::new().format(index), item);
    }
    close(out, start);
}

fn put_value(out: &mut Vec<u8>, key: &str, value: &Value) {
    match value {
        Value::Null => put_null(out, key),
        Value::Bool(value) => put_bool(out, key, *value),
        Value::String(text) => put_text(out, key, text.as_bytes()),
        Value::Number(number) => match number.as_i64().map(|whole| (whole, i32::try_from(whole))) {
            Some((_, Ok(small))) => put_int32(out, key, small),
            Some((whole, Err(_))) => {
                put_key(out, INT64, key);
                out.extend_from_slice(&whole.to_le_bytes());
            }
            None => {
                put_key(out, DOUBLE, key);
                out.extend_from_slice(&number.as_f64().unwrap_or_default().to_le_bytes());
            }
        },
        Value::Array(_) | Value::Object(_) => {
            put_key(out, if value.is_array() { ARRAY } else { DOCUMENT }, key);
            put_document(out, value);
        }
    }
}

/// The length that the document at the start of `bytes` declares, once its first four bytes are there.
pub fn declared_length(bytes: &[u8]) -> Option<usize> {
    bytes.first_chunk().map(|length| u32::from_le_bytes(*length) as usize)
}

pub fn to_json(bytes: &[u8]) -> Result<Value, DecodeError> {
    convert(RawBsonRef::Document(RawDocument::from_bytes(bytes)?), MAX_DEPTH)
}

fn convert(value: RawBsonRef<'_>, depth: usize) -> Result<Value, DecodeError> {
    let inner = |value| convert(value, depth.checked_sub(1).ok_or(DecodeError::TooDeep)?);
    Ok(match value {
        RawBsonRef::Document(fields) => {
            let fields = fields.iter().map(|field| {
                let (key, value) = field?;
                Ok((key.as_str().to_owned(), inner(value)?))
            });
            Value::Object(fields.collect::<Result<_, DecodeError>>()?)
        }
        RawBsonRef::Array(items) => Value::Array(items.into_iter().map(|item| inner(item?)).collect::<Result<_, _>>()?),
        RawBsonRef::String(text) => text.into(),
        RawBsonRef::Boolean(value) => value.into(),
        RawBsonRef::Int32(number) => number.into(),
        RawBsonRef::Int64(number) => number.into(),
        // JavaScript writes whole numbers beyond 32 bits as doubles.
        RawBsonRef::Double(number) if number.fract() == 0.0 && number.abs() < 2f64.powi(53) => (number as i64).into(),
        RawBsonRef::Double(number) => number.into(),
        RawBsonRef::Null | RawBsonRef::Undefined => Value::Null,
        other => return Err(DecodeError::Bson(format!("{:?} has no JSON form", other.element_type()))),
    })
}

impl From<::bson::error::Error> for DecodeError {
    fn from(error: ::bson::error::Error) -> Self {
        Self::Bson(error.to_string())
    }
}
