//! Writes `data` lines straight from stored ops. Every synced byte passes through here, so nothing
//! is allocated per op.
//!
//! Invariant: the bytes decode to the same [`super::Data`] as serde would have written.

use super::{Encoding, OpKind, bson};
use crate::bytemask::{self, BLOCK, is, is_control, is_json_special};
use crate::ids::{OpId, RowKey};

#[derive(Clone, Copy, Debug)]
pub struct WireOp<'a> {
    pub id: OpId,
    pub kind: OpKind,
    pub checksum: u32,
    /// Present for a PUT or a REMOVE.
    pub row: Option<RowRef<'a>>,
}

impl WireOp<'_> {
    /// Empties a bucket, whatever the client holds of it.
    pub const CLEAR: Self = Self { id: OpId(0), kind: OpKind::Clear, checksum: 0, row: None };
}

#[derive(Clone, Copy, Debug)]
pub struct RowRef<'a> {
    pub key: RowKey,
    pub table: &'a str,
    pub object_id: &'a str,
    /// The JSON text of a PUT.
    pub data: Option<&'a [u8]>,
}

/// A line being appended to a buffer. It is whole only after [`DataLine::finish`].
pub struct DataLine<'a> {
    out: &'a mut Vec<u8>,
    encoding: Encoding,
    /// Where the BSON line, its body and its array of ops start.
    starts: [usize; 3],
    ops: usize,
    last: OpId,
}

