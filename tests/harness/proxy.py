"""The proxy, with a config that tests can change."""

import psycopg
import tomli_w

from . import jose, wire
from .cluster import psql
from .process import Service, binary, free_port

AGENT = "support-bot"


class Proxy(Service):
    """`overrides` is merged into the default config, where None deletes a key."""

    def __init__(self, db, issuer, overrides=None, env=None, start=True):
        super().__init__([binary("pg-deputy"), "serve", "--config"], env=env, start=False)
        self.db, self.issuer, self.keys = db, issuer, {}
        self.config_path = self.dir / "pg-deputy.toml"
        self.argv.append(self.config_path)
        self.config = {
            "listen": f"127.0.0.1:{free_port()}",
            "database": {"url": db.url(), "pool_size": 10},
            "issuer": {"url": issuer.url, "audience": "shop-db"},
            "agents": {AGENT: self._new_agent(AGENT)},
        }
        self.key = self.keys[AGENT]
        self.configure(overrides or {})
        if start:
            self.start()

    def configure(self, overrides):
        """Rewrites the config file. An agent that is new starts as a copy of the default one."""
        for name in overrides.get("agents") or {}:
            if name not in self.config["agents"]:
                self.config["agents"][name] = self._new_agent(name)
        self.config = merged(self.config, overrides)
        self.port = int(self.config["listen"].rpartition(":")[2])
        self.config_path.write_text(tomli_w.dumps(self.config))

    def password(self, subject="alice", token=None, agent=AGENT):
        secret = self.config["agents"].get(agent, {}).get("secret")
        secret = secret if isinstance(secret, str) else "bot-secret"
        return f"{secret}:{token or self.issuer.user_token(subject)}"

    def params(self, subject="alice", token=None, agent=AGENT):
        password = self.password(subject, token, agent)
        return self.db.params(agent) | {"port": self.port, "password": password}

    def connect(self, subject="alice", token=None, agent=AGENT, **options):
        params = self.params(subject, token, agent)
        return psycopg.connect(**{"autocommit": True, **params, **options})

    def psql(self, subject, *args, token=None, agent=AGENT, input=None):
        return psql(self.db.cluster, self.params(subject, token, agent), args, input)

    def wire(self, subject="alice", token=None, agent=AGENT, **startup):
        password = self.password(subject, token, agent)
        return wire.Client(self.port, agent, self.db.name, password, **startup)

    def _new_agent(self, name):
        self.keys[name] = jose.Key()
        key_file = self.dir / f"{name}.pem"
        key_file.touch(0o600)
        key_file.write_text(self.keys[name].pem)
        return {
            "secret": "bot-secret",
            "client_id": self.issuer.client_id,
            "client_secret": self.issuer.client_secret,
            "key": key_file.name,
            "scopes": ["orders:read"],
            "may_request": ["refunds:execute"],
        }


def merged(base, overrides):
    result = dict(base)
    for name, value in overrides.items():
        if value is None:
            result.pop(name, None)
        elif isinstance(value, dict):
            old = result.get(name)
            result[name] = merged(old if isinstance(old, dict) else {}, value)
        else:
            result[name] = value
    return result
