//! Reaching the source, and ordinary SQL connections to it.
//!
//! Invariant: nothing set on the role or the database changes what we read or how long we may take.
//! The settings travel in the startup message, which outranks both.

use std::net::SocketAddr;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Duration;

use futures_util::TryFutureExt;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::BufReader;
use tokio::net::{TcpStream, UnixStream};
use tokio_postgres::{Client, NoTls, Row, Statement};
use tokio_util::either::Either;
use tokio_util::task::AbortOnDropHandle;

use super::deadline::Deadline;
use super::tls::Tls;
use crate::config::SourceConfig;
use crate::postgres::SourceError;

/// `lc_monetary` is left alone: it decides what a `money` value means, and is the same on every connection.
const PINNED: &[&str] = &[
    "DateStyle=ISO,MDY",
    "TimeZone=UTC",
    "IntervalStyle=postgres",
    "extra_float_digits=3",
    "bytea_output=hex",
    "search_path=pg_catalog",
    "quote_all_identifiers=off",
    "standard_conforming_strings=on",
    // A policy then fails a copy instead of silently shortening it.
    "row_security=off",
    // A marker must be flushed at once, and must not wait for a standby.
    "synchronous_commit=local",
    "default_transaction_isolation=read\\ committed",
    "default_transaction_read_only=off",
    "statement_timeout=0",
    "jit=off",
    // So that the server frees our locks if we vanish.
    "tcp_keepalives_idle=30",
    "tcp_keepalives_interval=10",
    "tcp_keepalives_count=3",
];

/// Gives the server's version and whether [`PINNED`] arrived, and turns off the timeouts that an
/// older server would refuse in a startup message.
pub const GREETING: &str = "\
    SELECT current_setting('server_version_num'),
           (current_setting('search_path') = 'pg_catalog' AND current_setting('extra_float_digits') = '3')::text,
           (SELECT count(set_config(name, '0', false)) FROM unnest(ARRAY['idle_session_timeout', 'transaction_timeout']) name
            WHERE current_setting(name, true) IS NOT NULL)";

pub const APPLICATION_NAME: &str = "slotcar";
/// tokio-postgres would ask the kernel for 8 KiB at a time.
const READ_BYTES: usize = 128 << 10;

type Socket = Either<Either<TcpStream, UnixStream>, Box<tokio_rustls::client::TlsStream<TcpStream>>>;

/// Where the database is and how to log in to it.
#[derive(Clone)]
pub struct Source {
    pub(in crate::postgres) config: Arc<SourceConfig>,
    tls: Option<Arc<Tls>>,
    publication: Arc<str>,
    pub(in crate::postgres) timeout: Duration,
    /// The SQL of row filters, by a hash of all that decides it. Asking for it again would wait for the table's lock.
    pub(in crate::postgres) row_filters: Arc<parking_lot::Mutex<std::collections::HashMap<String, String>>>,
}

impl Source {
    pub fn new(config: &SourceConfig, publication: &str) -> Result<Self, SourceError> {
        Ok(Self {
            config: Arc::new(config.clone()),
            tls: Tls::new(config, super::roots::PROVIDERS)?.map(Arc::new),
            publication: publication.into(),
            timeout: Duration::from_secs(30),
            row_filters: Arc::default(),
        })
    }

