//! An issuer's keys, as a backend gets them: from its rule, or from the worker through shared memory.

mod fetch;
pub mod worker;

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use pg_deputy_core::jwk::KeySet;
use pg_deputy_core::reason::{Reason, Refusal};
use pg_deputy_core::{Time, endpoint};
use pgrx::{GucContext, GucFlags, GucRegistry, GucSetting};
use serde::Deserialize;
use serde_json::{Value, json};

use self::fetch::Source;
use crate::pg::server;
use crate::pg::shared::{self, KeySlot};

static REFRESH: GucSetting<i32> = GucSetting::<i32>::new(30);
static MAX_AGE: GucSetting<i32> = GucSetting::<i32>::new(6 * 3600);

/// How long a backend waits for a fetch, in seconds.
const PATIENCE: Time = 7.0;
const NOT_PRELOADED: &str = "pg_deputy is not in shared_preload_libraries";

pub fn define_settings() {
    for (name, purpose, setting) in [
        (
            c"deputy.key_refresh",
            c"How often issuers' keys are fetched, and so how long a withdrawn key still works.",
            &REFRESH,
        ),
        (
            c"deputy.key_max_age",
            c"How long the last good keys serve while an issuer cannot be reached.",
            &MAX_AGE,
        ),
    ] {
        GucRegistry::define_int_guc(
            name,
            purpose,
            c"",
            setting,
            1,
            i32::MAX,
            GucContext::Sighup,
            GucFlags::UNIT_S,
        );
    }
}

/// A row of `deputy.issuers`.
#[derive(Deserialize, PartialEq)]
pub struct IssuerRule {
    pub issuer: String,
    pub audience: String,
    pub subject_claim: String,
    pub max_actors: Option<usize>,
    pub actors: Option<Vec<String>>,
    jwks_url: Option<String>,
    jwks: Option<Value>,
    ca_file: Option<String>,
}

pub struct Issuer {
    pub rule: IssuerRule,
    copy: RefCell<Option<Copy>>,
}

/// This backend's copy of the keys.
#[derive(Clone)]
struct Copy {
    keys: Rc<KeySet>,
    version: u64,
    /// It is good while shared memory is at this version, and until this time.
    checked: (u64, Time),
}

impl Issuer {
    pub fn new(rule: IssuerRule) -> Self {
        Self { rule, copy: RefCell::new(None) }
    }

    /// The keys, and a number that changes when they do.
    pub fn keys(&self, now: Time) -> Result<(u64, Rc<KeySet>), Refusal> {
        let shared_version = shared::keys().map_or(0, shared::Keys::version);
        let known = self.copy.borrow().clone();
        let copy = match known {
            Some(copy) if copy.checked.0 == shared_version && now < copy.checked.1 => copy,
            known => {
                let (version, keys) = self.read(known).map_err(|problem| {
                    Reason::KeysUnavailable.because(format!("the keys of {} cannot be had ({problem}): try again, or have an administrator look at deputy.keys", self.rule.issuer))
                })?;
                let copy = Copy { keys, version, checked: (shared_version, now + 1.0) };
                self.copy.replace(Some(copy.clone()));
                copy
            }
        };
        Ok((copy.version, copy.keys))
    }

    /// Waits for a fetch that begins after this call. The worker spaces them out.
    pub fn fetch_again(&self) {
        let asked_at = server::now();
        if self.rule.jwks.is_some() || self.slot(|slot| slot.wanted_at = asked_at).is_err() {
            return;
        }
        shared::keys().inspect(|keys| keys.wake_worker());
        while self.slot(|slot| slot.tried_at < asked_at) == Ok(true)
            && server::now() < asked_at + PATIENCE
        {
            server::wait(Duration::from_millis(5));
        }
    }

