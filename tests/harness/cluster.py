"""Throwaway Postgres clusters, made by scripts/cluster."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
from pathlib import Path

import psycopg
from psycopg import sql
from psycopg.conninfo import make_conninfo
from psycopg.types.json import Jsonb

from .process import ROOT, Server, run, snapshot, wait_until

LIBRARY = Path(os.environ.get("DEPUTY_LIBRARY", ROOT / "target/debug/libpg_deputy.so"))

_database_numbers = itertools.count(1)


class Cluster(Server):
    """Trusts every login that no line of `hba` matches. Its superuser is postgres.

    With `preload=False` the extension is not loaded, and is installed only if it is built.
    """

    host = "127.0.0.1"

    def __init__(
        self, settings=None, preload=True, hba=(), pg_config=None, library=None, start=True
    ):
        super().__init__("postgres")
        self.socket_dir, self.data = self.dir, self.dir / "data"
        self.pg_config, self.library = pg_config, Path(library or LIBRARY)
        self._settings = {"shared_preload_libraries": "pg_deputy" if preload else ""}
        self._settings |= settings or {}
        self._hba = hba
        environment = {"WITHOUT_EXTENSION": "1"}
        if preload or self.library.exists():
            environment = {"DEPUTY_LIBRARY": str(snapshot(self.library))}
        if pg_config:
            environment["PG_CONFIG"] = str(pg_config)
        self._script("stage", env=os.environ | environment)
        if start:
            self.start()

    @property
    def version(self):
        return int((self.data / "PG_VERSION").read_text())

    @property
    def pid(self):
        return int((self.data / "postmaster.pid").read_text().split()[0])

    def bin(self, name):
        return str(self.dir / "bin" / name)

    def run(self, program, *args):
        """Runs one of Postgres's programs as the server's user, in `dir`."""
        return self._script("run", program, *args)

    def init(self):
        self._script("init")

    def start(self, settings=None):
        self._settings |= settings or {}
        self.init()
        hba = self.data / "pg_hba.conf"
        hba.write_text("".join(f"{line}\n" for line in self._hba) + hba.read_text())
        settings = [f"{name}={value}" for name, value in self._settings.items()]
        self._hba, self._settings = (), {}
        self.port = int(self._script("start", *settings))

    def stop(self, mode="fast"):
        self._script("stop", mode)

    def restart(self):
        self.stop()
        self.start()

    def crash(self):
        """Kills every process of the server at once, and starts it again."""
        postmaster = self.pid
        os.kill(postmaster, signal.SIGSTOP)
        processes = [postmaster, *self.children()]
        for pid in processes:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not any(map(_is_running, processes)), what="the server to die")
        # Postgres would take an unreaped postmaster for a live one.
        for lock in [self.data / "postmaster.pid", *self.dir.glob(".s.PGSQL.*.lock")]:
            lock.unlink()
        self.start()

    def children(self):
        postmaster = str(self.pid)
        pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]
        return [pid for pid in pids if _stat(pid)[1:2] == [postmaster]]

    def configure(self, settings):
        """Sets and reloads. None restores the value from the start."""
        admin = self.db("postgres")
        loaded_at = admin.value("SELECT pg_conf_load_time()")
        for name, value in settings.items():
            value = sql.DEFAULT if value is None else str(value)
            admin.sql(sql.SQL("ALTER SYSTEM SET {} = {}").format(sql.SQL(name), value))
        admin.sql("SELECT pg_reload_conf()")
        wait_until(lambda: admin.value("SELECT pg_conf_load_time()") > loaded_at, what="a reload")

    def standby(self, settings=None):
        """A hot standby, which is closed with a `with` block or at the end of the run."""
        standby = Cluster(
            preload=False, pg_config=self.pg_config, library=self.library, start=False
        )
        standby._settings = {}
        source = self.db("postgres").url("postgres")
        standby.run("pg_basebackup", "-d", source, "-D", "data", "-R", "-cfast", "--no-sync")
        standby.start(settings)
        return standby

    def wait_for_replay(self, standby):
        written = self.db("postgres").value("SELECT pg_current_wal_flush_lsn()")
        replayed = "SELECT pg_last_wal_replay_lsn() >= %s::pg_lsn"
        wait_until(lambda: standby.db("postgres").value(replayed, [written]), what="the standby")

    def promote(self):
        self.run("pg_ctl", "promote", "-D", "data")

    def db(self, name):
        return Database(self, name)

    def database(self, extension=True, name=None):
        """A new database. With the extension comes the confined login role `agent`."""
        db = self.db(name or f"db{next(_database_numbers)}")
        self.db("postgres").sql(sql.SQL("CREATE DATABASE {}").format(sql.Identifier(db.name)))
        if extension:
            db.sql("CREATE EXTENSION pg_deputy")
            if not db.value("SELECT to_regrole('agent')"):
                db.sql("CREATE ROLE agent LOGIN IN ROLE deputy_agent")
        return db

    def close(self):
        self.stop("immediate")
        super().close()
        shutil.rmtree(self.data, ignore_errors=True)

    def _script(self, command, *args, **options):
        return run([ROOT / "scripts/cluster", command, self.dir, *args], **options)


class Database:
    def __init__(self, cluster, name):
        self.cluster, self.name = cluster, name

    def url(self, user="agent"):
        return f"postgresql://{user}@127.0.0.1:{self.cluster.port}/{self.name}"

    def params(self, user="postgres"):
        return {"host": "127.0.0.1", "port": self.cluster.port, "dbname": self.name, "user": user}

    def connect(self, user="postgres", **options):
        return psycopg.connect(**{"autocommit": True, **self.params(user), **options})

    def agent(self, **options):
        return self.connect("agent", **options)

    def sql(self, query, params=None):
        """Runs as the superuser on a new connection, and returns the rows if there are any."""
        with self.connect() as connection:
            cursor = connection.execute(query, params)
            return cursor.fetchall() if cursor.description else None

    def value(self, query, params=None):
        ((value,),) = self.sql(query, params)
        return value

    def psql(self, *args, user="postgres", input=None):
        return psql(self.cluster, self.params(user), args, input)

    def trust(self, issuer, audience="shop-db", **options):
        """Trusts an Issuer or a URL. Unless `jwks` is given, waits until the keys are there."""
        url = getattr(issuer, "url", issuer)
        options = {k: Jsonb(v) if isinstance(v, dict) else v for k, v in options.items()}
        named = "".join(f", {name} => %({name})s" for name in options)
        arguments = {"issuer": url, "audience": audience, **options}
        self.sql(f"SELECT deputy.trust_issuer(%(issuer)s, %(audience)s{named})", arguments)
        if "jwks" not in options:
            fetched = "SELECT FROM deputy.keys WHERE issuer = rtrim(%s, '/') AND kid IS NOT NULL"
            wait_until(lambda: self.value(f"SELECT EXISTS ({fetched})", [url]), what="the keys")

    def drop(self):
        drop = sql.SQL("DROP DATABASE {} WITH (FORCE)").format(sql.Identifier(self.name))
        self.cluster.db("postgres").sql(drop)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.drop()


def load_shop(db, rules=True):
    """The demo's tables, and their rules, which need a trusted issuer."""
    for script in ["schema.sql", "rules.sql"] if rules else ["schema.sql"]:
        db.sql((ROOT / "demo/shop" / script).read_text())
    return db


def psql(cluster, params, args, input=None):
    argv = [cluster.bin("psql"), "-X", "-d", make_conninfo(**params), *args]
    return subprocess.run(argv, input=input or "", capture_output=True, text=True)


def _stat(pid):
    """The fields of /proc/PID/stat from the state on; none for a process that is gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return []


def _is_running(pid):
    return _stat(pid)[:1] not in ([], ["Z"])
