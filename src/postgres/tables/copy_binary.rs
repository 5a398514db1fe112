//! Reads the rows of `COPY ... TO STDOUT (FORMAT binary)`, which Postgres writes in three quarters of the time of text.
//!
//! Invariant: a field comes out as exactly the text that pgoutput would send for it. So this knows only
//! types that are simple to print, and a table with any other is copied as text.

use std::ops::Range;

use uuid::Uuid;

use crate::codec::{Malformed, Reader};
use crate::postgres::{Column, PgType};

/// The signature, no flags and no extension.
const HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";
const TRAILER: &[u8] = b"\xff\xff";
const MICROS_PER_DAY: i64 = 86_400_000_000;

/// How a column's values are sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wire {
    Text,
    Jsonb,
    Bool,
    Integer,
    Uuid,
    Date,
    Timestamp { zoned: bool },
}

impl Wire {
    pub fn of(column: &Column) -> Option<Self> {
        Some(match column.type_oid {
            16 => Self::Bool,
            20 | 21 | 23 => Self::Integer,
            // text, json, char(n) and varchar
            25 | 114 | 1042 | 1043 => Self::Text,
            1082 => Self::Date,
            1114 => Self::Timestamp { zoned: false },
            1184 => Self::Timestamp { zoned: true },
            2950 => Self::Uuid,
            3802 => Self::Jsonb,
            _ if matches!(column.kind, PgType::Enum(_)) => Self::Text,
            _ => return None,
        })
    }

    #[inline]
    fn print(self, value: &[u8], out: &mut Vec<u8>) -> Result<(), Malformed> {
        match (self, value) {
            (Self::Text, text) | (Self::Jsonb, [1, text @ ..]) => out.extend_from_slice(text),
            (Self::Bool, &[byte]) => out.push(if byte == 0 { b'f' } else { b't' }),
            (Self::Integer, _) => out.extend_from_slice(itoa::Buffer::new().format(integer(value)?).as_bytes()),
            (Self::Uuid, _) => {
                let uuid = Uuid::from_slice(value).map_err(|_| Malformed)?;
                out.extend_from_slice(uuid.hyphenated().encode_lower(&mut [0; 36]).as_bytes());
            }
            (Self::Date, [_, _, _, _]) => match integer(value)? {
                days if days == i64::from(i32::MAX) => out.extend_from_slice(b"infinity"),
                days if days == i64::from(i32::MIN) => out.extend_from_slice(b"-infinity"),
                days => print_day(days, out, |_| {}),
            },
            (Self::Timestamp { zoned }, [_, _, _, _, _, _, _, _]) => match integer(value)? {
                i64::MAX => out.extend_from_slice(b"infinity"),
                i64::MIN => out.extend_from_slice(b"-infinity"),
                micros => print_day(micros.div_euclid(MICROS_PER_DAY), out, |out| {
                    print_time(micros.rem_euclid(MICROS_PER_DAY) as u64, zoned, out);
                }),
            },
            _ => return Err(Malformed),
        }
        Ok(())
    }
}

#[inline]
fn integer(value: &[u8]) -> Result<i64, Malformed> {
    match *value {
        [a, b] => Ok(i16::from_be_bytes([a, b]).into()),
        [a, b, c, d] => Ok(i32::from_be_bytes([a, b, c, d]).into()),
        _ => value.try_into().map(i64::from_be_bytes).map_err(|_| Malformed),
    }
}

/// `days` count from 2000-01-01. Postgres's years reach far beyond those of any date library.
fn print_day(days: i64, out: &mut Vec<u8>, time: impl FnOnce(&mut Vec<u8>)) {
    // Counted from March 1, a leap day is the last of its year, and the calendar repeats every 400 years.
    let (cycles, day) = ((days - 60).div_euclid(146_097), (days - 60).rem_euclid(146_097) as u64);
    let years = (day - day / 1460 + day / 36_524 - day / 146_096) / 365;
    let day = day - (years * 365 + years / 4 - years / 100);
    let months = (day * 5 + 2) / 153;
    let (day, month) = (day - (months * 153 + 2) / 5 + 1, (months + 2) % 12 + 1);
    let year = 2000 + cycles * 400 + years as i64 + i64::from(month <= 2);

    let shown = if year > 0 { year } else { 1 - year } as u64;
    if shown > 9999 {
        out.extend_from_slice(itoa::Buffer::new().format(shown / 10_000).as_bytes());
    }
    let ([a, b], [c, d], [e, f], [g, h]) = (digits(shown / 100), digits(shown), digits(month), digits(day));
    out.extend_from_slice(&[a, b, c, d, b'-', e, f, b'-', g, h]);
    time(out);
    if year <= 0 {
        out.extend_from_slice(b" BC");
    }
}

