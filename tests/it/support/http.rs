//! Blocking HTTP requests.

use std::sync::LazyLock;

use reqwest::header::HeaderMap;
use reqwest::{Client, Method, RequestBuilder};
use serde_json::Value;

use super::wait::{PATIENCE, block_on};

static CLIENT: LazyLock<Client> =
    LazyLock::new(|| Client::builder().no_proxy().tls_certs_only([]).pool_max_idle_per_host(0).build().unwrap());

/// A request, on a connection of its own.
pub struct Http(RequestBuilder);

impl Http {
    pub fn new(method: Method, url: &str) -> Self {
        Self(CLIENT.request(method, url))
    }

    pub fn get(url: &str) -> Self {
        Self::new(Method::GET, url)
    }

    pub fn post(url: &str) -> Self {
        Self::new(Method::POST, url)
    }

    pub fn header(self, name: &str, value: &str) -> Self {
        Self(self.0.header(name, value))
    }

    pub fn token(self, token: &str) -> Self {
        self.header("authorization", &format!("Token {token}"))
    }

    pub fn json(self, body: &Value) -> Self {
        Self(self.0.json(body))
    }

    pub fn body(self, content_type: &str, body: impl Into<Vec<u8>>) -> Self {
        Self(self.0.header("content-type", content_type).body(body.into()))
    }

    /// Returns once the headers are in, for a reply that does not end.
    pub async fn open(self) -> reqwest::Result<reqwest::Response> {
        self.0.send().await
    }

    /// Reads the whole reply.
    pub fn try_send(self) -> reqwest::Result<Reply> {
        block_on(async {
            let response = self.0.timeout(PATIENCE).send().await?;
            let (status, headers) = (response.status().as_u16(), response.headers().clone());
            Ok(Reply { status, headers, text: String::from_utf8_lossy(&response.bytes().await?).into_owned() })
        })
    }

    #[track_caller]
    pub fn send(self) -> Reply {
        self.try_send().unwrap()
    }
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
}

impl Reply {
    #[track_caller]
    pub fn json(&self) -> Value {
        match serde_json::from_str(&self.text) {
            Ok(json) => json,
            Err(error) => panic!("{error} in {self:?}"),
        }
    }

    /// Requires status 200, and returns what the reply wraps in `data`.
    #[track_caller]
    pub fn data(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.text);
        self.json()["data"].take()
    }
}
