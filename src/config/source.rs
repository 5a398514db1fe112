//! `replication.connections`: how to reach Postgres.
//!
//! Invariant: TLS is never weaker than the `sslmode` key says. A URI cannot turn it off.

use std::time::Duration;

use percent_encoding::percent_decode_str;

use super::tree::{Field, Section};
use super::{IpRanges, Secret};

#[derive(Clone, Debug)]
pub struct SourceConfig {
    /// A name, an address without brackets, or the folder of a Unix socket.
    pub host: String,
    pub port: u16,
    pub user: String,
    pub password: Option<Secret>,
    pub database: String,
    pub ssl_mode: SslMode,
    /// PEM text, like the two below.
    pub cacert: Option<String>,
    pub client_certificate: Option<String>,
    pub client_private_key: Option<Secret>,
    pub tls_servername: Option<String>,
    pub slot_name_prefix: String,
    pub connect_timeout: Duration,
    pub reject_ip_ranges: IpRanges,
    /// What the admin routes call this connection.
    pub id: String,
    pub tag: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SslMode {
    Disable,
    VerifyCa,
    VerifyFull,
}

impl Default for SourceConfig {
    fn default() -> Self {
        Self {
            host: String::new(),
            port: 5432,
            user: String::new(),
            password: None,
            database: String::new(),
            ssl_mode: SslMode::VerifyFull,
            cacert: None,
            client_certificate: None,
            client_private_key: None,
            tls_servername: None,
            slot_name_prefix: "powersync_".to_owned(),
            connect_timeout: Duration::from_secs(10),
            reject_ip_ranges: IpRanges::default(),
            id: "default".to_owned(),
            tag: "default".to_owned(),
        }
    }
}

impl SourceConfig {
    /// Where the source is, without credentials.
    pub fn public_uri(&self) -> String {
        let Self { host, port, database, .. } = self;
        let host = if host.contains(':') { format!("[{host}]") } else { host.replace('/', "%2F") };
        format!("postgresql://{host}:{port}/{database}")
    }
}

pub(super) fn read(replication: &Section<'_>) -> Option<SourceConfig> {
    let connections = replication.get("connections").items();
    if let Some(second) = connections.get(1) {
        second.error("slotcar replicates one database; run a second slotcar for this one");
    }
    connections.first()?.section(read_connection)
}

fn read_connection(connection: &Section<'_>) -> Option<SourceConfig> {
    let get = |name| connection.get(name);
    if get("type").word().is_some_and(|kind| !["postgresql", "postgres"].contains(&kind.to_lowercase().as_str())) {
        get("type").error("slotcar replicates only Postgres; the type must be postgresql");
        connection.ignore_the_rest();
        return None;
    }
    connection.ignore(&["max_pool_size", "snapshot_socket_timeout", "heartbeat_interval_seconds"]);
    if get("debug_api").boolean() == Some(true) {
        get("debug_api").warn("ignored: slotcar never runs SQL sent over HTTP");
    }
    let parsed = get("uri").parse(Uri::parse);
    let uri_is_broken = get("uri").is_present() && parsed.is_none();
    let uri = parsed.unwrap_or_default();
    if uri.has_sslmode && !get("sslmode").is_present() {
        get("uri").warn("its sslmode is not read, so verify-full applies; set the sslmode key beside uri");
    }
    let required = |name, from_uri: Option<String>| {
        if !get(name).is_present() && from_uri.is_none() && !uri_is_broken {
            connection.itself().error(format_args!("no {name} is given, either as a key or in uri"));
        }
        get(name).word().or(from_uri).unwrap_or_default()
    };
    let default = SourceConfig::default();
    let seconds = get("connect_timeout").number(0..=86_400).filter(|&seconds| seconds > 0);
    let source = SourceConfig {
        host: required("hostname", uri.host).trim_matches(['[', ']']).to_owned(),
        port: get("port").number(1..=u16::MAX).or(uri.port).unwrap_or(default.port),
        user: required("username", uri.user),
        password: get("password").text().filter(|text| !text.is_empty()).or(uri.password).map(Secret::new),
        database: required("database", uri.database),
        ssl_mode: get("sslmode").parse(ssl_mode).unwrap_or(default.ssl_mode),
        cacert: pem(&get("cacert")),
        client_certificate: pem(&get("client_certificate")),
        client_private_key: pem(&get("client_private_key")).map(Secret::new),
        tls_servername: get("tls_servername").word(),
        slot_name_prefix: get("slot_name_prefix").word().unwrap_or(default.slot_name_prefix),
        connect_timeout: seconds.map(Duration::from_secs).or(uri.connect_timeout).unwrap_or(default.connect_timeout),
        reject_ip_ranges: ip_ranges(&get("reject_ip_ranges")),
        id: get("id").word().unwrap_or(default.id),
        tag: get("tag").word().unwrap_or(default.tag),
    };
    if source.ssl_mode == SslMode::VerifyCa && source.cacert.is_none() {
        get("sslmode").error("verify-ca needs the CA's certificate in cacert");
    }
    if source.client_certificate.is_some() != source.client_private_key.is_some() {
        connection.itself().error("client_certificate and client_private_key must be given together");
    }
    Some(source)
}

fn ssl_mode(text: &str) -> Result<SslMode, &'static str> {
    match text.to_ascii_lowercase().as_str() {
        "disable" => Ok(SslMode::Disable),
        "verify-ca" => Ok(SslMode::VerifyCa),
        "verify-full" => Ok(SslMode::VerifyFull),
        _ => Err("expected verify-full, verify-ca or disable; there is no mode that encrypts without verifying"),
    }
}

