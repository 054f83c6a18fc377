//! A config with everything that it names loaded and checked. A reload makes a new one.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::agent::Agent;
use crate::config::database_url::{DatabaseUrl, Host, Target};
use crate::config::{CibaMode, Config};
use crate::database::{Connector, Pool, PoolSettings};
use crate::issuer::Issuer;
use crate::relay;
use crate::tls::Acceptors;

pub struct Setup {
    pub config: Config,
    pub tls: Option<Acceptors>,
    pub connector: Arc<Connector>,
    pub issuer: Issuer,
    pub agents: HashMap<String, Arc<Agent>>,
    pools: HashMap<PoolKey, Arc<Pool>>,
    replaced: AtomicBool,
}

/// Backends serve the agents that agree on all of this, and outlive a reload that keeps it.
#[derive(PartialEq, Eq, Hash)]
struct PoolKey {
    thumbprint: String,
    target: Target,
    hosts: Vec<Host>,
    user: String,
    database: String,
}

impl Setup {
    pub fn load(path: &Path, previous: Option<&Setup>) -> Result<Self, String> {
        let config = Config::load(path)?;
        check_listeners(&config)?;
        previous.map_or(Ok(()), |previous| check_reloadable(&previous.config, &config))?;
        let connector = Arc::new(connector(&config)?);
        let settings = pool_settings(&config, &connector);
        let (mut agents, mut pools) = (HashMap::new(), HashMap::new());
        for (name, agent) in &config.agents {
            let url = connector.url();
            let target = agent.target_session_attrs.unwrap_or(url.target);
            let agent = Agent::load(&config, name, agent, |key| {
                let (hosts, user) = (url.hosts.clone(), url.user.clone());
                let (thumbprint, database) = (key.thumbprint().into(), url.database.clone());
                let id = PoolKey { thumbprint, target, hosts, user, database };
                let kept = previous.and_then(|previous| previous.pools.get(&id)).cloned();
                let new =
                    || kept.unwrap_or_else(|| Pool::new(key.clone(), target, settings.clone()));
                pools.entry(id).or_insert_with(new).clone()
            })?;
            agents.insert(name.clone(), Arc::new(agent));
        }
        let tls = config.tls.as_ref().map(|tls| Acceptors::load(&config, tls)).transpose()?;
        let issuer = Issuer::new(&config)?;
        // Nothing can fail from here on, so a bad file leaves the running pools as they were.
        pools.values().for_each(|pool| pool.configure(settings.clone()));
        Ok(Self { config, tls, connector, issuer, agents, pools, replaced: AtomicBool::new(false) })
    }

    pub fn pools(&self) -> impl Iterator<Item = &Arc<Pool>> {
        self.pools.values()
    }

    pub fn relay_limits(&self) -> relay::Limits {
        let limits = &self.config.limits;
        relay::Limits {
            max_message: limits.max_message.0,
            statements: limits.prepared_statements.get(),
            statement_bytes: limits.prepared_bytes.0,
            replay: self.config.approvals.replay_limit.0,
        }
    }

    pub fn is_replaced(&self) -> bool {
        self.replaced.load(Ordering::Acquire)
    }

    /// Sessions move on at their next transaction. Idle ones must not keep old backends open.
    pub fn replace_with(&self, next: &Setup) {
        self.replaced.store(true, Ordering::Release);
        let dropped = self.pools.iter().filter(|(id, _)| !next.pools.contains_key(id));
        dropped.for_each(|(_, pool)| pool.close());
    }
}

fn check_listeners(config: &Config) -> Result<(), String> {
    let callback_is_exposed =
        |callback: crate::config::Callback| !callback.tls && !callback.listen.0.ip().is_loopback();
    if config.tls.is_none() && !config.listen.0.ip().is_loopback() {
        Err(config
            .error(&["listen"], "off loopback, passwords need TLS: add [tls] with cert and key"))
    } else if config.callback.is_none() && config.issuer.ciba_mode != CibaMode::Poll {
        Err(config.error(&["issuer", "ciba_mode"], "ping and push need [callback] with listen"))
    } else if config.callback.is_some_and(callback_is_exposed) {
        Err(config.error(&["callback", "listen"], "off loopback, set tls = true here"))
    } else if config.callback.is_some_and(|callback| callback.tls) && config.tls.is_none() {
        Err(config.error(&["callback", "tls"], "it needs [tls] with cert and key"))
    } else if config.agents.is_empty() {
        Err(config.error(&["agents"], "add at least one, as [agents.NAME]"))
    } else {
        Ok(())
    }
}

fn check_reloadable(old: &Config, new: &Config) -> Result<(), String> {
    let changes = [
        ("listen", old.listen != new.listen),
        ("threads", old.threads != new.threads),
        ("callback", old.callback != new.callback),
        ("metrics", old.metrics != new.metrics),
        ("log", old.log != new.log),
    ];
    match changes.iter().find(|(_, changed)| *changed) {
        Some((key, _)) => Err(new.error(&[key], "only a restart can change this")),
        None => Ok(()),
    }
}

fn connector(config: &Config) -> Result<Connector, String> {
    let (database, keys) = (&config.database, ["database", "url"]);
    let text = config.secret(&keys, &database.url)?;
    let mut url = DatabaseUrl::parse(text.expose()).map_err(|why| config.error(&keys, why))?;
    if let Some(password) = &database.password {
        url.password = Some(config.secret(&["database", "password"], password)?);
    }
    Connector::new(url, config.folder(), database.connect_timeout.0)
        .map_err(|why| config.error(&keys, why))
}

fn pool_settings(config: &Config, connector: &Arc<Connector>) -> Arc<PoolSettings> {
    let (database, limits) = (&config.database, &config.limits);
    let size = database.pool_size.get();
    Arc::new(PoolSettings {
        connector: connector.clone(),
        size,
        // Backends cannot be taken back, so only one that is held in reserve is sure to be free.
        per_user: limits.backends_per_user.map_or((size - 1).max(1), usize::from),
        max_waiting: limits.max_waiting.get(),
        wait_timeout: limits.wait_timeout.0,
        idle_timeout: database.idle_timeout.0,
        max_lifetime: database.max_lifetime.0,
        statements: database.prepared_statements.get(),
    })
}
