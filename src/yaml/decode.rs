//! Turns a saved file into text.
//!
//! Invariant: no byte is guessed at or dropped. A name read wrongly would match the wrong rows.

use std::io::{self, Read};

use super::{Error, MAX_BYTES};

/// The size of the largest file in the widest encoding.
const MAX_ENCODED_BYTES: usize = 4 * MAX_BYTES;

/// Stops one byte past what [`decode`] takes, since a path may name something endless.
pub fn read(file: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(MAX_ENCODED_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Reads UTF-8, UTF-16 or UTF-32, with or without a byte order mark. Every line then ends in `\n`.
pub fn decode(bytes: &[u8]) -> Result<String, Error> {
    if bytes.len() > MAX_ENCODED_BYTES {
        return Err(too_large());
    }
    // YAML's own rule: without a mark, the first character is ASCII, so its zero bytes tell.
    let decoded = match bytes {
        [0, 0, 0xfe, 0xff, ..] | [0, 0, 0, _, ..] => utf32(bytes, u32::from_be_bytes),
        [0xff, 0xfe, 0, 0, ..] | [_, 0, 0, 0, ..] => utf32(bytes, u32::from_le_bytes),
        [0xfe, 0xff, ..] | [0, _, ..] => utf16(bytes, u16::from_be_bytes),
        [0xff, 0xfe, ..] | [_, 0, ..] => utf16(bytes, u16::from_le_bytes),
        _ => utf8(bytes),
    };
    let tidy = |text: String| text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    decoded.map(tidy).map_err(|(valid, encoding)| {
        let valid = tidy(valid);
        Error::at(&valid, valid.len(), format!("this is not valid {encoding} text; save the file as UTF-8"))
    })
}

pub(super) fn too_large() -> Error {
    Error::at("", 0, format!("the file is larger than the limit of {} MiB", MAX_BYTES >> 20))
}

/// On failure, the text up to the fault and the encoding's name.
type Decoded = Result<String, (String, &'static str)>;

fn utf8(bytes: &[u8]) -> Decoded {
    let valid = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid()).to_owned();
    if valid.len() == bytes.len() { Ok(valid) } else { Err((valid, "UTF-8")) }
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Decoded {
    let (units, rest) = bytes.as_chunks();
    collect(char::decode_utf16(units.iter().copied().map(unit)).map(Result::ok), rest, "UTF-16")
}

fn utf32(bytes: &[u8], unit: fn([u8; 4]) -> u32) -> Decoded {
    let (units, rest) = bytes.as_chunks();
    collect(units.iter().copied().map(unit).map(char::from_u32), rest, "UTF-32")
}

fn collect(characters: impl Iterator<Item = Option<char>>, rest: &[u8], encoding: &'static str) -> Decoded {
    let mut text = String::new();
    for character in characters {
        match character {
            Some(character) => text.push(character),
            None => return Err((text, encoding)),
        }
    }
    if rest.is_empty() { Ok(text) } else { Err((text, encoding)) }
}