fn pem(field: &Field<'_>) -> Option<String> {
    // A variable often holds its line breaks as `\n`.
    let text = field.text().filter(|text| !text.trim().is_empty())?.replace("\\n", "\n");
    if !text.contains("-----BEGIN ") {
        field.error("expected PEM text, starting with -----BEGIN, and not the name of a file");
    }
    Some(text)
}

pub(super) fn ip_ranges(field: &Field<'_>) -> IpRanges {
    let mut ranges = IpRanges::default();
    for item in field.items() {
        item.parse(|entry| ranges.add(entry));
    }
    ranges
}

#[derive(Default)]
struct Uri {
    host: Option<String>,
    port: Option<u16>,
    user: Option<String>,
    password: Option<String>,
    database: Option<String>,
    connect_timeout: Option<Duration>,
    has_sslmode: bool,
}

impl Uri {
    fn parse(text: &str) -> Result<Uri, &'static str> {
        const FORM: &str = "expected postgresql://user:password@host:port/database; \
                            percent-encode any / ? # @ or % in the password, or give it in the password key";
        let url = url::Url::parse(text).map_err(|_| FORM)?;
        // An `@` after the host means that a password was cut short, and its rest would be logged.
        let cut_short = url.fragment().is_some() || has_late_at(&url);
        if !["postgres", "postgresql"].contains(&url.scheme()) || cut_short {
            return Err(FORM);
        }
        let part = |text: &str| match percent_decode_str(text).decode_utf8() {
            Ok(text) => Ok(Some(text.into_owned()).filter(|text| !text.is_empty())),
            Err(_) => Err(FORM),
        };
        let option = |name| url.query_pairs().find(|(key, _)| key == name).map(|(_, value)| value.into_owned());
        let seconds = option("connect_timeout").and_then(|text| text.parse::<u16>().ok()).filter(|&value| value > 0);
        Ok(Uri {
            host: option("host").or(part(url.host_str().unwrap_or_default())?),
            port: option("port").map(|port| port.parse().map_err(|_| FORM)).transpose()?.or(url.port()),
            user: option("user").or(part(url.username())?),
            password: option("password").or(part(url.password().unwrap_or_default())?),
            database: option("dbname").or(part(url.path().trim_start_matches('/'))?),
            connect_timeout: seconds.map(|seconds| Duration::from_secs(seconds.into())),
            has_sslmode: option("sslmode").is_some_and(|mode| mode != "verify-full"),
        })
    }
}

fn has_late_at(url: &url::Url) -> bool {
    url.path().contains('@') || url.query_pairs().any(|(key, _)| key.contains('@'))
}
