import socket
import struct

import pytest

from e2e.proxy.helpers import ALICE, BOB, ask, refusal, refused_login
from harness import wire

PROTOCOL_3_2 = wire.PROTOCOL + 2


def test_psql_sees_only_its_users_rows(proxy):
    for user, ids in [("alice", "1\n2\n"), ("bob", "3\n"), ("carol", "")]:
        done = proxy.psql(user, "-Atc", "SELECT id FROM orders ORDER BY id")
        assert (done.stdout, done.stderr) == (ids, "")


def test_a_stolen_user_token_is_of_no_use_without_the_agents_secret(proxy, issuer):
    token = issuer.user_token("alice")
    attempts = [
        ("support-bot", token),
        ("support-bot", f":{token}"),
        ("support-bot", f"bot-secre:{token}"),
        ("nobody", f"bot-secret:{token}"),
    ]
    errors = []
    for name, password in attempts:
        with pytest.raises(wire.LoginError) as refused:
            wire.Client(proxy.port, name, proxy.db.name, password)
        errors.append(refused.value.fields)
    assert errors[0]["C"] == "28P01" and errors[0]["M"].startswith("agent_login_failed")
    assert errors == [errors[0]] * len(attempts)
    assert issuer.counts()["exchanges"] == 0


def test_the_text_tells_a_missing_token_from_an_expired_and_an_invalid_one(proxy, issuer):
    for token, reason in [
        (" ", "user_token_missing"),
        (issuer.user_token(lifetime=-5), "token_expired"),
        (issuer.user_token()[:-4] + "AAAA", "exchange_refused"),
    ]:
        sqlstate, message = refused_login(proxy, token=token)
        assert (sqlstate, message.partition(":")[0]) == ("28000", reason)


def test_the_database_has_the_last_word_on_a_login(proxy, shop):
    shop.sql("SELECT deputy.revoke(subject => 'alice')")
    assert refused_login(proxy)[1].startswith("token_revoked")
    assert refused_login(proxy, "bob", role="postgres")[1].startswith("setting_not_allowed")
    assert ask(proxy.wire("bob")) == BOB


def test_opaque_and_very_long_tokens_work_also_with_a_newline_after_them(proxy, issuer):
    for token in [issuer.user_token(opaque=True), issuer.user_token(padding="x" * 40_000)]:
        assert ask(proxy.wire(token=token + "\r\n")) == ALICE
    assert refused_login(proxy, token="x" * 80_000)[1].startswith("message_too_large")


def test_another_database_and_replication_are_refused(proxy):
    with pytest.raises(wire.LoginError, match=f"unknown_database.*{proxy.db.name}"):
        wire.Client(proxy.port, "support-bot", "postgres", proxy.password())
    assert refused_login(proxy, replication="database")[0] == "0A000"


def test_a_scope_option_narrows_and_never_widens(start_proxy, issuer, shop):
    shop.sql("SELECT deputy.share('products', read => 'catalog:read')")
    proxy = start_proxy({"agents": {"support-bot": {"scopes": ["orders:read", "catalog:read"]}}})
    token = issuer.user_token()
    wide = proxy.wire(token=token)
    narrow = proxy.wire(token=token, options="-c deputy.scope=orders:read")
    assert len(ask(wide, "TABLE products")) == 4
    assert ask(narrow) == ALICE
    for sql in ["TABLE products", "UPDATE orders SET status = 'refunded'"]:
        assert refusal(narrow.query(sql))[2] == "insufficient_scope"
    assert issuer.counts()["backchannel"] == 0
    for scopes in ["orders:read,admin", "refunds:execute", ""]:
        message = refused_login(proxy, options=f"-c deputy.scope={scopes}")[1]
        assert message.startswith("scope_not_granted")


def test_protocol_3_2_has_a_long_cancel_key(proxy):
    assert len(proxy.wire().key) == 8
    assert len(proxy.wire(protocol=PROTOCOL_3_2).key) == 36


def test_a_newer_protocol_is_negotiated_down(proxy):
    client = wire.Client(proxy.port, login=False)
    client.send(wire.startup_message(wire.PROTOCOL + 9999, user="support-bot", **{"_pq_.x": "1"}))
    assert client.read() == wire.Message(b"v", struct.pack("!ii", PROTOCOL_3_2, 1) + b"_pq_.x\0")
    assert client.read().tag == b"R"


@pytest.mark.parametrize(
    "packet",
    [
        b"GET / HTTP/1.1\r\n\r\n",
        struct.pack("!i", 2**31 - 1),
        struct.pack("!ii", 8, wire.PROTOCOL),
        wire.startup_message(2 << 16, user="support-bot"),
        wire.startup_message(user="support-bot", options="-x"),
    ],
)
def test_a_bad_first_packet_gets_an_error_at_once(proxy, packet):
    client = wire.Client(proxy.port, login=False)
    client.send(packet)
    assert refusal(client.until_ready())[2] in ("protocol_violation", "unsupported")


def test_a_silent_client_is_dropped(start_proxy):
    proxy = start_proxy({"limits": {"login_timeout": "200ms"}})
    with socket.create_connection(("127.0.0.1", proxy.port), timeout=30) as silent:
        assert silent.recv(1) == b""
    client = wire.Client(proxy.port, login=False)
    client.send(wire.startup_message(user="support-bot"))
    assert refusal(client.until_ready())[2] == "login_timeout"


def test_guessing_locks_out_that_agent_from_that_address_only(start_proxy):
    proxy = start_proxy({"limits": {"failed_logins": 3}, "agents": {"other": {}}})
    for _ in range(3):
        with pytest.raises(wire.LoginError, match="agent_login_failed"):
            wire.Client(proxy.port, "support-bot", proxy.db.name, "guess:token")
    assert refused_login(proxy)[1].startswith("too_many_failed_logins")
    assert ask(proxy.wire(agent="other")) == ALICE


def test_no_secret_and_no_token_reaches_a_log(start_proxy, issuer, shop, cluster):
    shop.sql(f"ALTER DATABASE {shop.name} SET log_statement = 'all'")
    proxy = start_proxy({"log": {"level": "trace"}})
    first, second = (issuer.user_token(opaque=True) for _ in range(2))
    client = proxy.wire(token=first)
    assert wire.tags(client.query(f"SET deputy.token = '{second}'")) == "CZ"
    for misplaced in [
        f"SELECT 1; SET deputy.token = '{second}'",
        f"SET deputy.token = '{second}'; SELECT 1",
        f"SELECT set_config('deputy.token', '{second}', false)",
    ]:
        assert refusal(client.query(misplaced))[2] == "token_misplaced"
    client.send(wire.parse("SET deputy.token = $1"), wire.bind([second]), wire.execute(), wire.SYNC)
    assert refusal(client.until_ready())[2] == "token_misplaced"
    refused_login(proxy, options=f"-c deputy.token={second}")
    refused_login(proxy, token=first + "x")
    refused_login(proxy, agent=f"bot-secret:{first}")
    assert ask(client, "SELECT 'the last statement'")
    logs = proxy.log() + cluster.log()
    assert "the last statement" in logs
    for secret in [first, second, "bot-secret", issuer.client_secret, "eyJ"]:
        assert secret not in logs
