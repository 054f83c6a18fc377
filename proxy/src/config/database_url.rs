//! libpq's connection URLs, with only the settings that keep the link safe.
//!
//! No error quotes the URL: a password with an unescaped character can end up in any part of it.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;

use percent_encoding::percent_decode_str;
use pg_deputy_core::secret::Secret;
use serde::Deserialize;
use serde::de::value::StrDeserializer;

const DEFAULT_PORT: u16 = 5432;

#[derive(Clone, Debug, Default)]
pub struct DatabaseUrl {
    pub user: String,
    pub password: Option<Secret>,
    pub database: String,
    pub hosts: Vec<Host>,
    /// Without it, TLS is used off loopback.
    pub ssl_mode: Option<SslMode>,
    pub root_cert: Option<PathBuf>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
    pub channel_binding: ChannelBinding,
    pub target: Target,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Host {
    /// A name, an address, or the folder of a Unix socket.
    pub name: String,
    pub port: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SslMode {
    Disable,
    VerifyFull,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ChannelBinding {
    Disable,
    #[default]
    Prefer,
    Require,
}

/// `target_session_attrs`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Target {
    #[default]
    Any,
    ReadWrite,
    ReadOnly,
    Primary,
    Standby,
    PreferStandby,
}

impl DatabaseUrl {
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let rest = text.strip_prefix("postgresql://").or(text.strip_prefix("postgres://"));
        let rest = rest.ok_or("it must start with postgresql://")?;
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
        if path.contains('@') {
            return Err("it has an @ after a /: write a / in a password as %2F".into());
        }
        let (login, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        let mut url = Self {
            user: decode(user)?,
            password: Some(decode(password)?).filter(|text| !text.is_empty()).map(Secret::new),
            database: decode(path.trim_end_matches('/'))?,
            hosts: list(hosts).map(Host::parse).collect::<Result<_, _>>()?,
            ..Self::default()
        };
        let mut pairs: Vec<_> = query.split('&').filter(|pair| !pair.is_empty()).collect();
        // Ports apply to the hosts, wherever those stand.
        pairs.sort_by_key(|pair| pair.starts_with("port="));
        for pair in pairs {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            url.set(name, decode(value)?)?;
        }
        url.check()?;
        Ok(url)
    }

    pub fn uses_tls(&self, host: &Host) -> bool {
        let by_default = !host.is_local() || self.root_cert.is_some() || self.cert.is_some();
        !host.is_socket() && self.ssl_mode.map_or(by_default, |mode| mode == SslMode::VerifyFull)
    }

    fn set(&mut self, name: &str, value: String) -> Result<(), String> {
        match name {
            "user" => self.user = value,
            "password" => self.password = Some(Secret::new(value)),
            "dbname" => self.database = value,
            "host" => {
                let port = self.hosts.first().map_or(DEFAULT_PORT, |host| host.port);
                self.hosts = list(&value).map(|name| Host { name: name.into(), port }).collect();
            }
            "port" => {
                let ports = list(&value).map(port).collect::<Result<Vec<_>, _>>()?;
                if ports.len() != 1 && ports.len() != self.hosts.len() {
                    return Err("give one port, or one for each host".into());
                }
                self.hosts.iter_mut().zip(ports.iter().cycle()).for_each(|(h, p)| h.port = *p);
            }
            "sslmode" => {
                let expected = "verify-full, or disable on loopback: other modes trust any server";
                self.ssl_mode = Some(one_of(name, &value, expected)?);
            }
            "sslrootcert" if value == "system" => self.ssl_mode = Some(SslMode::VerifyFull),
            "sslrootcert" => self.root_cert = Some(value.into()),
            "sslcert" => self.cert = Some(value.into()),
            "sslkey" => self.key = Some(value.into()),
            "channel_binding" => {
                self.channel_binding = one_of(name, &value, "prefer, require or disable")?;
            }
            "target_session_attrs" => {
                let expected = "any, primary, standby, prefer-standby, read-write or read-only";
                self.target = one_of(name, &value, expected)?;
            }
            _ => {
                return Err(
                    "its parameters can be only host, port, user, password, dbname, sslmode, \
                    sslrootcert, sslcert, sslkey, channel_binding and target_session_attrs"
                        .into(),
                );
            }
        }
        Ok(())
    }

    fn check(&self) -> Result<(), &'static str> {
        if self.user.is_empty() || self.hosts.is_empty() || self.database.is_empty() {
            Err("it needs a user, a host and a database, as in postgresql://agent@127.0.0.1/shop")
        } else if self.hosts.iter().any(|host| !host.is_local() && !self.uses_tls(host)) {
            Err("sslmode=disable works only on loopback and Unix sockets: use verify-full")
        } else if self.cert.is_some() != self.key.is_some() {
            Err("sslcert and sslkey go together")
        } else {
            Ok(())
        }
    }
}

impl Host {
    pub fn is_socket(&self) -> bool {
        self.name.starts_with('/')
    }

    fn is_local(&self) -> bool {
        self.is_socket()
            || self.name == "localhost"
            || self.name.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
    }

    fn parse(text: &str) -> Result<Self, String> {
        let (name, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
            Some((name, number)) => (name, port(number)?),
            None => (text, DEFAULT_PORT),
        };
        let name = if name.is_empty() { "localhost" } else { name.trim_matches(['[', ']']) };
        Ok(Self { name: decode(name)?, port })
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} port {}", self.name, self.port)
    }
}

fn list(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').filter(|item| !item.is_empty())
}

fn port(text: &str) -> Result<u16, String> {
    text.parse().map_err(|_| "a port is not a number (percent-encode / and ? in a password)".into())
}

fn decode(text: &str) -> Result<String, String> {
    let decoded = percent_decode_str(text).decode_utf8().ok().filter(|text| !text.contains('\0'));
    decoded.map(Into::into).ok_or_else(|| "it holds a NUL or bytes that are not UTF-8".into())
}

fn one_of<'a, T: Deserialize<'a>>(name: &str, value: &str, expected: &str) -> Result<T, String> {
    T::deserialize(StrDeserializer::<serde::de::value::Error>::new(value))
        .map_err(|_| format!("{name} must be {expected}"))
}
