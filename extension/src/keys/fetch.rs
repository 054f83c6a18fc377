//! Fetching one issuer's key set. It runs on a thread of its own, and must not call Postgres.

use std::sync::Arc;
use std::time::Duration;

use pg_deputy_core::endpoint;
use pg_deputy_core::jwk::KeySet;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::{Deserialize, Serialize};
use ureq::tls::{Certificate, RootCerts, TlsConfig};

const TIME_LIMIT: Duration = Duration::from_secs(5);
const SIZE_LIMIT: u64 = 1024 * 1024;

#[derive(Serialize, Deserialize)]
pub struct Source {
    pub issuer: String,
    pub jwks_url: Option<String>,
    pub ca_file: Option<String>,
}

#[derive(Deserialize)]
struct Metadata {
    issuer: String,
    jwks_uri: String,
}

impl Source {
    pub fn fetch(&self) -> Result<KeySet, String> {
        let url = self.jwks_url.clone().map_or_else(|| self.discover(), Ok)?;
        KeySet::parse(&self.get(&url)?).map_err(|why| format!("{url}: {why}"))
    }

    fn discover(&self) -> Result<String, String> {
        let [openid, oauth] = endpoint::discovery_urls(&endpoint::parse(&self.issuer)?);
        let body = self.get(openid.as_str()).or_else(|first| match first.ends_with("404") {
            true => self.get(oauth.as_str()).map_err(|_| first),
            false => Err(first),
        })?;
        let metadata: Metadata = serde_json::from_slice(&body)
            .map_err(|_| "its discovery document is not JSON with an issuer and a jwks_uri")?;
        match endpoint::issuer_name(&metadata.issuer) == self.issuer {
            true => Ok(metadata.jwks_uri),
            false => Err(format!(
                "its discovery document calls it {:?}: trust it under that name",
                metadata.issuer
            )),
        }
    }

    fn get(&self, url: &str) -> Result<Vec<u8>, String> {
        let failed = |why: &dyn std::fmt::Display| format!("{}: {why}", url.escape_debug());
        let secure = endpoint::parse(url).map_err(|why| failed(&why))?.scheme() == "https";
        // A redirect could lead to plain HTTP, and so could a proxy from the environment.
        let config = ureq::Agent::config_builder()
            .timeout_global(Some(TIME_LIMIT))
            .max_redirects(0)
            .user_agent("pg_deputy");
        let config = if secure { config.tls_config(self.tls()?) } else { config.proxy(None) };
        let mut response =
            config.build().new_agent().get(url).call().map_err(|why| failed(&why))?;
        if response.status() != 200 {
            return Err(failed(&format_args!("http status: {}", response.status().as_u16())));
        }
        response
            .body_mut()
            .with_config()
            .limit(SIZE_LIMIT)
            .read_to_vec()
            .map_err(|why| failed(&why))
    }

    fn tls(&self) -> Result<TlsConfig, String> {
        let roots = match &self.ca_file {
            Some(path) => CertificateDer::pem_file_iter(path)
                .and_then(Iterator::collect)
                .map_err(|why| format!("ca_file {path} cannot be read: {why}"))?,
            None => rustls_native_certs::load_native_certs().certs,
        };
        Ok(TlsConfig::builder()
            .unversioned_rustls_crypto_provider(Arc::new(
                rustls::crypto::aws_lc_rs::default_provider(),
            ))
            .root_certs(RootCerts::from(
                roots.iter().map(|root| Certificate::from_der(root).to_owned()),
            ))
            .build())
    }
}
