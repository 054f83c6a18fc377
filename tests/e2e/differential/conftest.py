"""Twin databases: one behind the proxy, and a plain one that holds only alice's rows."""

import contextlib
import signal

import pytest

from e2e.differential.twins import Twins
from harness import Issuer, Proxy

SCHEMA = """
CREATE TYPE mood AS ENUM ('good', 'bad');
CREATE TABLE notes (
    owner_sub text NOT NULL DEFAULT 'alice',
    id int,
    mood mood DEFAULT 'good',
    rank int UNIQUE DEFERRABLE INITIALLY DEFERRED,
    PRIMARY KEY (owner_sub, id)
);
"""
RULES = """
SELECT deputy.protect('notes', read => 'notes', insert => '{write}', update => '{write}', delete => 'notes');
SELECT deputy.require_approval('gated');
"""


@pytest.fixture(scope="session")
def twin_databases(cluster):
    """One is a copy of the other, so their tables and types have the same OIDs."""
    admin = cluster.db("postgres")
    with Issuer() as issuer, cluster.database(extension=False) as guarded:
        guarded.sql(SCHEMA)
        admin.sql(f"CREATE DATABASE plain_twin TEMPLATE {guarded.name}")
        admin.sql("CREATE ROLE plain LOGIN")
        with cluster.db("plain_twin") as plain:
            plain.sql("GRANT ALL ON notes TO plain")
            guarded.sql("CREATE EXTENSION pg_deputy")
            if not guarded.value("SELECT to_regrole('agent')"):
                guarded.sql("CREATE ROLE agent LOGIN IN ROLE deputy_agent")
            guarded.trust(issuer)
            issuer.behave(auto_answer="approve", interval=0)
            yield plain, guarded, issuer


@pytest.fixture(params=["streaming", "recording"])
def twins(request, twin_databases):
    """The proxy records the transactions of an agent that may ask for approval, for a second run.

    With "approving", each insert and update needs one, and gets it.
    """
    plain, guarded, issuer = twin_databases
    write = "gated" if request.param == "approving" else "notes"
    guarded.sql(RULES.format(write=write))
    may_request = [] if request.param == "streaming" else ["gated"]
    config = {
        # So few statements that backends keep losing them.
        "database": {"pool_size": 2, "prepared_statements": 4},
        "agents": {"support-bot": {"scopes": ["notes"], "may_request": may_request}},
        "approvals": {"max_per_hour": 100_000},
    }
    with Proxy(guarded, issuer, config) as proxy:
        with contextlib.closing(Twins(plain, proxy)) as twins:
            yield twins
        proxy.stop(signal.SIGKILL)