/// Connections are pinned to UTC.
fn print_time(micros: u64, zoned: bool, out: &mut Vec<u8>) {
    let (seconds, fraction) = (micros / 1_000_000, micros % 1_000_000);
    let ([a, b], [c, d], [e, f]) = (digits(seconds / 3600), digits(seconds / 60 % 60), digits(seconds % 60));
    out.extend_from_slice(&[b' ', a, b, b':', c, d, b':', e, f]);
    if fraction > 0 {
        let ([a, b], [c, d], [e, f]) = (digits(fraction / 10_000), digits(fraction / 100), digits(fraction));
        out.extend_from_slice(&[b'.', a, b, c, d, e, f]);
        while out.pop_if(|digit| *digit == b'0').is_some() {}
    }
    if zoned {
        out.extend_from_slice(b"+00");
    }
}

/// The last two.
fn digits(number: u64) -> [u8; 2] {
    [b'0' + (number / 10 % 10) as u8, b'0' + (number % 10) as u8]
}

/// The rows of one whole COPY.
pub struct Rows<'a> {
    wires: &'a [Wire],
    unread: Reader<'a>,
    /// The fields of the latest row, and where each is. A null is `None`.
    printed: Vec<u8>,
    spans: Vec<Option<Range<usize>>>,
}

impl<'a> Rows<'a> {
    pub fn new(wires: &'a [Wire], copy: &'a [u8]) -> Result<Self, Malformed> {
        let rows = copy.strip_prefix(HEADER).and_then(|rest| rest.strip_suffix(TRAILER)).ok_or(Malformed)?;
        Ok(Self { wires, unread: Reader(rows), printed: Vec::new(), spans: Vec::new() })
    }

    #[inline]
    pub fn next<'b, T: From<Option<&'b str>>>(&'b mut self) -> Result<Option<Vec<T>>, Malformed> {
        let mut unread = self.unread;
        if unread.is_empty() {
            return Ok(None);
        } else if usize::from(u16::from_be_bytes(unread.array()?)) != self.wires.len() {
            return Err(Malformed);
        }
        self.printed.clear();
        self.spans.clear();
        for wire in self.wires {
            let start = self.printed.len();
            match u32::from_be_bytes(unread.array()?) {
                u32::MAX => self.spans.push(None),
                length => {
                    wire.print(unread.take(length as usize)?, &mut self.printed)?;
                    self.spans.push(Some(start..self.printed.len()));
                }
            }
        }
        self.unread = unread;
        let printed = simdutf8::basic::from_utf8(&self.printed).map_err(|_| Malformed)?;
        let mut fields = Vec::with_capacity(self.spans.len());
        for span in &self.spans {
            match span {
                Some(span) => fields.push(Some(printed.get(span.clone()).ok_or(Malformed)?).into()),
                None => fields.push(None.into()),
            }
        }
        Ok(Some(fields))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WIRES: [Wire; 7] =
        [Wire::Text, Wire::Jsonb, Wire::Bool, Wire::Integer, Wire::Uuid, Wire::Date, Wire::Timestamp { zoned: true }];

    fn copy(fields: [Option<&[u8]>; 7]) -> Vec<u8> {
        let field = |field: Option<&[u8]>| match field {
            Some(bytes) => [&(bytes.len() as u32).to_be_bytes(), bytes].concat(),
            None => vec![0xff; 4],
        };
        [HEADER, &[0, 7], &fields.map(field).concat(), TRAILER].concat()
    }

    fn read(copy: &[u8]) -> Result<Vec<Option<String>>, Malformed> {
        let (mut rows, mut all) = (Rows::new(&WIRES, copy)?, Vec::new());
        while let Some(fields) = rows.next::<Option<&str>>()? {
            all.extend(fields.into_iter().map(|field| field.map(String::from)));
        }
        Ok(all)
    }

    #[test]
    fn fields_come_out_as_text_and_no_damage_panics() {
        let whole = copy([
            None,
            Some(b"\x01{}"),
            Some(&[1]),
            Some(&[255; 2]),
            Some(&[171; 16]),
            Some(&[0; 4]),
            Some(&[255; 8]),
        ]);
        let printed =
            ["{}", "t", "-1", "abababab-abab-abab-abab-abababababab", "2000-01-01", "1999-12-31 23:59:59.999999+00"];
        assert_eq!(
            read(&whole).unwrap(),
            Vec::from_iter([None].into_iter().chain(printed.map(|text| Some(text.into()))))
        );
        assert!((0..whole.len()).all(|cut| read(&whole[..cut]).is_err()));
        crate::mutations::check(&[&whole], |bytes| drop(read(bytes)));
    }

    #[test]
    fn a_character_may_not_span_two_fields() {
        assert_eq!(read(&copy([Some(b"\xc3"), Some(b"\x01\xa9"), None, None, None, None, None])), Err(Malformed));
    }
}
