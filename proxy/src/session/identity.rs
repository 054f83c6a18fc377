//! Who a session acts for, and the token that shows it.

use std::sync::Arc;

use pg_deputy_core::channel::{Approval, Attach};
use pg_deputy_core::proof;
use pg_deputy_core::scope::Scopes;
use pg_deputy_core::secret::Secret;
use pg_deputy_support::now;

use crate::agent::Agent;
use crate::config::{ExchangeMode, ProofMode};
use crate::database::Backend;
use crate::failure::{Cause, Failure};
use crate::issuer::Grant;
use crate::proxy::Proxy;
use crate::relay::Relay;
use crate::setup::Setup;

pub struct Identity {
    pub setup: Arc<Setup>,
    pub agent: Arc<Agent>,
    pub user_token: Secret,
    pub grant: Arc<Grant>,
    /// Space-separated.
    pub may_request: String,
    narrowed_to: Option<Scopes>,
    grant_state: GrantState,
}

#[derive(Clone, Copy, PartialEq)]
enum GrantState {
    Unused,
    Used,
    /// The database has refused it for a reason that a new one may mend.
    Rejected,
}

impl Identity {
    pub async fn new(
        proxy: &Proxy,
        setup: &Arc<Setup>,
        agent: &Arc<Agent>,
        user_token: Secret,
        narrowed_to: Option<Scopes>,
    ) -> Result<Self, Failure> {
        Self::obtain(proxy, (setup.clone(), agent.clone()), user_token, narrowed_to, None).await
    }

    /// Whether the next transaction can start with the token that is here.
    pub fn is_fresh(&self) -> bool {
        let usable = match self.grant_state {
            GrantState::Unused => true,
            GrantState::Used => self.agent.exchange == ExchangeMode::Cached,
            GrantState::Rejected => false,
        };
        usable && !self.setup.is_replaced() && now() < self.grant.fresh_until
    }

    pub async fn refresh(&mut self, proxy: &Proxy) -> Result<(), Failure> {
        self.replace(proxy, None).await
    }

    /// `SET deputy.token`.
    pub async fn renew(&mut self, proxy: &Proxy, user_token: Secret) -> Result<(), Failure> {
        self.replace(proxy, Some(user_token)).await
    }

    pub fn reject_grant(&mut self) {
        self.grant_state = GrantState::Rejected;
    }

    /// Starts the client's transaction on `backend`.
    pub fn attach(&mut self, relay: &mut Relay, backend: &mut Backend, approvals: Vec<Approval>) {
        self.grant_state = GrantState::Used;
        let Backend { server, channel, proof_target, .. } = backend;
        let proof = match self.agent.proof {
            ProofMode::Channel => String::new(),
            ProofMode::EveryTransaction => proof::Request {
                method: proof::ATTACH,
                target: proof_target,
                nonce: Some(&channel.next_nonce()),
                token_hash: Some(&self.grant.hash),
            }
            .sign(&self.agent.key, now()),
        };
        relay.begin(server, !self.may_request.is_empty(), |settings, out| {
            let attach = Attach {
                token: self.grant.token.expose(),
                may_request: &self.may_request,
                startup_settings: &settings.startup,
                session_settings: &settings.session,
                proof: &proof,
                approvals,
            };
            channel.seal(&attach, &self.grant.hash, out);
        });
    }

    /// Gets a token under the config of the moment. A failure changes nothing.
    async fn replace(&mut self, proxy: &Proxy, renewal: Option<Secret>) -> Result<(), Failure> {
        let setup = proxy.setup();
        let agent = setup.agents.get(&self.agent.name).filter(|new| new.login == self.agent.login);
        let agent = agent.cloned().ok_or_else(|| {
            Cause::AgentChanged
                .because("the agent was removed, or its secret changed: log in again")
        })?;
        let previous = renewal.is_none().then_some(&*self);
        let user_token = renewal.unwrap_or_else(|| self.user_token.clone());
        let next =
            Self::obtain(proxy, (setup, agent), user_token, self.narrowed_to.clone(), previous);
        let next = next.await?;
        if !next.grant.is_for_user_of(&self.grant) {
            return Err(Cause::SubjectChanged
                .because("the token is another user's: open a new connection for that user"));
        }
        *self = next;
        Ok(())
    }

    /// `previous` has the same user's token.
    async fn obtain(
        proxy: &Proxy,
        (setup, agent): (Arc<Setup>, Arc<Agent>),
        user_token: Secret,
        narrowed_to: Option<Scopes>,
        previous: Option<&Self>,
    ) -> Result<Self, Failure> {
        if user_token.expose().is_empty() {
            return Err(Cause::UserTokenMissing
                .because("there is no user token: the password is <agent secret>:<user token>"));
        }
        let (scopes, may_request) = agent.narrow(narrowed_to.as_ref())?;
        let grant = match agent.exchange {
            ExchangeMode::EveryTransaction => {
                Arc::new(setup.issuer.exchange(&agent, &user_token, &scopes).await?)
            }
            ExchangeMode::Cached => {
                // A token from before a reload may have scopes that the agent has lost.
                let current = previous.filter(|old| !old.setup.is_replaced()).map(|old| &old.grant);
                let rejected = previous.filter(|old| old.grant_state == GrantState::Rejected);
                let rejected = rejected.map(|old| &old.grant.hash);
                proxy.grants.get(&setup, &agent, (&user_token, &scopes), current, rejected).await?
            }
        };
        let (may_request, grant_state) = (may_request.to_string(), GrantState::Unused);
        Ok(Self { setup, agent, user_token, grant, may_request, narrowed_to, grant_state })
    }
}
