//! Registered clients, and how they authenticate.

use axum::http::{HeaderMap, header};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use pg_deputy_core::crypto::secrets_match;
use pg_deputy_core::jwk::KeySet;
use pg_deputy_core::jws::text;
use pg_deputy_core::secret::Secret;
use pg_deputy_core::token::{Trust, UnverifiedToken};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use url::{Host, Url};

use super::Issuer;
use super::protocol::{Error, Params, error, require};
use crate::now;

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Client {
    pub client_id: String,
    client_secret: Option<Secret>,
    jwks: Value,
    /// Without it, any method that the client has a credential for.
    auth_method: Option<Method>,
    pub delivery: Delivery,
    pub notification_endpoint: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
enum Method {
    #[serde(rename = "client_secret_basic")]
    Basic,
    #[serde(rename = "client_secret_post")]
    Post,
    #[serde(rename = "private_key_jwt")]
    Assertion,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Delivery {
    #[default]
    Poll,
    Ping,
    Push,
}

impl Client {
    pub fn chat_app() -> Self {
        Self {
            client_id: "chat-app".into(),
            client_secret: Some(Secret::new("chat-app-secret")),
            ..Self::default()
        }
    }
}

impl Issuer {
    pub fn register(&mut self, client: Client) -> Result<(), Error> {
        require(
            client.delivery == Delivery::Poll
                || client.notification_endpoint.as_deref().and_then(loopback_url).is_some(),
            "invalid_client_metadata",
            "ping and push need a notification_endpoint on loopback",
        )?;
        self.clients.insert(client.client_id.clone(), client);
        Ok(())
    }

    /// The client that is calling the endpoint at `path`.
    pub fn authenticate(
        &mut self,
        path: &str,
        headers: &HeaderMap,
        params: &Params,
    ) -> Result<Client, Error> {
        let presented = presented_credential(headers, params);
        let method = presented.as_ref().map(|(method, ..)| method);
        self.record(json!({
            "path": path,
            "auth": method,
            "form": Value::from_iter(params.0.iter().cloned()),
        }));
        let refused = || error("invalid_client", "the client is unknown, or its credential wrong");
        let (method, id, credential) = presented.ok_or_else(refused)?;
        let client = self.clients.get(&id).ok_or_else(refused)?.clone();
        let is_genuine = match method {
            Method::Assertion => self.accepts_assertion(&client, path, &credential),
            Method::Basic | Method::Post => client.client_secret.as_ref().is_some_and(|secret| {
                secrets_match(secret.expose().as_bytes(), credential.as_bytes())
            }),
        };
        let is_allowed = client.auth_method.is_none_or(|only| only == method);
        if is_genuine && is_allowed { Ok(client) } else { Err(refused()) }
    }

    /// RFC 7523 section 3.
    fn accepts_assertion(&mut self, client: &Client, path: &str, assertion: &str) -> bool {
        let (Ok(assertion), Ok(keys)) =
            (UnverifiedToken::parse(assertion), KeySet::parse(client.jwks.to_string().as_bytes()))
        else {
            return false;
        };
        let audiences = ["", "/token", path].map(|path| format!("{}{path}", self.url));
        audiences.iter().any(|audience| {
            let trust =
                Trust { issuer: &client.client_id, audience, subject_claim: "sub", keys: &keys };
            assertion.verify(&trust, now()).is_ok_and(|verified| {
                self.used_ids.is_first_use(verified.id(), verified.expires_at())
            })
        })
    }
}

/// The only kind of address that this issuer redirects to or calls.
pub fn loopback_url(text: &str) -> Option<Url> {
    Url::parse(text).ok().filter(|url| {
        matches!(url.scheme(), "http" | "https")
            && match url.host() {
                Some(Host::Ipv4(address)) => address.is_loopback(),
                Some(Host::Ipv6(address)) => address.is_loopback(),
                host => host == Some(Host::Domain("localhost")),
            }
    })
}

/// The method, the client's id, and its secret or assertion.
fn presented_credential(headers: &HeaderMap, params: &Params) -> Option<(Method, String, String)> {
    if let Some(authorization) = headers.get(header::AUTHORIZATION) {
        let pair = STANDARD.decode(authorization.as_bytes().strip_prefix(b"Basic ")?).ok()?;
        let (id, secret) = str::from_utf8(&pair).ok()?.split_once(':')?;
        Some((Method::Basic, form_decode(id), form_decode(secret)))
    } else if let Some(assertion) = params.get("client_assertion") {
        const JWT_BEARER: &str = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer";
        params.get("client_assertion_type").filter(|kind| *kind == JWT_BEARER)?;
        let claims = UnverifiedToken::parse(assertion).ok()?.claims;
        Some((Method::Assertion, text(&claims, "sub")?.into(), assertion.into()))
    } else {
        Some((Method::Post, params.get("client_id")?.into(), params.get("client_secret")?.into()))
    }
}

/// RFC 6749 section 2.3.1 has both halves of a Basic credential form-encoded.
fn form_decode(text: &str) -> String {
    let field = format!("={text}");
    url::form_urlencoded::parse(field.as_bytes()).map(|(_, value)| value).collect()
}
