//! The loop that connects, feeds lines to a session, and connects again.
//!
//! Invariant: one loop at a time writes to a store, and no lock is held while the app is called.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use tokio_util::sync::CancellationToken;

use super::registry::Wanted;
use super::session::{Outcome, Session};
use super::view::Checkpoint;
use super::{Client, Endpoint, Error};
use crate::ids::unix_ms;
use crate::protocol::JsonObject;

/// How [`Client::sync`] behaves. Start from `default()`.
#[derive(Clone, Debug)]
pub struct SyncOptions {
    /// Connection parameters, for the sync config's `connection.parameter()`.
    pub parameters: JsonObject,
    /// Whether to sync the streams that have `auto_subscribe`. The default is true.
    pub include_defaults: bool,
    /// Shows new and changed rows of urgent streams before the rest of their checkpoint, as the
    /// PowerSync SDKs do. The app may then see part of a transaction. The default is false.
    pub by_priority: bool,
    /// The longest wait after one failure. It doubles with each further one. The default is 0.5 s.
    pub retry_delay: Duration,
    /// Where the doubling stops. The default is 30 s.
    pub max_retry_delay: Duration,
}

impl Default for SyncOptions {
    fn default() -> Self {
        Self {
            parameters: JsonObject::new(),
            include_defaults: true,
            by_priority: false,
            retry_delay: Duration::from_millis(500),
            max_retry_delay: Duration::from_secs(30),
        }
    }
}

impl SyncOptions {
    /// Spread over the upper half of the delay, so that clients cut off together do not return together.
    pub(super) fn delay(&self, failures: u32, random: &mut fastrand::Rng) -> Duration {
        let longest = self.retry_delay.saturating_mul(2u32.saturating_pow(failures)).min(self.max_retry_delay);
        longest / 1000 * random.u32(500..=1000)
    }
}

impl Client {
    /// Syncs until `stop` is cancelled, calling `on_checkpoint` each time the app's view moves on.
    /// The view stands still during that call.
    ///
    /// It reconnects after any failure of the network or the server, and shows the cause in
    /// [`super::Status::error`]. It fails only if the folder cannot be written, or if this client
    /// is syncing already.
    pub fn sync<F: FnMut(&Checkpoint) + Send>(
        &self,
        endpoint: Endpoint,
        options: SyncOptions,
        stop: CancellationToken,
        on_checkpoint: F,
    ) -> impl Future<Output = Result<(), Error>> + Send + use<F> {
        let client = self.clone();
        async move {
            if client.update(|store| std::mem::replace(&mut store.link.syncing, true)) {
                return Err(Error::Usage("this client is syncing already; stop that and await it first".into()));
            }
            let mut syncer = Syncer { client, endpoint, on_checkpoint, failures: 0 };
            stop.run_until_cancelled(syncer.run(&options, &stop)).await.unwrap_or(Ok(()))
        }
    }

    /// Returns when the subscriptions to send are no longer `sent`.
    async fn outdates(&self, sent: &[Wanted]) {
        let mut changed = self.0.changed.subscribe();
        loop {
            let now_ms = unix_ms();
            let next_expiry_ms = match &self.0.store.lock().registry {
                registry if registry.wanted(now_ms) == sent => registry.next_expiry_ms(now_ms),
                _ => return,
            };
            let quiet = next_expiry_ms.map_or(Duration::MAX, |at| Duration::from_millis(at - now_ms));
            tokio::time::timeout(quiet, changed.changed()).await.ok();
        }
    }
}

struct Syncer<F> {
    client: Client,
    endpoint: Endpoint,
    on_checkpoint: F,
    /// Since the last whole checkpoint.
    failures: u32,
}

impl<F: FnMut(&Checkpoint)> Syncer<F> {
    async fn run(&mut self, options: &SyncOptions, stop: &CancellationToken) -> Result<(), Error> {
        let (client, mut random) = (self.client.clone(), fastrand::Rng::new());
        loop {
            let (mut session, request) = Session::new(&client.0.store.lock(), options, unix_ms());
            let sent = session.sent.clone();
            let connection = async {
                let lines = self.endpoint.lines(&request, stop.clone()).await?;
                self.follow(lines, &mut session).await
            };
            let ending = tokio::select! {
                biased;
                () = client.outdates(&sent) => None,
                ending = connection => Some(ending),
            };
            client.update(|store| store.link.connected = false);
            match ending {
                None => continue,
                Some(Err(error @ Error::Storage { .. })) => return Err(error),
                Some(Err(error)) => {
                    tracing::warn!("{error}");
                    client.update(|store| store.link.error = Some(Arc::new(error)));
                }
                Some(Ok(())) => {}
            }
            tokio::time::sleep(options.delay(self.failures, &mut random)).await;
            self.failures = self.failures.saturating_add(1);
        }
    }

    async fn follow(&mut self, mut lines: super::Lines, session: &mut Session<'_>) -> Result<(), Error> {
        self.client.update(|store| store.link.connected = true);
        while let Some(line) = lines.next().await.transpose()? {
            match self.client.update(|store| session.take(store, line, unix_ms()))? {
                Outcome::Continue => {}
                Outcome::Publish(checkpoint) => {
                    if checkpoint.up_to_priority.is_none() {
                        self.failures = 0;
                    }
                    (self.on_checkpoint)(&checkpoint);
                }
                Outcome::RenewToken => {
                    self.endpoint.forget_token();
                    break;
                }
            }
        }
        Ok(())
    }
}

impl<F> Drop for Syncer<F> {
    fn drop(&mut self) {
        self.client.update(|store| (store.link.syncing, store.link.connected) = (false, false));
    }
}
