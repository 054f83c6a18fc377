"""The channel, spoken by a client that shares no code with the proxy."""

import struct
import time

import pytest

from e2e.extension.support import HOLDER, SIGNER, Channel, reason, token, trust
from harness import jose, load_shop, wire

ORDERS = "SELECT id FROM orders ORDER BY id"
ALICES, BOBS = [("1",), ("2",)], [("3",)]


def test_each_transaction_brings_its_user_in_the_same_write(channel):
    for user, expected in [("alice", ALICES), ("bob", BOBS)] * 8:
        attach = wire.close("P") + wire.message(b"d", channel.seal(token(user)))
        channel.send(attach, wire.query(ORDERS))
        replies = channel.until_ready()
        assert (wire.tags(replies)[:3], wire.rows(replies)) == ("3TD", expected)


def test_the_identity_lasts_until_the_backend_is_idle(channel):
    sql = f"BEGIN; SAVEPOINT s; ROLLBACK TO s; RESET ALL; COMMIT; {ORDERS}"
    assert wire.rows(channel.run(sql)) == ALICES
    forgotten = channel.query(ORDERS)
    assert wire.rows(forgotten) == []
    assert [m.fields["M"].partition(":")[0] for m in forgotten if m.tag == b"N"] == [
        "token_required"
    ]


def test_a_backend_that_reports_idle_has_committed(store, channel):
    store.sql(
        "CREATE TABLE t (owner_sub text); SELECT deputy.protect('t', insert => 'orders:read')"
    )
    channel.attach(channel.seal(token()))
    insert = wire.parse("INSERT INTO t DEFAULT VALUES") + wire.bind() + wire.execute()
    channel.send(insert, wire.query("SELECT 1"), wire.SYNC)
    replies = channel.until_ready() + channel.until_ready()
    assert (wire.errors(replies), replies[-1].status) == ([], "I")
    assert store.sql("TABLE t") == [("alice",)]
    assert wire.rows(channel.run(ORDERS, "bob")) == BOBS


def test_the_attach_leaves_the_isolation_level_and_the_unnamed_statement_alone(channel):
    sql = "BEGIN ISOLATION LEVEL SERIALIZABLE; SHOW transaction_isolation; COMMIT"
    assert wire.rows(channel.run(sql)) == [("serializable",)]
    channel.send(wire.parse(ORDERS), wire.SYNC)
    channel.until_ready()
    channel.attach(channel.seal(token("bob")))
    channel.send(wire.bind(), wire.execute(), wire.SYNC)
    assert wire.rows(channel.until_ready()) == BOBS


def test_a_recorded_message_fails_here_elsewhere_and_after_a_restart(start_cluster):
    db = load_shop(trust(start_cluster().database()))
    with Channel(db) as first, Channel(db) as second:
        recorded = first.seal(token())
        assert wire.rows(first.run(ORDERS, message=recorded)) == ALICES
        assert reason(first.run(ORDERS, message=recorded)) == "channel_replay"
        assert reason(second.run(ORDERS, message=recorded)) == "channel_message"
        assert wire.rows(first.query(ORDERS)) == []
    db.cluster.restart()
    with Channel(db) as later:
        assert reason(later.run(ORDERS, message=recorded)) == "channel_message"
    with wire.Client(db.cluster.port, "agent", db.name) as thief:
        opening = Channel.call(thief, "SELECT deputy.open_channel($1)", first.opening)
        assert reason(opening) == "proof_nonce"
        Channel.attach(thief, recorded)
        assert wire.rows(thief.query(ORDERS)) == []


def test_the_mac_covers_every_byte(channel):
    message = channel.seal(token(), may_request="x", startup=b"jit\0off\0")
    for index in [*range(0, len(message) - 80, 37), *range(len(message) - 80, len(message))]:
        forged = message[:index] + bytes([message[index] ^ 1]) + message[index + 1 :]
        assert reason(channel.run(ORDERS, message=forged)) == "channel_message"
    assert wire.rows(channel.run(ORDERS, message=message)) == ALICES


def test_only_tokens_of_the_channels_key_pass(channel):
    stolen = channel.seal(jose.token(SIGNER, jose.Key()))
    assert reason(channel.run(ORDERS, message=stolen)) == "key_mismatch"


