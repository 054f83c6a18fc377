//! Who is signed in, and the conversation that each of them sees.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode, header};
use pg_deputy_core::secret::Secret;
use pg_deputy_core::{Time, crypto};
use pg_deputy_support::{lock, now};
use serde_json::Value;
use tokio::sync::broadcast;
use tokio_util::sync::CancellationToken;

use crate::{App, Problem};

pub const COOKIE: &str = "chat_session";

const MAX_SESSIONS: usize = 1000;
const MAX_EVENTS: usize = 500;

#[derive(Default)]
pub struct Sessions(Mutex<HashMap<String, Arc<Session>>>);

pub struct Session {
    pub subject: String,
    pub name: String,
    /// For the MCP server, and bound to the agent's key. The browser never sees it.
    pub token: Secret,
    pub expires_at: Time,
    /// Cancelled at sign-out.
    pub ended: CancellationToken,
    /// Stops the agent, while it works on a message.
    pub turn: Mutex<Option<CancellationToken>>,
    /// What a model remembers: the messages of each recent turn.
    pub history: Mutex<VecDeque<Vec<Value>>>,
    events: Mutex<VecDeque<Value>>,
    live: broadcast::Sender<Value>,
}

impl Sessions {
    /// Returns the cookie's value.
    pub fn open(&self, session: Session) -> Result<String, Problem> {
        let mut sessions = lock(&self.0);
        sessions.retain(|_, session| session.expires_at > now());
        if sessions.len() >= MAX_SESSIONS {
            return Err((
                StatusCode::SERVICE_UNAVAILABLE,
                "Too many people are signed in. Try later.".into(),
            ));
        }
        let id = crypto::random_id();
        sessions.insert(id.clone(), Arc::new(session));
        Ok(id)
    }

    pub fn close(&self, headers: &HeaderMap) {
        if let Some(session) = cookie(headers, COOKIE).and_then(|id| lock(&self.0).remove(id)) {
            session.ended.cancel();
        }
    }

    pub fn of_user(&self, subject: &str) -> Vec<Arc<Session>> {
        lock(&self.0).values().filter(|session| session.subject == subject).cloned().collect()
    }
}

impl Session {
    pub fn new(subject: String, name: String, token: Secret, expires_at: Time) -> Self {
        Self {
            subject,
            name,
            token,
            expires_at,
            ended: CancellationToken::new(),
            turn: Mutex::default(),
            history: Mutex::default(),
            events: Mutex::default(),
            live: broadcast::Sender::new(64),
        }
    }

    pub fn show(&self, event: Value) {
        let mut events = lock(&self.events);
        if events.len() == MAX_EVENTS {
            events.pop_front();
        }
        events.push_back(event.clone());
        // No receiver only means that no tab is open.
        let _ = self.live.send(event);
    }

    /// The events so far and those to come, with no gap between them.
    pub fn subscribe(&self) -> (VecDeque<Value>, broadcast::Receiver<Value>) {
        let events = lock(&self.events);
        (events.clone(), self.live.subscribe())
    }
}

/// The session of a request's cookie.
pub struct SignedIn(pub Arc<Session>);

impl FromRequestParts<Arc<App>> for SignedIn {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self, Problem> {
        cookie(&parts.headers, COOKIE)
            .and_then(|id| lock(&app.sessions.0).get(id).cloned())
            .filter(|session| session.expires_at > now())
            .map(Self)
            .ok_or((
                StatusCode::UNAUTHORIZED,
                "You are signed out. Reload the page and sign in.".into(),
            ))
    }
}

pub fn cookie<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    let cookies = std::str::from_utf8(headers.get(header::COOKIE)?.as_bytes()).ok()?;
    cookies.split(';').find_map(|pair| pair.trim().strip_prefix(name)?.strip_prefix('='))
}
