//! What the app is shown: plain values, detached from the client.

use std::fmt;
use std::sync::Arc;
use std::time::SystemTime;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Error;
use crate::protocol::JsonObject;

/// A synced row.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Row {
    /// Its `id` column, as text.
    pub id: String,
    /// Its columns, as a JSON object.
    pub json: Arc<str>,
}

impl Row {
    /// The columns as a type of the app's, or as a [`Value`].
    pub fn parse<T: DeserializeOwned>(&self) -> serde_json::Result<T> {
        serde_json::from_str(&self.json)
    }
}

/// A row that differs from the checkpoint before.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Change {
    /// The row's table.
    pub table: String,
    /// The row's id.
    pub id: String,
    /// Its columns before, as a JSON object; `None` for a new row.
    pub old: Option<Arc<str>>,
    /// Its columns now; `None` for a row that is gone.
    pub new: Option<Arc<str>>,
}

/// A verified step from one state of the source to a later one.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Checkpoint {
    /// The server's name for it.
    pub last_op_id: u64,
    /// It holds every write made before a write checkpoint of at most this value was requested.
    pub write_checkpoint: Option<u64>,
    /// `Some(p)` if it covers only priorities up to `p`; see [`super::SyncOptions::by_priority`].
    pub up_to_priority: Option<u8>,
    /// Sorted by table and id.
    pub changes: Vec<Change>,
}

/// A stream's name and parameters. Equal ids are one subscription, whatever the order of the keys.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct StreamId {
    name: String,
    /// JSON with sorted keys; `None` in place of an empty object.
    parameters: Option<String>,
}

impl StreamId {
    pub(super) fn new(name: &str, parameters: Option<JsonObject>) -> Self {
        let parameters = parameters.filter(|object| !object.is_empty()).map(|object| {
            let mut value = Value::Object(object);
            value.sort_all_objects();
            value.to_string()
        });
        Self { name: name.to_owned(), parameters }
    }

    /// The stream's name in the sync config.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The subscription's parameters, if it has any.
    pub fn parameters(&self) -> Option<JsonObject> {
        serde_json::from_str(self.parameters.as_ref()?).ok()
    }
}

impl fmt::Display for StreamId {
    /// `name`, or `name={"key":1}`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        self.parameters.iter().try_for_each(|parameters| write!(f, "={parameters}"))
    }
}

/// How far a download has come, in ops. The server's counts are estimates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// Received since the last whole checkpoint.
    pub downloaded: u64,
    /// Never less than `downloaded`.
    pub total: u64,
}

/// The client at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Status {
    /// Whether a sync stream is open.
    pub connected: bool,
    /// Why the latest attempt to sync ended. The next whole checkpoint clears it.
    pub error: Option<Arc<Error>>,
    /// When the latest whole checkpoint arrived.
    pub last_synced_at: Option<SystemTime>,
    /// Subscriptions and default streams, sorted by id.
    pub streams: Vec<StreamStatus>,
}

impl Status {
    /// Whether a whole checkpoint has ever arrived.
    pub fn has_synced(&self) -> bool {
        self.last_synced_at.is_some()
    }
}

/// One subscription or default stream at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StreamStatus {
    /// Which one.
    pub id: StreamId,
    /// Whether the server sends it without a subscription.
    pub is_default: bool,
    /// Whether the server has said that it knows no stream of this name.
    pub is_unknown: bool,
    /// Why the server could not evaluate it.
    pub errors: Vec<String>,
    /// How many [`super::Subscription`]s hold it.
    pub handles: usize,
    /// When it ends, if its last handle has gone.
    pub expires_at: Option<SystemTime>,
    /// `Some` while a checkpoint is unfinished, with or without a connection.
    pub progress: Option<Progress>,
    /// When the latest checkpoint that covers it arrived.
    pub last_synced_at: Option<SystemTime>,
}

impl StreamStatus {
    /// Whether a checkpoint has ever covered it.
    pub fn has_synced(&self) -> bool {
        self.last_synced_at.is_some()
    }

    /// Why it brings no rows, if the server gave a reason.
    pub fn error(&self) -> Option<Error> {
        if self.is_unknown {
            return Some(Error::UnknownStream(self.id.name.clone()));
        }
        (!self.errors.is_empty()).then(|| Error::Stream { stream: self.id.clone(), message: self.errors.join("; ") })
    }
}
