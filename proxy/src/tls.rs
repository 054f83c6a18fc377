//! TLS towards clients, and towards the issuer's callbacks.

use std::sync::Arc;

use pg_deputy_support::tls;
use rustls::server::WebPkiClientVerifier;
use rustls::{ServerConfig, ServerConnection};
use tokio_rustls::TlsAcceptor;

use crate::config::{self, Config};

/// The name of the Postgres protocol in ALPN.
pub const ALPN: &[u8] = b"postgresql";

pub struct Acceptors {
    pub postgres: TlsAcceptor,
    pub https: TlsAcceptor,
}

impl Acceptors {
    pub fn load(config: &Config, files: &config::Tls) -> Result<Self, String> {
        let https = tls::server_config(&config.file(&files.cert), &config.file(&files.key))
            .map_err(|why| config.error(&["tls"], why))?;
        let mut postgres = match &files.client_ca {
            Some(authorities) => asking_for_certificates(&https, &config.file(authorities))
                .map_err(|why| config.error(&["tls", "client_ca"], why))?,
            None => https.clone(),
        };
        postgres.alpn_protocols = vec![ALPN.into()];
        // Postgres clients do not resume sessions.
        postgres.send_tls13_tickets = 0;
        Ok(Self { postgres: Arc::new(postgres).into(), https: Arc::new(https).into() })
    }
}

/// The DNS names and URIs of the client's certificate, which the handshake has verified.
pub fn certificate_names(connection: &ServerConnection) -> Vec<String> {
    let leaf = connection.peer_certificates().and_then(<[_]>::first);
    let leaf = leaf.and_then(|der| webpki::EndEntityCert::try_from(der).ok());
    leaf.map(|leaf| leaf.valid_dns_names().chain(leaf.valid_uri_names()).map(Into::into).collect())
        .unwrap_or_default()
}

/// A client without a certificate gets through, since other agents have secrets.
fn asking_for_certificates(
    base: &ServerConfig,
    authorities: &std::path::Path,
) -> Result<ServerConfig, String> {
    let roots = Arc::new(tls::roots(Some(authorities))?);
    let verifier = WebPkiClientVerifier::builder_with_provider(roots, tls::provider());
    let verifier = verifier.allow_unauthenticated().build().map_err(|error| error.to_string())?;
    Ok(ServerConfig::builder_with_provider(tls::provider())
        .with_safe_default_protocol_versions()
        .map_err(|error| error.to_string())?
        .with_client_cert_verifier(verifier)
        .with_cert_resolver(base.cert_resolver.clone()))
}
