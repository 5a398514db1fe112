//! The five kinds of value that rules see, and the options that shape them.

use std::borrow::Cow;

use crate::bytemask;

/// A value in SQLite's type system. Text borrows from the source row where it can.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Value<'a> {
    #[default]
    Null,
    Integer(i64),
    Real(f64),
    Text(Cow<'a, str>),
    Blob(Cow<'a, [u8]>),
}

impl Value<'_> {
    pub fn into_owned(self) -> Value<'static> {
        match self {
            Value::Null => Value::Null,
            Value::Integer(integer) => Value::Integer(integer),
            Value::Real(real) => Value::Real(real),
            Value::Text(text) => Value::Text(text.into_owned().into()),
            Value::Blob(bytes) => Value::Blob(bytes.into_owned().into()),
        }
    }
}

/// The sync config's options that decide how Postgres values are converted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ValueOptions {
    pub timestamps_iso8601: bool,
    /// Digits of a second's fraction when `timestamps_iso8601` is on: 0, 3 or 6.
    pub timestamp_digits: u8,
    pub custom_postgres_types: bool,
}

/// Appends `text` as a JSON string, escaping only what JSON requires.
pub fn write_json_string(out: &mut String, text: &str) {
    out.push('"');
    let mut done = 0;
    for at in bytemask::positions(text.as_bytes(), bytemask::is_json_special) {
        out.push_str(&text[done..at]);
        match text.as_bytes()[at] {
            b'"' => out.push_str("\\\""),
            b'\\' => out.push_str("\\\\"),
            b'\n' => out.push_str("\\n"),
            b'\r' => out.push_str("\\r"),
            b'\t' => out.push_str("\\t"),
            0x08 => out.push_str("\\b"),
            0x0c => out.push_str("\\f"),
            control => {
                out.push_str(if control < 0x10 { "\\u000" } else { "\\u001" });
                out.push(char::from(b"0123456789abcdef"[usize::from(control & 0xf)]));
            }
        }
        done = at + 1;
    }
    out.push_str(&text[done..]);
    out.push('"');
}

/// Appends a real as JavaScript prints it, with `.0` where that would read as an integer.
/// JSON has no NaN or infinity, so those become the strings that Postgres prints for them.
pub fn write_json_real(out: &mut String, real: f64) {
    let mut buffer = ryu_js::Buffer::new();
    let text = buffer.format(real);
    if !real.is_finite() {
        return write_json_string(out, text);
    }
    out.push_str(text);
    if !text.contains(['.', 'e']) {
        out.push_str(".0");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn strings_are_escaped_as_serde_json_does() {
        let mut random = fastrand::Rng::with_seed(1);
        let alphabet: Vec<char> = "aaaaaaaa !#[]\"\\\n\r\t\u{8}\u{c}\u{0}\u{1f}\u{7f}é🏁".chars().collect();
        for _ in 0..2000 {
            let text: String = (0..random.usize(..40)).map(|_| alphabet[random.usize(..alphabet.len())]).collect();
            let mut out = String::new();
            write_json_string(&mut out, &text);
            assert_eq!(out, serde_json::to_string(&text).unwrap());
        }
    }

    #[test]
    fn reals_are_always_valid_json() {
        for (real, expected) in [
            (3.0, "3.0"),
            (-0.0, "0.0"),
            (1e21, "1e+21"),
            (1e-7, "1e-7"),
            (f64::NAN, "\"NaN\""),
            (f64::NEG_INFINITY, "\"-Infinity\""),
        ] {
            let mut out = String::new();
            write_json_real(&mut out, real);
            assert_eq!(out, expected);
        }
    }
}
