//! The approvals that a session holds, and what a challenge from the database leads to.

use pg_deputy_core::Time;
use pg_deputy_core::approval::{Challenge, Kind, MAX_AGE};
use pg_deputy_core::channel::{Approval, MAX_APPROVALS};
use pg_deputy_core::reason::Reason;
use pg_deputy_core::secret::Secret;
use pg_deputy_core::token::UnverifiedToken;
use pg_deputy_support::now;
use tokio::sync::oneshot;

use super::Session;
use super::client::End;
use crate::approval::Request;
use crate::failure::{Cause, Failure};

/// Each is presented at every attach until it is used or too old.
#[derive(Default)]
pub struct Approvals {
    held: Vec<Held>,
    /// The transaction is running again, with an approval that it has just been given.
    rerunning: bool,
}

struct Held {
    token: Secret,
    digest: String,
    kind: Kind,
    good_until: Time,
    presented: bool,
}

impl Approvals {
    /// A rollback undoes the spending of an approval, but not all that a function did. So a call's
    /// goes to one transaction, and not to the one that only ends an aborted block.
    pub fn present(&mut self, aborted: bool) -> Vec<Approval<'_>> {
        // In a second run the database is to say that one has expired, or we would ask for ever.
        if !self.rerunning {
            self.held.retain(|held| now() < held.good_until);
        }
        for held in &mut self.held {
            held.presented = self.rerunning || !aborted || held.kind != Kind::Call;
        }
        let presented = self.held.iter().filter(|held| held.presented);
        presented
            .map(|held| Approval { token: held.token.expose(), digest: &held.digest })
            .collect()
    }

    /// What a second run presented is spent, or is no longer wanted.
    pub fn transaction_ended(&mut self) {
        if std::mem::take(&mut self.rerunning) {
            self.keep_only_reads();
        }
        self.held.retain(|held| !(held.presented && held.kind == Kind::Call));
    }

    /// The client is to run the transaction again itself.
    pub fn keep_for_retry(&mut self) -> Failure {
        self.rerunning = false;
        self.held.iter_mut().for_each(|held| held.presented = false);
        Cause::ApprovalRetry.because(
            "the user has approved, but the transaction had to be rolled back: run it again on \
             this connection within 120 s, without what has already committed",
        )
    }

    /// Whether to ask the user, or else to give the client the database's error.
    fn should_ask(&mut self, reason: Option<Reason>) -> bool {
        if reason == Some(Reason::ApprovalRequired) {
            return self.held.len() < MAX_APPROVALS;
        }
        // Those that were kept from earlier do not fit.
        self.keep_only_reads();
        if reason == Some(Reason::ApprovalExpired) {
            self.held.clear();
        }
        !self.rerunning && self.held.len() < MAX_APPROVALS
    }

    fn add(&mut self, token: Secret, challenge: &Challenge) {
        let issued_at = UnverifiedToken::parse(token.expose()).and_then(|token| token.time("iat"));
        let good_until = issued_at.ok().flatten().unwrap_or_default().min(now()) + MAX_AGE;
        let (digest, kind) = (challenge.digest.clone(), challenge.kind);
        self.held.push(Held { token, digest, kind, good_until, presented: false });
        self.rerunning = true;
    }

    fn keep_only_reads(&mut self) {
        self.held.retain(|held| held.kind == Kind::Read);
    }
}

impl Session {
    /// The transaction has been rolled back, and the backend is with the pool.
    pub(super) async fn challenged(
        &mut self,
        challenge: &Challenge,
        error: Failure,
    ) -> Result<(), End> {
        let Self { proxy, identity, client, approvals, .. } = self;
        let may_request = |scope: &String| identity.may_request.split(' ').any(|may| may == scope);
        if !(challenge.scopes.iter().all(may_request) && approvals.should_ask(error.reason())) {
            return self.fail(error);
        }
        let application_name = client.relay.parameter("application_name").unwrap_or_default();
        let request = Request {
            proxy: proxy.clone(),
            setup: identity.setup.clone(),
            agent: identity.agent.clone(),
            grant: identity.grant.clone(),
            user_token: identity.user_token.clone(),
            application_name: String::from_utf8_lossy(application_name).into(),
            challenge: challenge.clone(),
        };
        let (sender, notice) = oneshot::channel();
        let read_ahead = identity.setup.config.limits.max_message.0;
        match client.wait_for_user(request.run(sender), notice, read_ahead).await? {
            Ok(token) => approvals.add(token, challenge),
            Err(failure) => return self.fail(failure),
        }
        if challenge.committed || !client.relay.rerun() {
            let retry = approvals.keep_for_retry();
            return self.fail(retry);
        }
        Ok(())
    }
}
