//! An agent: how it logs in, and what the proxy holds for it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use pg_deputy_core::crypto::{self, Hash};
use pg_deputy_core::key::SigningKey;
use pg_deputy_core::scope::Scopes;
use pg_deputy_core::secret::Secret;
use pg_deputy_support::config::{SecretSource, read_file};

use crate::approval::Webhook;
use crate::config::{self, ClientAuth, Config, ExchangeMode, ProofMode};
use crate::database::Pool;
use crate::failure::{Cause, Failure};

pub struct Agent {
    pub name: String,
    pub login: Login,
    pub client_id: String,
    pub credential: Credential,
    /// Read at each exchange, since another process may keep the file fresh.
    pub actor_token: Option<(SecretSource, PathBuf)>,
    pub key: Arc<SigningKey>,
    pub scopes: Scopes,
    pub may_request: Scopes,
    pub exchange: ExchangeMode,
    pub proof: ProofMode,
    pub webhook: Option<Webhook>,
    pub pool: Arc<Pool>,
}

/// What a client must show to be this agent: a secret, a certificate, or both.
#[derive(PartialEq)]
pub struct Login {
    secret_hash: Option<Hash>,
    certificate: Option<String>,
    pub oauthbearer: bool,
}

/// How the proxy proves to the issuer that it is the agent's client.
pub enum Credential {
    Basic(Secret),
    Post(Secret),
    PrivateKeyJwt { key: Box<SigningKey>, key_id: String },
}

impl Agent {
    /// `pool_for` gives the backends for the agent's key.
    pub fn load(
        config: &Config,
        name: &str,
        agent: &config::Agent,
        pool_for: impl FnOnce(&Arc<SigningKey>) -> Arc<Pool>,
    ) -> Result<Self, String> {
        let section = Section { config, name };
        if agent.scopes.0.is_empty() {
            return Err(section.error("scopes", "an agent needs at least one scope"));
        }
        if let Some(source) = &agent.actor_token {
            section.secret("actor_token", source)?;
        }
        let key = Arc::new(section.key("key", &agent.key)?);
        let webhook = agent.webhook.as_ref().map(|webhook| Webhook::load(config, webhook));
        Ok(Self {
            name: name.into(),
            login: section.login(agent)?,
            client_id: agent.client_id.clone(),
            credential: section.credential(agent)?,
            actor_token: agent.actor_token.clone().map(|source| (source, config.folder().into())),
            scopes: agent.scopes.0.clone(),
            may_request: agent.may_request.0.clone(),
            exchange: agent.exchange,
            proof: agent.proof,
            webhook: webhook.transpose().map_err(|why| section.error("webhook", why))?,
            pool: pool_for(&key),
            key,
        })
    }

    /// The standing scopes and those that may be requested, as `deputy.scope` narrows them.
    pub fn narrow(&self, to: Option<&Scopes>) -> Result<(Scopes, Scopes), Failure> {
        let Some(to) = to else { return Ok((self.scopes.clone(), self.may_request.clone())) };
        let among =
            |granted: &Scopes| to.iter().filter(|s| granted.contains(s)).collect::<Scopes>();
        let (scopes, may_request) = (among(&self.scopes), among(&self.may_request));
        if scopes.is_empty() || to.iter().any(|s| !scopes.contains(s) && !may_request.contains(s)) {
            return Err(Cause::ScopeNotGranted.because(format_args!(
                "deputy.scope must name some of the agent's scopes ({}), and besides them only \
                 those that it may request ({})",
                self.scopes, self.may_request
            )));
        }
        Ok((scopes, may_request))
    }
}

impl Login {
    /// The user's token, if the password and the certificate's names are this agent's.
    pub fn admit(&self, password: &str, certificate_names: &[String]) -> Option<Secret> {
        if self.certificate.as_ref().is_some_and(|name| !certificate_names.contains(name)) {
            return None;
        }
        let Some(hash) = &self.secret_hash else { return Some(Secret::new(password.trim())) };
        let (secret, token) = password.split_once(':').unwrap_or((password, ""));
        crypto::secrets_match(&crypto::sha256(secret.as_bytes()), hash)
            .then(|| Secret::new(token.trim()))
    }
}

/// One agent's table in the config file.
struct Section<'a> {
    config: &'a Config,
    name: &'a str,
}

impl Section<'_> {
    fn login(&self, agent: &config::Agent) -> Result<Login, String> {
        let secret =
            agent.secret.as_ref().map(|source| self.secret("secret", source)).transpose()?;
        let has_client_ca = self.config.tls.as_ref().is_some_and(|tls| tls.client_ca.is_some());
        if secret.is_none() && agent.certificate.is_none() {
            Err(self.error("secret", "an agent needs a secret, a certificate or both"))
        } else if secret.as_ref().is_some_and(|secret| secret.expose().contains(':')) {
            Err(self.error("secret", "it cannot hold a colon, which ends it in the password"))
        } else if agent.certificate.is_some() && !has_client_ca {
            Err(self.error("certificate", "it needs client_ca under [tls]"))
        } else if agent.oauthbearer && secret.is_some() {
            Err(self
                .error("oauthbearer", "it carries only the token: use a certificate, no secret"))
        } else {
            Ok(Login {
                secret_hash: secret.map(|secret| crypto::sha256(secret.expose().as_bytes())),
                certificate: agent.certificate.clone(),
                oauthbearer: agent.oauthbearer,
            })
        }
    }

    fn credential(&self, agent: &config::Agent) -> Result<Credential, String> {
        let secret = || match &agent.client_secret {
            Some(source) => self.secret("client_secret", source),
            None => Err(self.error("client_secret", "it is missing: give it, or a client_key")),
        };
        match (agent.client_auth, &agent.client_key) {
            (Some(ClientAuth::Basic), _) | (None, None) => secret().map(Credential::Basic),
            (Some(ClientAuth::Post), _) => secret().map(Credential::Post),
            (Some(ClientAuth::PrivateKeyJwt), None) => {
                Err(self.error("client_auth", "private_key_jwt needs a client_key"))
            }
            (_, Some(path)) => {
                let key = Box::new(self.key("client_key", path)?);
                let key_id = agent.client_key_id.as_deref().unwrap_or(key.thumbprint()).into();
                Ok(Credential::PrivateKeyJwt { key, key_id })
            }
        }
    }

    fn key(&self, name: &str, path: &Path) -> Result<SigningKey, String> {
        let pem = read_file(&self.config.file(path)).map_err(|why| {
            self.error(name, format!("{why}; `pg-deputy keygen PATH` makes a key"))
        })?;
        SigningKey::from_pem(&pem).map_err(|why| self.error(name, why))
    }

    fn secret(&self, name: &str, source: &SecretSource) -> Result<Secret, String> {
        self.config.secret(&["agents", self.name, name], source)
    }

    fn error(&self, key: &str, why: impl std::fmt::Display) -> String {
        self.config.error(&["agents", self.name, key], why)
    }
}
