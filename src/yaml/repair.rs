//! Rewrites two forms that other YAML readers take and our parser refuses: a character above U+FFFF
//! as JSON's two `\u` escapes, and a closing bracket that lines up with its key.
//!
//! Invariant: no scalar's value changes, and every character keeps the offset that it had in the file.

use std::collections::HashSet;

use saphyr_parser::{Event, Parser, ScalarStyle, Span};

const PAIR_LENGTH: usize = r"\ud83c\udfc1".len();

/// Each with its byte offset in the file.
type Characters = Vec<(usize, char)>;

pub fn repair(text: &str) -> Characters {
    join_pairs(indent_closers(text))
}

/// Gives `each` the events up to the first error. Spans count `characters`.
fn survey(characters: &Characters, mut each: impl FnMut(Event<'_>, Span)) {
    let text: String = characters.iter().map(|(_, character)| character).collect();
    // Escapes of the same length that the parser does take.
    let harmless = text.replace(r"\ud", r"\u0").replace(r"\uD", r"\u0");
    Parser::new_from_str(&harmless).map_while(Result::ok).for_each(|(event, span)| each(event, span));
}

/// Puts a space before each `]` and `}` that starts a line and ends a collection.
fn indent_closers(text: &str) -> Characters {
    let indented = |is_wanted: &dyn Fn(usize) -> bool| {
        let mut characters = Characters::with_capacity(text.len());
        let mut indenting = true;
        for (offset, character) in text.char_indices() {
            if indenting && matches!(character, ']' | '}') && is_wanted(offset) {
                characters.push((offset, ' '));
            }
            indenting = character == '\n' || indenting && character == ' ';
            characters.push((offset, character));
        }
        characters
    };
    // Only the parser can tell which of them are inside a scalar.
    let (all, mut closers) = (indented(&|_| true), HashSet::new());
    if all.len() == text.chars().count() {
        return all;
    }
    survey(&all, |event, span| {
        if matches!(event, Event::SequenceEnd | Event::MappingEnd) {
            closers.extend(all.get(span.start.index()).map(|(offset, _)| *offset));
        }
    });
    indented(&|offset| closers.contains(&offset))
}

/// Replaces each pair of escapes inside double quotes by one `\U` escape.
fn join_pairs(characters: Characters) -> Characters {
    if !(0..characters.len()).any(|at| pair(&characters[at..]).is_some()) {
        return characters;
    }
    let mut joined = Vec::with_capacity(characters.len());
    let mut at = 0;
    survey(&characters, |event, span| {
        if !matches!(event, Event::Scalar(_, ScalarStyle::DoubleQuoted, ..)) {
            return;
        }
        while let Some(&(offset, character)) = characters.get(at).filter(|_| at < span.end.index()) {
            let is_escape = character == '\\' && at >= span.start.index();
            if is_escape && let Some(pair) = pair(&characters[at..]) {
                joined.extend((offset..).zip(format!(r"\U{:08X}", u32::from(pair)).chars()));
                at += PAIR_LENGTH;
            } else {
                let length = if is_escape { 2 } else { 1 };
                joined.extend(characters.iter().skip(at).take(length));
                at += length;
            }
        }
    });
    joined.extend(characters.iter().skip(at));
    joined
}

fn pair(characters: &[(usize, char)]) -> Option<char> {
    let written = characters.get(..PAIR_LENGTH).filter(|written| written[0].1 == '\\')?;
    let text: String = written.iter().map(|(_, character)| character).collect();
    let (high, low) = text.strip_prefix(r"\u")?.split_once(r"\u")?;
    let units = [u16::from_str_radix(high, 16).ok()?, u16::from_str_radix(low, 16).ok()?];
    char::decode_utf16(units).next()?.ok().filter(|character| character.len_utf16() == 2 && high.len() == 4)
}
