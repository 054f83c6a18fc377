//! Who is calling: the checks and challenges of an OAuth protected resource (RFC 6750, 9449, 9728).

use std::sync::Mutex;

use axum::Json;
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use pg_deputy_core::endpoint::issuer_name;
use pg_deputy_core::proof::{self, ProvenKey};
use pg_deputy_core::reason::{Reason, Refusal};
use pg_deputy_core::scope::Scopes;
use pg_deputy_core::secret::Secret;
use pg_deputy_core::token::{UnverifiedToken, VerifiedToken};
use pg_deputy_core::{Time, crypto};
use pg_deputy_support::{lock, now};
use serde_json::{Value, json};
use url::Url;

use super::keys::Issuer;
use super::replay::{self, SeenProofs};
use crate::server::Caller;

pub const METADATA_PATH: &str = "/.well-known/oauth-protected-resource";

const ALGORITHMS: &str = "ES256 ES384 EdDSA PS256 PS384 PS512 RS256 RS384 RS512";

/// How far ahead a proof with no nonce may be dated, in seconds.
const AHEAD: Time = 2.0;

pub struct Resource {
    pub url: Url,
    pub issuer: Issuer,
    pub require_dpop: bool,
    /// What a caller needs to use every tool.
    pub scopes: Scopes,
    pub proofs: Proofs,
}

/// The memory of proofs dies with the process. So a proof that an earlier or a later process could
/// accept too, by its date, must carry this one's nonce.
pub struct Proofs {
    pub started: Time,
    nonce: String,
    seen: Mutex<SeenProofs>,
}

pub enum Denied {
    NoToken,
    Token(String),
    Proof(String),
    Nonce,
    Scope { wanted: Scopes, message: String },
    Later(StatusCode, String),
}

impl Proofs {
    pub fn new() -> Self {
        Self { started: now().ceil(), nonce: crypto::random_id(), seen: Mutex::default() }
    }
}

impl Resource {
    pub async fn metadata(&self) -> Result<Value, Denied> {
        Ok(json!({
            "resource": issuer_name(self.url.as_str()),
            "authorization_servers": [self.issuer.name().await.map_err(bad_token)?],
            "scopes_supported": self.scopes.iter().collect::<Vec<_>>(),
            "bearer_methods_supported": ["header"],
            "dpop_signing_alg_values_supported": ALGORITHMS.split(' ').collect::<Vec<_>>(),
            "dpop_bound_access_tokens_required": self.require_dpop,
        }))
    }

    pub fn metadata_url(&self) -> Url {
        let mut url = self.url.clone();
        url.set_path(&format!("{METADATA_PATH}{}", self.url.path().trim_end_matches('/')));
        url
    }

    pub async fn authenticate(&self, request: &Parts) -> Result<Caller, Denied> {
        let (is_dpop, text) = credentials(&request.headers).ok_or(Denied::NoToken)?;
        let token = UnverifiedToken::parse(text).map_err(bad_token)?;
        let token = self.issuer.verify(&token).await.map_err(bad_token)?;
        if is_dpop {
            self.check_proof(request, text, &token)?;
        } else if self.require_dpop || token.key_thumbprint().is_some() {
            return Err(Denied::Token(
                "proof_required: send a DPoP-bound token under the DPoP scheme, with a proof"
                    .into(),
            ));
        }
        Ok(Caller {
            token: Secret::new(text),
            user: token.subject().into(),
            scopes: Some(token.scopes().clone()),
            session: only(&request.headers, super::SESSION).map(Into::into),
            left: Default::default(),
        })
    }

