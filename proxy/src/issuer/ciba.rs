//! Asking the user through the issuer: OpenID Connect CIBA, in poll, ping and push modes.

use std::time::Duration;

use aws_lc_rs::digest;
use pg_deputy_core::approval::{Challenge, DETAILS_TYPE};
use pg_deputy_core::crypto;
use pg_deputy_core::jwk::KeySet;
use pg_deputy_core::jws::{Jws, Object, text, texts};
use pg_deputy_core::scope::Scopes;
use pg_deputy_core::secret::Secret;
use pg_deputy_core::token::{Trust, UnverifiedToken};
use pg_deputy_support::now;
use tokio::time::{sleep, timeout};

use super::{CIBA_ENDPOINT, Error, Issuer, TOKEN_ENDPOINT};
use crate::agent::Agent;
use crate::approval::Mailbox;
use crate::config::CibaMode;
use crate::failure::{Cause, Failure};

const GRANT_TYPE: &str = "urn:openid:params:grant-type:ciba";
/// The default interval, and what `slow_down` adds to it.
const FIVE_SECONDS: Duration = Duration::from_secs(5);
const SHORTEST_INTERVAL: Duration = Duration::from_millis(50);
/// A ping can be lost, or reach another proxy, so that mode polls too.
const INTERVAL_WITH_PING: Duration = Duration::from_secs(15);

pub struct Backchannel<'a> {
    pub agent: &'a Agent,
    pub challenge: &'a Challenge,
    /// Random. With RFC 9396 it is what the database spends.
    pub id: &'a str,
    pub login_hint: &'a str,
    pub binding_message: &'a str,
    pub expiry: Duration,
}

/// A request that the issuer has put to the user.
pub struct Pending {
    pub auth_req_id: String,
    pub expires_in: Duration,
    interval: Duration,
}

pub enum Verdict {
    Approved(Secret),
    Denied,
    Expired,
}

impl Issuer {
    pub async fn ask(
        &self,
        request: &Backchannel<'_>,
        mailbox: &Mailbox,
    ) -> Result<Pending, Failure> {
        let metadata = self.metadata().await.map_err(|error| unavailable(error.into()))?;
        metadata.endpoint(CIBA_ENDPOINT).map_err(|why| {
            Cause::ApprovalUnavailable.because(format_args!("{why}: approvals need CIBA turned on"))
        })?;
        let offered = || {
            texts(&metadata.0, "authorization_details_types_supported").any(|t| t == DETAILS_TYPE)
        };
        let scope = format!("openid {}", request.challenge.scopes.join(" "));
        let expiry = request.expiry.as_secs_f64().ceil().to_string();
        let details = request.challenge.authorization_details(request.id).to_string();
        let mut form = vec![
            ("scope", scope.as_str()),
            ("login_hint", request.login_hint),
            ("binding_message", request.binding_message),
            ("requested_expiry", &expiry),
        ];
        if self.config.authorization_details.unwrap_or_else(offered) {
            form.push(("authorization_details", &details));
        }
        if self.config.ciba_mode != CibaMode::Poll {
            form.push(("client_notification_token", mailbox.token().expose()));
        }
        let answer = self.post(request.agent, CIBA_ENDPOINT, form).await.map_err(unavailable)?;
        let seconds = |name| Duration::try_from_secs_f64(answer.get(name)?.as_f64()?).ok();
        let auth_req_id = text(&answer, "auth_req_id")
            .ok_or_else(|| unavailable(Error::Unavailable("it gave no auth_req_id".into())))?;
        mailbox.expect(auth_req_id);
        Ok(Pending {
            auth_req_id: auth_req_id.into(),
            expires_in: seconds("expires_in").unwrap_or(request.expiry).min(request.expiry),
            interval: seconds("interval").unwrap_or(FIVE_SECONDS).max(SHORTEST_INTERVAL),
        })
    }

    pub async fn verdict(
        &self,
        request: &Backchannel<'_>,
        pending: &Pending,
        mailbox: &mut Mailbox,
    ) -> Result<Verdict, Failure> {
        let answer = match timeout(pending.expires_in, self.answer(request, pending, mailbox)).await
        {
            Ok(answer) => answer,
            Err(_) => return Ok(Verdict::Expired),
        };
        match answer {
            Ok(answer) => self.step_up_token(request, &answer).await,
            Err(Error::Refused { code, .. }) if code == "access_denied" => Ok(Verdict::Denied),
            Err(Error::Refused { code, .. }) if code == "expired_token" => Ok(Verdict::Expired),
            Err(error) => Err(unavailable(error)),
        }
    }

