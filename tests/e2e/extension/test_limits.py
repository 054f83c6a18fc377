"""What one agent may use up."""

import psycopg
import pytest

from e2e.extension.support import Channel, attached, refused, run, token
from harness import wait_until, wire

DEFAULTS = {
    "statement_timeout": "30s",
    "work_mem": "4MB",
    "deputy.transaction_timeout": "1min",
    "deputy.max_rows_changed": "10000",
    "deputy.max_temp_files": "1GB",
    "deputy.max_memory": "512MB",
}


def show(connection, name):
    return connection.execute("SELECT current_setting(%s)", [name]).fetchone()[0]


def limit(db, name, value):
    db.sql(f"ALTER ROLE agent IN DATABASE {db.name} SET {name} = '{value}'")


@pytest.mark.parametrize(("name", "default"), DEFAULTS.items())
def test_a_limit_has_a_finite_default_that_an_agent_can_only_lower(db, name, default):
    raised = ["2000000000"] + ["0"] * (name != "work_mem")
    with db.agent() as agent:
        assert show(agent, name) == default
        for value in raised:
            agent.execute(f"SET {name} = {value}")
            assert show(agent, name) == default
            set_config = agent.execute("SELECT set_config(%s, %s, true)", [name, value])
            assert set_config.fetchone() == (default,)
            with db.agent(options=f"-c {name}={value}") as other:
                assert show(other, name) == default
        agent.execute(f"SET {name} = 9999" if name != "work_mem" else "SET work_mem = 64")
        assert show(agent, name) != default
        agent.execute("RESET ALL")
        assert show(agent, name) == default


def test_the_administrators_values_are_the_ceilings(db):
    limit(db, "deputy.statement_timeout", "2min")
    limit(db, "lock_timeout", "3s")
    with db.agent(options="-c lock_timeout=1h -c statement_timeout=90s") as agent:
        assert (show(agent, "lock_timeout"), show(agent, "statement_timeout")) == ("3s", "90s")
    with db.connect() as admin:
        assert show(admin, "statement_timeout") == "0"


def test_a_statement_has_a_deadline(db):
    limit(db, "deputy.statement_timeout", "200ms")
    with db.agent() as agent, pytest.raises(psycopg.errors.QueryCanceled):
        agent.execute("SET statement_timeout = 0; SELECT pg_sleep(60)")


@pytest.mark.parametrize(
    "stall",
    [
        wire.query("BEGIN; TABLE orders"),
        wire.parse("TABLE orders") + wire.bind() + wire.execute() + wire.FLUSH,
        wire.query("BEGIN; SELECT 1 / 0"),
        wire.query("BEGIN; TABLE orders; SAVEPOINT s") + wire.parse("SELECT nothing"),
        wire.query("BEGIN; SELECT 1 / 0") + wire.query("SELECT 1"),
        wire.FLUSH,
    ],
    ids=["idle", "no sync", "aborted", "aborted savepoint", "aborted twice", "only attached"],
)
def test_a_transaction_has_a_deadline_even_while_the_client_is_silent(store, stall):
    limit(store, "deputy.transaction_timeout", "1500ms")
    with Channel(store) as channel:
        channel.attach(channel.seal(token()))
        channel.send(stall)
        while not (message := channel.read()).is_fatal:
            pass
    assert (message.fields["C"], message.fields["M"][:20]) == ("25P04", "transaction_timeout:")
    wait_until(lambda: store.value("SELECT count(*) = 0 FROM deputy.sessions"))


def test_the_deadline_holds_on_a_direct_connection_but_not_while_idle(store):
    limit(store, "deputy.transaction_timeout", "1500ms")
    with store.agent() as idle, store.agent() as busy:
        idle.execute("SELECT 1")
        with refused("transaction_timeout", "25P04"):
            busy.execute("SELECT pg_sleep(20)")
        assert idle.execute("SELECT 1").fetchone() == (1,)


def test_rows_changed_are_counted_over_a_transaction(trusting):
    trusting.sql(
        "CREATE TABLE t (owner_sub text, n int); SELECT deputy.protect('t', insert => 'orders:write')"
    )
    insert = "INSERT INTO t (n) SELECT generate_series(1, %s::int)"
    assert run(trusting, insert, [10000]) == 10000
    with trusting.agent() as agent, refused("too_many_rows"), attached(agent):
        agent.execute(insert, [10000])
        agent.execute(insert, [1])
    assert trusting.value("SELECT count(*) FROM t") == 10000


def test_temporary_files_are_limited(db):
    limit(db, "deputy.max_temp_files", "2MB")
    with db.agent() as agent, pytest.raises(psycopg.errors.ConfigurationLimitExceeded):
        agent.execute("SELECT count(*) FROM generate_series(1, 2000000)")


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT length(repeat('x', 900000000))",
        "SELECT cardinality(array_agg(repeat('x', 100000) || n)) FROM generate_series(1, 9000) n",
    ],
)
def test_a_query_that_takes_all_memory_fails_alone(store, agent, sql):
    with store.connect() as bystander:
        with pytest.raises(psycopg.errors.OutOfMemory), attached(agent):
            agent.execute(sql)
        with attached(agent):
            assert agent.execute(
                "SELECT count(*), length(repeat('x', 50000000)) FROM orders"
            ).fetchone() == (2, 50000000)
        assert bystander.execute("SELECT 1").fetchone() == (1,)


def test_a_parallel_worker_has_the_limit_too(store):
    limit(
        store, "debug_parallel_query" if store.cluster.version > 15 else "force_parallel_mode", "on"
    )
    with pytest.raises(psycopg.errors.OutOfMemory):
        run(store, "SELECT length(repeat(name, 140000000)) FROM products WHERE id = 1")