    /// Offers each scheme that we take, with the error on the one that the caller tried.
    pub fn refuse(&self, denied: Denied, headers: &HeaderMap) -> Response {
        let mut scopes = self.scopes.clone();
        let (status, error, description) = match denied {
            Denied::NoToken => (
                StatusCode::UNAUTHORIZED,
                None,
                "send one Authorization header with an access token".into(),
            ),
            Denied::Token(why) => (StatusCode::UNAUTHORIZED, Some("invalid_token"), why),
            Denied::Proof(why) => (StatusCode::UNAUTHORIZED, Some("invalid_dpop_proof"), why),
            Denied::Nonce => {
                let why = "sign a new proof with the nonce in the DPoP-Nonce header";
                (StatusCode::UNAUTHORIZED, Some("use_dpop_nonce"), why.into())
            }
            Denied::Scope { wanted, message } => {
                scopes = wanted;
                (StatusCode::FORBIDDEN, Some("insufficient_scope"), message)
            }
            Denied::Later(status, why) => {
                let body = json!({ "error": "temporarily_unavailable", "error_description": why });
                return (status, [(header::RETRY_AFTER, "5")], Json(body)).into_response();
            }
        };
        let body =
            json!({ "error": error.unwrap_or("unauthorized"), "error_description": description });
        let mut response = (status, Json(body)).into_response();

        // One header, the scheme that was tried first: many clients read no further.
        let tried_dpop = credentials(headers).is_some_and(|(is_dpop, _)| is_dpop);
        let schemes: &[&str] = match (self.require_dpop, tried_dpop) {
            (true, _) => &["DPoP"],
            (false, true) => &["DPoP", "Bearer"],
            (false, false) => &["Bearer", "DPoP"],
        };
        let mut error_on_first = error;
        let challenges = schemes.iter().map(|scheme| {
            let mut parameters = vec![];
            if let Some(error) = error_on_first.take() {
                parameters
                    .extend([("error", error.into()), ("error_description", description.clone())]);
            }
            parameters.push(("resource_metadata", self.metadata_url().to_string()));
            parameters.push(("scope", scopes.to_string()));
            parameters.extend((*scheme == "DPoP").then(|| ("algs", ALGORITHMS.into())));
            let parameters =
                parameters.iter().map(|(name, value)| format!("{name}={}", quoted(value)));
            format!("{scheme} {}", parameters.collect::<Vec<_>>().join(", "))
        });
        let challenges = challenges.collect::<Vec<_>>().join(", ");
        let nonce = (error == Some("use_dpop_nonce")).then_some(("dpop-nonce", &self.proofs.nonce));
        for (name, value) in [("www-authenticate", &challenges)].into_iter().chain(nonce) {
            if let Ok(value) = HeaderValue::from_str(value) {
                response.headers_mut().insert(name, value);
            }
        }
        response
    }

    fn check_proof(
        &self,
        request: &Parts,
        text: &str,
        token: &VerifiedToken,
    ) -> Result<(), Denied> {
        let proof = only(&request.headers, "dpop")
            .ok_or_else(|| Denied::Proof("proof_required: send exactly one DPoP header".into()))?;
        let expected = proof::Request {
            method: request.method.as_str(),
            target: self.url.as_str(),
            nonce: None,
            token_hash: Some(&crypto::sha256(text.as_bytes())),
        };
        let key =
            expected.verify(proof, now()).map_err(|refusal| Denied::Proof(refusal.to_string()))?;
        token.check_binding(key.thumbprint()).map_err(bad_token)?;
        self.proofs.spend(proof, &key, token.subject())
    }
}

impl Proofs {
    fn spend(&self, proof: &str, key: &ProvenKey, user: &str) -> Result<(), Denied> {
        let issued_at = UnverifiedToken::parse(proof).and_then(|proof| proof.time("iat"));
        let is_ours = issued_at.is_ok_and(|time| {
            time.is_some_and(|time| (self.started..=now() + AHEAD).contains(&time))
        });
        if !key.claim("nonce").map_or(is_ours, |nonce| nonce == self.nonce) {
            return Err(Denied::Nonce);
        }
        let mut seen = lock(&self.seen);
        seen.spend(user, key.thumbprint(), key.id(), now()).map_err(|refused| match refused {
            replay::Refused::Replay => Denied::Proof(
                "proof_replayed: a proof works once: sign a new one for each request".into(),
            ),
            replay::Refused::Full => Denied::Later(
                StatusCode::TOO_MANY_REQUESTS,
                format!(
                    "a user may send {} requests in 10 minutes: slow down",
                    replay::MAX_PER_USER
                ),
            ),
        })
    }
}

fn bad_token(refusal: Refusal) -> Denied {
    match refusal.reason {
        Reason::KeysUnavailable => {
            Denied::Later(StatusCode::SERVICE_UNAVAILABLE, refusal.to_string())
        }
        _ => Denied::Token(refusal.to_string()),
    }
}

/// Whether the scheme is DPoP rather than Bearer, and the token.
fn credentials(headers: &HeaderMap) -> Option<(bool, &str)> {
    let (scheme, token) = only(headers, "authorization")?.split_once(' ')?;
    let is_dpop = scheme.eq_ignore_ascii_case("DPoP");
    (is_dpop || scheme.eq_ignore_ascii_case("Bearer")).then_some((is_dpop, token.trim()))
}

/// A header that was sent exactly once.
fn only<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    let mut values = headers.get_all(name).iter();
    values.next().filter(|_| values.next().is_none())?.to_str().ok()
}

/// With only the characters that RFC 6750 allows in a parameter.
fn quoted(text: &str) -> String {
    let barred = |c: char| !(' '..='~').contains(&c) || c == '"' || c == '\\';
    format!("\"{}\"", text.replace(barred, "?"))
}