def test_a_channel_is_the_only_way_in_once_it_is_open(channel):
    text = token("bob")
    ((nonce,),) = wire.rows(channel.query("SELECT deputy.nonce()"))
    proof = jose.proof(HOLDER, "SQL", jose.target(channel.db.name), nonce, text)
    assert reason(channel.call("SELECT deputy.attach($1, $2)", text, proof)) == "channel_only"
    assert reason(channel.call("SELECT deputy.open_channel($1)", proof)) == "channel_only"


def test_the_attach_itself_refuses_a_known_token_that_has_been_revoked(store, channel):
    text = token()
    for _ in range(2):
        assert wire.rows(channel.run(ORDERS, message=channel.seal(text))) == ALICES
    store.sql("SELECT deputy.revoke(subject => 'alice')")
    channel.attach(channel.seal(text))
    channel.send(wire.SYNC)
    assert reason(channel.until_ready()) == "token_revoked"


def test_a_second_attach_cannot_replace_the_identity(channel):
    channel.run("BEGIN")
    assert reason(channel.run(ORDERS, "bob")) == "already_attached"


def test_an_attach_cannot_join_a_transaction_that_began_without_one(channel):
    channel.query("BEGIN")
    assert reason(channel.run(ORDERS)) == "channel_message"


def test_a_close_with_no_message_behind_it_is_only_a_close(channel):
    channel.send(wire.parse(ORDERS, "orders"), wire.close("S", "orders"), wire.SYNC)
    assert wire.tags(channel.until_ready()) == "13Z"
    channel.send(wire.message(b"d", channel.seal(token())))
    assert wire.rows(channel.query(ORDERS)) == []


def test_a_message_may_come_in_pieces(channel):
    attach = wire.close("P") + wire.message(b"d", channel.seal(token()))
    for start in range(0, 16):
        channel.send(attach[start : start + 1])
        time.sleep(0.005)
    channel.send(attach[16:])
    assert wire.rows(channel.query(ORDERS)) == ALICES


def test_a_message_that_never_comes_does_not_hold_the_backend(store):
    store.sql(f"ALTER DATABASE {store.name} SET deputy.transaction_timeout = '300ms'")
    with Channel(store) as channel:
        channel.send(wire.close("P"), b"d")
        assert reason(channel.until(b"E")) == "transaction_timeout"


def test_a_message_that_claims_too_much_ends_the_session(channel):
    channel.send(wire.close("P"), b"d" + struct.pack("!i", 4 + (4 << 20) + 1))
    assert reason(channel.until(b"E")) == "channel_message"
    assert channel.read().is_fatal


def test_a_proof_in_a_message_is_checked(channel):
    def with_proof(counter):
        text, nonce = token(), f"{channel.nonce}.{counter}"
        proof = jose.proof(HOLDER, "SQL", jose.target(channel.db.name), nonce, text)
        return channel.run(ORDERS, message=channel.seal(text, proof=proof))

    assert wire.rows(with_proof(1)) == ALICES
    assert reason(with_proof(1)) == "proof_nonce"


def test_sql_cannot_reach_the_prepared_statements(channel):
    channel.send(wire.parse(ORDERS, "shared"))
    channel.query("")
    assert wire.errors(channel.run("DEALLOCATE shared")) == []
    assert channel.report("deallocate") == b"shared"
    for sql in "DEALLOCATE ALL", "DISCARD ALL":
        assert wire.errors(channel.run(sql)) == []
        assert channel.report("deallocate") == b""
    for sql in "PREPARE shared AS SELECT 1", "EXECUTE shared", "EXPLAIN EXECUTE shared":
        assert reason(channel.run(sql)) == "statement_not_allowed"
    channel.attach(channel.seal(token("bob")))
    channel.send(wire.bind(statement="shared"), wire.execute(), wire.SYNC)
    assert wire.rows(channel.until_ready()) == BOBS


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("datestyle", "German, DMY"),
        ("timezone", "Asia/Tokyo"),
        ("search_path", "nowhere"),
        ("default_transaction_read_only", "on"),
        ("client_encoding", "LATIN1"),
        ("lock_timeout", "7ms"),
        ("deputy.max_rows_changed", "3"),
    ],
)
def test_settings_belong_to_one_client_however_they_were_set(channel, name, value):
    def shown(user="alice", **settings):
        return wire.rows(channel.run(f"SHOW {name}", user, **settings))[0][0]

    original, startup = shown(), f"{name}\0{value}\0".encode()
    for sql in f"SET {name} = '{value}'", f"SELECT set_config('{name}', '{value}', false)":
        channel.run(sql)
        session = channel.report("settings")
        assert (shown("bob"), shown(session=session), shown("bob")) == (original, value, original)
    assert (shown(startup=startup), shown("bob")) == (value, original)
    reset = channel.run(f"RESET ALL; SHOW {name}", startup=startup)
    assert (wire.rows(reset), shown("bob")) == ([(value,)], original)