    /// The issuer's token response, or its final error.
    async fn answer(
        &self,
        request: &Backchannel<'_>,
        pending: &Pending,
        mailbox: &mut Mailbox,
    ) -> Result<Object, Error> {
        let (id, mut interval) = (pending.auth_req_id.as_str(), pending.interval);
        loop {
            match self.config.ciba_mode {
                CibaMode::Poll => sleep(interval).await,
                CibaMode::Ping => {
                    _ = timeout(interval.max(INTERVAL_WITH_PING), mailbox.next()).await
                }
                CibaMode::Push => {
                    return self.accept_push(request.agent, id, mailbox.next().await).await;
                }
            }
            let form = vec![("grant_type", GRANT_TYPE), ("auth_req_id", id)];
            match self.post(request.agent, TOKEN_ENDPOINT, form).await {
                Err(Error::Refused { code, .. }) if code == "authorization_pending" => {}
                Err(Error::Refused { code, .. }) if code == "slow_down" => {
                    interval = interval.saturating_add(FIVE_SECONDS);
                }
                // The user may still be thinking, and the issuer back by then.
                Err(Error::Unavailable(error)) => {
                    tracing::warn!(error, "a poll of the issuer failed");
                    interval = interval.max(Duration::from_secs(1));
                }
                outcome => return outcome,
            }
        }
    }

    /// CIBA section 10.3.1: the ID token is the signature of a pushed answer.
    async fn accept_push(&self, agent: &Agent, id: &str, pushed: Object) -> Result<Object, Error> {
        if let Some(code) = text(&pushed, "error") {
            let code = super::without_secrets(code, &vec![("auth_req_id", id)], agent);
            return Err(Error::Refused { code, description: String::new() });
        }
        let bad =
            |why: &str| Error::Unavailable(format!("the ID token that it pushed is bad: {why}"));
        let keys = KeySet::parse(&self.get("jwks_uri").await?).map_err(bad)?;
        let issuer = self.metadata().await?.issuer();
        let trust = Trust { issuer, audience: &agent.client_id, subject_claim: "sub", keys: &keys };
        let [id_token, access_token] =
            ["id_token", "access_token"].map(|name| text(&pushed, name).unwrap_or_default());
        let parsed = UnverifiedToken::parse(id_token).map_err(|why| bad(&why.message))?;
        parsed.verify(&trust, now()).map_err(|why| bad(&why.message))?;
        if text(&parsed.claims, "urn:openid:params:jwt:claim:auth_req_id") != Some(id)
            || text(&parsed.claims, "at_hash") != Some(&half_hash(id_token, access_token))
        {
            return Err(bad("its auth_req_id or at_hash is of another answer"));
        }
        Ok(pushed)
    }

    /// Takes only the access token, and exchanges it if it is not yet fit for the database.
    async fn step_up_token(
        &self,
        request: &Backchannel<'_>,
        answer: &Object,
    ) -> Result<Verdict, Failure> {
        let token = Secret::new(text(answer, "access_token").unwrap_or_default());
        let parsed = UnverifiedToken::parse(token.expose()).ok();
        let needed: Scopes = request.challenge.scopes.iter().collect();
        let granted = text(answer, "scope").map(Scopes::parse);
        let granted = granted.or_else(|| parsed.as_ref().map(UnverifiedToken::scopes));
        // Some issuers' exchange would add what the user left out.
        if granted.is_some_and(|granted| !needed.is_subset(&granted)) {
            return Err(Cause::ApprovalUnavailable.because(format_args!(
                "the approval lacks the scope {needed}: have the issuer allow it for this client"
            )));
        }
        let is_fit = parsed.is_some_and(|parsed| {
            parsed.has_audience(&self.config.audience)
                && parsed.key_thumbprint() == Some(request.agent.key.thumbprint())
        });
        if is_fit {
            return Ok(Verdict::Approved(token));
        }
        let exchanged = self.exchange(request.agent, &token, &needed).await.map_err(|failure| {
            Cause::ApprovalUnavailable
                .because(format_args!("the step-up token is of no use ({failure})"))
        })?;
        Ok(Verdict::Approved(exchanged.token))
    }
}

/// `at_hash`: the left half of the hash that the ID token's algorithm uses.
fn half_hash(id_token: &str, access_token: &str) -> String {
    let header = Jws::parse(id_token).map(|jws| jws.header).unwrap_or_default();
    let algorithm = match text(&header, "alg").unwrap_or_default() {
        name if name.ends_with("256") => &digest::SHA256,
        name if name.ends_with("384") => &digest::SHA384,
        _ => &digest::SHA512,
    };
    let hash = digest::digest(algorithm, access_token.as_bytes());
    crypto::encode(&hash.as_ref()[..algorithm.output_len() / 2])
}

fn unavailable(error: Error) -> Failure {
    let failure =
        error.into_failure(Cause::ApprovalUnavailable, "check its CIBA settings and login_hint");
    match failure.is(Cause::IssuerUnavailable) {
        true => Cause::ApprovalUnavailable
            .because("the issuer gave no usable answer about the approval: try again"),
        false => failure,
    }
}
