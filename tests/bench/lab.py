"""The servers and data of the benchmark. Each is made when an experiment first needs it."""

import contextlib
import os
import re
import shutil
import signal
from functools import cached_property

from harness import Cluster, Issuer, Proxy, Service, free_port
from harness.process import run
from harness.tls import Authority

from .measure import Load

ALICES_ITEMS = 100_000
OTHER_USERS = 10_000
POOL_SIZE = 10
# Two PgBouncers in session mode hold 64 connections each.
SETTINGS = {"max_connections": 200}
A_DAY = 24 * 3600

ITEMS = f"""
CREATE TABLE items (id int PRIMARY KEY, owner_sub text NOT NULL, value int, writes int, note text);
INSERT INTO items
SELECT id, CASE WHEN id <= {ALICES_ITEMS} THEN 'alice' ELSE 'user-' || id END, id * 7, 0,
    repeat('x', 100)
FROM generate_series(1, {ALICES_ITEMS + OTHER_USERS}) id;
CREATE INDEX ON items (owner_sub);
"""

# The usual way to RLS behind a pooler, which verifies nothing.
SETTING_POLICY = """
ALTER TABLE items ENABLE ROW LEVEL SECURITY;
CREATE POLICY own ON items USING (owner_sub = current_setting('app.subject', true));
"""

SCANS = """
CREATE TABLE orders (id int PRIMARY KEY, owner_sub text NOT NULL, amount int);
INSERT INTO orders SELECT id, owner_of(id, 1000), id % 97 FROM generate_series(1, 200000) id;
CREATE INDEX ON orders (owner_sub);
CREATE TABLE lines (order_id int REFERENCES orders, n int, quantity int, PRIMARY KEY (order_id, n));
INSERT INTO lines SELECT id, n, amount + n FROM orders, generate_series(1, 3) n;
CREATE TABLE events (owner_sub text NOT NULL, amount int);
INSERT INTO events SELECT owner_of(id, 25), id % 97 FROM generate_series(1, {events}) id;
SELECT deputy.protect('orders', read => 'read'), deputy.protect('events', read => 'read');
SELECT deputy.protect('lines', parent => 'orders', read => 'read');
"""

OWNER_OF = """
CREATE FUNCTION owner_of(id int, users int) RETURNS text
RETURN CASE id % users WHEN 0 THEN 'alice' ELSE 'user-' || id % users END;
"""


class Lab:
    """The role `app` is an ordinary one, and `owner_filter` bypasses RLS to filter by hand."""

    def __init__(self, options):
        self.options, self.notes = options, []

    @contextlib.contextmanager
    def experiment(self):
        """Proxies, poolers and load generators last until its end."""
        with contextlib.ExitStack() as self.until_the_end:
            yield

    def scaled(self, count):
        return max(10, round(count * self.options.scale))

    @cached_property
    def cluster(self):
        return _with_roles(Cluster(SETTINGS))

    @cached_property
    def stock_cluster(self):
        scram = "host all scram 127.0.0.1/32 scram-sha-256"
        return _with_roles(Cluster(SETTINGS, preload=False, hba=[scram]))

    @cached_property
    def issuer(self):
        return Issuer(token_lifetime=A_DAY)

    @cached_property
    def authority(self):
        return Authority()

    @cached_property
    def protected(self):
        return self.protected_items()

    @cached_property
    def plain(self):
        return self.new_plain()

    @cached_property
    def with_setting_policy(self):
        return self.new_plain(ITEMS + SETTING_POLICY)

    @cached_property
    def scans(self):
        return self.trusting(OWNER_OF + SCANS.format(events=self.scaled(5_000_000)))

    def new_plain(self, sql=ITEMS):
        return _filled(self.stock_cluster.database(extension=False), sql)

    def protected_items(self):
        rule = "SELECT deputy.protect('items', read => 'read', update => 'write')"
        return self.trusting(ITEMS + rule)

    def with_tables(self, count):
        """`items`, and so many more that `count` are protected."""
        db = self.protected_items()
        with db.connect() as admin:
            for n in range(1, count):
                admin.execute(f"CREATE TABLE t{n} (owner_sub text PRIMARY KEY)")
                admin.execute(f"SELECT deputy.protect('t{n}', read => 'read')")
        db.sql("VACUUM ANALYZE")
        return db

    def trusting(self, sql=ITEMS):
        db = self.cluster.database()
        db.trust(self.issuer)
        return _filled(db, sql)

    def proxy(self, db, agent=None, **overrides):
        agent = {"scopes": ["read", "write"], "may_request": [], **(agent or {})}
        proxy = Proxy(db, self.issuer, {"agents": {"support-bot": agent}, **overrides})
        self.until_the_end.callback(proxy.stop, signal.SIGKILL)
        return proxy

    def login(self, db, agent=None, **overrides):
        """Alice's, through a new proxy."""
        return self.proxy(db, agent, **overrides).params(token=self.token("alice"))

    def token(self, subject):
        return self.issuer.user_token(subject, A_DAY)

    def load(self, login, *args):
        return self.until_the_end.enter_context(contextlib.closing(Load(login, *args)))

    def pgbouncer(self, db, protocol="prepared", user="app", **settings):
        """A login through a new PgBouncer."""
        program, port = shutil.which("pgbouncer") or "/usr/sbin/pgbouncer", free_port()
        version = tuple(map(int, re.findall(r"\d+", run([program, "--version"]))[:2]))
        settings |= {"pool_mode": "transaction", "default_pool_size": POOL_SIZE}
        if protocol == "prepared" and version >= (1, 21):
            settings["max_prepared_statements"] = 100
        elif protocol == "prepared":
            # The only way that older versions carry prepared statements.
            settings |= {"pool_mode": "session", "default_pool_size": 64}
        if os.geteuid() == 0:
            settings["user"] = "nobody"
        settings |= {"listen_addr": "127.0.0.1", "listen_port": port, "unix_socket_dir": ""}
        settings |= {"auth_type": "any", "log_connections": 0, "log_disconnections": 0}
        pooler = Service([program, "pgbouncer.ini"], port, start=False)
        (pooler.dir / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={db.cluster.port} user={user}\n[pgbouncer]\n"
            + "".join(f"{name} = {value}\n" for name, value in settings.items())
        )
        pooler.start()
        self.until_the_end.callback(pooler.stop, signal.SIGKILL)
        return db.params(user) | {"port": port}


def _with_roles(cluster):
    cluster.db("postgres").sql(
        "CREATE ROLE app LOGIN; CREATE ROLE scram LOGIN PASSWORD 'scram' IN ROLE app;"
        "CREATE ROLE owner_filter LOGIN BYPASSRLS IN ROLE app"
    )
    return cluster


def _filled(db, sql):
    db.sql(f"{sql}; GRANT SELECT, UPDATE ON ALL TABLES IN SCHEMA public TO app")
    db.sql("VACUUM (FREEZE, ANALYZE)")
    db.sql("CHECKPOINT")
    return db
