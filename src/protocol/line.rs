//! The lines of a sync stream.
//!
//! Invariant: ids are decimal strings and checksums are signed 32-bit numbers in both encodings,
//! the only forms that every SDK reads.

use serde::de::{Error as _, Unexpected};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{DecodeError, Encoding, bson};

/// The priority of a bucket that names none, and the least urgent.
pub const DEFAULT_PRIORITY: u8 = 3;

/// An op id or a write checkpoint: a decimal string of at most 2^63-1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(pub u64);

impl Id {
    pub fn parse(text: &str) -> Option<Self> {
        let digits = text.bytes().all(|byte| byte.is_ascii_digit());
        text.parse::<i64>().ok().filter(|_| digits).map(|id| Self(id as u64))
    }
}

impl Serialize for Id {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(itoa::Buffer::new().format(self.0))
    }
}

impl<'de> Deserialize<'de> for Id {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        Self::parse(&text).ok_or_else(|| D::Error::custom("expected a string holding a number from 0 to 2^63-1"))
    }
}

/// Checksums are read modulo 2^32, whether they come signed, unsigned or as a whole double.
mod checksum {
    use super::*;

    pub fn serialize<S: Serializer>(checksum: &u32, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_i32(checksum.cast_signed())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u32, D::Error> {
        let number = f64::deserialize(deserializer)?;
        if number.fract() == 0.0 && (f64::from(i32::MIN)..=f64::from(u32::MAX)).contains(&number) {
            Ok(number as i64 as u32)
        } else {
            Err(D::Error::invalid_value(Unexpected::Float(number), &"a 32-bit checksum"))
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Line {
    Checkpoint(Checkpoint),
    CheckpointDiff(CheckpointDiff),
    Data(Data),
    PartialCheckpointComplete(PartialComplete),
    CheckpointComplete(Complete),
    /// Whole seconds. It doubles as the keepalive.
    TokenExpiresIn(i64),
}

impl Line {
    /// Appends the line, with its newline or length.
    pub fn encode(&self, encoding: Encoding, out: &mut Vec<u8>) {
        const INFALLIBLE: &str = "lines hold only strings, numbers and structs";
        match encoding {
            Encoding::Json => {
                serde_json::to_writer(&mut *out, self).expect(INFALLIBLE);
                out.push(b'\n');
            }
            Encoding::Bson => bson::put_document(out, &serde_json::to_value(self).expect(INFALLIBLE)),
        }
    }

    /// Reads one whole line. `None` is a kind of line that we do not know, which clients must ignore.
    pub fn decode(encoding: Encoding, bytes: &[u8]) -> Result<Option<Self>, DecodeError> {
        #[derive(Deserialize)]
        struct Any {
            checkpoint: Option<Checkpoint>,
            checkpoint_diff: Option<CheckpointDiff>,
            data: Option<Data>,
            partial_checkpoint_complete: Option<PartialComplete>,
            checkpoint_complete: Option<Complete>,
            token_expires_in: Option<i64>,
        }
        let any: Any = match encoding {
            Encoding::Json => serde_json::from_slice(bytes)?,
            Encoding::Bson => super::decode_object(encoding, bytes)?,
        };
        Ok((any.checkpoint.map(Self::Checkpoint))
            .or(any.checkpoint_diff.map(Self::CheckpointDiff))
            .or(any.data.map(Self::Data))
            .or(any.partial_checkpoint_complete.map(Self::PartialCheckpointComplete))
            .or(any.checkpoint_complete.map(Self::CheckpointComplete))
            .or(any.token_expires_in.map(Self::TokenExpiresIn)))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub last_op_id: Id,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub write_checkpoint: Option<Id>,
    pub buckets: Vec<Bucket>,
    #[serde(default)]
    pub streams: Vec<Stream>,
}

/// Relative to the previous checkpoint or diff on the connection, completed or not.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CheckpointDiff {
    pub last_op_id: Id,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub write_checkpoint: Option<Id>,
    pub updated_buckets: Vec<Bucket>,
    pub removed_buckets: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bucket {
    pub bucket: String,
    #[serde(with = "checksum")]
    pub checksum: u32,
    /// Ops, not rows. It only drives progress displays.
    #[serde(default)]
    pub count: u64,
    #[serde(default = "default_priority")]
    pub priority: u8,
    #[serde(default)]
    pub subscriptions: Vec<Reason>,
}

fn default_priority() -> u8 {
    DEFAULT_PRIORITY
}

/// Why a client gets a bucket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    /// An index into the checkpoint's `streams`.
    Default(usize),
    /// An index into the request's `subscriptions`.
    Sub(usize),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stream {
    pub name: String,
    pub is_default: bool,
    pub errors: Vec<StreamError>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamError {
    /// An index into the request's `subscriptions`, or `None` for the default subscription.
    #[serde(with = "subscription")]
    pub subscription: Option<usize>,
    pub message: String,
}

mod subscription {
    use super::*;

    pub fn serialize<S: Serializer>(index: &Option<usize>, serializer: S) -> Result<S::Ok, S::Error> {
        match index {
            Some(index) => index.serialize(serializer),
            None => serializer.serialize_str("default"),
        }
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<usize>, D::Error> {
        match serde_json::Value::deserialize(deserializer)? {
            value if value == "default" => Ok(None),
            value => usize::deserialize(value).map(Some).map_err(D::Error::custom),
        }
    }
}

/// Ops of one bucket, in ascending id. The server writes these with [`super::DataLine`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Data {
    pub bucket: String,
    #[serde(default)]
    pub after: Id,
    pub data: Vec<Op>,
    #[serde(default)]
    pub has_more: bool,
    #[serde(default)]
    pub next_after: Id,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Op {
    pub op_id: Id,
    pub op: OpKind,
    #[serde(with = "checksum")]
    pub checksum: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub object_type: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub object_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subkey: Option<String>,
    /// The row's columns, as the text of a JSON object.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub data: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum OpKind {
    Put,
    Remove,
    /// Only adds its checksum.
    Move,
    /// Empties the bucket and sets its checksum.
    Clear,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartialComplete {
    #[serde(default)]
    pub last_op_id: Id,
    pub priority: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Complete {
    #[serde(default)]
    pub last_op_id: Id,
}
