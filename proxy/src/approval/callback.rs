//! Where the issuer's pings and pushes meet the requests that wait for them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};

use pg_deputy_core::crypto::{self, Hash};
use pg_deputy_core::jws::{Object, text};
use pg_deputy_core::secret::Secret;
use pg_deputy_support::lock;
use tokio::sync::mpsc;

/// By the hash of each `client_notification_token`, so that a lookup's timing tells nothing of one.
#[derive(Clone, Default)]
pub struct Mailboxes(Arc<Mutex<HashMap<Hash, Address>>>);

struct Address {
    auth_req_id: Arc<OnceLock<String>>,
    sender: mpsc::Sender<Object>,
}

pub struct Mailbox {
    all: Mailboxes,
    token: Secret,
    auth_req_id: Arc<OnceLock<String>>,
    receiver: mpsc::Receiver<Object>,
}

impl Mailboxes {
    pub fn open(&self) -> Mailbox {
        let (token, auth_req_id) = (Secret::new(crypto::random_id()), Arc::default());
        let (sender, receiver) = mpsc::channel(2);
        let address = Address { auth_req_id: Arc::clone(&auth_req_id), sender };
        lock(&self.0).insert(hash(token.expose()), address);
        Mailbox { all: self.clone(), token, auth_req_id, receiver }
    }

    /// Returns whether the bearer token is that of the request that the message names.
    pub fn deliver(&self, bearer: &str, message: Object) -> bool {
        let all = lock(&self.0);
        let Some(address) = all.get(&hash(bearer)) else { return false };
        // A callback can overtake the answer that brings the id. `next` checks it then.
        let fits = address.auth_req_id.get().is_none_or(|id| names(&message, id));
        if fits {
            _ = address.sender.try_send(message);
        }
        fits
    }
}

impl Mailbox {
    pub fn token(&self) -> &Secret {
        &self.token
    }

    pub fn expect(&self, auth_req_id: &str) {
        self.auth_req_id.get_or_init(|| auth_req_id.into());
    }

    pub async fn next(&mut self) -> Object {
        while let Some(message) = self.receiver.recv().await {
            if self.auth_req_id.get().is_some_and(|id| names(&message, id)) {
                return message;
            }
        }
        std::future::pending().await
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        lock(&self.all.0).remove(&hash(self.token.expose()));
    }
}

fn names(message: &Object, auth_req_id: &str) -> bool {
    text(message, "auth_req_id") == Some(auth_req_id)
}

fn hash(token: &str) -> Hash {
    crypto::sha256(token.as_bytes())
}
