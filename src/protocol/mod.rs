//! The sync wire protocol: requests, lines, their two encodings, and RSocket frames.
//!
//! Invariant: no I/O, and no panic on any input. The server and the client share these types, so
//! neither can drift from the other.

mod bson;
mod data;
mod error;
mod line;
mod request;
pub mod rsocket;
mod split;

pub use data::{DataLine, RowRef, WireOp};
pub use error::{ApiError, ErrorBody, credential};
pub use line::*;
pub use request::*;
pub use split::{LineDecoder, bson_lines};

/// How deeply a request or a BSON line may nest objects and arrays.
pub const MAX_DEPTH: usize = 64;

/// How lines are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Encoding {
    /// One JSON object per line.
    Json,
    /// BSON documents back to back.
    Bson,
}

impl Encoding {
    /// SDKs compare this exactly, so it never carries a charset.
    pub const fn content_type(self) -> &'static str {
        match self {
            Self::Json => "application/x-ndjson",
            Self::Bson => "application/vnd.powersync.bson-stream",
        }
    }

    /// The encoding of a response. Whatever is not BSON is read as NDJSON.
    pub fn from_content_type(content_type: &str) -> Self {
        let name = content_type.split(';').next().unwrap_or_default().trim();
        if name.eq_ignore_ascii_case(Self::Bson.content_type()) { Self::Bson } else { Self::Json }
    }

    /// BSON only for an `Accept` header that names it and prefers it to NDJSON.
    pub fn negotiate(accept: &str) -> Self {
        let [bson, json] = [Self::Bson, Self::Json].map(|encoding| preference(accept, encoding.content_type()));
        match (bson, json) {
            (Some(bson), Some(json)) if bson > json => Self::Bson,
            (Some(_), None) => Self::Bson,
            _ => Self::Json,
        }
    }
}

/// How much an `Accept` or `Accept-Encoding` header wants `name`: its weight in thousandths, then how
/// early it stands. `None` if it is missing or has weight 0.
pub fn preference(header: &str, name: &str) -> Option<(u16, std::cmp::Reverse<usize>)> {
    header.split(',').enumerate().find_map(|(place, item)| {
        let mut parts = item.split(';').map(str::trim);
        parts.next().filter(|found| found.eq_ignore_ascii_case(name))?;
        let weight = parts.find_map(|part| part.strip_prefix("q=")?.parse::<f32>().ok()).unwrap_or(1.0);
        (weight > 0.0).then_some(((weight * 1000.0) as u16, std::cmp::Reverse(place)))
    })
}

/// Bytes that are not what the protocol says.
#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error("invalid JSON: {0}")]
    Json(#[from] serde_json::Error),
    #[error("invalid BSON: {0}")]
    Bson(String),
    #[error("objects and arrays are nested more than {MAX_DEPTH} deep")]
    TooDeep,
    #[error("a line is longer than {0} bytes")]
    TooLong(usize),
    #[error("{0}")]
    Shape(String),
}

/// Feeds arbitrary bytes to every decoder in this module.
#[cfg(any(test, fuzzing))]
pub fn fuzz(data: &[u8]) {
    for encoding in [Encoding::Json, Encoding::Bson] {
        let _ = decode_object::<StreamRequest>(encoding, data);
        let mut decoder = LineDecoder::new(encoding);
        decoder.push(data);
        while let Ok(Some(_)) = decoder.next_line() {}
    }
    rsocket::fuzz(data);
}

#[cfg(test)]
mod tests;
