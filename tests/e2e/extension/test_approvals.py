"""Approvals with no proxy: deputy.attach, the challenge, deputy.approve."""

import json
import secrets
import threading
import time

import psycopg
import pytest

from e2e.extension.support import (
    HOLDER,
    READ,
    REFUND,
    SIGNER,
    Channel,
    attached,
    reason,
    refused,
    run,
    token,
    trust,
)
from harness import jose, load_shop, wait_until, wire

MARK = "UPDATE orders SET status = 'refunded' WHERE id = 1"
PAY = "INSERT INTO refunds (order_id, amount) VALUES (1, 10)"


def ask(db, sql, params=None, sub="alice", why="approval_required"):
    with refused(why) as refusal:
        run(db, sql, params, sub, may_request=REFUND)
    return json.loads(refusal.value.diag.message_detail)


def step_up(sub="alice", **claims):
    return token(sub, **{"scope": REFUND} | claims)


def bound(challenge, **changes):
    details = {"type": "pg_deputy_approval", "id": secrets.token_urlsafe(16)}
    details |= {"digest": challenge["digest"], "summary": challenge["summary"]}
    return [details | changes]


def redeem(db, sql, challenge, approval=None, params=None, sub="alice"):
    with db.agent() as agent, attached(agent, sub, may_request=REFUND):
        jose.approve(agent, HOLDER, approval or step_up(), challenge["digest"])
        return agent.execute(sql, params).rowcount


def state(db):
    return db.sql(
        "SELECT status::text, (SELECT count(*) FROM refunds), (SELECT count(*) FROM deputy.approvals)"
        " FROM orders WHERE id = 1"
    )[0]


UNTOUCHED = ("paid", 0, 0)


def test_the_database_describes_the_change_and_it_commits_once_approved(store):
    challenge = ask(store, MARK)
    assert (challenge["summary"], challenge["scopes"]) == (
        "orders 1: status paid → refunded",
        [REFUND],
    )
    assert state(store) == UNTOUCHED
    assert redeem(store, MARK, challenge) == 1
    assert state(store) == ("refunded", 0, 1)
    assert store.sql(
        "SELECT subject, key_thumbprint, summary, bound_by_issuer FROM deputy.approvals"
    ) == [("alice", HOLDER.thumbprint, challenge["summary"], False)]


def test_drawn_ids_and_now_do_not_change_the_digest_but_written_ones_do(store):
    challenge = ask(store, PAY)
    expected = (
        "new refunds row: owner_sub alice, order_id 1, amount 10.00, reason null, created_at now"
    )
    assert challenge["summary"] == expected
    for sql in "VALUES (DEFAULT, 1, 10)", "VALUES (7, 1, 10)":
        other = ask(store, f"INSERT INTO refunds (id, order_id, amount) {sql}")
        assert (other["digest"] == challenge["digest"]) == ("DEFAULT" in sql)
    assert redeem(store, PAY, challenge) == 1


def test_rows_that_refer_to_a_new_row_can_be_approved(store):
    store.sql(f"""SELECT deputy.protect('orders', read => '{READ}', insert => '{REFUND}');
        SELECT deputy.protect('order_items', parent => 'orders', read => '{READ}', insert => '{REFUND}')""")
    sql = """WITH o AS (INSERT INTO orders (total) VALUES (5) RETURNING id)
        INSERT INTO refunds (order_id, amount) SELECT id, 5 FROM o"""
    challenge = ask(store, sql)
    assert challenge["summary"].count("<new row 1>") == 2
    assert redeem(store, sql, challenge) == 1


def test_without_may_request_it_fails_before_it_runs_even_with_the_scope(store):
    with refused("insufficient_scope", saying="may_request"):
        run(store, PAY, scope=f"{READ} {REFUND}")
    assert (
        store.value("SELECT last_value FROM pg_sequences WHERE sequencename = 'refunds_id_seq'")
        is None
    )
    with refused("approval_required"):
        run(store, PAY, scope=f"{READ} {REFUND}", may_request=REFUND)
    assert run(store, "SELECT deputy.has_scope(%s)", [REFUND], scope=REFUND) == [(False,)]


def test_a_statement_that_changes_no_row_asks_nothing(store):
    assert run(store, MARK.replace("1", "3"), may_request=REFUND) == 0


