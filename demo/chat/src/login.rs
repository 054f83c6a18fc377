//! Sign-in: the authorization code flow with PKCE, for a token that only the MCP server accepts and
//! only the agent's key can use.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Query, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{AppendHeaders, IntoResponse, Redirect};
use pg_deputy_core::endpoint::issuer_name;
use pg_deputy_core::secret::Secret;
use pg_deputy_core::token::{UnverifiedToken, claim_text};
use pg_deputy_core::{Time, crypto};
use pg_deputy_support::now;
use serde::Deserialize;

use crate::session::{COOKIE, Session, cookie};
use crate::{App, Problem};

/// Holds `<state>.<PKCE verifier>`, which ties a sign-in to the browser that began it.
const PENDING: &str = "chat_login";

/// Refunds are not here: the user is asked for each one.
const SCOPE: &str = "openid orders:read";

pub async fn begin(State(app): State<Arc<App>>) -> impl IntoResponse {
    let (state, verifier) = (crypto::random_id(), crypto::random_id());
    let mut url = app.authorization_endpoint.clone();
    url.query_pairs_mut().extend_pairs([
        ("response_type", "code"),
        ("client_id", &app.options.client_id),
        ("redirect_uri", &redirect_uri(&app)),
        ("scope", SCOPE),
        ("resource", app.options.mcp.as_str()),
        ("state", &state),
        ("code_challenge", &crypto::encode(crypto::sha256(verifier.as_bytes()))),
        ("code_challenge_method", "S256"),
    ]);
    ([set_cookie(PENDING, &format!("{state}.{verifier}"), 600.0)], Redirect::to(url.as_str()))
}

#[derive(Deserialize)]
pub struct Callback {
    code: Option<Secret>,
    state: String,
    iss: Option<String>,
}

pub async fn finish(
    State(app): State<Arc<App>>,
    headers: HeaderMap,
    Query(callback): Query<Callback>,
) -> Result<impl IntoResponse, Problem> {
    let again =
        |why: &str| (StatusCode::BAD_REQUEST, format!("{why} Sign in again at {}", app.origin));
    let (_, verifier) = cookie(&headers, PENDING)
        .and_then(|pending| pending.split_once('.'))
        .filter(|(state, _)| crypto::secrets_match(state.as_bytes(), callback.state.as_bytes()))
        .filter(|_| callback.iss.as_deref().is_none_or(|iss| issuer_name(iss) == app.issuer()))
        .ok_or_else(|| again("This sign-in did not begin here, or is too old."))?;
    let code = callback.code.ok_or_else(|| again("The issuer refused the sign-in."))?;
    let session = redeem(&app, &code, verifier).await.map_err(|why| again(&why))?;

    app.sessions.close(&headers);
    let lifetime = session.expires_at - now();
    let id = app.sessions.open(session)?;
    let cookies = [set_cookie(COOKIE, &id, lifetime), set_cookie(PENDING, "", 0.0)];
    Ok((AppendHeaders(cookies), Redirect::to("/")))
}

pub async fn sign_out(State(app): State<Arc<App>>, headers: HeaderMap) -> impl IntoResponse {
    app.sessions.close(&headers);
    ([set_cookie(COOKIE, "", 0.0)], Redirect::to("/"))
}

async fn redeem(app: &App, code: &Secret, verifier: &str) -> Result<Session, String> {
    #[derive(Deserialize)]
    struct Tokens {
        access_token: Secret,
        id_token: Secret,
        expires_in: Time,
    }
    let form = [
        ("grant_type", "authorization_code"),
        ("code", code.expose()),
        ("code_verifier", verifier),
        ("redirect_uri", &redirect_uri(app)),
        ("resource", app.options.mcp.as_str()),
    ];
    let request = async {
        let response = app.prover.post(&app.token_endpoint, None, |request| {
            request
                .basic_auth(&app.options.client_id, Some(app.client_secret.expose()))
                .form(&form)
                .timeout(Duration::from_secs(10))
        });
        response.await?.error_for_status()?.json::<Tokens>().await
    };
    let tokens = request.await.map_err(|error| format!("The issuer gave no token: {error}."))?;

    // It came straight from the token endpoint, so its signature adds nothing (OIDC Core 3.1.3.7).
    let id = UnverifiedToken::parse(tokens.id_token.expose()).ok();
    let id = id
        .filter(|id| id.issuer() == Some(app.issuer()) && id.has_audience(&app.options.client_id));
    let claim = |name| claim_text(&id.as_ref()?.claims, name);
    let subject = claim("sub").ok_or("The issuer's ID token is not for this chat.")?;
    let name = claim("preferred_username").unwrap_or_else(|| subject.clone());
    Ok(Session::new(subject, name, tokens.access_token, now() + tokens.expires_in))
}

fn redirect_uri(app: &App) -> String {
    format!("{}/callback", app.origin)
}

fn set_cookie(name: &str, value: &str, seconds: Time) -> (header::HeaderName, String) {
    (
        header::SET_COOKIE,
        format!("{name}={value}; Max-Age={seconds:.0}; Path=/; HttpOnly; SameSite=Lax"),
    )
}
