//! From a new connection to a session: who the agent is, and who its user is.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use pg_deputy_core::secret::Secret;
use pg_deputy_core::{endpoint, jws, settings};
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout_at};

use super::client::Client;
use super::handshake::{self, Opening};
use super::identity::Identity;
use super::quota::Share;
use super::registry::Registration;
use super::{Session, log_refusal};
use crate::agent::Agent;
use crate::failure::{Cause, Failure};
use crate::proxy::Proxy;
use crate::relay::Relay;
use crate::setup::Setup;
use crate::wire::startup::{self, PROTOCOL_3_2, Packet, Startup};
use crate::wire::{self, Fields, Stream, build};

/// A token and an agent's secret.
const MAX_PASSWORD: usize = jws::MAX_LEN + 4096;

const AUTHENTICATION_OK: i32 = 0;
const CLEARTEXT_PASSWORD: i32 = 3;
const SASL: i32 = 10;
const SASL_CONTINUE: i32 = 11;

/// A session exists only as the value of a login that got to its end.
pub async fn log_in(proxy: Arc<Proxy>, socket: TcpStream, peer: SocketAddr) -> Option<Session> {
    let setup = proxy.setup();
    let limit = setup.config.limits.login_timeout.0;
    let deadline = Instant::now() + limit;
    let opening = timeout_at(deadline, handshake::open(socket, setup.tls.as_ref())).await.ok()?;
    let Opening { stream, tls, packet } =
        opening.inspect_err(|error| log_broken(peer, error)).ok()?;
    let mut login = Login { proxy: &proxy, setup: &setup, stream, tls, peer };
    let (agent, failure) = match packet {
        Ok(Packet::Startup(startup)) => match timeout_at(deadline, login.run(&startup)).await {
            Ok(Ok((identity, registration, share))) => {
                let relay = relay(&setup, &startup, &registration);
                let client = Client::new(login.stream, relay, registration, share);
                return Some(Session::new(proxy, peer, client, identity));
            }
            Ok(Err(Refused::Gone)) => return None,
            Ok(Err(Refused::Told(failure))) => (startup.user, failure),
            Err(_) => {
                let text = format!("the login took more than {limit:?}: connect again");
                (startup.user, Cause::LoginTimeout.because(text))
            }
        },
        Ok(Packet::Cancel(key)) => {
            _ = timeout_at(deadline, proxy.clients.cancel(&key)).await;
            _ = timeout_at(deadline, login.stream.shutdown()).await;
            return None;
        }
        Ok(_) => {
            (String::new(), Cause::ProtocolViolation.because("encryption was asked for twice"))
        }
        Err(failure) => (String::new(), failure),
    };
    // A name that is no agent's could be anything, even a secret in the wrong place.
    log_refusal(peer, if setup.agents.contains_key(&agent) { &agent } else { "" }, &failure);
    let farewell = async {
        login.send(&failure.severity("FATAL").to_frame(b'E', false)).await?;
        login.stream.shutdown().await
    };
    _ = tokio::time::timeout(limit, farewell).await;
    None
}

struct Login<'a> {
    proxy: &'a Proxy,
    setup: &'a Arc<Setup>,
    stream: Stream,
    tls: Option<Vec<String>>,
    peer: SocketAddr,
}

enum Refused {
    /// As psql does, to ask its user for the password.
    Gone,
    Told(Failure),
}