@pytest.mark.parametrize(
    "other", [PAY.replace("10", "11"), PAY.replace("(1,", "(2,"), f"{PAY}, (1, 10)", MARK]
)
def test_an_approval_fits_no_other_change(store, other):
    with refused("changed_since_approval"):
        redeem(store, other, ask(store, PAY))
    assert state(store) == UNTOUCHED


def test_a_row_that_changed_meanwhile_is_not_overwritten(store):
    challenge = ask(store, MARK)
    store.sql("UPDATE orders SET status = 'shipped' WHERE id = 1")
    with refused("changed_since_approval"):
        redeem(store, MARK, challenge)


@pytest.mark.parametrize(
    ("why", "make"),
    [
        ("approval_invalid", lambda: step_up("bob")),
        ("approval_invalid", lambda: step_up(scope=READ)),
        ("approval_invalid", lambda: step_up(aud="chat-app")),
        ("approval_invalid", lambda: jose.token(jose.Key(kid=SIGNER.kid), HOLDER, scope=REFUND)),
        ("approval_invalid", lambda: step_up(cnf=None)),
        ("approval_invalid", lambda: jose.token(SIGNER, jose.Key(), scope=REFUND)),
        ("approval_expired", lambda: step_up(iat=time.time() - 121)),
        ("approval_expired", lambda: step_up(iat=None)),
        ("approval_expired", lambda: step_up(exp=time.time() - 1)),
    ],
)
def test_only_a_fresh_token_of_the_same_user_and_key_approves(store, why, make):
    with refused(why):
        redeem(store, PAY, ask(store, PAY), make())
    assert state(store) == UNTOUCHED


def test_the_attached_token_is_no_approval(store, agent):
    text, digest = token(scope=f"{READ} {REFUND}"), ask(store, PAY)["digest"]
    with refused("approval_invalid"), agent.transaction():
        jose.attach(agent, HOLDER, text, may_request=REFUND)
        jose.approve(agent, HOLDER, text, digest)


def test_an_approval_fits_no_other_database(cluster, store):
    with cluster.database() as other, refused("changed_since_approval"):
        redeem(load_shop(trust(other)), PAY, ask(store, PAY))


def malleated(text):
    order = 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551
    signed, _, signature = text.rpartition(".")
    raw = jose.base64.urlsafe_b64decode(signature + "==")
    return f"{signed}.{jose.b64(raw[:32] + (order - int.from_bytes(raw[32:])).to_bytes(32))}"


def test_an_approval_is_good_once_even_with_another_signature_or_after_a_crash(start_cluster):
    db = load_shop(trust(start_cluster().database()))
    challenge, approval = ask(db, PAY), step_up()
    with refused("approval_required"):
        redeem(db, f"{PAY}; {PAY}", challenge, approval)
    assert redeem(db, PAY, challenge, approval) == 1
    db.cluster.crash()
    for again in approval, malleated(approval):
        with refused("approval_spent"):
            redeem(db, PAY, challenge, again)
    assert state(db) == ("paid", 1, 1)


def test_of_two_racing_transactions_one_spends_it(store, agent):
    challenge, approval, outcome = ask(store, PAY), step_up(), []

    def rival():
        with refused("approval_spent"):
            redeem(store, PAY, challenge, approval)
        outcome.append("refused")

    with attached(agent, may_request=REFUND):
        jose.approve(agent, HOLDER, approval, challenge["digest"])
        agent.execute(PAY)
        (thread := threading.Thread(target=rival)).start()
        wait_until(lambda: store.value("SELECT count(*) FROM pg_locks WHERE NOT granted"))
    thread.join()
    assert (outcome, state(store)) == (["refused"], ("paid", 1, 1))


def test_the_issuer_can_bind_the_change_and_an_administrator_can_insist(store):
    store.sql("SELECT deputy.require_approval(%s, issuer_must_bind => true)", [REFUND])
    challenge = ask(store, PAY)
    with refused("approval_invalid", saying="authorization_details"):
        redeem(store, PAY, challenge)
    for lie in {"digest": "other"}, {"summary": "nothing much"}:
        with refused("changed_since_approval"):
            redeem(store, PAY, challenge, step_up(authorization_details=bound(challenge, **lie)))
    details = bound(challenge)
    assert redeem(store, PAY, challenge, step_up(authorization_details=details)) == 1
    with refused("approval_spent"):
        redeem(store, PAY, challenge, step_up(authorization_details=details))


