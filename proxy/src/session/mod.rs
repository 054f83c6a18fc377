//! One client, from its login to its end. It answers the relay's events.

mod approvals;
mod client;
mod handshake;
mod identity;
mod login;
mod quota;
mod registry;
mod throttle;

use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use pg_deputy_core::reason::Reason;
use pg_deputy_support::now;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use self::approvals::Approvals;
use self::client::{Client, End, Wakeup};
use self::identity::Identity;
pub use self::quota::Quotas;
pub use self::registry::Registry;
pub use self::throttle::FailedLogins;
use self::throttle::Renewals;
use crate::database::Lease;
use crate::failure::Failure;
use crate::metrics::METRICS;
use crate::proxy::Proxy;
use crate::relay::{Event, Interruption};

/// Milliseconds before each new attempt at an attach, while the database fetches the issuer's keys.
const ATTACH_DELAYS: [u64; 6] = [0, 100, 200, 400, 800, 1600];

/// The rare paths are boxed, since each idle client pays for the size of this future.
pub async fn run(proxy: Arc<Proxy>, socket: TcpStream, peer: SocketAddr) {
    let Some(mut session) = Box::pin(login::log_in(proxy, socket, peer)).await else { return };
    let end = loop {
        if let Err(end) = session.step().await {
            break end;
        }
    };
    Box::pin(session.close(end)).await;
}

struct Session {
    proxy: Arc<Proxy>,
    peer: SocketAddr,
    client: Client,
    identity: Identity,
    lease: Option<Lease>,
    approvals: Approvals,
    renewals: Renewals,
    /// For the transaction at hand.
    failed_attaches: usize,
    /// Whether the database has accepted the login.
    greeted: bool,
}

impl Session {
    fn new(proxy: Arc<Proxy>, peer: SocketAddr, client: Client, identity: Identity) -> Self {
        let approvals = Approvals::default();
        Self {
            proxy,
            peer,
            client,
            identity,
            lease: None,
            approvals,
            renewals: Renewals::default(),
            failed_attaches: 0,
            greeted: false,
        }
    }

    async fn step(&mut self) -> Result<(), End> {
        match self.next_wakeup().await? {
            Wakeup::Relay(Event::NeedBackend) => {
                let Identity { agent, grant, .. } = &self.identity;
                match self.identity.is_fresh().then(|| agent.pool.try_lease(grant.user)).flatten() {
                    Some(lease) => self.begin(lease),
                    None => Box::pin(self.wait_for_backend()).await?,
                }
            }
            Wakeup::Relay(Event::Idle) => self.transaction_ended(),
            Wakeup::Relay(Event::Renew(token)) => {
                let outcome = match self.renewals.admit() {
                    Ok(()) => Box::pin(self.identity.renew(&self.proxy, token)).await,
                    refused => refused,
                };
                self.client.relay.renewed(outcome);
            }
            Wakeup::Relay(Event::Interrupted(why)) => Box::pin(self.interrupted(why)).await?,
            Wakeup::Relay(Event::Terminated) => return Err(End::ClientLeft),
            Wakeup::Cancel => {
                // The backend stays ours until the request has landed.
                if let Some(lease) = self.lease.as_mut().filter(|l| l.backend.server.is_busy()) {
                    Box::pin(lease.backend.cancel()).await;
                }
                self.client.registration.cancel_done();
            }
        }
        Ok(())
    }

    fn next_wakeup(&mut self) -> impl Future<Output = Result<Wakeup, End>> {
        let patience = self.identity.setup.config.limits.slow_reader_timeout.0;
        poll_fn(move |cx| {
            self.client.poll_relay(
                cx,
                self.lease.as_mut().map(|lease| &mut *lease.backend),
                patience,
            )
        })
    }

    async fn wait_for_backend(&mut self) -> Result<(), End> {
        let Self { proxy, identity, client, .. } = self;
        let work = async {
            if !identity.is_fresh() {
                Box::pin(identity.refresh(proxy)).await?;
            }
            let lease = identity.agent.pool.lease(identity.grant.user).await?;
            if now() < identity.grant.valid_until {
                return Ok(Some(lease));
            }
            lease.release();
            Ok(None)
        };
        match client.wait(work).await? {
            Ok(Some(lease)) => self.begin(lease),
            // The token ran out during the wait. The relay asks again.
            Ok(None) => {}
            // Only a new login can mend it, and a pool of the client's reconnects after FATAL.
            Err(failure) if failure.sqlstate() == b"28000" => return Err(End::Fatal(failure)),
            Err(failure) => self.fail(failure)?,
        }
        Ok(())
    }

