//! JSON spells a character above U+FFFF as two `\u` escapes, which the YAML parser refuses.
//!
//! Invariant: only escapes inside double quotes are rewritten, and every character of the result
//! keeps the offset that it had in the file.

use saphyr_parser::{Event, Parser, ScalarStyle};

const PAIR_LENGTH: usize = r"\ud83c\udfc1".len();

/// The characters of `text` with their byte offsets, each pair of escapes replaced by one `\U` escape.
pub fn join_pairs(text: &str) -> Vec<(usize, char)> {
    let characters: Vec<_> = text.char_indices().collect();
    // Escapes of the same length that the parser does take, so that it can find the quotes for us.
    let harmless = text.replace(r"\ud", r"\u0").replace(r"\uD", r"\u0");
    if harmless == text {
        return characters;
    }
    let mut joined = Vec::with_capacity(characters.len());
    let mut at = 0;
    for (event, span) in Parser::new_from_str(&harmless).map_while(Result::ok) {
        if !matches!(event, Event::Scalar(_, ScalarStyle::DoubleQuoted, ..)) {
            continue;
        }
        while let Some(&(offset, character)) = characters.get(at).filter(|_| at < span.end.index()) {
            let is_escape = character == '\\' && at >= span.start.index();
            if is_escape && let Some(pair) = pair(&text[offset..]) {
                joined.extend((offset..).zip(format!(r"\U{:08X}", u32::from(pair)).chars()));
                at += PAIR_LENGTH;
            } else {
                let length = if is_escape { 2 } else { 1 };
                joined.extend(characters.iter().skip(at).take(length));
                at += length;
            }
        }
    }
    joined.extend(characters.iter().skip(at));
    joined
}

fn pair(text: &str) -> Option<char> {
    let (high, low) = text.get(..PAIR_LENGTH)?.strip_prefix(r"\u")?.split_once(r"\u")?;
    let units = [u16::from_str_radix(high, 16).ok()?, u16::from_str_radix(low, 16).ok()?];
    char::decode_utf16(units).next()?.ok().filter(|character| character.len_utf16() == 2 && high.len() == 4)
}
