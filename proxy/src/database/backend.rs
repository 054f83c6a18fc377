//! A connection to Postgres whose channel is open.

use std::io;
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use pg_deputy_core::channel::{self, Channel};
use pg_deputy_core::key::SigningKey;
use pg_deputy_core::proof;
use pg_deputy_core::secret::Secret;
use pg_deputy_support::now;
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use super::Connector;
use super::connector::Route;
use crate::config::database_url::Target;
use crate::relay::{PRESENT_STATEMENT, Server};
use crate::wire::Stream;

pub struct Backend {
    pub stream: Stream,
    pub server: Server,
    pub channel: Channel,
    /// `htu` of proofs for this database.
    pub proof_target: String,
    /// It is closed, not reused, when its transaction ends.
    pub in_doubt: bool,
    pub(super) opened_at: Instant,
    pub(super) idle_since: Instant,
    route: Route,
    cancel_key: Vec<u8>,
    timeout: Duration,
}

impl Backend {
    pub async fn open(
        connector: &Connector,
        target: Target,
        key: &SigningKey,
        statements: usize,
    ) -> Result<Box<Self>, String> {
        let mut connection = connector.connect(target).await?;
        let proof_target = proof::database_target(&connector.url().database);
        let open_channel = async {
            let nonce = connection.value(channel::NONCE_SQL, None).await?;
            let request = proof::Request {
                method: proof::CHANNEL,
                target: &proof_target,
                nonce: Some(&nonce),
                token_hash: None,
            };
            let proof = request.sign(key, now());
            let secret = Secret::new(connection.value(channel::OPEN_SQL, Some(&proof)).await?);
            connection.prepare(PRESENT_STATEMENT, "").await?;
            io::Result::Ok(Channel::new(&secret, &nonce))
        };
        let channel = (timeout(connector.timeout(), open_channel).await)
            .unwrap_or_else(|elapsed| Err(elapsed.into()))
            .map_err(|error| {
                format!("cannot open a channel to the pg_deputy extension: {error}")
            })?;
        Ok(Box::new(Self {
            stream: connection.stream,
            server: Server::new(connection.parameters, statements),
            channel,
            proof_target,
            in_doubt: false,
            opened_at: Instant::now(),
            idle_since: Instant::now(),
            route: connection.route,
            cancel_key: connection.cancel_key,
            timeout: connector.timeout(),
        }))
    }

    pub async fn cancel(&mut self) {
        let outcome = timeout(self.timeout, self.route.cancel(&self.cancel_key)).await;
        if let Err(error) = outcome.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            tracing::warn!(%error, "a cancel request did not reach the database");
            // It may yet arrive, and must not hit another client.
            self.in_doubt = true;
        }
    }

    /// Stops whatever the backend is doing, and waits for it to go, so that the pool's size
    /// bounds the server's processes too.
    pub async fn close(mut self: Box<Self>) {
        _ = timeout(self.timeout, self.stream.shutdown()).await;
        if self.server.is_busy() {
            self.cancel().await;
        }
        let mut rest = tokio::io::AsyncReadExt::take(&mut self.stream, 1 << 20);
        _ = timeout(self.timeout, tokio::io::copy(&mut rest, &mut tokio::io::sink())).await;
    }

    /// An idle backend speaks only to say that it is going. This makes no system call otherwise.
    pub(super) fn is_alive(&mut self) -> bool {
        let mut cx = Context::from_waker(Waker::noop());
        self.server.input.poll_fill(&mut self.stream, &mut cx).is_pending()
    }
}
