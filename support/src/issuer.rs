//! Finding an issuer's endpoints, and reading its answers within a bound.

use std::error::Error;
use std::path::Path;
use std::time::Duration;

use pg_deputy_core::endpoint::{self, issuer_name};
use pg_deputy_core::jws::{Object, text};
use reqwest::{Client, NoProxy, Proxy, Response, redirect};
use url::Url;

use crate::tls;

const MAX_BODY: usize = 1 << 20;

/// An issuer's discovery document.
pub struct Metadata(pub Object);

/// Follows no redirect, which could lead a secret elsewhere. HTTPS_PROXY applies off loopback.
pub fn http_client(ca_file: Option<&Path>, timeout: Duration) -> Result<Client, String> {
    let mut client = Client::builder()
        .tls_backend_preconfigured(tls::client_config(ca_file)?)
        .redirect(redirect::Policy::none())
        .timeout(timeout)
        .no_proxy();
    let setting = |name: &str| {
        std::env::var(name).or_else(|_| std::env::var(name.to_lowercase())).unwrap_or_default()
    };
    if let Ok(proxy) = Proxy::https(setting("HTTPS_PROXY")) {
        let direct = format!("localhost,127.0.0.0/8,::1,{}", setting("NO_PROXY"));
        client = client.proxy(proxy.no_proxy(NoProxy::from_string(&direct)));
    }
    client.build().map_err(|error| describe(&error))
}

pub async fn discover(http: &Client, issuer: &Url) -> Result<Metadata, String> {
    let [openid, oauth] = endpoint::discovery_urls(issuer);
    let body = match get(http, &openid).await {
        Ok(body) => body,
        Err(first) => get(http, &oauth).await.map_err(|_| first)?,
    };
    let metadata = Metadata(serde_json::from_slice(&body).unwrap_or_default());
    let named = Url::parse(metadata.issuer()).ok();
    if named.is_none_or(|named| issuer_name(named.as_str()) != issuer_name(issuer.as_str())) {
        let named = metadata.issuer();
        return Err(format!("the discovery document of {issuer} names the issuer {named:?}"));
    }
    Ok(metadata)
}

impl Metadata {
    /// As the issuer spells it.
    pub fn issuer(&self) -> &str {
        text(&self.0, "issuer").unwrap_or_default()
    }

    pub fn endpoint(&self, name: &str) -> Result<Url, String> {
        let url = text(&self.0, name).ok_or_else(|| format!("the issuer publishes no {name}"))?;
        endpoint::parse(url).map_err(|why| format!("the issuer's {name} cannot be used: {why}"))
    }
}

pub async fn get(http: &Client, url: &Url) -> Result<Vec<u8>, String> {
    let response = http.get(url.clone()).send().await.map_err(|error| describe(&error))?;
    match response.status() {
        status if status.is_success() => read_body(response).await,
        status => Err(format!("{url} answered {status}")),
    }
}

pub async fn read_body(mut response: Response) -> Result<Vec<u8>, String> {
    let mut body = vec![];
    while let Some(chunk) = response.chunk().await.map_err(|error| describe(&error))? {
        body.extend_from_slice(&chunk);
        if body.len() > MAX_BODY {
            return Err(format!("{} answered with more than 1 MiB", response.url()));
        }
    }
    Ok(body)
}

/// With its causes, since the outermost error of a request says only that it failed.
pub fn describe(error: &dyn Error) -> String {
    let causes = std::iter::successors(Some(error), |&error| error.source());
    causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
