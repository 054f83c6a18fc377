"""Each stated limit, at its edge and just past it, under the memory cap of `deputy.max_memory`."""

import json

import psycopg
import pytest

from e2e.extension.key_server import KeyServer
from e2e.extension.support import (
    HOLDER,
    SIGNER,
    attached,
    audit,
    log_size,
    reason,
    refused,
    run,
    token,
    trust,
)
from harness import jose, load_shop, wire

KB, MB = 1 << 10, 1 << 20
ONE = [("1",)]


def straddling(length, make):
    """The longest of `make(padding)` within `length`, and the next."""
    padding = (length - len(make(""))) * 3 // 4 - 4
    while len(longer := make("x" * (padding + 1))) <= length:
        padding += 1
    return make("x" * padding), longer


def test_a_token_and_a_proof_of_64_kib(store, channel):
    within, over = straddling(64 * KB, lambda padding: token(padding=padding))
    assert wire.rows(channel.run("SELECT 1", message=channel.seal(within))) == ONE
    assert reason(channel.run("SELECT 1", message=channel.seal(over))) == "token_malformed"

    with store.agent() as agent:
        text, attach = token(), "SELECT deputy.attach(%s, %s)"

        def proofs():
            return straddling(64 * KB, lambda x: jose.proof_for(agent, HOLDER, text, padding=x))

        agent.execute(attach, [text, proofs()[0]])
        with refused("proof_malformed", "28000", "64 KiB"):
            agent.execute(attach, [text, proofs()[1]])


def test_claims_nested_127_deep(channel):
    def attach(depth):
        deep = json.loads("[" * (depth - 1) + "]" * (depth - 1))
        message = channel.seal(token(deep=deep))
        return channel.run("SELECT 1 WHERE deputy.claims() ? 'deep'", message=message)

    assert (wire.rows(attach(127)), reason(attach(128))) == (ONE, "token_malformed")


def test_a_channel_message_of_4_mib(channel):
    room = 4 * MB - len(channel.seal(text := token()))
    assert wire.rows(channel.run("SELECT 1", message=channel.seal(text, "x" * room))) == ONE


def test_16_approvals_and_16_kib_of_settings_in_a_message(channel):
    def settings(length):
        return b"search_path\0".ljust(length - 1, b"x") + b"\0"

    for within, over in [
        ({"approvals": [("a", "b")] * 16}, {"approvals": [("a", "b")] * 17}),
        ({"session": settings(16 * KB)}, {"session": settings(16 * KB + 1)}),
    ]:
        assert wire.rows(channel.run("SELECT 1", **within)) == ONE
        assert reason(channel.run("SELECT 1", **over)) == "channel_message"


def test_100_keys(db):
    keys = [jose.Key() for _ in range(100)]
    load_shop(trust(db, jwks=jose.jwks(*keys[1:], SIGNER)))
    assert run(db, "SELECT count(*) FROM orders") == [(2,)]
    with pytest.raises(psycopg.Error, match="more than 100 signing keys"):
        trust(db, jwks=jose.jwks(*keys, SIGNER))


def test_a_key_set_of_1_mib(db):
    def last_error(length):
        with KeyServer() as server:
            server.body = server.body.ljust(length)
            db.sql("SELECT deputy.trust_issuer(%s, 'a')", [server.url])
            return db.value("SELECT last_error FROM deputy.keys WHERE issuer = %s", [server.url])

    assert last_error(MB) is None
    assert str(MB) in last_error(MB + 1)


def test_250_savepoints(channel):
    assert wire.errors(channel.run("BEGIN;" + "SAVEPOINT s;" * 250)) == []
    assert reason(channel.query("SAVEPOINT s")) == "statement_not_allowed"


def test_10000_changed_rows(store):
    store.sql(
        "CREATE TABLE t (owner_sub text); SELECT deputy.protect('t', insert => 'orders:read')"
    )
    insert = "INSERT INTO t SELECT 'alice' FROM generate_series(1, %s)"
    assert run(store, insert, [10_000]) == 10_000
    with refused("too_many_rows"):
        run(store, insert, [10_001])
    assert store.value("SELECT count(*) FROM t") == 10_000


def test_8_kib_of_a_statement_in_a_record(store, channel):
    since = log_size(store)
    for length in 8 * KB, 8 * KB + 1, 10 * MB:
        channel.run("TRUNCATE orders --".ljust(length, "x"))
    kept = [(len(r["statement"]), r.get("statement_bytes")) for r in audit(store, since)]
    assert kept == [(8 * KB, None), (8 * KB, 8 * KB + 1), (8 * KB, 10 * MB)]


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT " + "1 + " * 100_000 + "1",
        "SELECT * FROM (" * 3000 + "TABLE order_items" + ") a" * 3000,
        "SELECT FROM order_items" + " JOIN order_items ON true" * 20_000,
    ],
    ids=["operators", "subqueries", "joins"],
)
def test_sql_that_nests_too_deep_fails_alone(store, sql):
    with store.agent() as agent:
        with pytest.raises(psycopg.Error) as error, attached(agent):
            agent.execute(sql)
        assert error.value.sqlstate in ("54001", "42601")
        with attached(agent):
            assert agent.execute("SELECT count(*) FROM orders").fetchone() == (2,)