TRICKS = f"""
    CREATE TABLE bell (owner_sub text);
    CREATE FUNCTION pay() RETURNS int LANGUAGE plpgsql AS $$ BEGIN {PAY}; RETURN 1; END $$;
    CREATE FUNCTION pay_as_owner() RETURNS int LANGUAGE sql SECURITY DEFINER AS 'SELECT pay()';
    CREATE FUNCTION pay_quietly() RETURNS int LANGUAGE plpgsql
        AS $$ BEGIN RETURN pay(); EXCEPTION WHEN OTHERS THEN RETURN 0; END $$;
    CREATE FUNCTION pay_and_undo() RETURNS int LANGUAGE plpgsql
        AS $$ BEGIN PERFORM pay(); RAISE 'no'; EXCEPTION WHEN OTHERS THEN RETURN 0; END $$;
    CREATE PROCEDURE pay_and_commit() LANGUAGE plpgsql AS $$ BEGIN PERFORM pay(); COMMIT; END $$;
    CREATE FUNCTION ring() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM pay(); RETURN NULL; END $$;
    CREATE CONSTRAINT TRIGGER ring AFTER INSERT ON bell INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION ring();
    SELECT deputy.protect('bell', insert => '{READ}');
    SELECT deputy.allow_function(oid) FROM pg_proc WHERE proname LIKE 'pay%';
"""


@pytest.mark.parametrize(
    "sql",
    [
        "INSERT INTO bell DEFAULT VALUES",
        "BEGIN; DECLARE c CURSOR FOR SELECT pay() FROM generate_series(1, 9); FETCH 1 c; COMMIT",
        "SELECT pay_quietly()",
        "SELECT pay_as_owner()",
        "CALL pay_and_commit()",
        f"WITH w AS ({PAY}) SELECT 1 LIMIT 0",
        f"COPY ({PAY} RETURNING id) TO STDOUT",
    ],
)
def test_no_way_of_writing_commits_an_unapproved_change(store, sql):
    store.sql(TRICKS)
    with Channel(store) as channel:
        assert reason(channel.run(sql, may_request=REFUND)) == "approval_required"
        channel.query("COMMIT")
        assert state(store) == UNTOUCHED
        approvals = [(step_up(), json.loads(channel.report("challenge"))["digest"])]
        assert wire.errors(channel.run(sql, may_request=REFUND, approvals=approvals)) == []
    assert state(store) == ("paid", 1, 1)


def test_what_a_subtransaction_undid_needs_no_approval(store, agent):
    store.sql(TRICKS)
    with attached(agent, may_request=REFUND):
        assert agent.execute("SELECT pay_and_undo()").fetchone() == (0,)
        with refused("approval_required"), agent.transaction():
            agent.execute(PAY)
    assert state(store) == UNTOUCHED


def test_the_challenge_says_whether_anything_has_committed(store):
    store.sql(
        "CREATE TABLE t (owner_sub text); SELECT deputy.protect('t', insert => 'orders:read')"
    )
    with Channel(store) as channel:
        for first, committed in ("SELECT 1", False), ("INSERT INTO t DEFAULT VALUES", True):
            channel.run(f"BEGIN; {first}; COMMIT; {PAY}", may_request=REFUND)
            assert json.loads(channel.report("challenge"))["committed"] is committed


def test_moving_a_row_between_partitions_is_still_an_update(trusting):
    trusting.sql(f"""
        CREATE TABLE t (owner_sub text, n int) PARTITION BY LIST (n);
        CREATE TABLE t1 PARTITION OF t FOR VALUES IN (1);
        CREATE TABLE t2 (n int, owner_sub text); ALTER TABLE t ATTACH PARTITION t2 DEFAULT;
        INSERT INTO t VALUES ('alice', 1);
        SELECT deputy.protect('t', read => '{READ}', insert => '{READ}', delete => '{READ}', update => '{REFUND}');
        SELECT deputy.require_approval('{REFUND}')""")
    assert redeem(trusting, "UPDATE t SET n = 2", ask(trusting, "UPDATE t SET n = 2")) == 1


