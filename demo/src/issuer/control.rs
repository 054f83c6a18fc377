//! Endpoints for tests, served only with `--control`.

use axum::extract::{Path, State};
use axum::routing::{delete, get, post};
use axum::{Json, Router};
use pg_deputy_core::crypto::random_id;
use pg_deputy_core::jws::Object;
use pg_deputy_core::key::SigningKey;
use serde_json::{Value, json};

use super::approvals::Decision;
use super::behaviour::overlay;
use super::clients::Client;
use super::protocol::{Error, error};
use super::{Issuer, Shared, public_jwk};

const RECENT_CALLS: usize = 200;

pub fn routes() -> Router<Shared> {
    Router::new()
        .route("/tokens", post(mint))
        .route("/counts", get(counts))
        .route("/requests", get(recent_calls))
        .route("/pending", get(pending))
        .route("/pending/{id}", post(answer))
        .route("/clients", post(add_client))
        .route("/keys", post(rotate_key))
        .route("/keys/{kid}", delete(withdraw_key))
        .route("/nonce", post(rotate_nonce))
        .route("/behaviour", post(behave))
}

impl Issuer {
    pub fn record(&mut self, call: Value) {
        if self.recent_calls.len() == RECENT_CALLS {
            self.recent_calls.pop_front();
        }
        self.recent_calls.push_back(call);
    }
}

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Mint {
    subject: String,
    lifetime: i64,
    opaque: bool,
    claims: Object,
}

async fn mint(State(issuer): State<Shared>, Json(mint): Json<Mint>) -> Json<Value> {
    let mut issuer = issuer.lock().await;
    let client = Client::chat_app().client_id;
    let mut claims = issuer.claims(&mint.subject, &client, mint.lifetime, None);
    claims["aud"] = json!(client);
    Json(match overlay(claims, mint.claims) {
        Value::Object(claims) if mint.opaque => {
            let token = random_id();
            issuer.opaque_tokens.insert(token.clone(), claims);
            json!(token)
        }
        claims => issuer.token_response(claims)["access_token"].take(),
    })
}

async fn counts(State(issuer): State<Shared>) -> Json<Value> {
    Json(json!(issuer.lock().await.counts))
}

async fn recent_calls(State(issuer): State<Shared>) -> Json<Value> {
    Json(json!(issuer.lock().await.recent_calls))
}

async fn pending(State(issuer): State<Shared>) -> Json<Vec<Value>> {
    Json(issuer.lock().await.pending(None))
}

async fn answer(
    State(issuer): State<Shared>,
    Path(id): Path<String>,
    Json(decision): Json<Decision>,
) -> Result<(), Error> {
    issuer.lock().await.answer(&id, None, decision.action)
}

async fn add_client(State(issuer): State<Shared>, Json(client): Json<Client>) -> Result<(), Error> {
    issuer.lock().await.register(client)
}

async fn rotate_key(State(issuer): State<Shared>) -> Json<Value> {
    let mut issuer = issuer.lock().await;
    let key = SigningKey::generate();
    issuer.published.push(public_jwk(&key));
    issuer.key = key;
    Json(json!(issuer.key.thumbprint()))
}

async fn withdraw_key(State(issuer): State<Shared>, Path(kid): Path<String>) -> Result<(), Error> {
    let mut issuer = issuer.lock().await;
    let index = issuer.published.iter().position(|key| key["kid"] == kid);
    issuer.published.remove(index.ok_or_else(|| error("not_found", "no such key is published"))?);
    Ok(())
}

async fn rotate_nonce(State(issuer): State<Shared>) {
    issuer.lock().await.nonce = random_id();
}

async fn behave(State(issuer): State<Shared>, Json(changes): Json<Object>) -> Result<(), Error> {
    let mut issuer = issuer.lock().await;
    issuer.behaviour = serde_json::from_value(overlay(json!(issuer.behaviour), changes))
        .map_err(|why| error("invalid_request", why.to_string()))?;
    Ok(())
}