def test_a_rolled_back_setting_is_reported_as_gone(channel):
    channel.run("BEGIN; SET timezone = 'Asia/Tokyo'")
    assert channel.report("settings") == b"timezone\0Asia/Tokyo\0"
    channel.query("ROLLBACK")
    assert channel.report("settings") == b""


def test_forbidden_and_bad_startup_settings_fail_the_attach_and_leave_nothing(channel):
    assert reason(channel.run(ORDERS, startup=b"role\0postgres\0")) == "setting_not_allowed"
    for _ in range(2):
        (error,) = wire.errors(channel.run(ORDERS, startup=b"datestyle\0German\0timezone\0Mars\0"))
        assert error["C"] == "22023"
    assert wire.rows(channel.run("SHOW datestyle", "bob")) == [("ISO, MDY",)]


def test_one_clients_short_timeout_does_not_fail_the_next_attach(channel):
    channel.run("SET statement_timeout = 1")
    assert wire.rows(channel.query("SHOW statement_timeout")) == [("30s",)]


def test_a_shared_statement_does_not_keep_another_clients_reading_of_a_literal(channel):
    channel.run("BEGIN; SET LOCAL datestyle = 'ISO, DMY'")
    channel.send(wire.parse("SELECT '01/02/2020'::date", "shared"), wire.query("COMMIT"))
    channel.until_ready()
    channel.attach(channel.seal(token("bob")))
    channel.send(wire.bind(statement="shared"), wire.execute(), wire.SYNC)
    assert wire.rows(channel.until_ready()) == [("2020-01-02",)]


def test_what_the_owners_code_leaves_does_not_reach_the_next_user(store, channel):
    store.sql("""
        CREATE SEQUENCE tickets;
        CREATE FUNCTION careless() RETURNS void LANGUAGE plpgsql SECURITY DEFINER AS $$
        BEGIN
            PERFORM nextval('tickets'), pg_advisory_lock(7), set_config('enable_sort', 'off', false);
            CREATE TEMP TABLE scratch AS SELECT 1;
            EXECUTE 'DECLARE kept CURSOR WITH HOLD FOR SELECT 1';
            LISTEN news;
        END $$;
        SELECT deputy.allow_function('careless()')""")
    assert wire.errors(channel.run("SELECT careless()")) == []
    assert store.value("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'") == 0
    left = "SELECT current_setting('enable_sort'), to_regclass('scratch')"
    assert wire.rows(channel.run(left, "bob")) == [("on", None)]
    assert [
        wire.errors(channel.run(sql, "bob"))[0]["C"] for sql in ["SELECT lastval()", "FETCH kept"]
    ] == [
        "55000",
        "34000",
    ]
    store.sql("NOTIFY news")
    assert "A" not in wire.tags(channel.run("SELECT pg_sleep(0.1)", "bob"))


def test_the_message_stays_out_of_the_log(start_cluster):
    loud = {"log_statement": "all", "log_parameter_max_length_on_error": "-1"}
    db = trust(start_cluster(settings=loud).database())
    with Channel(db) as channel:
        message = channel.seal(text := token())
        channel.run("SELECT 1", message=message)
        channel.run("SELECT 1", message=message)
    log = db.cluster.log()
    assert "channel_replay" in log
    for secret in text[-40:], text[-40:].encode().hex(), channel.secret:
        assert secret not in log
