"""A proxy with two backends, which other users keep busy, so that a client has neither for long."""

import contextlib
import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from urllib.parse import urlencode

import pytest

from harness import Issuer, Proxy, load_shop
from harness.tls import Authority

NOTES = """
CREATE TABLE notes (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    owner_sub text NOT NULL,
    body text NOT NULL CHECK (body <> '')
);
SELECT deputy.protect('notes', read => 'notes', insert => 'notes', delete => 'notes');
"""


@dataclass
class Site:
    proxy: Proxy
    ca_file: str | None

    @property
    def url(self):
        tls = {"sslmode": "verify-full", "sslrootcert": self.ca_file} if self.ca_file else {}
        address = f"support-bot@127.0.0.1:{self.proxy.port}/{self.proxy.db.name}"
        return f"postgresql://{address}?{urlencode(tls)}".rstrip("?")

    def tokens(self, subject):
        return lambda: self.proxy.issuer.user_token(subject)

    def short_token(self):
        return self.proxy.issuer.user_token("alice", lifetime=4)

    def notes(self):
        return self.proxy.db.sql("SELECT owner_sub, body FROM notes ORDER BY 1, 2")

    def run(self, *argv, input="", **variables):
        """Runs a program with the usual PG* variables and tokens, and returns its output."""
        environment = {
            "PGHOST": "127.0.0.1",
            "PGPORT": str(self.proxy.port),
            "PGDATABASE": self.proxy.db.name,
            "PGUSER": "support-bot",
            "TOKEN_alice": self.tokens("alice")(),
            "TOKEN_bob": self.tokens("bob")(),
            "TOKEN_short": self.short_token(),
        }
        if self.ca_file:
            environment["PGSSLMODE"] = environment["PGSSL"] = "verify-full"
            environment["PGSSLROOTCERT"] = environment["NODE_EXTRA_CA_CERTS"] = self.ca_file
        done = subprocess.run(
            [str(word) for word in argv],
            env=os.environ | environment | variables,
            input=input,
            capture_output=True,
            text=True,
            timeout=90,
        )
        assert done.returncode == 0 and not done.stderr, done.stdout + done.stderr
        return done.stdout


@pytest.fixture(scope="session")
def drivers_shop(cluster):
    with Issuer() as issuer, cluster.database() as db:
        db.trust(issuer)
        load_shop(db).sql(NOTES)
        yield db, issuer


@pytest.fixture(params=["plaintext", "tls"])
def site(request, drivers_shop, monkeypatch):
    db, issuer = drivers_shop
    db.sql("TRUNCATE notes")
    monkeypatch.setenv("AGENT_SECRET", "bot-secret")
    config = {
        "database": {"pool_size": 2},
        "agents": {"support-bot": {"scopes": ["orders:read", "notes"]}},
    }
    ca_file = None
    if request.param == "tls":
        authority = Authority()
        (cert, key), ca_file = authority.issue(), authority.ca_file
        config["tls"] = {"cert": cert, "key": key, "required": True}
    with Proxy(db, issuer, config) as proxy:
        with rivals(proxy):
            yield Site(proxy, ca_file)
        proxy.stop(signal.SIGKILL)


@contextlib.contextmanager
def rivals(proxy):
    done = threading.Event()

    def compete(subject):
        with proxy.connect(subject, prepare_threshold=0) as connection:
            connection.execute("SET timezone = 'Asia/Tokyo'")
            while not done.is_set():
                seen = connection.execute(
                    "SELECT deputy.owner_sub(), current_setting('timezone'),"
                    " (SELECT count(*) FROM orders), (SELECT count(*) FROM notes), pg_sleep(0.003)"
                )
                assert seen.fetchone() == (subject, "Asia/Tokyo", 0, 0, "")

    with ThreadPoolExecutor() as threads:
        competing = [threads.submit(compete, subject) for subject in ["carol", "dave"]]
        try:
            yield
        finally:
            done.set()
        for rival in competing:
            rival.result()
