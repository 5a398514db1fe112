//! The HTTP routes that SDKs call.
//!
//! Invariant: the token is checked before the body is read.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{FromRequestParts, Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, header};
use http_body::Body as _;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use serde::de::DeserializeOwned;

use super::compress::Compressor;
use super::http::{Outlet, allow_any_origin, hand_over};
use super::websocket;
use crate::ids::Position;
use crate::protocol::{self, ApiError, CheckpointRequest, CheckpointRequested, Encoding, Id, Reply, WriteCheckpoint};
use crate::server::Server;
use crate::server::auth::Identity;
use crate::server::requests::stream::{Caller, PIECE, Stream};
use crate::server::requests::write_checkpoint;
use crate::telemetry::metrics;

const BODY_TIMEOUT: Duration = Duration::from_secs(20);

type Shared = State<Arc<Server>>;

pub fn router(server: Arc<Server>) -> Router {
    Router::new()
        .route(protocol::STREAM_PATH, post(stream).fallback(other))
        .route(protocol::WRITE_CHECKPOINT_PATH, get(write_checkpoint).fallback(other))
        .route(protocol::OLDER_WRITE_CHECKPOINT_PATH, get(older_write_checkpoint).fallback(other))
        .route(protocol::CHECKPOINT_REQUEST_PATH, post(checkpoint_request).fallback(other))
        .fallback(other)
        .layer(middleware::from_fn(allow_any_origin))
        .with_state(server)
}

impl FromRequestParts<Arc<Server>> for Identity {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Server>) -> Result<Self, ApiError> {
        server.auth.check(text(&parts.headers, header::AUTHORIZATION.as_str())).await
    }
}

pub async fn stream(State(server): Shared, identity: Identity, request: Request) -> Result<Response, ApiError> {
    let headers = request.headers();
    let encoding = Encoding::negotiate(text(headers, header::ACCEPT.as_str()).unwrap_or_default());
    let compressor = Compressor::negotiate(text(headers, header::ACCEPT_ENCODING.as_str()).unwrap_or_default());
    let user_agent = text(headers, "x-user-agent").or(text(headers, header::USER_AGENT.as_str())).map(String::from);
    let caller = Caller { identity, user_agent, transport: "http", seat: server.seat()? };
    let request = read_json(&server, request).await?;
    let mut stream = Stream::open(server, caller, request, encoding).await?;

    let mut headers = HeaderMap::new();
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(encoding.content_type()));
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store, no-transform"));
    // Keeps nginx from holding lines back.
    headers.insert("x-accel-buffering", HeaderValue::from_static("no"));
    if let Some(name) = compressor.name() {
        headers.insert(header::CONTENT_ENCODING, HeaderValue::from_static(name));
    }
    Ok(hand_over(headers, |mut outlet| async move {
        // Lent, as a future keeps room for each time that a value is moved, and this one is most of an idle client.
        if let Err(error) = send_lines(&mut stream, compressor, &mut outlet).await {
            tracing::debug!("a stream was cut: {error}");
        }
    }))
}

/// An error leaves the body unfinished, which is all that HTTP can say after its status.
async fn send_lines(stream: &mut Stream, mut compressor: Compressor, outlet: &mut Outlet) -> std::io::Result<()> {
    loop {
        let more = tokio::select! {
            biased;
            more = stream.advance() => more.map_err(std::io::Error::other)?,
            () = outlet.closed() => return Ok(()),
        };
        if !more {
            return outlet.finish(&compressor.finish()).await;
        }
        let (lines, mut pacer) = stream.lines();
        let mut pieces = lines.chunks(PIECE);
        while let Some(piece) = pieces.next() {
            let (more_follow, work) =
                (pacer.is_downloading() || pieces.len() > 0, compressor.name().map(|_| piece.len()));
            let (end_of_frame, bytes) =
                pacer.work(work.unwrap_or(0), || compressor.compress(piece, more_follow)).await?;
            let sending = async {
                outlet.send(end_of_frame).await?;
                outlet.send(&bytes).await
            };
            pacer.wait(sending).await.ok_or(std::io::ErrorKind::TimedOut)??;
            metrics::server().sent_bytes_total.inc_by(bytes.len() as u64);
        }
    }
}

async fn write_checkpoint(State(server): Shared, identity: Identity, request: Request) -> Result<Response, ApiError> {
    let write_checkpoint = write_checkpoint::create(&server, &identity.user_id, &client_id(&request)).await?;
    Ok(uncached(WriteCheckpoint { write_checkpoint }))
}

/// Its callers wait for a `last_op_id`.
async fn older_write_checkpoint(
    State(server): Shared,
    identity: Identity,
    request: Request,
) -> Result<Response, ApiError> {
    let Id(position) = write_checkpoint::create(&server, &identity.user_id, &client_id(&request)).await?;
    Ok(uncached(serde_json::json!({"checkpoint": Id(Position(position).last_op().0)})))
}

fn client_id(request: &Request) -> String {
    let query = request.uri().query().unwrap_or_default().as_bytes();
    url::form_urlencoded::parse(query).find(|(name, _)| name == "client_id").unwrap_or_default().1.into_owned()
}

async fn checkpoint_request(State(server): Shared, identity: Identity, request: Request) -> Result<Response, ApiError> {
    // The posted id is only validated. SDKs take the reply as their target, and an echo of their small
    // counter would be met at once by any position.
    let CheckpointRequest { client_id, .. } = read_json(&server, request).await?;
    let checkpoint_request_id = write_checkpoint::create(&server, &identity.user_id, &client_id).await?;
    Ok(uncached(CheckpointRequested { checkpoint_request_id }))
}

fn uncached(data: impl serde::Serialize) -> Response {
    ([(header::CACHE_CONTROL, "no-store")], Json(Reply { data })).into_response()
}

/// WebSocket upgrades are taken on any path.
async fn other(State(server): Shared, mut request: Request) -> Response {
    let upgraded = websocket::accept(server, &mut request);
    upgraded.unwrap_or_else(|| ApiError::not_found(request.method().as_str(), request.uri().path()).into_response())
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

async fn read_json<T: DeserializeOwned>(server: &Server, request: Request) -> Result<T, ApiError> {
    let limit = server.body_limit();
    let too_large = || {
        // A client with many long bucket names gets here on every reconnect, until an operator acts.
        let problem =
            format!("larger than {limit} bytes; the limit grows with api.parameters.max_buckets_per_connection");
        tracing::warn!("refused a request that is {problem}");
        ApiError::new(413, "PSYNC_S2001", format!("The request is {problem}"))
    };
    let body = request.into_body();
    if body.size_hint().lower() > limit as u64 {
        return Err(too_large());
    }
    match tokio::time::timeout(BODY_TIMEOUT, Limited::new(body, limit).collect()).await {
        Ok(Ok(body)) => Ok(server.decode(Encoding::Json, &body.to_bytes()).await?),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(too_large()),
        Ok(Err(error)) => Err(ApiError::bad_request(format!("The request's body could not be read: {error}"))),
        Err(_) => Err(ApiError::new(408, "PSYNC_S2001", format!("The request's body took over {BODY_TIMEOUT:?}"))),
    }
}
