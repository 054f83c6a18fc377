//! The token endpoint, token exchange (RFC 8693), and the making of tokens.

use axum::extract::State;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use axum::{Form, Json};
use pg_deputy_core::crypto::random_id;
use pg_deputy_core::jwk::KeySet;
use pg_deputy_core::jws::{text, texts};
use pg_deputy_core::scope::Scopes;
use pg_deputy_core::token::{Trust, UnverifiedToken};
use serde_json::{Value, json};

use super::clients::Client;
use super::protocol::{Error, Params, error, require};
use super::{Issuer, Shared, ciba};
use crate::now;

pub const EXCHANGE: &str = "urn:ietf:params:oauth:grant-type:token-exchange";
/// Of an exchanged or step-up token whose request names none.
pub const DEFAULT_AUDIENCE: &str = "shop-db";
pub const ACCESS_TOKEN: &str = "urn:ietf:params:oauth:token-type:access_token";
const JWT: &str = "urn:ietf:params:oauth:token-type:jwt";

pub async fn grant(
    State(issuer): State<Shared>,
    headers: HeaderMap,
    Form(params): Form<Params>,
) -> Response {
    let mut issuer = issuer.lock().await;
    let result = issuer.grant(&headers, &params);
    issuer.respond(result)
}

impl Issuer {
    fn grant(&mut self, headers: &HeaderMap, params: &Params) -> Result<Value, Error> {
        let client = self.authenticate("/token", headers, params)?;
        let holder = self.proven_key("/token", headers)?;
        let holder = holder.as_deref();
        match params.required("grant_type")? {
            "authorization_code" => self.redeem_code(&client, params, holder),
            "client_credentials" => Ok(self.client_token(&client, params, holder)),
            EXCHANGE => self.exchange(&client, params, holder),
            ciba::GRANT => self.poll(&client, params, holder),
            _ => Err(error("unsupported_grant_type", "see grant_types_supported")),
        }
    }

    fn client_token(&self, client: &Client, params: &Params, holder: Option<&str>) -> Value {
        let id = &client.client_id;
        let mut claims = self.claims(id, id, self.behaviour.token_lifetime, holder);
        claims["aud"] = params.audience().unwrap_or(json!(self.url));
        self.token_response(claims)
    }

    fn exchange(
        &mut self,
        client: &Client,
        params: &Params,
        holder: Option<&str>,
    ) -> Result<Value, Error> {
        let user = self.presented(params, "subject_token")?;
        let actor = params.get("actor_token").map(|_| self.presented(params, "actor_token"));
        let actor = actor.transpose()?;
        // A delegation hands the token to another agent, which has its own key.
        let proved = actor.as_ref().unwrap_or(&user);
        require(
            proved["cnf"]["jkt"].as_str().is_none_or(|key| holder == Some(key)),
            "invalid_grant",
            "the token is bound to a key that this request does not prove",
        )?;
        let granted = user["scope"].as_str();
        let scope = params.get("scope").or(granted);
        require(
            scope.zip(granted).is_none_or(|(scope, granted)| {
                Scopes::parse(scope).is_subset(&Scopes::parse(granted))
            }),
            "invalid_scope",
            "an exchange only narrows the subject token's scope",
        )?;

        let subject = user["sub"].as_str().unwrap_or_default();
        let mut claims =
            self.claims(subject, &client.client_id, self.behaviour.token_lifetime, holder);
        claims["aud"] = params.audience().unwrap_or(json!(DEFAULT_AUDIENCE));
        claims["scope"] = json!(scope);
        claims["act"] = match actor {
            Some(actor) => without_nulls(json!({ "sub": actor["sub"], "act": user["act"] })),
            None => user["act"].clone(),
        };
        for (name, value) in user.as_object().into_iter().flatten() {
            let is_about_the_token = ["cnf", "nbf"].contains(&name.as_str());
            if !is_about_the_token && (claims.get(name).is_none() || name == "preferred_username") {
                claims[name] = value.clone();
            }
        }
        self.count("exchanges");
        let mut response = self.token_response(self.behaviour.distort(claims));
        response["issued_token_type"] = json!(ACCESS_TOKEN);
        Ok(response)
    }

    /// The claims of the token in the parameter `name`, which must be ours and current.
    fn presented(&self, params: &Params, name: &str) -> Result<Value, Error> {
        let kind = params.required(&format!("{name}_type"))?;
        require([ACCESS_TOKEN, JWT].contains(&kind), "invalid_request", "unsupported token type")?;
        let token = params.required(name)?;
        let refused = |why: &str| error("invalid_grant", format!("{name}: {why}"));
        if let Some(claims) = self.opaque_tokens.get(token) {
            let is_current = claims.get("exp").and_then(Value::as_f64) > Some(now());
            return is_current.then(|| json!(claims)).ok_or_else(|| refused("it has expired"));
        }
        let token = UnverifiedToken::parse(token).map_err(|refusal| refused(&refusal.message))?;
        let keys = KeySet::parse(self.jwks().to_string().as_bytes()).map_err(refused)?;
        // Any client may exchange any token of ours, whatever it was meant for.
        let audience = texts(&token.claims, "aud").next().unwrap_or_default();
        let trust = Trust { issuer: &self.url, audience, subject_claim: "sub", keys: &keys };
        token.verify(&trust, now()).map_err(|refusal| refused(&refusal.message))?;
        text(&token.claims, "client_id").ok_or_else(|| refused("it is not an access token"))?;
        Ok(Value::Object(token.claims))
    }

    /// What every access token says.
    pub fn claims(
        &self,
        subject: &str,
        client: &str,
        lifetime: i64,
        holder: Option<&str>,
    ) -> Value {
        let issued_at = now() as i64;
        json!({
            "iss": self.url,
            "sub": subject,
            "preferred_username": subject,
            "client_id": client,
            "iat": issued_at,
            "exp": issued_at.saturating_add(lifetime),
            "jti": random_id(),
            "cnf": holder.map(|thumbprint| json!({ "jkt": thumbprint })),
        })
    }

    pub fn token_response(&self, claims: Value) -> Value {
        let claims = without_nulls(claims);
        without_nulls(json!({
            "access_token": self.sign("at+jwt", &claims),
            "token_type": if claims["cnf"].is_null() { "Bearer" } else { "DPoP" },
            "expires_in": claims["exp"].as_f64().map(|exp| (exp - now()).ceil() as i64),
            "scope": claims["scope"],
            "authorization_details": claims["authorization_details"],
        }))
    }

    pub fn id_token(&self, subject: &str, client: &str, mut claims: Value) -> String {
        let issued_at = now() as i64;
        claims["iss"] = json!(self.url);
        claims["sub"] = json!(subject);
        claims["preferred_username"] = json!(subject);
        claims["aud"] = json!(client);
        claims["iat"] = json!(issued_at);
        claims["exp"] = json!(issued_at + 300);
        self.sign("JWT", &without_nulls(claims))
    }

    pub fn respond(&self, result: Result<Value, Error>) -> Response {
        let nonce = self.behaviour.require_nonce.then(|| [("dpop-nonce", self.nonce.clone())]);
        ([(header::CACHE_CONTROL, "no-store")], nonce, result.map(Json)).into_response()
    }

    fn sign(&self, kind: &str, claims: &Value) -> String {
        self.key.sign(json!({ "typ": kind, "kid": self.key.thumbprint() }), claims)
    }
}

pub fn without_nulls(mut object: Value) -> Value {
    if let Some(members) = object.as_object_mut() {
        members.retain(|_, value| !value.is_null());
    }
    object
}