impl<'a> DataLine<'a> {
    pub fn begin(out: &'a mut Vec<u8>, encoding: Encoding, bucket: &str, after: OpId) -> Self {
        let mut starts = [0; 3];
        let mut number = itoa::Buffer::new();
        let after_text = number.format(after.0).as_bytes();
        match encoding {
            Encoding::Json => {
                out.extend_from_slice(br#"{"data":{"bucket":""#);
                escape(out, bucket.as_bytes());
                out.extend_from_slice(br#"","after":""#);
                out.extend_from_slice(after_text);
                out.extend_from_slice(br#"","data":["#);
            }
            Encoding::Bson => {
                starts[0] = bson::open(out);
                bson::put_key(out, bson::DOCUMENT, "data");
                starts[1] = bson::open(out);
                bson::put_text(out, "bucket", bucket.as_bytes());
                bson::put_text(out, "after", after_text);
                bson::put_key(out, bson::ARRAY, "data");
                starts[2] = bson::open(out);
            }
        }
        Self { out, encoding, starts, ops: 0, last: after }
    }

    /// The length of the whole buffer, with whatever preceded this line.
    pub fn buffered(&self) -> usize {
        self.out.len()
    }

    pub fn ops(&self) -> usize {
        self.ops
    }

    pub fn push(&mut self, op: WireOp<'_>) {
        match self.encoding {
            Encoding::Json => self.push_json(op),
            Encoding::Bson => self.push_bson(op),
        }
        self.ops += 1;
        self.last = op.id;
    }

    fn push_json(&mut self, op: WireOp<'_>) {
        let (out, mut number) = (&mut *self.out, itoa::Buffer::new());
        if self.ops > 0 {
            out.push(b',');
        }
        out.extend_from_slice(br#"{"op_id":""#);
        out.extend_from_slice(number.format(op.id.0).as_bytes());
        out.extend_from_slice(br#"","op":""#);
        out.extend_from_slice(name(op.kind));
        out.extend_from_slice(br#"","checksum":"#);
        out.extend_from_slice(number.format(op.checksum.cast_signed()).as_bytes());
        if let Some(row) = op.row {
            out.extend_from_slice(br#","object_type":""#);
            escape(out, row.table.as_bytes());
            out.extend_from_slice(br#"","object_id":""#);
            escape(out, row.object_id.as_bytes());
            out.extend_from_slice(br#"","subkey":""#);
            out.extend_from_slice(&subkey(row.key));
            match row.data {
                Some(data) => {
                    out.extend_from_slice(br#"","data":""#);
                    escape_row(out, data);
                    out.push(b'"');
                }
                None => out.extend_from_slice(br#"","data":null"#),
            }
        }
        out.push(b'}');
    }

    fn push_bson(&mut self, op: WireOp<'_>) {
        let (out, mut number) = (&mut *self.out, itoa::Buffer::new());
        bson::put_key(out, bson::DOCUMENT, number.format(self.ops));
        let start = bson::open(out);
        bson::put_text(out, "op_id", number.format(op.id.0).as_bytes());
        bson::put_text(out, "op", name(op.kind));
        bson::put_int32(out, "checksum", op.checksum.cast_signed());
        if let Some(row) = op.row {
            bson::put_text(out, "object_type", row.table.as_bytes());
            bson::put_text(out, "object_id", row.object_id.as_bytes());
            bson::put_text(out, "subkey", &subkey(row.key));
            match row.data {
                Some(data) => bson::put_text(out, "data", data),
                None => bson::put_null(out, "data"),
            }
        }
        bson::close(out, start);
    }

    pub fn finish(self, has_more: bool) {
        let (out, mut number) = (self.out, itoa::Buffer::new());
        let last = number.format(self.last.0).as_bytes();
        match self.encoding {
            Encoding::Json => {
                out.extend_from_slice(br#"],"has_more":"#);
                out.extend_from_slice(if has_more { b"true" } else { b"false" });
                out.extend_from_slice(br#","next_after":""#);
                out.extend_from_slice(last);
                out.extend_from_slice(b"\"}}\n");
            }
            Encoding::Bson => {
                let [line, body, ops] = self.starts;
                bson::close(out, ops);
                bson::put_bool(out, "has_more", has_more);
                bson::put_text(out, "next_after", last);
                bson::close(out, body);
                bson::close(out, line);
            }
        }
    }
}

fn name(kind: OpKind) -> &'static [u8] {
    match kind {
        OpKind::Put => b"PUT",
        OpKind::Remove => b"REMOVE",
        OpKind::Move => b"MOVE",
        OpKind::Clear => b"CLEAR",
    }
}

/// In URL-safe Base64. For so few bytes, the library's loops take four times as long.
#[inline]
fn subkey(key: RowKey) -> [u8; 22] {
    const DIGITS: &[u8; 64] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_";
    let (high, low) = ((key.0 >> 68) as u64, (key.0 >> 8) as u64);
    let mut text = [0; 22];
    for at in 0..10 {
        (text[at], text[10 + at]) =
            (DIGITS[(high >> (54 - 6 * at)) as usize % 64], DIGITS[(low >> (54 - 6 * at)) as usize % 64]);
    }
    (text[20], text[21]) = (DIGITS[key.0 as usize % 256 / 4], DIGITS[key.0 as usize % 4 * 16]);
    text
}

/// Appends `text` as the inside of a JSON string.
#[inline]
fn escape(out: &mut Vec<u8>, text: &[u8]) {
    let mut done = 0;
    for at in bytemask::positions(text, is_json_special) {
        out.extend_from_slice(&text[done..at]);
        escape_byte(out, text[at]);
        done = at + 1;
    }
    out.extend_from_slice(&text[done..]);
}

/// The same for a row's JSON, which has a quote every ten bytes or so and no control character.
fn escape_row(out: &mut Vec<u8>, text: &[u8]) {
    const PIECE: usize = 32 * BLOCK;
    for piece in text.chunks(PIECE) {
        let start = out.len();
        out.resize(start + 2 * piece.len() + 3 * BLOCK, 0);
        let len = escape_quotes(&mut out[start..], piece);
        out.truncate(start + len.unwrap_or(0));
        if len.is_none() {
            escape(out, piece);
        }
    }
}

/// Every copy is of a whole block, and the next one overwrites what was too much. Returns the length, or `None`
/// if there is a control character.
fn escape_quotes(out: &mut [u8], mut text: &[u8]) -> Option<usize> {
    let (mut padded, mut len) = ([b' '; 3 * BLOCK], 0);
    let mut copy_block = |window: &[u8; 2 * BLOCK], count: usize| {
        let block = window.first_chunk()?;
        let mut quotes = bytemask::mask(block, |bytes| is(bytes, b'"') | is(bytes, b'\\'));
        out[len..][..BLOCK].copy_from_slice(block);
        while quotes != 0 {
            let at = quotes.trailing_zeros() as usize % BLOCK;
            let to = &mut out[len + at..][..=BLOCK];
            to[0] = b'\\';
            to[1..].copy_from_slice(&window[at..][..BLOCK]);
            (quotes, len) = (quotes & (quotes - 1), len + 1);
        }
        len += count;
        (bytemask::mask(block, is_control) == 0).then_some(())
    };
    // Made first, so that it has long been stored when it is read.
    let tail = if text.len() < BLOCK { text.len() } else { BLOCK + text.len() % BLOCK };
    padded[..tail].copy_from_slice(&text[text.len() - tail..]);
    while let Some(window) = text.first_chunk() {
        copy_block(window, BLOCK)?;
        text = &text[BLOCK..];
    }
    for from in (0..tail).step_by(BLOCK) {
        copy_block(padded[from..].first_chunk()?, BLOCK.min(tail - from))?;
    }
    Some(len)
}

#[inline]
fn escape_byte(out: &mut Vec<u8>, byte: u8) {
    const HEX: &[u8; 16] = b"0123456789abcdef";
    match byte {
        b'"' | b'\\' => out.extend_from_slice(&[b'\\', byte]),
        ..b' ' => out.extend_from_slice(&[b'\\', b'u', b'0', b'0', b'0' + (byte >> 4), HEX[usize::from(byte & 15)]]),
        _ => out.push(byte),
    }
}

#[cfg(test)]
mod tests {
    use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};

    use super::*;

    #[test]
    fn a_subkey_is_the_base64_of_its_key() {
        let mut random = fastrand::Rng::with_seed(1);
        for key in (0..1000).map(|_| random.u128(..)) {
            assert_eq!(subkey(RowKey(key)), BASE64_URL_SAFE_NO_PAD.encode(key.to_be_bytes()).as_bytes());
        }
    }
}
