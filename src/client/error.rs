//! What can go wrong in the client. No message holds a token.

use std::path::PathBuf;

pub(super) type Cause = Box<dyn std::error::Error + Send + Sync>;

/// A failure of a call, or of an attempt to sync (see [`super::Status::error`]).
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument makes no sense.
    #[error("{0}")]
    Usage(String),
    /// The folder could not be read or written.
    #[error("cannot use {}: {cause}", path.display())]
    Storage {
        /// The file or folder.
        path: PathBuf,
        /// Why.
        cause: std::io::Error,
    },
    /// The app's function for tokens failed.
    #[error("cannot get a token: {0}")]
    Token(Cause),
    /// The server could not be reached, fell silent or went away.
    #[error("the connection failed: {0}")]
    Connection(String),
    /// The server answered with an error.
    #[error("the server answered {status}: {message}")]
    Refused {
        /// The HTTP status.
        status: u16,
        /// The server's code and description.
        message: String,
    },
    /// The server sent something that the protocol does not allow.
    #[error("the server broke the protocol: {0}")]
    Protocol(String),
    /// These buckets did not add up. The app saw nothing of them, and they are downloaded again.
    #[error("the checksums of {0:?} are wrong, so they will be downloaded again")]
    Checksum(Vec<String>),
    /// The sync config has no stream of this name.
    #[error("the sync config has no stream named {0:?}; check its spelling")]
    UnknownStream(String),
    /// The server could not evaluate a subscription, so it brings no rows.
    #[error("the stream {stream} failed: {message}")]
    Stream {
        /// Which subscription.
        stream: super::StreamId,
        /// The server's reasons.
        message: String,
    },
}

impl From<reqwest::Error> for Error {
    fn from(error: reqwest::Error) -> Self {
        let place = error.url().map(|url| format!(" ({})", url.origin().ascii_serialization()));
        Self::Connection(crate::dial::cause(&error) + &place.unwrap_or_default())
    }
}
