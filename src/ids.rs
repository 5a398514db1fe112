//! Numbers with different meanings, each with its own type.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// A place in the WAL. Postgres assigns it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Lsn(pub u64);

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:X}/{:X}", self.0 >> 32, self.0 as u32)
    }
}

impl FromStr for Lsn {
    type Err = BadId;

    fn from_str(text: &str) -> Result<Self, BadId> {
        let half = |half| u32::from_str_radix(half, 16).ok().map(u64::from);
        text.split_once('/')
            .and_then(|(high, low)| Some(Lsn(half(high)? << 32 | half(low)?)))
            .ok_or_else(|| BadId::new("an LSN", text))
    }
}

/// A moment on the clock that all versions of a deployment share.
///
/// It equals the LSN until the source is rewound (a restore, a lossy failover). From then on it is
/// the LSN plus an offset, so that it never runs backwards. Checkpoints, activations and write
/// checkpoints are positions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Position(pub u64);

impl Position {
    /// Room for this many ops in each byte of WAL.
    pub const OPS_PER_BYTE: u64 = 1024;

    /// The `last_op_id` of a checkpoint at this position.
    pub fn last_op(self) -> OpId {
        OpId(self.0.saturating_mul(Self::OPS_PER_BYTE))
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Lsn(self.0).fmt(f)
    }
}

/// A place in a history's ops. A transaction's ops count up from the place of its commit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct OpId(pub u64);

impl OpId {
    /// Whether it is the `last_op_id` of some position. A client that stands there has finished the bucket.
    pub fn is_checkpoint(self) -> bool {
        self.0.is_multiple_of(Position::OPS_PER_BYTE)
    }
}

impl fmt::Display for OpId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The random name of one agent's log: 48 bits, written as 12 hex digits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct HistoryId(pub u64);

impl HistoryId {
    pub fn random() -> Self {
        Self(u64::from_le_bytes(random_bytes()) >> 16)
    }
}

impl fmt::Display for HistoryId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:012x}", self.0)
    }
}

impl FromStr for HistoryId {
    type Err = BadId;

    fn from_str(text: &str) -> Result<Self, BadId> {
        Some(text)
            .filter(|text| text.len() == 12 && text.bytes().all(|b| b.is_ascii_hexdigit()))
            .and_then(|text| u64::from_str_radix(text, 16).ok())
            .map(Self)
            .ok_or_else(|| BadId::new("a history id", text))
    }
}

/// A hash of the source's system id and database. Positions compare only under the same tag.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SourceTag(pub u32);

impl fmt::Display for SourceTag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:08x}", self.0)
    }
}

/// Names one source row within a history: its table, and a keyed hash of its replica identity.
/// Clients see it as the op's subkey.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RowKey(pub u128);

impl RowKey {
    /// Without the table's number, which each history gives out in its own order.
    pub fn hash_only(self) -> Self {
        Self(self.0 & (u128::MAX >> 32))
    }
}

/// A hash of a user and one of their clients. It travels in a write checkpoint's marker, and wakes
/// that client's sessions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ClientHash(pub u64);

/// A hash of a column's name and its table's, so that it also fits a table that was made anew.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ColumnId(pub u64);

#[derive(Debug, thiserror::Error)]
#[error("{text:?} is not {kind}")]
pub struct BadId {
    kind: &'static str,
    text: String,
}

impl BadId {
    fn new(kind: &'static str, text: &str) -> Self {
        Self { kind, text: text.to_owned() }
    }
}

/// Bytes from the system's secure generator.
pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the system's random generator failed");
    bytes
}

pub fn sha256(bytes: &[u8]) -> [u8; 32] {
    let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes);
    digest.as_ref().try_into().expect("SHA-256 gives 32 bytes")
}

/// The wall clock, in milliseconds since 1970.
pub fn unix_ms() -> u64 {
    let since = std::time::UNIX_EPOCH.elapsed();
    since.map_or(0, |since| since.as_millis() as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_read_back_what_they_print() {
        assert_eq!(Lsn(0x16_B374_D848).to_string(), "16/B374D848");
        assert_eq!("16/B374D848".parse::<Lsn>().unwrap(), Lsn(0x16_B374_D848));
        let history = HistoryId::random();
        assert_eq!(history.to_string().parse::<HistoryId>().unwrap(), history);
        assert!("16".parse::<Lsn>().is_err());
        assert!("+0000000000a".parse::<HistoryId>().is_err());
    }
}