    /// An error for a rule that can never work, and otherwise why it does not work now.
    pub fn try_out(&self) -> Result<Option<String>, String> {
        let rule = &self.rule;
        if let Some(jwks) = &rule.jwks {
            let keys = KeySet::parse(jwks.to_string().as_bytes())
                .map_err(|why| format!("jwks cannot be used: {why}"))?;
            return match keys.is_empty() {
                true => Err("jwks has no public signing key: give RSA keys of 2048 bits or more, P-256, P-384 or Ed25519".into()),
                false => Ok(None),
            };
        }
        let (name, url) =
            rule.jwks_url.as_ref().map_or(("issuer", &rule.issuer), |url| ("jwks_url", url));
        endpoint::parse(url)
            .map_err(|why| format!("keys cannot be fetched from this {name}: {why}"))?;
        if self.source().len() > 4000 {
            return Err("issuer, jwks_url and ca_file are longer than 4000 bytes together".into());
        }
        // The worker would make a second fetch within a second wait.
        if self.slot(|slot| server::now() - slot.fetched_at < 1.0) == Ok(true) {
            return Ok(None);
        }
        self.fetch_again();
        Ok(self
            .slot(|slot| Some(problem(slot)).filter(|_| slot.fetched_at < slot.wanted_at))
            .unwrap_or_else(Some))
    }

    /// For `deputy.keys`. It does not wait for a first fetch.
    pub fn status(&self) -> Value {
        let keys = |json: &str| {
            KeySet::parse(json.as_bytes()).unwrap_or_default().to_json()["keys"].take()
        };
        if let Some(jwks) = &self.rule.jwks {
            return json!({ "keys": keys(&jwks.to_string()) });
        }
        let time = |time: Time| Some(time).filter(|time| *time > 0.0);
        self.slot(|slot| {
            let error = Some(slot.error.get()).filter(|error| !error.is_empty());
            json!({ "keys": keys(slot.keys.get()), "fetched_at": time(slot.fetched_at), "tried_at": time(slot.tried_at), "last_error": error })
        })
        .unwrap_or_else(|problem| json!({ "last_error": problem }))
    }

    fn read(&self, known: Option<Copy>) -> Result<(u64, Rc<KeySet>), String> {
        let parse = |json: &str| KeySet::parse(json.as_bytes()).map(Rc::new).map_err(String::from);
        if let Some(jwks) = &self.rule.jwks {
            return Ok((
                0,
                known.map_or_else(|| parse(&jwks.to_string()), |known| Ok(known.keys))?,
            ));
        }
        let is_fresh =
            |slot: &mut KeySlot| server::now() - slot.fetched_at <= Time::from(MAX_AGE.get());
        // In an outage the worker keeps trying, and nobody need wait for it.
        if self.slot(|slot| !is_fresh(slot) && slot.error.get().is_empty())? {
            self.fetch_again();
        }
        self.slot(|slot| match known {
            _ if !is_fresh(slot) => Err(problem(slot)),
            Some(known) if known.version == slot.version => Ok((known.version, known.keys)),
            _ => Ok((slot.version, parse(slot.keys.get())?)),
        })?
    }

    fn source(&self) -> String {
        let IssuerRule { issuer, jwks_url, ca_file, .. } = &self.rule;
        json!(Source {
            issuer: issuer.clone(),
            jwks_url: jwks_url.clone(),
            ca_file: ca_file.clone()
        })
        .to_string()
    }

    /// Works on this issuer's slot. Without one, it takes the one that was used longest ago.
    fn slot<T>(&self, work: impl FnOnce(&mut KeySlot) -> T) -> Result<T, String> {
        let (source, now) = (self.source(), server::now());
        shared::keys().ok_or(NOT_PRELOADED)?.with(|slots| {
            let own = slots.iter().position(|slot| slot.source.get() == source);
            let oldest =
                || (0..slots.len()).min_by(|a, b| slots[*a].used_at.total_cmp(&slots[*b].used_at));
            let slot = &mut slots[own.or_else(oldest).unwrap_or(0)];
            if own.is_none() {
                slot.assign(&source);
            }
            slot.used_at = now;
            Ok(work(slot))
        })
    }
}

impl KeySlot {
    /// Empties the slot. An empty `source` leaves it unused.
    fn assign(&mut self, source: &str) {
        self.source.set(source);
        self.keys.set("");
        self.error.set("");
        (self.fetched_at, self.tried_at, self.wanted_at, self.used_at) = (0.0, 0.0, 0.0, 0.0);
    }
}

fn problem(slot: &KeySlot) -> String {
    Some(slot.error.get())
        .filter(|error| !error.is_empty())
        .unwrap_or("the issuer has not answered yet")
        .into()
}
