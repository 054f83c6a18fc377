//! The tool calls that are running: how many, and how to cancel one from another request.

use std::collections::HashMap;
use std::sync::Mutex;

use pg_deputy_support::lock;
use rmcp::model::RequestId;
use tokio_util::sync::CancellationToken;

use crate::failure::Failure;

pub struct Calls {
    max: usize,
    max_per_user: usize,
    running: Mutex<Running>,
}

#[derive(Default)]
struct Running {
    serial: u64,
    calls: HashMap<u64, (Name, CancellationToken)>,
}

/// What a cancellation must match. Request ids alone repeat from client to client.
#[derive(PartialEq)]
pub struct Name {
    pub user: String,
    pub session: Option<String>,
    pub request: RequestId,
}

/// Holds a place among the running calls until it is dropped.
pub struct Place<'a> {
    calls: &'a Calls,
    serial: u64,
}

impl Calls {
    pub fn new(max: usize, max_per_user: usize) -> Self {
        Self { max, max_per_user, running: Mutex::default() }
    }

    pub fn enter(&self, name: Name, cancel: CancellationToken) -> Result<Place<'_>, Failure> {
        let mut running = lock(&self.running);
        let own = running.calls.values().filter(|(other, _)| other.user == name.user).count();
        let full = |whose: &str, limit: usize| {
            let message = format!("{whose} has {limit} calls running: wait for one to end");
            Err(Failure::new("too_many_calls", message))
        };
        if own >= self.max_per_user {
            return full("this user", self.max_per_user);
        }
        if running.calls.len() >= self.max {
            return full("this server", self.max);
        }
        running.serial += 1;
        let serial = running.serial;
        running.calls.insert(serial, (name, cancel));
        Ok(Place { calls: self, serial })
    }

    pub fn cancel(&self, name: &Name) {
        let running = lock(&self.running);
        let named = running.calls.values().filter(|(other, _)| other == name);
        named.for_each(|(_, cancel)| cancel.cancel());
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        lock(&self.calls.running).calls.remove(&self.serial);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(user: &str, session: &str) -> Name {
        Name { user: user.into(), session: Some(session.into()), request: RequestId::Number(1) }
    }

    #[test]
    fn one_user_cannot_take_every_place_and_places_come_back() {
        let calls = Calls::new(2, 1);
        let enter = |user| calls.enter(name(user, ""), CancellationToken::new());
        let alice = enter("alice").unwrap();
        assert!(enter("alice").is_err());
        let _bob = enter("bob").unwrap();
        assert!(enter("carol").is_err());
        drop(alice);
        assert!(enter("carol").is_ok());
    }

    #[test]
    fn only_its_own_user_and_session_cancel_a_call() {
        let (calls, cancel) = (Calls::new(2, 1), CancellationToken::new());
        let _place = calls.enter(name("alice", "a"), cancel.clone()).unwrap();
        calls.cancel(&name("bob", "a"));
        calls.cancel(&name("alice", "b"));
        assert!(!cancel.is_cancelled());
        calls.cancel(&name("alice", "a"));
        assert!(cancel.is_cancelled());
    }
}
