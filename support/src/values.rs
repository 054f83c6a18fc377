//! Values that config files spell as text.

use std::net::{SocketAddr, ToSocketAddrs};

use pg_deputy_core::endpoint;
use pg_deputy_core::scope::Scopes;
use serde::Deserialize;
use url::Url;

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Address(pub SocketAddr);

impl TryFrom<String> for Address {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let found = text.to_socket_addrs().ok().and_then(|all| all.min_by_key(SocketAddr::is_ipv6));
        found.map(Self).ok_or(r#"expected an address and a port, such as "127.0.0.1:6543""#)
    }
}

/// A URL that may be sent secrets.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Endpoint(pub Url);

impl TryFrom<String> for Endpoint {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        endpoint::parse(&text).map(Self)
    }
}

#[derive(Default, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub struct ScopeList(pub Scopes);

impl TryFrom<Vec<String>> for ScopeList {
    type Error = String;

    fn try_from(list: Vec<String>) -> Result<Self, String> {
        // A comma separates scopes in `deputy.scope`.
        match list.iter().find(|scope| !Scopes::is_valid(scope) || scope.contains(',')) {
            Some(bad) => Err(format!("{bad:?} is not one scope: list each by itself, in ASCII")),
            None => Ok(Self(list.into_iter().collect())),
        }
    }
}
