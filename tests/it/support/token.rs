//! The credentials that every test service accepts.

use aws_lc_rs::hmac;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::{Value, json};

use super::service::merge;

pub const ADMIN_TOKEN: &str = "an-admin-token-for-tests-only-0123456789";
pub const AUDIENCE: &str = "tests";
pub const KEY_ID: &str = "test-key";
pub const SECRET: &[u8] = b"a signing secret for tests only, 0123456789";

/// The key that verifies these tokens.
pub fn jwk() -> Value {
    json!({"kty": "oct", "alg": "HS256", "kid": KEY_ID, "k": URL_SAFE_NO_PAD.encode(SECRET)})
}

/// A token that lasts an hour.
pub fn token(user: &str) -> String {
    token_with(json!({"sub": user}))
}

/// `claims` are laid over `aud`, `iat` and `exp`; a null removes one.
pub fn token_with(claims: Value) -> String {
    let mut payload = json!({"aud": AUDIENCE, "iat": unix_seconds(), "exp": unix_seconds() + 3600});
    merge(&mut payload, claims);
    let header = json!({"alg": "HS256", "kid": KEY_ID});
    let signed = [header, payload].map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    let signature = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, SECRET), signed.as_bytes());
    format!("{signed}.{}", URL_SAFE_NO_PAD.encode(signature))
}

pub fn unix_seconds() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap().as_secs()
}