    /// Sets how long Postgres waits for a silent slotcar before it frees the slot. A lock is awaited
    /// for a third of that, and a query may be silent for four times as long.
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout: timeout.clamp(Duration::from_secs(2), Duration::from_secs(86_400)), ..self }
    }

    pub fn publication(&self) -> &str {
        &self.publication
    }

    pub fn address(&self) -> String {
        format!("{}:{}", self.config.host, self.config.port)
    }

    pub async fn connect(&self) -> Result<Connection, SourceError> {
        let mut login = tokio_postgres::Config::new();
        login.user(&self.config.user).dbname(&self.config.database).application_name(APPLICATION_NAME);
        login.password(self.password()).ssl_mode(tokio_postgres::config::SslMode::Disable);
        login.options(options(&[
            format!("lock_timeout={}", (self.timeout / 3).as_millis()),
            format!("idle_in_transaction_session_timeout={}", self.query_timeout().as_millis()),
        ]));
        self.within_connect_timeout(async {
            // `dial` has already dealt with TLS.
            let socket = Deadline::new(BufReader::with_capacity(READ_BYTES, self.dial().await?), self.query_timeout());
            let (client, driver) =
                login.connect_raw(socket, NoTls).await.map_err(|e| SourceError::from(e).at_login())?;
            let driver = AbortOnDropHandle::new(tokio::spawn(async {
                if let Err(error) = driver.await {
                    tracing::debug!("a SQL connection ended: {}", SourceError::from(error));
                }
            }));
            let row = client.query_typed_one(GREETING, &[]).await?;
            let version = check_greeting(row.try_get(0)?, row.try_get(1)?)?;
            Ok(Connection { client, version, statements: Default::default(), _driver: driver })
        })
        .await
    }

    pub(in crate::postgres) fn password(&self) -> &str {
        self.config.password.as_ref().map_or("", |password| password.expose())
    }

    pub(in crate::postgres) fn query_timeout(&self) -> Duration {
        self.timeout * 4
    }

    pub(in crate::postgres) fn uses_tls(&self) -> bool {
        self.tls.is_some()
    }

    pub(in crate::postgres) fn unreachable(&self, cause: impl ToString) -> SourceError {
        SourceError::Unreachable { address: self.address(), cause: cause.to_string() }
    }

    pub(in crate::postgres) async fn within_connect_timeout<T>(
        &self,
        work: impl Future<Output = Result<T, SourceError>>,
    ) -> Result<T, SourceError> {
        let limit = self.config.connect_timeout;
        let result = tokio::time::timeout(limit, work).await;
        result.unwrap_or_else(|_| Err(self.unreachable(format!("no answer within {limit:?}"))))
    }

    /// The host's addresses that may be used. Connections go to these, never to the name again, so
    /// that a second lookup cannot slip past the check.
    pub(in crate::postgres) async fn addresses(&self) -> Result<Vec<SocketAddr>, SourceError> {
        let SourceConfig { host, port, reject_ip_ranges, .. } = &*self.config;
        let found = tokio::net::lookup_host((host.as_str(), *port)).await.map_err(|error| self.unreachable(error))?;
        let allowed: Vec<_> = found.filter(|address| !reject_ip_ranges.rejects(address.ip())).collect();
        if allowed.is_empty() {
            return Err(SourceError::RejectedAddress { host: host.clone() });
        }
        Ok(allowed)
    }

    /// A socket that is ready for the startup message.
    pub(in crate::postgres) async fn dial(&self) -> Result<Socket, SourceError> {
        if self.config.host.starts_with('/') {
            let socket = UnixStream::connect(format!("{}/.s.PGSQL.{}", self.config.host, self.config.port)).await;
            return Ok(Either::Left(Either::Right(socket.map_err(|error| self.unreachable(error))?)));
        }
        let socket = self.first_to_answer(|address| open(address).map_err(|error| self.unreachable(error))).await?;
        Ok(match &self.tls {
            Some(tls) => Either::Right(Box::new(tls.upgrade(socket).await?)),
            None => Either::Left(Either::Left(socket)),
        })
    }

    /// Tries each address in turn, with an equal share of the time.
    pub(in crate::postgres) async fn first_to_answer<T, F: Future<Output = Result<T, SourceError>>>(
        &self,
        attempt: impl Fn(SocketAddr) -> F,
    ) -> Result<T, SourceError> {
        let addresses = self.addresses().await?;
        let share = self.config.connect_timeout / addresses.len() as u32;
        let mut failure = self.unreachable(format!("no answer within {share:?}"));
        for address in addresses {
            match tokio::time::timeout(share, attempt(address)).await {
                Ok(Err(error @ (SourceError::Unreachable { .. } | SourceError::Disconnected(_)))) => failure = error,
                Ok(result) => return result,
                Err(_) => {}
            }
        }
        Err(failure)
    }
}

async fn open(address: SocketAddr) -> std::io::Result<TcpStream> {
    let socket = TcpStream::connect(address).await?;
    socket.set_nodelay(true)?;
    let keepalive = TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(10));
    SockRef::from(&socket).set_tcp_keepalive(&keepalive)?;
    Ok(socket)
}

/// The `options` of a startup message.
pub fn options(more: &[String]) -> String {
    let settings = PINNED.iter().copied().chain(more.iter().map(String::as_str));
    settings.map(|setting| format!("-c {setting}")).collect::<Vec<_>>().join(" ")
}

/// Judges the reply to [`GREETING`], and returns the server's version.
pub fn check_greeting(version: &str, pinned: &str) -> Result<u32, SourceError> {
    if pinned != "true" {
        return Err(SourceError::Pooler("it dropped the settings sent at login".into()));
    }
    match parse(version)? {
        version @ 140_000.. => Ok(version),
        version => Err(SourceError::Version(version)),
    }
}

pub fn parse<T: std::str::FromStr>(text: &str) -> Result<T, SourceError> {
    text.parse().map_err(|_| SourceError::Unexpected(format!("reply {text:?}")))
}

/// Reads a row whose one column is JSON as text.
pub fn from_json<T: serde::de::DeserializeOwned>(row: &Row) -> Result<T, SourceError> {
    serde_json::from_str(row.try_get(0)?).map_err(|error| SourceError::Unexpected(format!("catalog: {error}")))
}

/// A SQL connection. Dropping it closes it, even in the middle of a query.
pub struct Connection {
    client: Client,
    version: u32,
    statements: parking_lot::Mutex<Vec<(&'static str, Statement)>>,
    _driver: AbortOnDropHandle<()>,
}

impl Connection {
    /// As in `server_version_num`.
    pub fn version(&self) -> u32 {
        self.version
    }

    /// For a query that is run for every table or chunk, and takes longer to plan than to run.
    pub async fn prepared(&self, sql: &'static str) -> Result<Statement, SourceError> {
        if let Some((_, statement)) = self.statements.lock().iter().find(|(known, _)| *known == sql) {
            return Ok(statement.clone());
        }
        let statement = self.client.prepare(sql).await?;
        self.statements.lock().push((sql, statement.clone()));
        Ok(statement)
    }
}

impl Deref for Connection {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl DerefMut for Connection {
    fn deref_mut(&mut self) -> &mut Client {
        &mut self.client
    }
}
