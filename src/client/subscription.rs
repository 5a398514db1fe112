//! Subscribing to a stream, and the handle that holds a subscription.
//!
//! Invariant: each handle counts once, and is released once, by `unsubscribe` or by its drop.

use std::time::Duration;

use serde_json::Value;

use super::registry::Terms;
use super::view::{Status, StreamId, StreamStatus};
use super::{Client, Error};
use crate::ids::unix_ms;
use crate::protocol::DEFAULT_PRIORITY;

const DEFAULT_TTL: Duration = Duration::from_secs(24 * 60 * 60);

/// A stream with its parameters, from [`Client::stream`].
#[derive(Clone)]
#[must_use = "nothing is synced until `subscribe` is called"]
pub struct SyncStream {
    client: Client,
    name: String,
    parameters: Value,
    ttl: Duration,
    priority: Option<u8>,
}

impl SyncStream {
    pub(super) fn new(client: Client, name: &str, parameters: Value) -> Self {
        Self { client, name: name.to_owned(), parameters, ttl: DEFAULT_TTL, priority: None }
    }

    /// How long the subscription lives on after its last handle. The default is 24 hours.
    pub fn ttl(self, ttl: Duration) -> Self {
        Self { ttl, ..self }
    }

    /// Replaces the stream's priority: from 0, sent first, to 3.
    pub fn priority(self, priority: u8) -> Self {
        Self { priority: Some(priority), ..self }
    }

    /// Stores the subscription and returns a handle on it. It needs no connection.
    ///
    /// Equal subscriptions are sent once, with the longest TTL and the most urgent priority.
    pub fn subscribe(&self) -> Result<Subscription, Error> {
        let id = match &self.parameters {
            Value::Null => StreamId::new(&self.name, None),
            Value::Object(parameters) => StreamId::new(&self.name, Some(parameters.clone())),
            other => {
                return Err(Error::Usage(format!("the parameters of {} must be an object, not {other}", self.name)));
            }
        };
        if self.priority > Some(DEFAULT_PRIORITY) {
            return Err(Error::Usage(format!("the priority of {id} must be from 0 to {DEFAULT_PRIORITY}")));
        }
        let terms = Terms { ttl_ms: self.ttl.as_millis().try_into().unwrap_or(u64::MAX), priority: self.priority };
        self.client.update(|store| store.change_subscriptions(|registry| registry.hold(&id, terms, unix_ms())))?;
        Ok(Subscription { client: self.client.clone(), id, unsubscribed: false })
    }
}

/// Keeps a stream synced until [`Subscription::unsubscribe`].
///
/// Dropping it does the same but logs a warning, as that is often a handle let go by mistake.
#[must_use = "the subscription's TTL starts when its last handle goes"]
pub struct Subscription {
    client: Client,
    id: StreamId,
    unsubscribed: bool,
}

impl Subscription {
    /// Its stream and parameters.
    pub fn id(&self) -> &StreamId {
        &self.id
    }

    /// Its entry in [`Client::status`].
    pub fn status(&self) -> StreamStatus {
        self.within(&self.client.status()).clone()
    }

    /// Waits until a checkpoint has covered it, in this run or an earlier one. Fails if the server
    /// does not know the stream or cannot evaluate it; the subscription stays in place.
    pub async fn wait_for_first_sync(&self) -> Result<(), Error> {
        let status = self.client.wait_for(|status| self.within(status).has_synced()).await;
        self.within(&status).error().map_or(Ok(()), Err)
    }

    /// Lets go of it. After the last handle it stays synced for its TTL, and then its rows go.
    pub fn unsubscribe(mut self) {
        self.unsubscribed = true;
    }

    fn within<'a>(&self, status: &'a Status) -> &'a StreamStatus {
        status.streams.iter().find(|stream| stream.id == self.id).expect("a held subscription is listed")
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        if !self.unsubscribed {
            tracing::warn!("a handle on the stream {} was dropped without a call of unsubscribe()", self.id.name());
        }
        self.client.update(|store| {
            if let Err(error) = store.change_subscriptions(|registry| registry.release(&self.id, unix_ms())) {
                tracing::warn!("the end of a subscription was not stored: {error}");
                store.registry.release(&self.id, unix_ms());
            }
        });
    }
}
