//! Verifying a token once, and checking on each use that the verdict still holds.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use foldhash::HashMap;
use pg_deputy_core::crypto::{self, Hash};
use pg_deputy_core::jwk::PublicKey;
use pg_deputy_core::reason::{Reason, Refusal, require};
use pg_deputy_core::token::{Trust, UnverifiedToken, VerifiedToken};

use crate::config::{self, Config};
use crate::keys::Issuer;
use crate::pg::sql::{self, View, argument};
use crate::pg::{server, signatures};

/// How many bytes of tokens the newer half of the cache stands for. An entry is smaller than its token.
const HALF: usize = 12 * 1024 * 1024;

/// A verified token, and what the verdict rested on.
pub struct Entry {
    pub token: VerifiedToken,
    issuer: Rc<Issuer>,
    keys_version: u64,
    /// [`config::revocations_version`] when the token was last found not to be revoked.
    unrevoked_at: Cell<Option<u64>>,
}

/// When `recent` is full it becomes `older`, so a token that is in use is never dropped.
#[derive(Default)]
struct Cache {
    recent: HashMap<Hash, Rc<Entry>>,
    older: HashMap<Hash, Rc<Entry>>,
    bytes: usize,
}

thread_local! {
    static CACHE: RefCell<Cache> = RefCell::default();
    /// [`config::revocations_version`] when the table was last found empty.
    static NONE_REVOKED_AT: Cell<Option<u64>> = const { Cell::new(None) };
}

/// `hash` is the SHA-256 of `token`.
pub fn verify(token: &str, hash: &Hash) -> Result<Rc<Entry>, Refusal> {
    if let Some(entry) = CACHE.with_borrow_mut(|cache| cache.get(hash, token.len()))
        && entry.still_holds()?
    {
        return Ok(entry);
    }
    let config = config::required()?;
    let entry = Rc::new(verify_afresh(token, hash, &config)?);
    CACHE.with_borrow_mut(|cache| cache.insert(*hash, entry.clone(), token.len()));
    entry.check_revocation(&config)?;
    Ok(entry)
}

/// The verdict on `token`, if it holds and the catalogs need not be read to know that.
pub fn settled(token: &str, hash: &Hash) -> Result<Option<Rc<Entry>>, Refusal> {
    match CACHE.with_borrow_mut(|cache| cache.get(hash, token.len())) {
        Some(entry) if config::is_cached() && entry.is_known_unrevoked() => {
            Ok(entry.still_holds()?.then_some(entry))
        }
        _ => Ok(None),
    }
}

fn verify_afresh(token: &str, hash: &Hash, config: &Config) -> Result<Entry, Refusal> {
    let unverified = UnverifiedToken::parse(token)?;
    let issuer = config
        .issuers
        .iter()
        .find(|issuer| Some(issuer.rule.issuer.as_str()) == unverified.issuer());
    let issuer = issuer.ok_or_else(|| {
        Reason::UntrustedIssuer.because("this database does not trust the token's issuer: an administrator can call deputy.trust_issuer")
    })?;
    let rule = &issuer.rule;
    let attempt = || {
        let (keys_version, keys) = issuer.keys(server::now())?;
        let trust = Trust {
            issuer: &rule.issuer,
            audience: &rule.audience,
            subject_claim: &rule.subject_claim,
            keys: &keys,
        };
        let token = unverified.verify_with(&trust, server::now(), |key, check| {
            once_for_the_server(key, hash, check)
        })?;
        Ok::<_, Refusal>(Entry {
            token,
            issuer: issuer.clone(),
            keys_version,
            unrevoked_at: Cell::new(None),
        })
    };
    let entry = match attempt() {
        Err(refusal) if refusal.reason == Reason::UnknownKey => {
            issuer.fetch_again();
            attempt()
        }
        verdict => verdict,
    }?;
    let actors = entry.token.actors();
    require(
        rule.max_actors.is_none_or(|most| actors.len() <= most),
        Reason::ActorNotAllowed,
        "the token was delegated more often than the issuer's max_actors allows: use one with a shorter act chain",
    )?;
    require(
        rule.actors
            .as_ref()
            .is_none_or(|allowed| actors.iter().all(|actor| allowed.contains(actor))),
        Reason::ActorNotAllowed,
        "the token's act chain has an actor that the issuer's rule does not name: an administrator can add it with deputy.trust_issuer",
    )?;
    Ok(entry)
}

/// That a key signed a token stays true, whoever is trusted, so one backend's check serves all.
fn once_for_the_server(key: &PublicKey, token: &Hash, check: &dyn Fn() -> bool) -> bool {
    let fact = crypto::sha256(&[key.thumbprint().as_bytes(), token].concat());
    if signatures::contains(&fact) {
        return true;
    }
    check().then(|| signatures::insert(fact)).is_some()
}

impl Entry {
    /// False when the issuer's rule or keys have changed, so that the token must be verified again.
    pub fn still_holds(&self) -> Result<bool, Refusal> {
        let (config, now) = (config::required()?, server::now());
        self.token.check_time(now)?;
        let trusted = config.issuers.iter().any(|issuer| Rc::ptr_eq(issuer, &self.issuer));
        if !trusted || self.issuer.keys(now)?.0 != self.keys_version {
            return Ok(false);
        }
        self.check_revocation(&config)?;
        Ok(true)
    }

    fn is_known_unrevoked(&self) -> bool {
        let version = Some(config::revocations_version());
        version == self.unrevoked_at.get() || version == NONE_REVOKED_AT.get()
    }

    fn check_revocation(&self, config: &Config) -> Result<(), Refusal> {
        if self.is_known_unrevoked() {
            return Ok(());
        }
        let version = Some(config::revocations_version());
        let token = &self.token;
        let actors: Vec<_> =
            token.actors().iter().map(String::as_str).chain(token.key_thumbprint()).collect();
        let arguments = [argument(token.subject()), argument(token.id()), argument(actors)];
        let sql = "SELECT deputy.revoked($1, $2, $3)";
        match sql::first_value(config.revocations, View::Latest, sql, &arguments)
            .flatten()
            .as_deref()
        {
            Some("nothing at all") => NONE_REVOKED_AT.set(version),
            None => self.unrevoked_at.set(version),
            Some(kind) => {
                let message = format!(
                    "an administrator has revoked this token's {kind}, and can undo that with deputy.unrevoke"
                );
                return Err(Reason::TokenRevoked.because(message));
            }
        }
        Ok(())
    }
}

impl Cache {
    fn get(&mut self, hash: &Hash, bytes: usize) -> Option<Rc<Entry>> {
        self.recent.get(hash).cloned().or_else(|| {
            let entry = self.older.remove(hash)?;
            self.insert(*hash, entry.clone(), bytes);
            Some(entry)
        })
    }

    fn insert(&mut self, hash: Hash, entry: Rc<Entry>, bytes: usize) {
        // However short a token is, its entry has a fixed part.
        let bytes = bytes.max(1024);
        if self.bytes + bytes > HALF {
            self.older = std::mem::take(&mut self.recent);
            self.bytes = 0;
        }
        self.bytes += bytes;
        self.recent.insert(hash, entry);
    }
}
