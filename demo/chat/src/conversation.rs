//! What the page and the proxy's webhook post, and the stream of events that results.

use std::convert::Infallible;
use std::sync::Arc;

use axum::Json;
use axum::body::Bytes;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::IntoResponse;
use axum::response::sse::{Event, KeepAlive, Sse};
use futures_util::{StreamExt, stream};
use pg_deputy_core::endpoint::issuer_name;
use pg_deputy_support::{lock, now};
use serde_json::{Value, json};

use crate::mcp::Tools;
use crate::script::{self, reply};
use crate::session::{Session, SignedIn};
use crate::{App, Problem};

const MAX_CHARACTERS: usize = 4000;

pub async fn session(
    State(app): State<Arc<App>>,
    user: Result<SignedIn, Problem>,
) -> Json<Option<Value>> {
    let model = app.model.as_ref().map(|model| &model.name);
    Json(
        user.ok()
            .map(|user| json!({ "user": user.0.name, "issuer": app.issuer(), "model": model })),
    )
}

/// A page that falls behind loses its stream, reconnects, and gets the conversation again.
pub async fn events(SignedIn(session): SignedIn) -> impl IntoResponse {
    let (past, live) = session.subscribe();
    let live = stream::unfold(live, async |mut live| Some((live.recv().await.ok()?, live)));
    let events = stream::iter(past)
        .chain(live)
        .map(|event| Ok::<_, Infallible>(Event::default().data(event.to_string())))
        .take_until(session.ended.clone().cancelled_owned());
    Sse::new(events).keep_alive(KeepAlive::default())
}

pub async fn message(
    State(app): State<Arc<App>>,
    SignedIn(session): SignedIn,
    text: String,
) -> Result<(), Problem> {
    take_turn(app, session, "message", text)
}

pub async fn sql(
    State(app): State<Arc<App>>,
    SignedIn(session): SignedIn,
    text: String,
) -> Result<(), Problem> {
    take_turn(app, session, "sql", text)
}

pub async fn stop(SignedIn(session): SignedIn) {
    lock(&session.turn).iter().for_each(|turn| turn.cancel());
}

/// Puts the proxy's news of an approval in front of the user whom it concerns, and nobody else.
pub async fn webhook(
    State(app): State<Arc<App>>,
    headers: HeaderMap,
    body: Bytes,
) -> Result<(), Problem> {
    if !app.webhook_key.verifies(&headers, &body, now()) {
        let why =
            "The signature is wrong or old: give the proxy and the chat the same webhook secret.";
        return Err((StatusCode::UNAUTHORIZED, why.into()));
    }
    let news: Value = serde_json::from_slice(&body).unwrap_or_default();
    let (data, user) = (&news["data"], &news["data"]["user"]);
    let subject = user["subject"].as_str();
    let subject =
        subject.filter(|_| user["issuer"].as_str().map(issuer_name) == Some(app.issuer()));
    for session in subject.map(|subject| app.sessions.of_user(subject)).unwrap_or_default() {
        session.show(json!({
            "type": "approval", "id": data["id"], "code": data["code"],
            "auth_req_id": data["auth_req_id"], "summary": data["summary"], "outcome": data["outcome"],
            "expires_at": now() + data["expires_in"].as_f64().unwrap_or_default(),
        }));
    }
    Ok(())
}

/// The agent works in the background, so that a reload does not withdraw its request for approval.
fn take_turn(
    app: Arc<App>,
    session: Arc<Session>,
    kind: &'static str,
    text: String,
) -> Result<(), Problem> {
    if text.trim().is_empty() || text.chars().count() > MAX_CHARACTERS {
        return Err((StatusCode::BAD_REQUEST, format!("Write 1 to {MAX_CHARACTERS} characters.")));
    }
    let stop = match &mut *lock(&session.turn) {
        Some(_) => {
            return Err((
                StatusCode::CONFLICT,
                "The agent is still at work. Wait, or press Stop.".into(),
            ));
        }
        idle => idle.insert(session.ended.child_token()).clone(),
    };
    session.show(json!({ "type": kind, "text": text }));
    tokio::spawn(async move {
        let tools = Tools { app: &app, session: &session };
        let work = async {
            match (kind, &app.model) {
                ("sql", _) => script::run_sql(&tools, &text).await,
                (_, None) => script::answer(&tools, &text).await,
                (_, Some(model)) => {
                    let answer = model.answer(&tools, &text).await;
                    reply(&answer.unwrap_or_else(|why| format!("I had to stop: {why}")))
                }
            }
        };
        let answer = stop.run_until_cancelled(work).await;
        // Under the lock, so that the next turn's events cannot come between these.
        let mut turn = lock(&session.turn);
        session.show(answer.unwrap_or_else(|| reply("Stopped.")));
        session.show(json!({ "type": "done" }));
        *turn = None;
    });
    Ok(())
}
