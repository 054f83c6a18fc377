//! Token exchange (RFC 8693): the user's token for one that is narrow and bound to the agent's key.

use pg_deputy_core::Time;
use pg_deputy_core::crypto::{self, Hash};
use pg_deputy_core::jws::text;
use pg_deputy_core::reason::Reason;
use pg_deputy_core::scope::Scopes;
use pg_deputy_core::secret::Secret;
use pg_deputy_core::token::{UnverifiedToken, claim_text};
use pg_deputy_support::now;

use super::{Issuer, TOKEN_ENDPOINT};
use crate::agent::Agent;
use crate::database::UserId;
use crate::failure::{Cause, Failure};
use crate::metrics::METRICS;

const GRANT_TYPE: &str = "urn:ietf:params:oauth:grant-type:token-exchange";
const ACCESS_TOKEN: &str = "urn:ietf:params:oauth:token-type:access_token";

/// The database checks expiry at each statement, so a transaction should start with this much left.
const MARGIN: Time = 60.0;

/// A token for the database. Its claims are as the issuer sent them; the database verifies them.
#[derive(Clone)]
pub struct Grant {
    pub token: Secret,
    pub hash: Hash,
    pub issuer: String,
    pub subject: String,
    pub user: UserId,
    /// When to get the next one.
    pub fresh_until: Time,
    /// The earlier of its own expiry and that of the user's token.
    pub valid_until: Time,
}

impl Issuer {
    pub async fn exchange(
        &self,
        agent: &Agent,
        user_token: &Secret,
        scopes: &Scopes,
    ) -> Result<Grant, Failure> {
        // Read without a check of the signature, so it is used only to shorten.
        let user_expiry = expiry(user_token).unwrap_or(Time::INFINITY);
        if user_expiry <= now() {
            return Err(user_token_expired());
        }
        let token = self.request_exchange(agent, user_token, scopes).await;
        let grant = token.and_then(|token| self.accept(agent, token, scopes, user_expiry));
        METRICS.exchanges.count(grant.as_ref().map_or_else(Failure::code, |_| "ok"));
        grant
    }

    async fn request_exchange(
        &self,
        agent: &Agent,
        user_token: &Secret,
        scopes: &Scopes,
    ) -> Result<Secret, Failure> {
        let refused = |error: super::Error| {
            error.into_failure(Cause::ExchangeRefused, "get a new token for the user")
        };
        let actor_token = agent.actor_token.as_ref().map(|(source, folder)| source.read(folder));
        let actor_token = actor_token.transpose().map_err(|error| refused(error.into()))?;
        let scope = scopes.to_string();
        let mut form = vec![
            ("grant_type", GRANT_TYPE),
            ("subject_token", user_token.expose()),
            ("subject_token_type", ACCESS_TOKEN),
            ("requested_token_type", ACCESS_TOKEN),
            ("scope", &scope),
        ];
        if let Some(token) = &actor_token {
            form.extend([("actor_token", token.expose()), ("actor_token_type", ACCESS_TOKEN)]);
        }
        let answer = self.post(agent, TOKEN_ENDPOINT, form).await.map_err(refused)?;
        Ok(Secret::new(text(&answer, "access_token").unwrap_or_default()))
    }

    /// Refuses an answer that is unbound, or wider than what was asked for.
    fn accept(
        &self,
        agent: &Agent,
        token: Secret,
        asked: &Scopes,
        user_expiry: Time,
    ) -> Result<Grant, Failure> {
        let invalid =
            |what: &str| Cause::ExchangeInvalid.because(format_args!("the issuer's token {what}"));
        let parsed = UnverifiedToken::parse(token.expose())
            .map_err(|_| invalid("is not a JWT: have the issuer give JWT access tokens"))?;
        let (audience, subject_claim) = (&self.config.audience, &self.config.subject_claim);
        if parsed.key_thumbprint() != Some(agent.key.thumbprint()) {
            return Err(invalid("is not bound to the agent's key: turn on DPoP for this client"));
        }
        if !parsed.has_audience(audience) {
            return Err(invalid(&format!(
                "lacks the audience {audience}: allow it for this client"
            )));
        }
        if let Some(extra) = parsed.scopes().iter().find(|scope| !asked.contains(scope)) {
            return Err(invalid(&format!(
                "has the scope {extra:?}, which was not asked for: take it off the client's defaults"
            )));
        }
        let subject = claim_text(&parsed.claims, subject_claim).ok_or_else(|| {
            invalid(&format!("has no {subject_claim}: check issuer.subject_claim"))
        })?;
        let (now, issuer) = (now(), parsed.issuer().unwrap_or_default().to_owned());
        let expires_at = (parsed.time("exp").ok().flatten().filter(|exp| *exp > now))
            .ok_or_else(|| invalid("has no exp in the future: check the clocks"))?;
        let fresh_until = match expires_at + 1.0 > user_expiry {
            // Another exchange could give nothing that lasts longer.
            true => expires_at.min(user_expiry),
            false => expires_at - MARGIN.min((expires_at - now) / 4.0),
        };
        let name = crypto::sha256(format!("{issuer}\0{subject}").as_bytes());
        Ok(Grant {
            hash: crypto::sha256(token.expose().as_bytes()),
            user: name.first_chunk().copied().map_or(0, UserId::from_be_bytes),
            valid_until: expires_at.min(user_expiry),
            token,
            issuer,
            subject,
            fresh_until,
        })
    }
}

impl Grant {
    pub fn is_for_user_of(&self, other: &Self) -> bool {
        (&self.issuer, &self.subject) == (&other.issuer, &other.subject)
    }
}

fn user_token_expired() -> Failure {
    Reason::TokenExpired.because("the user's token has expired: connect with a new one").into()
}

fn expiry(token: &Secret) -> Option<Time> {
    UnverifiedToken::parse(token.expose()).ok()?.time("exp").ok()?
}