impl Login<'_> {
    async fn run(&mut self, startup: &Startup) -> Result<(Identity, Registration, Share), Refused> {
        let (setup, limits) = (self.setup, self.setup.config.limits);
        let needs_tls = setup.config.tls.as_ref().is_some_and(|tls| tls.required)
            || !self.peer.ip().to_canonical().is_loopback();
        if needs_tls && self.tls.is_none() {
            let text = "the proxy takes no password without TLS: connect with sslmode=verify-full";
            return Err(Cause::TlsRequired.because(text).into());
        }
        let agent = setup.agents.get(&startup.user);
        let mut request = negotiation(startup);
        let password = match agent.filter(|agent| agent.login.oauthbearer) {
            Some(agent) => {
                build::authentication(&mut request, SASL, b"OAUTHBEARER\0\0");
                self.bearer_token(&request, agent).await?
            }
            None => {
                build::authentication(&mut request, CLEARTEXT_PASSWORD, b"");
                let answer = self.ask(&request).await?;
                Secret::new(String::from_utf8_lossy(Fields(&answer).text().unwrap_or_default()))
            }
        };
        let source = (self.peer.ip(), agent.map_or("", |agent| agent.name.as_str()));
        let names = self.tls.as_deref().unwrap_or_default();
        let admit = || agent.zip(agent?.login.admit(password.expose(), names));
        let (agent, token) =
            self.proxy.failed_logins.attempt(source, limits.failed_logins.get(), admit)?;

        let database = &setup.connector.url().database;
        if startup.database != *database {
            let text = format!("the proxy serves only the database {database}: connect to that");
            return Err(Cause::UnknownDatabase.because(text).into());
        }
        let registration =
            self.proxy.clients.register(startup.version, limits.max_clients.get())?;
        let narrowed_to = startup.narrowed_to.clone();
        let identity = Identity::new(self.proxy, setup, agent, token, narrowed_to).await?;
        let share = self.proxy.quotas.admit(identity.grant.user, &limits)?;
        Ok((identity, registration, share))
    }

    /// A client that has no token is told where the issuer is, and connects again (RFC 7628).
    async fn bearer_token(&mut self, request: &[u8], agent: &Agent) -> Result<Secret, Refused> {
        if let Some(token) = startup::bearer_token(&self.ask(request).await?)? {
            return Ok(token);
        }
        let [discovery, _] = endpoint::discovery_urls(&self.setup.issuer.config.url.0);
        let hint = json!({
            "status": "invalid_token",
            "openid-configuration": discovery.as_str(),
            "scope": agent.scopes.to_string(),
        });
        let mut challenge = Vec::new();
        build::authentication(&mut challenge, SASL_CONTINUE, hint.to_string().as_bytes());
        self.ask(&challenge).await?;
        Err(Cause::UserTokenMissing.because("get a token for the user, and connect again").into())
    }

    async fn ask(&mut self, request: &[u8]) -> Result<Vec<u8>, Refused> {
        self.send(request).await.map_err(|_| Refused::Gone)?;
        match wire::read_message(&mut self.stream, MAX_PASSWORD).await {
            Ok((b'p', answer)) => Ok(answer),
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                let text = "the password is too long: a token can be of 64 KiB at most";
                Err(Cause::MessageTooLarge.because(text).into())
            }
            Ok((b'X', _)) | Err(_) => Err(Refused::Gone),
            Ok(_) => Err(Cause::ProtocolViolation.because("the proxy expected a password").into()),
        }
    }

    async fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.stream.write_all(bytes).await?;
        self.stream.flush().await
    }
}

impl From<Failure> for Refused {
    fn from(failure: Failure) -> Self {
        Self::Told(failure)
    }
}

/// NegotiateProtocolVersion, if the client asked for more than there is.
fn negotiation(startup: &Startup) -> Vec<u8> {
    let mut out = Vec::new();
    if startup.version > PROTOCOL_3_2 || !startup.protocol_options.is_empty() {
        build::frame(&mut out, b'v', |out| {
            out.extend(startup.version.min(PROTOCOL_3_2).to_be_bytes());
            out.extend((startup.protocol_options.len() as u32).to_be_bytes());
            startup.protocol_options.iter().for_each(|name| build::text(out, name));
        });
    }
    out
}

fn relay(setup: &Setup, startup: &Startup, registration: &Registration) -> Relay {
    let mut greeting = Vec::new();
    build::authentication(&mut greeting, AUTHENTICATION_OK, b"");
    build::frame(&mut greeting, b'K', |out| out.extend(registration.key()));
    Relay::new(setup.relay_limits(), settings::encode(&startup.settings), &greeting)
}

fn log_broken(peer: SocketAddr, error: &io::Error) {
    // A probe of the port is no news.
    if !matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset) {
        tracing::warn!(%peer, %error, "a connection failed before its login");
    }
}
