//! Splits the lines of `COPY ... TO STDOUT` in text format.
//!
//! Invariant: a field comes out as exactly the text that pgoutput would send for it.

use std::ops::Range;

use crate::bytemask::{self, is};
use crate::codec::Malformed;

/// Buffers that are reused from line to line.
#[derive(Default)]
pub struct Rows {
    fields: Vec<Field>,
    unescaped: String,
}

enum Field {
    Null,
    InLine(Range<usize>),
    Unescaped(Range<usize>),
}

impl Rows {
    /// `line` has no newline. An empty line is one empty field, which is also how COPY writes a row
    /// with no columns.
    pub fn split<'a>(
        &'a mut self,
        line: &'a [u8],
    ) -> Result<impl ExactSizeIterator<Item = Option<&'a str>> + Clone + use<'a>, Malformed> {
        let text = str::from_utf8(line).map_err(|_| Malformed)?;
        if self.find_fields(text)? < text.len() { Err(Malformed) } else { Ok(self.fields_of(text)) }
    }

    /// Takes the first line off `lines`, with its newline.
    #[inline]
    pub fn take_line<'a, 'text: 'a>(
        &'a mut self,
        lines: &mut &'text str,
    ) -> Result<impl ExactSizeIterator<Item = Option<&'a str>> + use<'a>, Malformed> {
        let text = *lines;
        *lines = text.get(self.find_fields(text)? + 1..).ok_or(Malformed)?;
        Ok(self.fields_of(text))
    }

    /// Of the first line. Returns its length.
    fn find_fields(&mut self, text: &str) -> Result<usize, Malformed> {
        self.fields.clear();
        self.unescaped.clear();
        let (mut start, mut escaped) = (0, false);
        let mut marks = bytemask::positions(text.as_bytes(), |b| is(b, b'\t') | is(b, b'\\') | is(b, b'\n'));
        loop {
            let at = marks.next().unwrap_or(text.len());
            let mark = text.as_bytes().get(at).copied();
            if mark == Some(b'\\') {
                escaped = true;
                continue;
            } else if escaped {
                let field = self.unescape(&text[start..at])?;
                self.fields.push(field);
            } else {
                self.fields.push(Field::InLine(start..at));
            }
            if mark != Some(b'\t') {
                return Ok(at);
            }
            (start, escaped) = (at + 1, false);
        }
    }

    #[inline]
    fn fields_of<'a>(&'a self, text: &'a str) -> impl ExactSizeIterator<Item = Option<&'a str>> + Clone {
        self.fields.iter().map(
            #[inline(always)]
            move |field| match field {
                Field::Null => None,
                Field::InLine(span) => Some(&text[span.clone()]),
                Field::Unescaped(span) => Some(&self.unescaped[span.clone()]),
            },
        )
    }

    fn unescape(&mut self, mut rest: &str) -> Result<Field, Malformed> {
        if rest == "\\N" {
            return Ok(Field::Null);
        }
        let start = self.unescaped.len();
        while let Some(at) = memchr::memchr(b'\\', rest.as_bytes()) {
            self.unescaped.push_str(&rest[..at]);
            // COPY reads more escapes than these, but writes no others.
            self.unescaped.push(match rest.as_bytes().get(at + 1) {
                Some(b'\\') => '\\',
                Some(b'n') => '\n',
                Some(b'r') => '\r',
                Some(b't') => '\t',
                Some(b'b') => '\x08',
                Some(b'v') => '\x0b',
                Some(b'f') => '\x0c',
                _ => return Err(Malformed),
            });
            rest = &rest[at + 2..];
        }
        self.unescaped.push_str(rest);
        Ok(Field::Unescaped(start..self.unescaped.len()))
    }
}

/// Whatever splits must be the line that COPY writes for those fields.
#[cfg(any(test, fuzzing))]
pub fn fuzz(data: &[u8]) {
    let escapes = [("\\", "\\\\"), ("\n", "\\n"), ("\r", "\\r"), ("\x08", "\\b"), ("\x0b", "\\v"), ("\x0c", "\\f")];
    let escape_controls =
        |text: &str| escapes[1..].iter().fold(text.to_owned(), |text, (raw, to)| text.replace(raw, to));
    let escape = |text: &str| escape_controls(&text.replace(escapes[0].0, escapes[0].1)).replace('\t', "\\t");
    if let Ok(fields) = Rows::default().split(data) {
        let written: Vec<_> = fields.map(|field| field.map_or("\\N".into(), escape)).collect();
        assert_eq!(written.join("\t"), escape_controls(&String::from_utf8_lossy(data)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LINE: &[u8] = "1\t\\N\t\t\\\\N\ta\\tb\\nc\\\\\té\\r\\b\\f\\v\t".as_bytes();

    #[test]
    fn null_empty_and_escaped_fields_differ() {
        let mut rows = Rows::default();
        let expected = [Some("1"), None, Some(""), Some("\\N"), Some("a\tb\nc\\"), Some("é\r\x08\x0c\x0b"), Some("")];
        assert_eq!(rows.split(LINE).unwrap().collect::<Vec<_>>(), expected);
        assert!(rows.split(b"").unwrap().eq([Some("")]));
        assert!(rows.split(b"a\\").is_err());
        assert!(rows.split(b"\xe9").is_err());

        let mut lines = "1\ta\\nb\n\ncut";
        assert!(rows.take_line(&mut lines).unwrap().eq([Some("1"), Some("a\nb")]));
        assert!(rows.take_line(&mut lines).unwrap().eq([Some("")]));
        assert!(rows.take_line(&mut lines).is_err());
    }

    #[test]
    fn fields_are_written_back_as_they_were_read() {
        crate::mutations::check(&[LINE], fuzz);
    }
}