def test_values_stay_text_and_the_agents_settings_do_not_bend_them(store):
    store.sql("ALTER TABLE refunds ADD rate float8, ADD due date")
    sql = "INSERT INTO refunds (order_id, amount, reason, rate, due) VALUES (1, 1, %s, 149, '2027-02-01')"
    with store.agent(options="-c extra_float_digits=-15 -c datestyle=SQL,DMY") as agent:
        with refused("approval_required") as refusal, attached(agent, may_request=REFUND):
            agent.execute(sql, ['ok"\norders 2: \u202egnihton\x1b[2K'])
    summary = json.loads(refusal.value.diag.message_detail)["summary"]
    assert r'reason "ok\"\norders 2: \u{202e}gnihton\u{1b}[2K"' in summary
    assert summary.endswith("rate 149, due 2027-02-01")


@pytest.mark.parametrize(
    "rows",
    ["repeat('x', 9000)", "'x' FROM generate_series(1, 200)", "'x' FROM generate_series(1, 2000)"],
)
def test_a_change_too_large_to_show_is_refused(store, rows):
    sql = f"INSERT INTO refunds (order_id, amount, reason) SELECT 1, 1, {rows}"
    ask(store, sql, why="change_too_large")


def test_ignored_columns_are_for_triggers_and_hidden_ones_for_the_user(store):
    store.sql(f"""
        ALTER TABLE orders ADD stamp timestamptz, ADD risk int DEFAULT 41;
        CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql
            AS $$ BEGIN NEW.stamp := clock_timestamp(); NEW.risk := OLD.risk + 1; RETURN NEW; END $$;
        CREATE TRIGGER stamp BEFORE UPDATE ON orders FOR EACH ROW EXECUTE FUNCTION stamp();
        SELECT deputy.protect('orders', read => '{READ}', update => '{REFUND}', read_columns => '{{id,status,stamp}}');
        SELECT deputy.require_approval('{REFUND}', ignore_columns => '{{orders.stamp}}')""")
    assert "stamp" in ask(store, "UPDATE orders SET stamp = NULL WHERE id = 1")["summary"]
    with Channel(store) as channel:
        (error,) = wire.errors(channel.run(MARK, may_request=REFUND))
        challenge = json.loads(channel.report("challenge"))
    assert challenge["summary"] == "orders 1: status paid → refunded, risk 41 → 42"
    assert "risk" not in str(error)
    assert redeem(store, MARK, challenge) == 1


def test_a_function_is_approved_before_it_runs_on_its_arguments_for_one_call(store):
    store.sql(f"""
        CREATE SEQUENCE wires;
        CREATE FUNCTION refund(order_id bigint, amount numeric) RETURNS void LANGUAGE plpgsql SECURITY DEFINER AS $$
        BEGIN PERFORM nextval('wires'); INSERT INTO refunds (order_id, amount) VALUES (order_id, amount); END $$;
        SELECT deputy.allow_function('refund(bigint, numeric)', scope => '{REFUND}')""")
    call = "SELECT refund(1, %s)"
    challenge = ask(store, call, [10])
    assert challenge["summary"] == "call refund(order_id 1, amount 10)"
    assert store.value("SELECT is_called FROM wires") is False
    ask(store, "SELECT refund(id, total) FROM orders", why="function_not_allowed")
    with refused("changed_since_approval"):
        redeem(store, call, challenge, params=[11])
    with refused("approval_required"):
        redeem(store, f"{call} FROM generate_series(1, 2)", challenge, params=[10])
    redeem(store, call, challenge, params=[10])
    assert state(store) == ("paid", 1, 1)


def test_a_read_is_approved_before_it_runs_and_for_120_seconds(store):
    store.sql(f"SELECT deputy.protect('refunds', read => '{REFUND}')")
    challenge, approval = ask(store, "TABLE refunds"), step_up(iat=time.time() - 116)
    assert challenge["kind"] == "read"
    for _ in range(2):
        assert redeem(store, "TABLE refunds; TABLE refunds", challenge, approval) == 0
    assert store.sql("SELECT kind FROM deputy.approvals") == [("read",)]
    until = jose.claims(approval)["iat"] + 120.1
    with refused("approval_expired"):
        redeem(
            store,
            f"SELECT pg_sleep_until(to_timestamp({until})); TABLE refunds",
            challenge,
            approval,
        )


def test_waiving_makes_the_scope_an_ordinary_one(store):
    store.sql("SELECT deputy.waive_approval(%s)", [REFUND])
    assert run(store, PAY, scope=REFUND) == 1
    with pytest.raises(psycopg.Error, match="insufficient_scope"):
        run(store, PAY, may_request=REFUND)
