//! POST requests that prove the agent's key (RFC 9449).

use std::collections::HashMap;
use std::sync::Mutex;

use pg_deputy_core::key::SigningKey;
use pg_deputy_core::secret::Secret;
use pg_deputy_core::{crypto, proof};
use pg_deputy_support::{lock, now};
use reqwest::{RequestBuilder, Response};
use url::Url;

pub struct Prover {
    pub http: reqwest::Client,
    key: SigningKey,
    nonces: Mutex<HashMap<Url, String>>,
}

impl Prover {
    pub fn new(http: reqwest::Client, key: SigningKey) -> Self {
        Self { http, key, nonces: Mutex::default() }
    }

    /// Sends a fresh proof, and once more if the server refuses and names a new nonce.
    pub async fn post(
        &self,
        url: &Url,
        token: Option<&Secret>,
        fill: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> reqwest::Result<Response> {
        let hash = token.map(|token| crypto::sha256(token.expose().as_bytes()));
        let mut may_retry = true;
        loop {
            let nonce = lock(&self.nonces).get(url).cloned();
            let proof = proof::Request {
                method: "POST",
                target: url.as_str(),
                nonce: nonce.as_deref(),
                token_hash: hash.as_ref(),
            };
            let mut request =
                self.http.post(url.clone()).header("DPoP", proof.sign(&self.key, now()));
            if let Some(token) = token {
                request = request.header("Authorization", format!("DPoP {}", token.expose()));
            }
            let response = fill(request).send().await?;
            let named = response.headers().get("DPoP-Nonce").and_then(|value| value.to_str().ok());
            let Some(named) = named.filter(|named| Some(*named) != nonce.as_deref()) else {
                return Ok(response);
            };
            lock(&self.nonces).insert(url.clone(), named.into());
            if !(response.status().is_client_error() && std::mem::take(&mut may_retry)) {
                return Ok(response);
            }
        }
    }
}
