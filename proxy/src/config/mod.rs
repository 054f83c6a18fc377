//! The config file, as it is written. [`crate::setup`] reads the secrets and keys that it names.

pub mod database_url;
mod values;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use pg_deputy_core::secret::Secret;
use pg_deputy_support::config::{self, SecretSource};
use pg_deputy_support::values::{Address, Endpoint, ScopeList};
use serde::Deserialize;

use self::database_url::Target;
use self::values::{Level, Size, Span};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    #[serde(skip)]
    path: PathBuf,
    #[serde(default = "loopback::<6543>")]
    pub listen: Address,
    #[serde(default = "count::<1>")]
    pub threads: NonZeroUsize,
    pub tls: Option<Tls>,
    pub database: Database,
    pub issuer: Issuer,
    pub agents: BTreeMap<String, Agent>,
    #[serde(default)]
    pub approvals: Approvals,
    pub callback: Option<Callback>,
    pub metrics: Option<Metrics>,
    #[serde(default)]
    pub log: Log,
    #[serde(default)]
    pub limits: Limits,
    #[serde(default)]
    pub check: Check,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    pub cert: PathBuf,
    pub key: PathBuf,
    pub client_ca: Option<PathBuf>,
    #[serde(default)]
    pub required: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Database {
    pub url: SecretSource,
    pub password: Option<SecretSource>,
    #[serde(default = "count::<10>")]
    pub pool_size: NonZeroUsize,
    #[serde(default = "Span::seconds::<5>")]
    pub connect_timeout: Span,
    #[serde(default = "Span::seconds::<600>")]
    pub idle_timeout: Span,
    #[serde(default = "Span::seconds::<3600>")]
    pub max_lifetime: Span,
    #[serde(default = "count::<500>")]
    pub prepared_statements: NonZeroUsize,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Issuer {
    pub url: Endpoint,
    pub audience: String,
    #[serde(default)]
    pub audience_parameter: AudienceParameter,
    pub ca_file: Option<PathBuf>,
    #[serde(default = "Span::seconds::<5>")]
    pub timeout: Span,
    #[serde(default = "default_subject_claim")]
    pub subject_claim: String,
    #[serde(default = "default_login_hint")]
    pub login_hint: String,
    #[serde(default = "default_binding_message")]
    pub binding_message: String,
    #[serde(default = "count::<20>")]
    pub binding_message_limit: NonZeroUsize,
    #[serde(default)]
    pub ciba_mode: CibaMode,
    pub authorization_details: Option<bool>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AudienceParameter {
    #[default]
    Audience,
    Resource,
    None,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CibaMode {
    #[default]
    Poll,
    Ping,
    Push,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Agent {
    pub secret: Option<SecretSource>,
    pub certificate: Option<String>,
    #[serde(default)]
    pub oauthbearer: bool,
    pub client_id: String,
    pub client_secret: Option<SecretSource>,
    pub client_auth: Option<ClientAuth>,
    pub client_key: Option<PathBuf>,
    pub client_key_id: Option<String>,
    pub actor_token: Option<SecretSource>,
    pub key: PathBuf,
    pub scopes: ScopeList,
    #[serde(default)]
    pub may_request: ScopeList,
    #[serde(default)]
    pub exchange: ExchangeMode,
    #[serde(default)]
    pub proof: ProofMode,
    pub target_session_attrs: Option<Target>,
    pub webhook: Option<Webhook>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ClientAuth {
    Basic,
    Post,
    PrivateKeyJwt,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ExchangeMode {
    #[default]
    Cached,
    EveryTransaction,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ProofMode {
    #[default]
    Channel,
    EveryTransaction,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with url and secret")]
pub struct Webhook {
    pub url: Endpoint,
    pub secret: SecretSource,
    pub ca_file: Option<PathBuf>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Approvals {
    pub timeout: Span,
    pub max_pending: NonZeroUsize,
    pub max_per_hour: NonZeroUsize,
    pub denial_pause: Span,
    pub replay_limit: Size,
}

impl Default for Approvals {
    fn default() -> Self {
        Self {
            timeout: Span::seconds::<120>(),
            max_pending: count::<3>(),
            max_per_hour: count::<30>(),
            denial_pause: Span::seconds::<300>(),
            replay_limit: Size(1 << 20),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Callback {
    pub listen: Address,
    #[serde(default)]
    pub tls: bool,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Metrics {
    #[serde(default = "loopback::<6544>")]
    pub listen: Address,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Log {
    pub format: LogFormat,
    pub level: Level,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Limits {
    pub max_clients: NonZeroUsize,
    pub clients_per_user: NonZeroUsize,
    pub max_message: Size,
    memory_per_user: Option<Size>,
    pub login_timeout: Span,
    pub failed_logins: NonZeroUsize,
    pub max_waiting: NonZeroUsize,
    pub wait_timeout: Span,
    pub backends_per_user: Option<NonZeroUsize>,
    pub prepared_statements: NonZeroUsize,
    pub prepared_bytes: Size,
    pub slow_reader_timeout: Span,
    pub cached_tokens: NonZeroUsize,
    pub drain_timeout: Span,
}

impl Limits {
    pub fn memory_per_user(&self) -> usize {
        let largest_client = self.max_message.0 + self.prepared_bytes.0;
        self.memory_per_user.map_or((8 * largest_client).max(256 << 20), |size| size.0)
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_clients: count::<10_000>(),
            clients_per_user: count::<1000>(),
            max_message: Size(16 << 20),
            memory_per_user: None,
            login_timeout: Span::seconds::<15>(),
            failed_logins: count::<20>(),
            max_waiting: count::<10_000>(),
            wait_timeout: Span::seconds::<30>(),
            backends_per_user: None,
            prepared_statements: count::<1000>(),
            prepared_bytes: Size(16 << 20),
            slow_reader_timeout: Span::seconds::<120>(),
            cached_tokens: count::<30_000>(),
            drain_timeout: Span::seconds::<30>(),
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Check {
    pub waive: Vec<String>,
}

impl Config {
    pub fn load(path: &Path) -> Result<Self, String> {
        Ok(Self { path: path.into(), ..config::load(path)? })
    }

    /// What the file's relative paths start from.
    pub fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    pub fn file(&self, relative: &Path) -> PathBuf {
        self.folder().join(relative)
    }

    /// An error that names the key and its line.
    pub fn error(&self, keys: &[&str], why: impl Display) -> String {
        config::error_at(&self.path, keys, why)
    }

    pub fn secret(&self, keys: &[&str], source: &SecretSource) -> Result<Secret, String> {
        source.read(self.folder()).map_err(|why| self.error(keys, why))
    }
}

fn loopback<const PORT: u16>() -> Address {
    Address(SocketAddr::from((Ipv4Addr::LOCALHOST, PORT)))
}

fn count<const N: usize>() -> NonZeroUsize {
    const { NonZeroUsize::new(N).expect("a default is not zero") }
}

fn default_subject_claim() -> String {
    "sub".into()
}

fn default_login_hint() -> String {
    "{sub}".into()
}

fn default_binding_message() -> String {
    "{code}".into()
}
