//! Signatures in the Standard Webhooks format.

use aws_lc_rs::hmac;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use pg_deputy_core::secret::Secret;
use pg_deputy_core::{Time, crypto};
use reqwest::header::HeaderMap;

/// How far a message's timestamp may be from the receiver's clock, in seconds.
const TOLERANCE: Time = 300.0;

#[derive(Clone)]
pub struct Key(hmac::Key);

impl Key {
    /// `whsec_` and base64, or any other text, whose bytes are then the key.
    pub fn new(secret: &Secret) -> Result<Self, String> {
        let bytes = match secret.expose().strip_prefix("whsec_") {
            Some(encoded) => STANDARD.decode(encoded).ok().filter(|bytes| !bytes.is_empty()),
            None => Some(secret.expose().into()),
        };
        let bytes = bytes.ok_or("what follows whsec_ in a webhook secret must be base64")?;
        Ok(Self(hmac::Key::new(hmac::HMAC_SHA256, &bytes)))
    }

    /// The value of `webhook-signature`.
    pub fn sign(&self, id: &str, timestamp: u64, body: &[u8]) -> String {
        let signed = [format!("{id}.{timestamp}.").as_bytes(), body].concat();
        format!("v1,{}", STANDARD.encode(hmac::sign(&self.0, &signed)))
    }

    pub fn verifies(&self, headers: &HeaderMap, body: &[u8], now: Time) -> bool {
        let header = |name| headers.get(name).and_then(|v| v.to_str().ok()).unwrap_or_default();
        let timestamp = header("webhook-timestamp").parse().unwrap_or_default();
        let expected = self.sign(header("webhook-id"), timestamp, body);
        let mut given = header("webhook-signature").split(' ');
        (timestamp as Time - now).abs() <= TOLERANCE
            && given.any(|given| crypto::secrets_match(given.as_bytes(), expected.as_bytes()))
    }
}
