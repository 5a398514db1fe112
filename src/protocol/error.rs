//! The body of every refusal.
//!
//! Invariant: the status is 401, and the code starts with `PSYNC_S21` or `PSYNC_S22`, only when the
//! token is at fault or cannot be checked. SDKs discard their token on those and on nothing else.

use serde::{Deserialize, Serialize};

use super::DecodeError;

/// Displays as RSocket carries it: `[PSYNC_S2103] description`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("[{code}] {description}")]
#[serde(default)]
pub struct ApiError {
    pub code: String,
    pub status: u16,
    pub description: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub details: Option<String>,
    pub name: String,
}

/// An [`ApiError`] as HTTP carries it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ErrorBody {
    pub error: ApiError,
}

impl ApiError {
    pub fn new(status: u16, code: &str, description: impl Into<String>) -> Self {
        let name = match (status, code) {
            (400, _) => "ValidationError",
            (401, _) => "AuthorizationError",
            (404, "PSYNC_S2002") => "RouteNotFound",
            (500, "PSYNC_S2001") => "InternalServerError",
            _ => "ServiceError",
        };
        Self { code: code.into(), status, description: description.into(), details: None, name: name.into() }
    }

    pub fn with_details(self, details: impl Into<String>) -> Self {
        Self { details: Some(details.into()), ..self }
    }

    pub fn bad_request(description: impl Into<String>) -> Self {
        Self::new(400, "PSYNC_S2001", description)
    }

    pub fn unauthorized(code: &str, description: impl Into<String>) -> Self {
        Self::new(401, code, description)
    }

    pub fn not_found(method: &str, path: &str) -> Self {
        Self::new(404, "PSYNC_S2002", format!("There is no route {method} {path}"))
    }

    pub fn internal(description: impl Into<String>) -> Self {
        Self::new(500, "PSYNC_S2001", description)
    }

    /// The same request may succeed later, or on another server.
    pub fn unavailable(description: impl Into<String>) -> Self {
        Self::new(503, "PSYNC_S2003", description)
    }
}

impl From<DecodeError> for ApiError {
    fn from(error: DecodeError) -> Self {
        // The cause may quote the request, which can be long.
        let cause: String = error.to_string().chars().take(300).collect();
        Self::bad_request(format!("The request is malformed: {cause}")).with_details(cause)
    }
}

/// The credential in an `Authorization` header: `Token <value>` or `Bearer <value>`.
pub fn credential(header: &str) -> Option<&str> {
    header.strip_prefix("Token ").or_else(|| header.strip_prefix("Bearer "))
}
