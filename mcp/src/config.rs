//! The config file.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use pg_deputy_core::endpoint::{self, issuer_name};
use pg_deputy_support::config::{self, SecretSource};
use pg_deputy_support::values::{Address, Endpoint, ScopeList};
use pg_deputy_support::{issuer, tls};
use serde::Deserialize;
use url::Url;

use crate::calls::Calls;
use crate::http::{Issuer, Settings};
use crate::postgres::Proxy;
use crate::results::Bounds;
use crate::server::Toolbox;
use crate::tools::{Kind, Parameter, Tool};

const ISSUER_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    #[serde(skip)]
    path: PathBuf,
    listen: Option<Address>,
    url: Option<Endpoint>,
    tls: Option<Tls>,
    #[serde(default)]
    behind_tls_proxy: bool,
    #[serde(default)]
    allowed_origins: Vec<String>,
    #[serde(default)]
    require_dpop: bool,
    #[serde(default)]
    trace: bool,
    issuer: Option<IssuerTable>,
    proxy: ProxyTable,
    query: Option<Query>,
    #[serde(default)]
    tools: BTreeMap<ToolName, NamedTool>,
    #[serde(default)]
    limits: Limits,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Tls {
    cert: PathBuf,
    key: PathBuf,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct IssuerTable {
    url: Endpoint,
    audience: Option<String>,
    subject_claim: Option<String>,
    ca_file: Option<PathBuf>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ProxyTable {
    url: String,
    secret: SecretSource,
    ca_file: Option<PathBuf>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Query {
    scopes: ScopeList,
    #[serde(default)]
    may_request: ScopeList,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NamedTool {
    description: String,
    sql: String,
    scopes: ScopeList,
    #[serde(default)]
    may_request: ScopeList,
    #[serde(default)]
    parameters: Vec<Parameter>,
    #[serde(default)]
    read_only: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, default)]
struct Limits {
    rows: usize,
    bytes: usize,
    calls: usize,
    calls_per_user: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { rows: 500, bytes: 64 * 1024, calls: 500, calls_per_user: 16 }
    }
}

impl Config {
    pub fn load(path: &Path) -> Result<Self, String> {
        Ok(Self { path: path.into(), ..config::load(path)? })
    }

    pub fn toolbox(&self) -> Result<Toolbox, String> {
        let Limits { rows, bytes, calls, calls_per_user } = self.limits;
        if [rows, calls, calls_per_user].contains(&0) || !(1024..=1 << 30).contains(&bytes) {
            return Err(self
                .error(&["limits"], "each must be at least 1, and bytes from 1024 to 1073741824"));
        }
        Ok(Toolbox {
            tools: self.tools()?,
            proxy: self.proxy()?,
            bounds: Bounds { rows, bytes },
            calls: Calls::new(calls, calls_per_user),
            trace: self.trace,
        })
    }

    pub fn http(&self) -> Result<Settings, String> {
        let listen = self.listen.map_or(([127, 0, 0, 1], 7070).into(), |address| address.0);
        let is_local = listen.ip().is_loopback();
        if !is_local && self.tls.is_none() && !self.behind_tls_proxy {
            return Err(self.error(
                &["listen"],
                "off loopback, tokens need TLS: add [tls], or set behind_tls_proxy",
            ));
        }
        let url = match &self.url {
            Some(Endpoint(url)) => endpoint::parse(issuer_name(url.as_str()))?,
            None if is_local && listen.port() != 0 => {
                let scheme = if self.tls.is_some() { "https" } else { "http" };
                endpoint::parse(&format!("{scheme}://{listen}/mcp"))?
            }
            None => {
                return Err(self.error(
                    &["url"],
                    "set it to the address that clients use, such as https://mcp.example/mcp",
                ));
            }
        };
        let trusted =
            self.issuer.as_ref().ok_or("serve needs an [issuer] table with the issuer's url")?;
        let http = issuer::http_client(self.file(&trusted.ca_file).as_deref(), ISSUER_TIMEOUT)?;
        let audience = trusted.audience.as_deref().unwrap_or(issuer_name(url.as_str()));
        let subject_claim = trusted.subject_claim.as_deref().unwrap_or("sub");
        let tls = self.tls.as_ref().map(|files| {
            tls::server_config(&self.folder().join(&files.cert), &self.folder().join(&files.key))
        });
        Ok(Settings {
            listen,
            tls: tls.transpose()?.map(|config| Arc::new(config).into()),
            allowed_origins: self
                .allowed_origins
                .iter()
                .map(|text| origin(text))
                .collect::<Result<_, _>>()?,
            require_dpop: self.require_dpop,
            issuer: Issuer::new(http, trusted.url.0.clone(), audience.into(), subject_claim.into()),
            url,
        })
    }

    fn tools(&self) -> Result<Vec<Tool>, String> {
        const NO_SCOPE: &str = "name at least one scope";
        let tool = |name: &str, kind, scopes: &ScopeList, may_request: &ScopeList| {
            if scopes.0.is_empty() {
                return Err(match kind {
                    Kind::Named { .. } => self.error(&["tools", name, "scopes"], NO_SCOPE),
                    _ => self.error(&["query", "scopes"], NO_SCOPE),
                });
            }
            Ok(Tool {
                name: name.into(),
                kind,
                scopes: scopes.0.clone(),
                may_request: may_request.0.clone(),
            })
        };
        let mut tools = vec![];
        if let Some(Query { scopes, may_request }) = &self.query {
            tools.push(tool("query", Kind::Query, scopes, may_request)?);
            tools.push(tool("describe_schema", Kind::DescribeSchema, scopes, may_request)?);
        }
        for (ToolName(name), named) in &self.tools {
            let mut names = BTreeSet::new();
            if let Some(twice) = named.parameters.iter().find(|each| !names.insert(&each.name)) {
                let why = format!("two parameters are named {}", twice.name);
                return Err(self.error(&["tools", name, "parameters"], why));
            }
            let kind = Kind::Named {
                description: named.description.clone(),
                sql: named.sql.clone(),
                parameters: named.parameters.clone(),
                read_only: named.read_only,
            };
            tools.push(tool(name, kind, &named.scopes, &named.may_request)?);
        }
        match tools.is_empty() {
            true => Err("there is no tool: add [query] or [tools.NAME], with its scopes".into()),
            false => Ok(tools),
        }
    }

    fn proxy(&self) -> Result<Proxy, String> {
        const SHAPE: &str = "it must be postgresql://AGENT@HOST:PORT/DATABASE and no more: \
            the secret goes in proxy.secret, and a private CA in proxy.ca_file";
        let misshapen = || self.error(&["proxy", "url"], SHAPE);
        let url = Url::parse(&self.proxy.url).map_err(|_| misshapen())?;
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let (agent, database) = (decode(url.username()), decode(url.path().trim_matches('/')));
        let host = url.host_str().unwrap_or_default();
        if !["postgresql", "postgres"].contains(&url.scheme())
            || [host, &agent, &database].contains(&"")
            || url.password().or(url.query()).is_some()
        {
            return Err(misshapen());
        }
        let ca_file = self.file(&self.proxy.ca_file);
        let may_be_plain = ca_file.is_none() && endpoint::parse(&format!("http://{host}")).is_ok();
        let tls = (!may_be_plain).then(|| tls::client_config(ca_file.as_deref())).transpose()?;
        Ok(Proxy {
            host: host.trim_matches(['[', ']']).into(),
            port: url.port().unwrap_or(6543),
            database,
            agent,
            secret: self
                .proxy
                .secret
                .read(self.folder())
                .map_err(|why| self.error(&["proxy", "secret"], why))?,
            tls: tls.map(|config| Arc::new(config).into()),
        })
    }

    fn error(&self, keys: &[&str], why: impl std::fmt::Display) -> String {
        config::error_at(&self.path, keys, why)
    }

    fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    fn file(&self, relative: &Option<PathBuf>) -> Option<PathBuf> {
        relative.as_ref().map(|path| self.folder().join(path))
    }
}

/// With its port, since rmcp takes an origin that has none to allow every port.
fn origin(text: &str) -> Result<String, String> {
    let url = Url::parse(text).ok().filter(Url::has_host);
    let url =
        url.ok_or_else(|| format!("allowed_origins: {text:?} is not like https://app.example"))?;
    let port = url.port_or_known_default().map(|port| format!(":{port}")).unwrap_or_default();
    Ok(format!("{}://{}{port}", url.scheme(), url.host_str().unwrap_or_default()))
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
struct ToolName(String);

impl TryFrom<String> for ToolName {
    type Error = &'static str;

    /// The names that both MCP and the models' own APIs allow.
    fn try_from(name: String) -> Result<Self, &'static str> {
        let allowed = |b: u8| b.is_ascii_alphanumeric() || b"_-".contains(&b);
        if ["query", "describe_schema"].contains(&name.as_str()) {
            Err("this name belongs to a built-in tool, which [query] sets up")
        } else if (1..=64).contains(&name.len()) && name.bytes().all(allowed) {
            Ok(Self(name))
        } else {
            Err("a tool's name is 1 to 64 letters, digits, _ or -")
        }
    }
}
