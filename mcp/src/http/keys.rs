//! The issuer's signing keys, kept fresh.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use pg_deputy_core::jwk::KeySet;
use pg_deputy_core::reason::{Reason, Refusal};
use pg_deputy_core::token::{Trust, UnverifiedToken, VerifiedToken};
use pg_deputy_support::{issuer, lock, now};
use url::Url;

/// How soon a withdrawn key stops working.
const REFRESH: Duration = Duration::from_secs(60);
/// How long keys outlive an outage of the issuer.
const MAX_AGE: Duration = Duration::from_secs(6 * 3600);
/// Anyone can send a token with an unknown key, so fetches are spaced.
const MIN_INTERVAL: Duration = Duration::from_secs(2);

pub struct Issuer {
    http: reqwest::Client,
    url: Url,
    audience: String,
    subject_claim: String,
    fetched: Mutex<Option<Arc<Fetched>>>,
    /// Held during a fetch.
    last_attempt: tokio::sync::Mutex<Option<Instant>>,
}

struct Fetched {
    name: String,
    keys: KeySet,
    at: Instant,
}

impl Issuer {
    pub fn new(http: reqwest::Client, url: Url, audience: String, subject_claim: String) -> Self {
        Self {
            http,
            url,
            audience,
            subject_claim,
            fetched: Mutex::default(),
            last_attempt: Default::default(),
        }
    }

    /// As the issuer spells it, since clients compare it letter for letter.
    pub async fn name(&self) -> Result<String, Refusal> {
        Ok(self.keys().await?.name.clone())
    }

    pub async fn verify(&self, token: &UnverifiedToken<'_>) -> Result<VerifiedToken, Refusal> {
        let verify = |Fetched { name, keys, .. }: &Fetched| {
            let (audience, subject_claim) = (&self.audience, &self.subject_claim);
            token.verify(&Trust { issuer: name, audience, subject_claim, keys }, now())
        };
        match verify(&*self.keys().await?) {
            Err(refusal) if refusal.reason == Reason::UnknownKey => {
                self.refresh().await;
                verify(&*self.keys().await?)
            }
            outcome => outcome,
        }
    }

    /// Runs for ever, so that no request with a known key waits for the issuer.
    pub async fn keep_fresh(&self) {
        loop {
            self.refresh().await;
            tokio::time::sleep(REFRESH).await;
        }
    }

    async fn keys(&self) -> Result<Arc<Fetched>, Refusal> {
        let usable =
            || lock(&self.fetched).clone().filter(|fetched| fetched.at.elapsed() < MAX_AGE);
        if usable().is_none() {
            self.refresh().await;
        }
        usable().ok_or_else(|| {
            Reason::KeysUnavailable.because("the issuer's keys cannot be fetched: try again later")
        })
    }

    async fn refresh(&self) {
        let mut last_attempt = self.last_attempt.lock().await;
        if last_attempt.is_some_and(|at| at.elapsed() < MIN_INTERVAL) {
            return;
        }
        // Before, in case the request hangs up; after, for the requests that have queued.
        *last_attempt = Some(Instant::now());
        match self.fetch().await {
            Ok(new) => *lock(&self.fetched) = Some(new.into()),
            Err(error) => tracing::warn!(error, "cannot fetch the issuer's keys"),
        }
        *last_attempt = Some(Instant::now());
    }

    async fn fetch(&self) -> Result<Fetched, String> {
        let metadata = issuer::discover(&self.http, &self.url).await?;
        let url = metadata.endpoint("jwks_uri")?;
        let keys = KeySet::parse(&issuer::get(&self.http, &url).await?);
        let keys = keys.map_err(|why| format!("{url} is no key set: {why}"))?;
        Ok(Fetched { name: metadata.issuer().into(), keys, at: Instant::now() })
    }
}
