//! Functions of text.
//!
//! Invariant: positions and lengths count characters, never bytes or UTF-16 units.

use super::EvalError;
use super::convert::to_text;
use crate::value::Value;

/// Matching takes the text's length times the pattern's, and a client may choose both.
const LONGEST_PATTERN: usize = 1000;

pub fn length(value: Value<'_>) -> usize {
    match value {
        Value::Blob(bytes) => bytes.len(),
        other => to_text(other).chars().count(),
    }
}

pub fn substring(text: &str, start: i64, count: Option<i64>) -> String {
    let length = text.chars().count() as i64;
    let anchor = if start < 0 { length + start } else { start - 1 };
    let other = count.map_or(length, |count| anchor.saturating_add(count));
    let (from, to) = if count.is_some_and(i64::is_negative) { (other, anchor) } else { (anchor, other) };
    text.chars().take(to.clamp(0, length) as usize).skip(from.clamp(0, length) as usize).collect()
}

pub fn instr(haystack: Value<'_>, needle: Value<'_>) -> usize {
    if let (Value::Blob(haystack), Value::Blob(needle)) = (&haystack, &needle) {
        return memchr::memmem::find(haystack, needle).map_or(0, |at| at + 1);
    }
    let haystack = to_text(haystack);
    haystack.find(&*to_text(needle)).map_or(0, |at| haystack[..at].chars().count() + 1)
}

/// Case-sensitive, as in Postgres.
pub fn like(text: &str, pattern: &str, escape: Option<char>) -> Result<bool, EvalError> {
    let dangling = pattern.chars().rev().take_while(|last| Some(*last) == escape).count() % 2 == 1;
    if dangling || pattern.len() > LONGEST_PATTERN {
        return Err(EvalError::LikePattern);
    }
    let (mut text, mut pattern) = (text.chars(), pattern.chars());
    // Only the latest `%` ever needs to take more, so there is no deeper backtracking.
    let mut retry = None;
    loop {
        let matched = match pattern.next() {
            wanted @ Some(_) if wanted == escape => text.next() == pattern.next(),
            Some('%') => {
                retry = Some((text.clone(), pattern.clone()));
                true
            }
            Some('_') => text.next().is_some(),
            Some(wanted) => text.next() == Some(wanted),
            None if text.as_str().is_empty() => return Ok(true),
            None => false,
        };
        if !matched {
            let Some((rest, after_percent)) = &mut retry else { return Ok(false) };
            if rest.next().is_none() {
                return Ok(false);
            }
            (text, pattern) = (rest.clone(), after_percent.clone());
        }
    }
}

pub fn hex(bytes: &[u8]) -> String {
    let digit = |nibble: u8| char::from(b"0123456789ABCDEF"[usize::from(nibble)]);
    bytes.iter().flat_map(|byte| [digit(byte >> 4), digit(byte & 0xf)]).collect()
}

pub fn unhex(text: &str) -> Option<Vec<u8>> {
    let (pairs, []) = text.as_bytes().as_chunks() else { return None };
    let digit = |byte: u8| char::from(byte).to_digit(16);
    pairs.iter().map(|&[high, low]| Some((digit(high)? << 4 | digit(low)?) as u8)).collect()
}

/// Any spelling that Postgres takes for a UUID, in the form that Postgres prints.
pub fn canonical_uuid(text: &str) -> Option<String> {
    let bare = text.strip_prefix('{').and_then(|inner| inner.strip_suffix('}')).unwrap_or(text);
    let mut digits = bare.replace('-', "").to_ascii_lowercase();
    if digits.len() != 32 || !digits.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return None;
    }
    [20, 16, 12, 8].into_iter().for_each(|at| digits.insert(at, '-'));
    Some(digits)
}

/// Needs the hyphens, and a known version and variant unless it is the nil or the max UUID.
pub fn uuid_blob(text: &str) -> Option<Vec<u8>> {
    let canonical = canonical_uuid(text).filter(|canonical| canonical.eq_ignore_ascii_case(text))?;
    let bytes = unhex(&canonical.replace('-', ""))?;
    let ordinary = (1..=8).contains(&(bytes[6] >> 4)) && bytes[8] >> 6 == 0b10;
    (ordinary || bytes == [0; 16] || bytes == [0xff; 16]).then_some(bytes)
}
