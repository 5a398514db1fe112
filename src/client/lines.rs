//! A response's bytes as a stream of lines.
//!
//! Invariant: all progress lives in the stream, not in a future of the caller's, so giving up on
//! `next()` loses no byte. Only the token ends it early.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt};
use tokio_util::sync::CancellationToken;

use super::Error;
use crate::protocol::{Encoding, Line, LineDecoder};

/// Three of the server's keepalive periods.
pub(super) const SILENCE_LIMIT: Duration = Duration::from_secs(60);

/// The lines of one sync response, for one consumer.
///
/// It ends when the server ends the response, when its token is cancelled, or after an error.
/// `next()` is cancel safe. Lines of unknown kinds are skipped.
#[must_use = "streams do nothing unless polled"]
pub struct Lines(BoxStream<'static, Result<Line, Error>>);

impl Lines {
    pub(super) fn new(
        content_type: &str,
        body: BoxStream<'static, Result<Bytes, Error>>,
        stop: CancellationToken,
    ) -> Self {
        let decoder = LineDecoder::new(Encoding::from_content_type(content_type));
        let lines = stream::try_unfold((decoder, body), |(mut decoder, mut body)| async move {
            loop {
                if let Some(line) = decoder.next_line().map_err(|error| Error::Protocol(error.to_string()))? {
                    return Ok(Some((line, (decoder, body))));
                }
                match tokio::time::timeout(SILENCE_LIMIT, body.next()).await.map_err(|_| silence())? {
                    Some(bytes) => decoder.push(&bytes?),
                    None if decoder.is_mid_line() => return Err(Error::Connection("it ended within a line".into())),
                    None => return Ok(None),
                }
            }
        });
        Self(lines.take_until(stop.cancelled_owned()).fuse().boxed())
    }
}

pub(super) fn silence() -> Error {
    Error::Connection(format!("the server has sent nothing for {} s", SILENCE_LIMIT.as_secs()))
}

impl Stream for Lines {
    type Item = Result<Line, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(context)
    }
}
