//! Reaching the right one of the database's hosts. An error is a sentence for the operator.

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use pg_deputy_support::tls;
use rustls::ClientConfig;
use rustls::pki_types::{CertificateDer, ServerName};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::Connection;
use crate::config::database_url::{DatabaseUrl, Host, Target};
use crate::wire::{self, Stream, build, startup};

pub struct Connector {
    url: DatabaseUrl,
    tls: Option<TlsConnector>,
    timeout: Duration,
    /// For each [`Target`], the host to try first. A dead host then costs one timeout, not one
    /// for each connection.
    first_host: [AtomicUsize; Target::PreferStandby as usize + 1],
}

/// The way to one server, for a cancel request to take again.
#[derive(Clone)]
pub struct Route {
    place: Place,
    tls: Option<(TlsConnector, ServerName<'static>)>,
}

#[derive(Clone)]
enum Place {
    Socket(PathBuf),
    Address(SocketAddr),
}

impl Connector {
    /// The URL's files are relative to `folder`.
    pub fn new(url: DatabaseUrl, folder: &Path, timeout: Duration) -> Result<Self, String> {
        let needs_tls = url.hosts.iter().any(|host| url.uses_tls(host));
        let tls = needs_tls.then(|| tls_connector(&url, folder)).transpose()?;
        Ok(Self { url, tls, timeout, first_host: Default::default() })
    }

    pub fn url(&self) -> &DatabaseUrl {
        &self.url
    }

    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    pub async fn connect(&self, target: Target) -> Result<Connection, String> {
        let (hosts, first_host) = (&self.url.hosts, &self.first_host[target as usize]);
        let (mut problems, mut primary) = (Vec::new(), None);
        let in_turn = hosts.iter().enumerate().cycle().skip(first_host.load(Ordering::Relaxed));
        for (index, host) in in_turn.take(hosts.len()) {
            let attempt = timeout(self.timeout, self.connect_to(host)).await;
            match attempt.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into())) {
                Ok(connection) if connection.suits(target) => {
                    // Readers spread over their hosts.
                    let spreads = matches!(target, Target::Standby | Target::PreferStandby);
                    first_host
                        .store((index + usize::from(spreads)) % hosts.len(), Ordering::Relaxed);
                    return Ok(connection);
                }
                Ok(connection) if target == Target::PreferStandby => primary = Some(connection),
                Ok(_) => problems.push(format!("{host} is not what target_session_attrs asks for")),
                Err(error) => problems.push(format!("{host}: {error}")),
            }
        }
        primary.ok_or_else(|| problems.join("; "))
    }

    async fn connect_to(&self, host: &Host) -> io::Result<Connection> {
        let tls = match self.tls.clone().filter(|_| self.url.uses_tls(host)) {
            Some(tls) => Some((tls, host.name.clone().try_into().map_err(io::Error::other)?)),
            None => None,
        };
        let places = if host.is_socket() {
            vec![Place::Socket(format!("{}/.s.PGSQL.{}", host.name, host.port).into())]
        } else {
            let addresses = tokio::net::lookup_host((host.name.as_str(), host.port)).await?;
            addresses.map(Place::Address).collect()
        };
        let mut problem = io::Error::other("the name has no address");
        for place in places {
            let route = Route { place, tls: tls.clone() };
            match route.open().await {
                Ok((stream, certificate)) => {
                    return Connection::start(stream, route, certificate, &self.url).await;
                }
                Err(error) => problem = error,
            }
        }
        Err(problem)
    }
}

impl Route {
    /// Returns once Postgres has signalled the backend, so that no later statement is hit.
    pub async fn cancel(&self, key: &[u8]) -> io::Result<()> {
        let mut request = Vec::new();
        build::untagged(&mut request, |out| {
            out.extend(startup::CANCEL_REQUEST.to_be_bytes());
            out.extend(key);
        });
        let (mut stream, _) = self.open().await?;
        stream.write_all(&request).await?;
        stream.flush().await?;
        // The answer is the end of the connection, which under TLS reads as an error.
        _ = stream.read_u8().await;
        Ok(())
    }

    /// The stream, and the server's certificate if it has TLS.
    async fn open(&self) -> io::Result<(Stream, Option<CertificateDer<'static>>)> {
        let mut socket = match &self.place {
            Place::Socket(path) => return Ok((Box::new(UnixStream::connect(path).await?), None)),
            Place::Address(address) => TcpStream::connect(address).await?,
        };
        wire::tune(&socket)?;
        // Keepalive rests while data is unacknowledged, so a server that lost power during a
        // transaction would hold its backends for a quarter of an hour.
        #[cfg(target_os = "linux")]
        socket2::SockRef::from(&socket).set_tcp_user_timeout(Some(Duration::from_secs(60)))?;
        let Some((tls, name)) = &self.tls else { return Ok((Box::new(socket), None)) };
        socket.write_all(&[8, startup::SSL_REQUEST].map(i32::to_be_bytes).concat()).await?;
        if socket.read_u8().await? != b'S' {
            return Err(io::Error::other("the server has no TLS: set ssl = on there"));
        }
        let stream = tls.connect(name.clone(), socket).await?;
        let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first).cloned();
        Ok((Box::new(stream), certificate))
    }
}

fn tls_connector(url: &DatabaseUrl, folder: &Path) -> Result<TlsConnector, String> {
    let roots = tls::roots(url.root_cert.as_ref().map(|path| folder.join(path)).as_deref())?;
    let builder = ClientConfig::builder_with_provider(tls::provider())
        .with_safe_default_protocol_versions()
        .map_err(|error| error.to_string())?
        .with_root_certificates(roots);
    let mut config = match url.cert.as_ref().zip(url.key.as_ref()) {
        Some((cert, key)) => {
            let chain = tls::certificates(&folder.join(cert))?;
            let key = tls::private_key(&folder.join(key))?;
            let config = builder.with_client_auth_cert(chain, key);
            config.map_err(|error| format!("cannot use sslcert with sslkey: {error}"))?
        }
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![crate::tls::ALPN.into()];
    Ok(Arc::new(config).into())
}
