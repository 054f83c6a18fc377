//! Where a signed-in user sees and answers requests.
//!
//! Only the session cookie counts. The agent holds the user's access token, and must not be able
//! to answer with it.

use axum::extract::{Path, Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Form, Json, Router};
use serde_json::Value;

use super::Shared;
use super::authorize::COOKIE;
use super::ciba::{Answer, not_pending};
use super::protocol::{Error, error, require};

pub fn routes(issuer: &Shared) -> Router<Shared> {
    Router::new()
        .route("/approvals", get(list))
        .route("/approvals/{id}", get(show).post(answer))
        .route_layer(middleware::from_fn_with_state(issuer.clone(), signed_in))
}

#[derive(serde::Deserialize)]
pub struct Decision {
    pub action: Answer,
}

#[derive(Clone)]
struct User(String);

/// Admits a signed-in user, and lets only the application that they signed in to act for them.
async fn signed_in(State(issuer): State<Shared>, mut request: Request, next: Next) -> Response {
    let origin = request.headers().get(header::ORIGIN).cloned();
    let user = {
        let issuer = issuer.lock().await;
        let session = session_id(request.headers()).and_then(|id| issuer.sessions.get(id));
        session.ok_or_else(|| error("login_required", "sign in first")).and_then(|session| {
            let is_theirs = origin.as_ref().is_none_or(|origin| *origin == session.origin);
            require(is_theirs, "origin_not_allowed", "you did not sign in to this page")?;
            Ok(User(session.subject.clone()))
        })
    };
    let response = match user {
        Ok(user) => {
            request.extensions_mut().insert(user);
            next.run(request).await
        }
        Err(error) if error.code == "origin_not_allowed" => return error.into_response(),
        Err(error) => error.into_response(),
    };
    let allowed = origin.map(|origin| [(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin)]);
    let headers =
        [(header::ACCESS_CONTROL_ALLOW_CREDENTIALS, "true"), (header::CACHE_CONTROL, "no-store")];
    (allowed, headers, response).into_response()
}

async fn list(State(issuer): State<Shared>, Extension(user): Extension<User>) -> Json<Vec<Value>> {
    Json(issuer.lock().await.pending(Some(&user.0)))
}

async fn show(
    State(issuer): State<Shared>,
    Extension(user): Extension<User>,
    Path(id): Path<String>,
) -> Result<Json<Value>, Error> {
    let pending = issuer.lock().await.pending(Some(&user.0));
    pending.into_iter().find(|r| r["auth_req_id"] == id).map(Json).ok_or_else(not_pending)
}

async fn answer(
    State(issuer): State<Shared>,
    Extension(user): Extension<User>,
    Path(id): Path<String>,
    Form(decision): Form<Decision>,
) -> Result<StatusCode, Error> {
    issuer.lock().await.answer(&id, Some(&user.0), decision.action)?;
    Ok(StatusCode::NO_CONTENT)
}

fn session_id(headers: &HeaderMap) -> Option<&str> {
    let cookies = headers.get(header::COOKIE)?.to_str().ok()?;
    cookies.split(';').find_map(|cookie| cookie.trim().strip_prefix(COOKIE)?.strip_prefix('='))
}
