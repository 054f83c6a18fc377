"""Revocation, delegation, audit, and what a database goes through: dumps, standbys, neighbours."""

import json
import re
import subprocess

import psycopg
import pytest

from e2e.extension.support import (
    HOLDER,
    READ,
    REFUND,
    Channel,
    attached,
    audit,
    log_size,
    reason,
    refused,
    run,
    token,
    trust,
)
from e2e.extension.test_approvals import PAY, ask, redeem, step_up
from harness import jose, load_shop, wait_until, wire

COUNT = "SELECT count(*) FROM orders"
CHAIN = {"sub": "helper", "act": {"sub": "bot"}}


@pytest.mark.parametrize("isolation", ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"])
@pytest.mark.parametrize(
    "what",
    ["subject => 'alice'", "token_id => 't1'", "actor => 'bot'", f"actor => '{HOLDER.thumbprint}'"],
    ids=["subject", "token", "actor", "key"],
)
def test_a_revocation_reaches_the_next_statement_and_holds_until_undone(store, isolation, what):
    store.sql("SELECT deputy.revoke(subject => 'bot'), deputy.revoke(actor => 'alice')")
    text = token(jti="t1", act=CHAIN)
    with Channel(store) as channel:
        begin = f"BEGIN ISOLATION LEVEL {isolation}; DECLARE c CURSOR FOR TABLE orders; {COUNT}; SAVEPOINT s"
        assert wire.rows(channel.run(begin, message=channel.seal(text))) == [("2",)]
        store.sql(f"SELECT deputy.revoke({what})")
        for sql in "FETCH c", f"ROLLBACK TO s; {COUNT}":
            assert reason(channel.query(sql)) == "token_revoked"
        channel.query("ROLLBACK")
        assert reason(channel.run(COUNT, message=channel.seal(text))) == "token_revoked"
        store.sql(f"SELECT deputy.unrevoke({what})")
        assert wire.rows(channel.run(COUNT, message=channel.seal(text))) == [("2",)]


def test_a_revoked_users_writes_do_not_commit(store, agent):
    store.sql("SELECT deputy.waive_approval(%s)", [REFUND])
    with refused("token_revoked", "28000"), attached(agent, scope=REFUND):
        agent.execute(PAY)
        store.sql("SELECT deputy.revoke(subject => 'alice')")
    assert store.sql("TABLE refunds") == []


def test_many_revocations_are_looked_up_once_for_a_token_by_index(store):
    store.sql(
        "INSERT INTO deputy.revocations SELECT 'subject', 'user' || n FROM generate_series(1, 100000) n"
    )
    store.sql("SELECT pg_stat_reset()")
    text = token()
    with Channel(store) as channel:
        for _ in range(50):
            assert wire.rows(channel.run(COUNT, message=channel.seal(text))) == [("2",)]
        assert reason(channel.run(COUNT, "user99999")) == "token_revoked"
    scans = "SELECT seq_tup_read, idx_scan FROM pg_stat_user_tables WHERE relname = 'revocations' AND idx_scan > 0"
    ((read_in_full, by_index),) = wait_until(lambda: store.sql(scans))
    assert (read_in_full, by_index < 50) == (0, True)


def test_an_issuers_rule_limits_the_chain_of_actors(store):
    for rule, allowed in [
        ({"max_actors": 2, "actors": ["bot", "helper"]}, True),
        ({"max_actors": 1}, False),
        ({"actors": ["helper"]}, False),
    ]:
        trust(store, **rule)
        assert run(store, COUNT, act={"sub": "helper"}) == [(2,)]
        if allowed:
            assert run(store, "SELECT deputy.actors()", act=CHAIN) == [(["helper", "bot"],)]
        else:
            with refused("actor_not_allowed", "28000"):
                run(store, COUNT, act=CHAIN)


def test_approvals_writes_and_refusals_are_audited_with_the_whole_identity(store, agent):
    digest, since = ask(store, PAY)["digest"], log_size(store)
    with attached(agent, may_request=REFUND, act=CHAIN, jti="t1", scope=READ):
        agent.execute(COUNT)
        jose.approve(agent, HOLDER, step_up(), digest)
        agent.execute(PAY)
        with refused("statement_not_allowed"), agent.transaction():
            agent.execute("TRUNCATE orders")
    approval, write, refusal = records = audit(store, since)
    for record in records:
        who = [
            record[name] for name in ("issuer", "subject", "actors", "key", "scopes", "token_id")
        ]
        assert who == [jose.ISSUER, "alice", ["helper", "bot"], HOLDER.thumbprint, [READ], "t1"]
    assert (approval["event"], approval["digest"]) == ("approval", digest)
    assert [write[name] for name in ("event", "statement", "tables", "rows")] == [
        "write",
        PAY,
        ["refunds"],
        1,
    ]
    assert (refusal["reason"], refusal["statement"]) == ("statement_not_allowed", "TRUNCATE orders")
    assert store.sql("SELECT actors FROM deputy.approvals") == [(["helper", "bot"],)]


def test_reads_are_audited_by_a_setting_that_the_agent_cannot_change(store):
    store.sql(f"ALTER DATABASE {store.name} SET deputy.audit_reads = on")
    since = log_size(store)
    with Channel(store) as channel:
        channel.run("RESET ALL; TABLE orders; SELECT 1; COPY orders TO STDOUT")
        channel.run("SET deputy.audit_reads = off")
    seen = [
        (record["event"], record.get("tables"), record.get("rows"))
        for record in audit(store, since)
    ]
    assert seen == [("read", ["orders"], 2), ("read", ["orders"], 2), ("refusal", None, None)]


def test_server_settings_that_would_undo_a_guard_do_not_reach_an_agent(start_cluster):
    settings = {
        "log_min_messages": "panic",
        "enable_partitionwise_join": "on",
        "jit_above_cost": "0",
    }
    db = load_shop(trust(start_cluster(settings=settings).database()))
    with refused("statement_not_allowed"):
        run(db, "TRUNCATE orders")
    assert [record["reason"] for record in audit(db)] == ["statement_not_allowed"]
    planner = (
        "SELECT current_setting('enable_partitionwise_join'), current_setting('jit_above_cost')"
    )
    assert (run(db, planner), db.sql(planner)) == ([("off", "-1")], [("on", "0")])


def test_a_reload_cannot_silence_a_session_that_is_open(start_cluster):
    db = load_shop(trust(start_cluster().database()))
    with Channel(db) as channel:
        db.cluster.configure({"log_min_messages": "fatal"})
        channel.run("TRUNCATE orders")
    assert [record["reason"] for record in audit(db)] == ["statement_not_allowed"]


def test_an_agent_cannot_forge_a_record(store):
    since = log_size(store)
    forged = (
        '\n2027-01-01 00:00:00 UTC [1] LOG:  pg_deputy audit: {"event":"write","subject":"bob"}\n'
    )
    for sql in f"SELECT '{forged}'::int", f"TRUNCATE orders /*{forged}*/":
        with pytest.raises(psycopg.Error):
            run(store, sql)
    assert [(record["event"], record["subject"]) for record in audit(store, since)] == [
        ("refusal", "alice")
    ]


def test_administrators_see_whom_each_backend_serves(store, agent):
    sessions = "SELECT pid, subject, actors, token_id FROM deputy.sessions WHERE datname = current_database()"
    with attached(agent, "bob", act=CHAIN, jti="t1"):
        assert store.sql(sessions) == [(agent.info.backend_pid, "bob", ["helper", "bot"], "t1")]
    assert store.sql(sessions) == []


def test_tokens_rules_and_revocations_work_on_a_standby_and_after_promotion(start_cluster, issuer):
    primary = start_cluster()
    db = primary.database()
    db.trust(issuer)
    load_shop(db).sql(f"""
        CREATE FUNCTION pay() RETURNS void LANGUAGE sql AS ''; SELECT deputy.allow_function('pay()', '{REFUND}')""")
    with primary.standby() as standby, Channel(standby.db(db.name)) as channel:

        def send(sql):
            text = jose.token(issuer.key, HOLDER, iss=issuer.url)
            return channel.run(sql, message=channel.seal(text, may_request=REFUND))

        assert wire.rows(send(COUNT)) == [("2",)]
        assert wire.errors(send(PAY))[0]["C"] == "25006"
        assert reason(send("SELECT pay()")) == "read_only_server"
        for change, sql, why in [
            ("unshare('products')", "TABLE products", "relation_not_allowed"),
            ("revoke(subject => 'alice')", COUNT, "token_revoked"),
        ]:
            assert wire.errors(send(sql)) == []
            db.sql(f"SELECT deputy.{change}")
            primary.wait_for_replay(standby)
            assert reason(send(sql)) == why
        standby.promote()
        standby.db(db.name).sql("SELECT deputy.unrevoke(subject => 'alice')")
        assert reason(send(PAY)) == "approval_required"


def furnish(db):
    """Stores one of everything, and returns a spent approval."""
    load_shop(trust(db, max_actors=3)).sql(f"""
        CREATE EXTENSION pg_trgm; SELECT deputy.allow_extension('pg_trgm');
        CREATE FUNCTION label(order_status) RETURNS text LANGUAGE sql AS 'SELECT upper($1::text)';
        SELECT deputy.allow_function('label(order_status)', '{READ}'), deputy.revoke(subject => 'bob');
        CREATE TABLE gone (owner_sub text); SELECT deputy.protect('gone'); DROP TABLE gone""")
    approval = step_up()
    redeem(db, PAY, ask(db, PAY), approval)
    return approval


def stored(db):
    names = ["issuers", "rules", "revocations", "approvals"]
    return [db.sql(f"SELECT t::text FROM deputy.{name} t ORDER BY 1") for name in names]


def check_furnished(db, approval):
    sql = "SELECT label(status), similarity('a', 'a') FROM orders JOIN order_items ON order_id = id WHERE id = 2"
    assert run(db, sql) == [("SHIPPED", 1.0)]
    with refused("token_revoked", "28000"):
        run(db, COUNT, sub="bob")
    with refused("approval_spent"):
        redeem(db, PAY, ask(db, PAY), approval)
    assert redeem(db, PAY, ask(db, PAY)) == 1
    assert db.sql("SELECT * FROM deputy.check() WHERE severity = 'error'") == []


def test_a_dump_restored_into_a_new_cluster_keeps_everything(db, start_cluster):
    approval = furnish(db)
    dump = subprocess.check_output([db.cluster.bin("pg_dump"), db.url("postgres")], text=True)
    copy = start_cluster().database(extension=False)
    restored = copy.psql("-v", "ON_ERROR_STOP=1", input=dump)
    assert (restored.returncode, restored.stderr) == (0, "")
    copy.sql("DROP ROLE IF EXISTS agent; CREATE ROLE agent LOGIN IN ROLE deputy_agent")
    assert stored(copy) == stored(db)
    check_furnished(copy, approval)


@pytest.mark.parametrize("order", [1, -1], ids=["first", "last"])
@pytest.mark.parametrize("logger", ["pgaudit", "auto_explain"])
def test_other_roles_and_other_extensions_are_unaffected(cluster, start_cluster, logger, order):
    available = "SELECT count(*) FROM pg_available_extensions WHERE name = 'pgaudit'"
    if logger == "pgaudit" and not cluster.db("postgres").value(available):
        pytest.skip("this build of Postgres has no pgaudit")
    settings = {
        "shared_preload_libraries": ",".join(["pg_deputy", "pg_stat_statements", logger][::order]),
        "pgaudit.log": "all",
        "pgaudit.log_parameter": "on",
        "auto_explain.log_min_duration": "0",
        "auto_explain.log_verbose": "on",
    }
    db = load_shop(trust(start_cluster(settings=settings).database()))
    db.sql("CREATE EXTENSION pg_stat_statements; CREATE ROLE app LOGIN; GRANT ALL ON orders TO app")
    with db.connect("app") as app:
        app.execute("""CREATE TEMP TABLE t AS TABLE orders; SET x.y = 1; LISTEN c; DO 'BEGIN END';
            SELECT pg_advisory_lock(1); EXPLAIN ANALYZE TABLE pg_locks""")
        app.execute("UPDATE orders SET total = 1")
        assert app.execute(
            "SELECT count(*), current_setting('statement_timeout') FROM t"
        ).fetchone() == (3, "0")
    with Channel(db) as channel:
        text = token()
        assert wire.rows(channel.run("SELECT max(id) FROM orders", message=channel.seal(text))) == [
            ("2",)
        ]
        assert reason(channel.run("LISTEN c")) == "statement_not_allowed"
        channel.run(PAY, may_request=REFUND)
        approvals = [(step_up(), json.loads(channel.report("challenge"))["digest"])]
        assert wire.errors(channel.run(PAY, may_request=REFUND, approvals=approvals)) == []
    with db.agent() as agent:
        jose.attach(agent, HOLDER, text)
    counted = db.value("SELECT string_agg(query, '; ') FROM pg_stat_statements")
    log = db.cluster.log()
    for statement in "UPDATE orders SET total", "SELECT max(id) FROM orders":
        assert statement in counted
        assert re.search(f"(AUDIT: SESSION|Query Text:).*{re.escape(statement)}", log)
    assert text[-40:] not in log + counted
