//! Exchanged tokens, kept under the hash of everything that they were asked for with.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex};

use pg_deputy_core::crypto::{self, Hash};
use pg_deputy_core::scope::Scopes;
use pg_deputy_core::secret::Secret;
use pg_deputy_support::{lock, now};
use serde_json::json;
use tokio::sync::OnceCell;

use super::Grant;
use crate::agent::Agent;
use crate::failure::{Cause, Failure};
use crate::setup::Setup;

/// Two generations. When the young one is full the old one goes, and with it whatever has not
/// been used since the last such time.
#[derive(Default)]
pub struct Grants(Mutex<Generations>);

#[derive(Default)]
struct Generations {
    young: HashMap<Hash, Arc<Flight>>,
    old: HashMap<Hash, Arc<Flight>>,
}

/// One exchange, whose outcome goes to all who asked while it ran.
#[derive(Default)]
struct Flight {
    outcome: OnceCell<Result<Arc<Grant>, Failure>>,
}

impl Grants {
    /// A fresh grant, and never `rejected`. While the issuer is down, one that is still valid:
    /// the cache's last, or else the caller's `current`.
    pub async fn get(
        &self,
        setup: &Setup,
        agent: &Agent,
        (user_token, scopes): (&Secret, &Scopes),
        current: Option<&Arc<Grant>>,
        rejected: Option<&Hash>,
    ) -> Result<Arc<Grant>, Failure> {
        let issuer = &setup.issuer.config;
        let client =
            (&agent.name, &agent.client_id, agent.key.thumbprint(), agent.actor_token.is_some());
        let asked =
            (issuer.url.0.as_str(), &issuer.audience, &issuer.subject_claim, scopes.to_string());
        let token = crypto::encode(crypto::sha256(user_token.expose().as_bytes()));
        let key = crypto::sha256(json!([client, asked, token]).to_string().as_bytes());
        let capacity = setup.config.limits.cached_tokens.get();
        let (flight, stale) = lock(&self.0).flight(key, capacity, rejected);

        let exchange = || async {
            let outcome = Box::pin(setup.issuer.exchange(agent, user_token, scopes)).await;
            let usable =
                |last: &&Arc<Grant>| now() < last.valid_until && Some(&last.hash) != rejected;
            match (outcome, stale.as_ref().or(current).filter(usable)) {
                (Err(failure), Some(last)) if failure.is(Cause::IssuerUnavailable) => {
                    // Asking again at each transaction would make each wait for the issuer.
                    let fresh_until = last.valid_until.min(now() + RETRY_AFTER);
                    Ok(Arc::new(Grant { fresh_until, ..Grant::clone(last) }))
                }
                (outcome, _) => outcome.map(Arc::new),
            }
        };
        let outcome = flight.outcome.get_or_init(exchange).await.clone();
        // Bad tokens must not push out good ones.
        if outcome.is_err()
            && let Entry::Occupied(entry) = lock(&self.0).young.entry(key)
            && Arc::ptr_eq(entry.get(), &flight)
        {
            entry.remove();
        }
        outcome
    }

    /// Forgets the tokens that have expired.
    pub fn sweep(&self) {
        let (now, Generations { young, old }) = (now(), &mut *lock(&self.0));
        for generation in [young, old] {
            generation.retain(|_, flight| match flight.outcome.get() {
                Some(outcome) => outcome.as_ref().is_ok_and(|grant| now < grant.valid_until),
                None => Arc::strong_count(flight) > 1,
            });
        }
    }
}

/// Seconds between attempts to replace a token that is still valid.
const RETRY_AFTER: f64 = 30.0;

impl Generations {
    /// The exchange to wait for, and the grant that it replaces.
    fn flight(
        &mut self,
        key: Hash,
        capacity: usize,
        rejected: Option<&Hash>,
    ) -> (Arc<Flight>, Option<Arc<Grant>>) {
        let known = self.young.remove(&key).or_else(|| self.old.remove(&key)).unwrap_or_default();
        let (flight, stale) = match known.outcome.get() {
            None => (known, None),
            Some(Ok(grant)) if now() < grant.fresh_until && Some(&grant.hash) != rejected => {
                (known, None)
            }
            Some(outcome) => (Arc::default(), outcome.clone().ok()),
        };
        if self.young.len() >= capacity.div_ceil(2) {
            self.old = std::mem::take(&mut self.young);
        }
        self.young.insert(key, flight.clone());
        (flight, stale)
    }
}
