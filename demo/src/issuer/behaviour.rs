//! What tests can change about the issuer, including the ways in which real ones go wrong.

use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use pg_deputy_core::jws::Object;
use serde::{Deserialize, Serialize};
use serde_json::{Number, Value, json};

use super::Shared;
use super::ciba::Answer;

/// Times are in seconds.
#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Behaviour {
    pub token_lifetime: i64,
    pub step_up_lifetime: i64,
    pub request_lifetime: u32,
    pub interval: Option<Number>,
    /// How many of the next polls are told to slow down.
    pub slow_down: u32,
    pub require_nonce: bool,
    /// Whether RFC 9396 is offered. If not, details are dropped without a word.
    pub authorization_details: bool,
    pub step_up_audience: Option<String>,
    pub auto_answer: Option<Answer>,
    unbound: bool,
    extra_scope: Option<String>,
    iat_offset: i64,
    /// Replaces claims of exchanged and step-up tokens. A null removes one.
    claims: Object,
    delay: f64,
    fault: Option<Fault>,
    /// Limits `delay` and `fault` to these paths.
    paths: Vec<String>,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
enum Fault {
    Unavailable,
    Malformed,
    Oversized,
    Hang,
}

impl Default for Behaviour {
    fn default() -> Self {
        Self {
            token_lifetime: 300,
            step_up_lifetime: 120,
            request_lifetime: 120,
            interval: Some(1.into()),
            slow_down: 0,
            require_nonce: true,
            authorization_details: true,
            step_up_audience: None,
            auto_answer: None,
            unbound: false,
            extra_scope: None,
            iat_offset: 0,
            claims: Object::new(),
            delay: 0.0,
            fault: None,
            paths: Vec::new(),
        }
    }
}

impl Behaviour {
    pub fn distort(&self, mut claims: Value) -> Value {
        if self.unbound {
            claims["cnf"] = Value::Null;
        }
        if let Some(extra) = &self.extra_scope {
            let scope = claims["scope"].as_str().unwrap_or_default();
            claims["scope"] = json!(format!("{scope} {extra}").trim_start());
        }
        claims["iat"] = json!(claims["iat"].as_i64().map(|t| t.saturating_add(self.iat_offset)));
        overlay(claims, self.claims.clone())
    }
}

pub fn overlay(mut object: Value, changes: Object) -> Value {
    for (name, value) in changes {
        object[name] = value;
    }
    object
}

/// Counts fetches, answered or not, and then delays or spoils the answer.
pub async fn misbehave(State(issuer): State<Shared>, request: Request, next: Next) -> Response {
    let (delay, fault) = {
        let mut issuer = issuer.lock().await;
        let path = request.uri().path();
        if path == "/jwks" {
            issuer.count("jwks");
        } else if path.starts_with("/.well-known/") {
            issuer.count("discovery");
        }
        let Behaviour { delay, fault, paths, .. } = &issuer.behaviour;
        let applies = paths.is_empty() || paths.iter().any(|only| only == path);
        if applies { (*delay, *fault) } else { (0.0, None) }
    };
    if delay > 0.0 {
        tokio::time::sleep(Duration::try_from_secs_f64(delay).unwrap_or(Duration::MAX)).await;
    }
    let as_json = [(header::CONTENT_TYPE, "application/json")];
    match fault {
        None => next.run(request).await,
        Some(Fault::Unavailable) => StatusCode::SERVICE_UNAVAILABLE.into_response(),
        Some(Fault::Malformed) => (as_json, r#"{"keys": [{"access_token": <html>"#).into_response(),
        Some(Fault::Oversized) => (as_json, " ".repeat(16 << 20) + "{}").into_response(),
        Some(Fault::Hang) => std::future::pending().await,
    }
}
