//! The authorization code flow with PKCE (RFC 7636).

use axum::Form;
use axum::extract::{Query, State};
use axum::http::header;
use axum::response::{Html, IntoResponse, Redirect, Response};
use pg_deputy_core::Time;
use pg_deputy_core::crypto::{encode, random_id, sha256};
use serde_json::{Value, json};
use url::Url;

use super::clients::{Client, loopback_url};
use super::protocol::{Error, Params, error, require};
use super::{Issuer, Shared};
use crate::now;

pub const COOKIE: &str = "deputy_session";
const USERS: [&str; 2] = ["alice", "bob"];
const CODE_LIFETIME: Time = 60.0;
/// Long enough that the demo's psql line works for a working day.
const USER_TOKEN_LIFETIME: i64 = 8 * 3600;

pub struct Code {
    subject: String,
    request: Params,
    expires_at: Time,
}

pub struct Session {
    pub subject: String,
    /// Of the application that the user signed in to.
    pub origin: String,
}

pub async fn page(
    State(issuer): State<Shared>,
    Query(params): Query<Params>,
) -> Result<Response, Error> {
    issuer.lock().await.check_authorization_request(&params)?;
    let fields: String = params
        .0
        .iter()
        .filter(|(name, _)| name != "username")
        .map(|(name, value)| {
            format!(r#"<input type="hidden" name="{}" value="{}">"#, escape(name), escape(value))
        })
        .collect();
    let page = include_str!("sign_in.html")
        .replace("<!-- client -->", &escape(params.required("client_id")?))
        .replace("<!-- fields -->", &fields);
    Ok(([(header::X_FRAME_OPTIONS, "DENY")], Html(page)).into_response())
}

pub async fn sign_in(
    State(issuer): State<Shared>,
    Form(params): Form<Params>,
) -> Result<Response, Error> {
    let mut issuer = issuer.lock().await;
    let mut redirect = issuer.check_authorization_request(&params)?;
    let subject = params.required("username")?.to_owned();
    require(USERS.contains(&&*subject), "access_denied", "the users are alice and bob")?;

    let (code, session) = (random_id(), random_id());
    redirect
        .query_pairs_mut()
        .append_pair("code", &code)
        .append_pair("iss", &issuer.url)
        .extend_pairs(params.get("state").map(|state| ("state", state)));
    let origin = redirect.origin().ascii_serialization();
    // Cookies ignore ports, so the path is what keeps this one from the application's server.
    let cookie = format!("{COOKIE}={session}; Path=/approvals; HttpOnly; SameSite=Strict");
    issuer.sessions.insert(session, Session { subject: subject.clone(), origin });
    issuer.codes.retain(|_, code| code.expires_at > now());
    issuer.codes.insert(code, Code { subject, request: params, expires_at: now() + CODE_LIFETIME });
    Ok(([(header::SET_COOKIE, cookie)], Redirect::to(redirect.as_str())).into_response())
}

impl Issuer {
    pub fn redeem_code(
        &mut self,
        client: &Client,
        params: &Params,
        holder: Option<&str>,
    ) -> Result<Value, Error> {
        let code = self.codes.remove(params.required("code")?);
        let Code { subject, request, .. } = code
            .filter(|code| code.expires_at > now())
            .ok_or_else(|| error("invalid_grant", "the code is unknown, used or expired"))?;
        let challenge = encode(sha256(params.required("code_verifier")?.as_bytes()));
        require(
            request.get("client_id") == Some(&client.client_id)
                && request.get("redirect_uri") == params.get("redirect_uri")
                && request.get("code_challenge") == Some(&challenge)
                && request.get("dpop_jkt").is_none_or(|key| holder == Some(key)),
            "invalid_grant",
            "the client, redirect_uri, code_verifier or key is not that of the request",
        )?;
        let mut claims = self.claims(&subject, &client.client_id, USER_TOKEN_LIFETIME, holder);
        claims["aud"] = params.audience().or(request.audience()).unwrap_or(json!(client.client_id));
        claims["scope"] = json!(request.get("scope"));
        let mut response = self.token_response(claims);
        if request.get("scope").is_some_and(|scope| scope.split(' ').any(|s| s == "openid")) {
            let nonce = json!({ "nonce": request.get("nonce") });
            response["id_token"] = json!(self.id_token(&subject, &client.client_id, nonce));
        }
        Ok(response)
    }

    /// Returns the `redirect_uri`.
    fn check_authorization_request(&self, params: &Params) -> Result<Url, Error> {
        let is_known = self.clients.contains_key(params.required("client_id")?);
        require(is_known, "invalid_request", "the client is unknown")?;
        require(
            params.get("response_type") == Some("code"),
            "unsupported_response_type",
            "response_type must be code",
        )?;
        require(
            params.get("code_challenge").is_some()
                && params.get("code_challenge_method") == Some("S256"),
            "invalid_request",
            "send a code_challenge with the method S256",
        )?;
        loopback_url(params.required("redirect_uri")?)
            .ok_or_else(|| error("invalid_request", "redirect_uri must be a URL on loopback"))
    }
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('"', "&quot;")
}
