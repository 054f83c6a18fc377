//! Which URLs may be trusted with keys and secrets, and where an issuer describes itself.

use url::{Host, Url};

/// Parses a URL that is `https`, or `http` on loopback.
pub fn parse(text: &str) -> Result<Url, String> {
    let url = Url::parse(text).map_err(|error| format!("it is not a URL ({error})"))?;
    let loopback = match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    };
    if !url.username().is_empty() || url.password().is_some() {
        Err("it holds a user name or password; remove them".into())
    } else if url.scheme() == "https" || (url.scheme() == "http" && loopback) {
        Ok(url)
    } else {
        Err("it must start with https:// (http:// works only on loopback)".into())
    }
}

/// An issuer's name without the trailing slash, which some issuers add and people leave out.
pub fn issuer_name(issuer: &str) -> &str {
    issuer.trim_end_matches('/')
}

/// Where to look for an issuer's metadata, in order: OpenID Connect Discovery, then RFC 8414.
pub fn discovery_urls(issuer: &Url) -> [Url; 2] {
    let path = issuer_name(issuer.path());
    [
        format!("{path}/.well-known/openid-configuration"),
        format!("/.well-known/oauth-authorization-server{path}"),
    ]
    .map(|path| {
        let mut url = issuer.clone();
        url.set_path(&path);
        url
    })
}
