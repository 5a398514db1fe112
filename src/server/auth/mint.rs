//! Signs tokens with a shared secret from the config, for development and for support work.
//!
//! Invariant: unless its claims are overridden, a minted token is one that the same config accepts.

use std::time::Duration;

use aws_lc_rs::hmac;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::json;

use super::key::{self, Algorithm, KeyError};
use crate::config::ClientAuth;
use crate::ids::unix_ms;
use crate::protocol::JsonObject;

#[derive(Clone, Debug)]
pub struct Mint {
    pub user: String,
    pub lifetime: Duration,
    /// Laid over `sub`, `aud`, `iat` and `exp`.
    pub claims: JsonObject,
}

#[derive(Debug, thiserror::Error)]
pub enum MintError {
    #[error(transparent)]
    Key(#[from] KeyError),
    #[error(
        "the config holds no shared secret to sign a token with; take a token from your auth provider, or add \
         {{kty: oct, alg: HS256, kid: dev, k: <32 random bytes in base64url>}} to client_auth.jwks.keys"
    )]
    NoSecret,
    #[error("no token can pass while client_auth.audience is empty; add a name to it")]
    NoAudience,
    #[error("a token must name a user")]
    NoUser,
    #[error("a token must last from 1s to {}", humantime::format_duration(Duration::from_secs(*.0)))]
    Lifetime(u64),
}

/// Signs with the first shared secret.
pub fn mint(auth: &ClientAuth, wanted: &Mint) -> Result<String, MintError> {
    let keys = key::inline(auth)?;
    let signer = keys.iter().find_map(|key| {
        let algorithm = key.algorithm.unwrap_or(Algorithm::Hs256);
        Some((key, algorithm, hmac::Key::new(algorithm.hmac()?, key.secret()?)))
    });
    let (key, algorithm, secret) = signer.ok_or(MintError::NoSecret)?;
    let audience = *key.issuer.audience(&auth.audience).first().ok_or(MintError::NoAudience)?;
    let (now, lifetime) = (unix_ms() / 1000, wanted.lifetime.as_secs());
    if !(1..=key.issuer.longest_lifetime()).contains(&lifetime) {
        return Err(MintError::Lifetime(key.issuer.longest_lifetime()));
    }
    if wanted.user.is_empty() {
        return Err(MintError::NoUser);
    }

    let mut header = json!({"alg": algorithm, "typ": "JWT"});
    if let Some(id) = &key.id {
        header["kid"] = json!(id);
    }
    let mut payload = json!({"sub": wanted.user, "aud": audience, "iat": now, "exp": now + lifetime});
    for (name, value) in &wanted.claims {
        payload[name] = value.clone();
    }
    let signed = [header, payload].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    Ok(format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(hmac::sign(&secret, signed.as_bytes()))))
}
