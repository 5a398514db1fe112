//! `datetime` and `unixepoch`, as SQLite defines them.
//!
//! Invariant: nothing reads the clock or the machine's time zone, so `'now'` and `'localtime'` give NULL.

use std::borrow::Cow;

use jiff::SignedDuration;
use jiff::civil::{Date, DateTime, Time, datetime};

use crate::value::Value;

const EPOCH: DateTime = datetime(1970, 1, 1, 0, 0, 0, 0);
const EPOCH_JULIAN_MS: i64 = 210_866_760_000_000;
const DAY_MS: f64 = 86_400_000.0;

pub struct Moment {
    /// In UTC, to the millisecond.
    at: DateTime,
    subsec: bool,
}

impl Moment {
    pub fn read<'a>(value: &Value<'_>, modifiers: impl Iterator<Item = Cow<'a, str>>) -> Option<Moment> {
        let mut modifiers = modifiers.map(|modifier| modifier.to_ascii_lowercase()).peekable();
        let is_epoch = modifiers.next_if_eq("unixepoch").is_some();
        let number = match value {
            Value::Integer(integer) => Some(*integer as f64),
            Value::Real(real) => Some(*real),
            Value::Text(text) => text.trim().parse().ok(),
            _ => None,
        };
        let at = match (number, value) {
            (Some(seconds), _) if is_epoch => shift(EPOCH, seconds * 1000.0)?,
            (Some(day), _) if day >= 0.0 => shift(EPOCH, (day * DAY_MS).round() - EPOCH_JULIAN_MS as f64)?,
            (None, Value::Text(text)) => parse(text.trim_end())?,
            _ => return None,
        };
        modifiers.try_fold(Moment { at, subsec: false }, |moment, modifier| match modifier.as_str() {
            "subsec" | "subsecond" => Some(Moment { subsec: true, ..moment }),
            other => Some(Moment { at: modify(moment.at, other)?, ..moment }),
        })
    }

    pub fn epoch(&self) -> Value<'static> {
        let milliseconds = self.at.duration_since(EPOCH).as_millis() as i64;
        if self.subsec {
            Value::Real(milliseconds as f64 / 1000.0)
        } else {
            Value::Integer(milliseconds.div_euclid(1000))
        }
    }

    pub fn text(&self) -> Value<'static> {
        let (at, sign) = (self.at, if self.at.year() < 0 { "-" } else { "" });
        let fraction = if self.subsec { format!(".{:03}", at.millisecond()) } else { String::new() };
        Value::Text(format!("{sign}{:04}{}{fraction}", at.year().abs(), at.strftime("-%m-%d %H:%M:%S")).into())
    }
}

fn shift(from: DateTime, milliseconds: f64) -> Option<DateTime> {
    let milliseconds = milliseconds.is_finite().then_some(milliseconds.round() as i64)?;
    from.checked_add(SignedDuration::from_millis(milliseconds)).ok()
}

/// A day past the month's end runs on into the next month.
fn day_of(year: i16, month: i8, day: i8) -> Option<DateTime> {
    shift(Date::new(year, month, 1).ok()?.to_datetime(Time::midnight()), f64::from(day - 1) * DAY_MS)
}

/// `YYYY-MM-DD[(T| )HH:MM[:SS[.fff]][Z|±HH[:MM]]]`.
fn parse(mut text: &str) -> Option<DateTime> {
    let rest = &mut text;
    let (year, month, day) = (field(rest, "", 4, 9999)?, field(rest, "-", 2, 12)?, field(rest, "-", 2, 31)?);
    let date = day_of(year, month as i8, (day > 0).then_some(day as i8)?)?;
    if rest.is_empty() {
        return Some(date);
    }
    *rest = rest.trim_start_matches([' ', 'T']);
    let mut minutes = field(rest, "", 2, 24)? * 60 + field(rest, ":", 2, 59)?;
    let mut milliseconds = 0.0;
    if let Some(seconds) = field(rest, ":", 2, 59) {
        milliseconds = f64::from(seconds) * 1000.0;
        if let Some(digits) = rest.strip_prefix('.') {
            let (fraction, after) = rest.split_at(1 + digits.bytes().take_while(u8::is_ascii_digit).count());
            // Cut off where SQLite rounds, to agree with `timestamp_max_precision`.
            milliseconds += format!("{:0<3.3}", &fraction[1..]).parse::<f64>().ok()?;
            *rest = after;
        }
    }
    *rest = rest.trim_start();
    for (sign, direction) in [("+", -1), ("-", 1)] {
        if let Some(hours) = field(rest, sign, 2, 23) {
            minutes +=
                direction * (hours * 60 + field(rest, ":", 2, 59).or_else(|| field(rest, "", 2, 59)).unwrap_or(0));
            break;
        }
    }
    matches!(*rest, "" | "Z" | "z").then(|| shift(date, f64::from(minutes) * 60_000.0 + milliseconds))?
}

/// Takes `prefix` and a number of exactly `width` digits, or nothing.
fn field(rest: &mut &str, prefix: &str, width: usize, max: i16) -> Option<i16> {
    let (digits, after) = rest.strip_prefix(prefix)?.split_at_checked(width)?;
    let number = digits.parse().ok().filter(|number| *number <= max && digits.bytes().all(|b| b.is_ascii_digit()))?;
    *rest = after;
    Some(number)
}

/// `start of day`, `month` or `year`, or an amount such as `-3 hours`.
fn modify(at: DateTime, modifier: &str) -> Option<DateTime> {
    match modifier {
        "start of day" => return Some(at.start_of_day()),
        "start of month" => return Some(at.first_of_month().start_of_day()),
        "start of year" => return Some(at.first_of_year().start_of_day()),
        _ => {}
    }
    let (amount, unit) = modifier.split_once(' ')?;
    let (amount, unit) = (amount.parse::<f64>().ok()?, unit.trim_start());
    let (months, days) = match unit.strip_suffix('s').unwrap_or(unit) {
        "second" => return shift(at, amount * 1000.0),
        "minute" => return shift(at, amount * 60_000.0),
        "hour" => return shift(at, amount * 3_600_000.0),
        "day" => return shift(at, amount * DAY_MS),
        "month" => (amount.trunc(), amount.fract() * 30.0),
        "year" => (amount.trunc() * 12.0, amount.fract() * 365.0),
        _ => return None,
    };
    let month = (f64::from(at.year()) * 12.0 + f64::from(at.month() - 1) + months) as i64;
    let date = day_of(month.div_euclid(12).try_into().ok()?, month.rem_euclid(12) as i8 + 1, at.day())?;
    shift(date.date().to_datetime(at.time()), days * DAY_MS)
}