    fn begin(&mut self, mut lease: Lease) {
        METRICS.transactions.inc();
        let approvals = self.approvals.present(self.client.relay.is_aborted());
        self.identity.attach(&mut self.client.relay, &mut lease.backend, approvals);
        self.lease = Some(lease);
    }

    fn transaction_ended(&mut self) {
        self.release();
        self.approvals.transaction_ended();
        self.failed_attaches = 0;
        if !std::mem::replace(&mut self.greeted, true) {
            let Identity { agent, grant, .. } = &self.identity;
            tracing::debug!(peer = %self.peer, agent = agent.name, subject = grant.subject, "logged in");
            METRICS.logins.count("ok");
        }
    }

    async fn interrupted(&mut self, why: Interruption) -> Result<(), End> {
        if let Interruption::AttachFailed(error) = why {
            return self.attach_failed(error).await;
        }
        self.release();
        self.failed_attaches = 0;
        if let Interruption::Challenged(challenge, error) = why {
            return self.challenged(&challenge, error).await;
        }
        let retry = self.approvals.keep_for_retry();
        self.fail(retry)
    }

    /// Nothing has run, so it is safe to try again where that can help.
    async fn attach_failed(&mut self, error: Failure) -> Result<(), End> {
        use Reason::{ChannelMessage, ChannelReplay, KeysUnavailable, TokenExpired, UnknownKey};
        let (reason, attempt) = (error.reason(), self.failed_attaches);
        // It has lost its statements, its extension or its memory.
        let is_damaged = matches!(
            error.sqlstate(),
            b"26000" | b"3F000" | b"42883" | [b'5', b'3' | b'8', ..] | [b'X', ..]
        );
        let bad_backend = error.is_fatal()
            || is_damaged
            || matches!(reason, Some(ChannelMessage | ChannelReplay));
        if bad_backend {
            self.lease = None;
        }
        self.release();
        let bad_token = attempt == 0 && matches!(reason, Some(TokenExpired | UnknownKey));
        let may_pass =
            bad_backend || bad_token || matches!(reason, Some(UnknownKey | KeysUnavailable));
        let Some(delay) = ATTACH_DELAYS.get(attempt).filter(|_| may_pass) else {
            let is_final = bad_backend || reason == Some(TokenExpired);
            return if is_final { Err(End::Fatal(error)) } else { self.fail(error) };
        };
        if bad_token {
            self.identity.reject_grant();
        }
        self.failed_attaches += 1;
        self.client.relay.rerun();
        let pause = async {
            sleep(Duration::from_millis(*delay)).await;
            Ok(())
        };
        self.client.wait(pause).await?.or_else(|cancelled| self.fail(cancelled))
    }

    /// Fails the client's statement, or its login if that is what it waits for.
    fn fail(&mut self, failure: Failure) -> Result<(), End> {
        if !self.greeted {
            return Err(End::Fatal(failure));
        }
        self.log(&failure, "a transaction failed");
        self.client.relay.fail(&failure);
        self.approvals.transaction_ended();
        self.failed_attaches = 0;
        Ok(())
    }

    fn release(&mut self) {
        if let Some(lease) = self.lease.take() {
            lease.release();
        }
    }

    async fn close(&mut self, end: End) {
        if let End::Fatal(failure) = end {
            match self.greeted {
                true => self.log(&failure, "a session was ended"),
                false => log_refusal(self.peer, &self.identity.agent.name, &failure),
            }
            let lease = self.lease.take();
            self.client.relay.end_with(failure, lease.as_ref().map(|lease| &lease.backend.server));
            let close_backend = async {
                if let Some(lease) = lease {
                    lease.close().await;
                }
            };
            tokio::join!(self.client.close(), close_backend);
            return;
        }
        let relay = &mut self.client.relay;
        let rolls_back = self.lease.as_mut().is_some_and(|l| relay.abandon(&mut l.backend.server));
        self.client.close().await;
        if rolls_back
            && let Ok(Ok(_)) =
                timeout(self.identity.setup.connector.timeout(), self.next_wakeup()).await
        {
            self.release();
        }
        if let Some(lease) = self.lease.take() {
            lease.close().await;
        }
    }

    /// The reason alone: the text of an error may hold the user's data.
    fn log(&self, failure: &Failure, what: &str) {
        let Identity { agent, grant, .. } = &self.identity;
        let (reason, sqlstate) = (failure.code(), String::from_utf8_lossy(failure.sqlstate()));
        tracing::info!(peer = %self.peer, agent = agent.name, subject = grant.subject, reason, %sqlstate, "{what}");
        METRICS.failures.count(reason);
    }
}

fn log_refusal(peer: SocketAddr, agent: &str, failure: &Failure) {
    let error = failure.to_string();
    tracing::warn!(%peer, agent, reason = failure.code(), error, "a login was refused");
    METRICS.logins.count(failure.code());
}
