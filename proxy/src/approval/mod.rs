//! One request for a user's approval, from the limits to the verdict.

mod callback;
mod limits;
mod webhook;

use std::pin::pin;
use std::sync::Arc;

use pg_deputy_core::approval::Challenge;
use pg_deputy_core::crypto;
use pg_deputy_core::reason::Reason;
use pg_deputy_core::secret::Secret;
use pg_deputy_core::token::{UnverifiedToken, claim_text};
use serde_json::json;
use tokio::sync::oneshot;

pub use self::callback::{Mailbox, Mailboxes};
pub use self::limits::Ledger;
pub use self::webhook::Webhook;
use crate::agent::Agent;
use crate::failure::{Cause, Failure};
use crate::issuer::{Backchannel, Grant, Verdict, template};
use crate::metrics::METRICS;
use crate::proxy::Proxy;
use crate::setup::Setup;

pub struct Request {
    pub proxy: Arc<Proxy>,
    pub setup: Arc<Setup>,
    pub agent: Arc<Agent>,
    pub grant: Arc<Grant>,
    pub user_token: Secret,
    pub application_name: String,
    pub challenge: Challenge,
}

type Reply = oneshot::Sender<Result<Secret, Failure>>;

impl Request {
    /// The step-up token. `notice` gets the client's NOTICE once the user has been asked.
    ///
    /// CIBA cannot take a request back. So one whose future is dropped goes on in its own task,
    /// where it counts as pending and can be denied, and its token is thrown away.
    pub async fn run(self, notice: oneshot::Sender<Failure>) -> Result<Secret, Failure> {
        let (mut reply, result) = oneshot::channel();
        tokio::spawn(async move {
            let result = self.ask(notice, &mut reply).await;
            _ = reply.send(result);
        });
        result.await.unwrap_or_else(|_| Err(Cause::ApprovalUnavailable.because("try again")))
    }

    async fn ask(
        &self,
        notice: oneshot::Sender<Failure>,
        reply: &mut Reply,
    ) -> Result<Secret, Failure> {
        let Self { proxy, setup, agent, grant, challenge, .. } = self;
        let limits = &setup.config.approvals;
        let login_hint = self.login_hint()?;
        let ticket = proxy.approvals.admit(grant.user, &challenge.digest, limits)?;
        let (id, code) = (crypto::random_id(), short_code());
        let request = Backchannel {
            agent,
            challenge,
            id: &id,
            login_hint: &login_hint,
            binding_message: &self.binding_message(&code),
            expiry: limits.timeout.0,
        };
        let mut mailbox = proxy.mailboxes.open();
        let pending = setup.issuer.ask(&request, &mailbox).await?;
        let expires_in = pending.expires_in.as_secs();

        let data = json!({
            "id": id, "code": code, "auth_req_id": pending.auth_req_id, "agent": agent.name,
            "user": { "issuer": grant.issuer, "subject": grant.subject, "login_hint": login_hint },
            "application_name": self.application_name, "kind": challenge.kind,
            "scopes": challenge.scopes, "summary": challenge.summary, "digest": challenge.digest,
            "expires_in": expires_in,
        });
        let webhook = agent.webhook.as_ref().map(|hook| hook.announce(&proxy.tasks, data));
        _ = notice.send(self.notice(&code, expires_in));
        let report = |outcome| {
            tracing::info!(
                agent = agent.name,
                subject = grant.subject,
                code,
                outcome,
                "an approval ended"
            );
            METRICS.approvals.count(outcome);
            if let Some(webhook) = webhook {
                _ = webhook.send(outcome);
            }
        };

        let mut verdict = pin!(async {
            let verdict = setup.issuer.verdict(&request, &pending, &mut mailbox).await;
            if let Ok(Verdict::Denied) = verdict {
                ticket.denied(&challenge.digest, limits);
            }
            conclude(verdict)
        });
        tokio::select! {
            (outcome, result) = &mut verdict => {
                report(outcome);
                result
            }
            () = reply.closed() => {
                report("cancelled");
                verdict.await.1
            }
        }
    }

    /// From the exchanged token's claims, or else from those of the token that it was given for.
    fn login_hint(&self) -> Result<String, Failure> {
        let tokens =
            [&self.grant.token, &self.user_token].map(|t| UnverifiedToken::parse(t.expose()));
        let claim = |name: &str| tokens.iter().flatten().find_map(|t| claim_text(&t.claims, name));
        template::fill(&self.setup.issuer.config.login_hint, claim).map_err(|name| {
            Cause::ApprovalUnavailable.because(format_args!(
                "the user's token has no {name}, which issuer.login_hint needs"
            ))
        })
    }

    /// A summary is never cut: a message that would be too long is the code alone.
    fn binding_message(&self, code: &str) -> String {
        let config = &self.setup.issuer.config;
        let value = |name: &str| match name {
            "code" => Some(code.into()),
            "agent" => Some(self.agent.name.clone()),
            "summary" => Some(self.challenge.summary.replace('\n', "; ")),
            _ => None,
        };
        let message = template::fill(&config.binding_message, value).ok();
        message
            .filter(|text| text.len() <= config.binding_message_limit.get())
            .unwrap_or(code.into())
    }

    fn notice(&self, code: &str, expires_in: u64) -> Failure {
        let Challenge { kind, scopes, agent_summary: summary, .. } = &self.challenge;
        let text = format!(
            "waiting up to {expires_in} s for the user to approve request {code}: {summary}"
        );
        let detail = json!({
            "code": code, "kind": kind, "scopes": scopes, "summary": summary, "expires_in": expires_in,
        });
        Failure::with_reason("00000", "approval_pending", text, detail).severity("NOTICE")
    }
}

/// The outcome's name, and what the session gets.
fn conclude(verdict: Result<Verdict, Failure>) -> (&'static str, Result<Secret, Failure>) {
    match verdict {
        Ok(Verdict::Approved(token)) => ("approved", Ok(token)),
        Ok(Verdict::Denied) => {
            let text = "the user said no, and the transaction was rolled back: do not try it again";
            ("denied", Err(Reason::ApprovalDenied.because(text).into()))
        }
        Ok(Verdict::Expired) => {
            let text = "the user did not answer in time, and the transaction was rolled back: \
                try again when the user is there";
            ("expired", Err(Reason::ApprovalExpired.because(text).into()))
        }
        Err(failure) => ("failed", Err(failure)),
    }
}

/// For a person to compare on two screens, so without letters that look alike.
fn short_code() -> String {
    const ALPHABET: &[u8; 32] = b"23456789ABCDEFGHJKLMNPQRSTUVWXYZ";
    let random = crypto::sha256(crypto::random_id().as_bytes());
    let mut code: String =
        random.iter().take(8).map(|byte| char::from(ALPHABET[usize::from(byte % 32)])).collect();
    code.insert(4, '-');
    code
}
