import contextlib
import struct

import pytest

from e2e.extension.key_server import KeyServer
from e2e.proxy.helpers import ALICE, BOB, address, ask, pg_deputy, refusal, refused_login, run
from harness import http, wire

KB, MB = 1 << 10, 1 << 20


def sql_of(length):
    return "SELECT 1 --".ljust(length, "x")


def test_a_startup_packet_of_10000_bytes(proxy):
    def first_reply(length):
        parameters = {"user": "support-bot", "database": proxy.db.name}
        room = length - len(wire.startup_message(**parameters, application_name=""))
        with wire.Client(proxy.port, login=False) as client:
            client.send(wire.startup_message(**parameters, application_name="x" * room))
            return client.read()

    assert first_reply(10_000).tag == b"R"
    assert refusal([first_reply(10_001)]) == ("FATAL", "08P01", "protocol_violation")


def test_a_password_of_68_kib(proxy):
    def reason(length):
        return refused_login(proxy, token="x" * (length - len("bot-secret:\0")))[1].split(":")[0]

    assert (reason(68 * KB), reason(68 * KB + 1)) == ("exchange_refused", "message_too_large")


def test_a_message_of_16_mb(proxy):
    client = proxy.wire()
    assert ask(client, sql_of(16 * MB - 1)) == [("1",)]
    client.send(b"Q" + struct.pack("!i", 16 * MB + 5))
    assert refusal(client.until_ready()) == ("FATAL", "54000", "message_too_large")


def test_1000_prepared_statements(proxy):
    client = proxy.wire()
    statements = [wire.parse(f"SELECT {n}", f"s{n}") for n in range(1001)]
    assert wire.errors(run(client, *statements[:-1])) == []
    assert refusal(run(client, statements[-1])) == ("ERROR", "54000", "too_many_statements")
    assert wire.rows(run(client, wire.bind(statement="s0"), wire.execute())) == [("0",)]


def test_16_mb_of_prepared_statements(proxy):
    # A NUL and the number of parameters count too.
    client, half = proxy.wire(), sql_of(8 * MB - 3)
    assert wire.errors(run(client, wire.parse(half, "a"), wire.parse(half, "b"))) == []
    assert refusal(run(client, wire.parse("", "c"))) == ("ERROR", "54000", "too_many_statements")


def test_unfinished_messages_of_one_user_leave_memory_for_the_next(proxy):
    unfinished, clients = wire.query(sql_of(16 * MB - 1))[:-1], []
    for _ in range(50):
        clients.append(proxy.wire())
        with contextlib.suppress(ConnectionError):
            clients[-1].send(unfinished)
    assert "too_much_memory" in proxy.log()
    assert ask(proxy.wire("bob"), sql_of(16 * MB - 1)) == [("1",)]


def test_1000_clients_of_one_user(proxy, issuer, many_files):
    token = issuer.user_token("alice")
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(proxy.wire(token=token)) for _ in range(1000)]
        assert refused_login(proxy)[1].startswith("too_many_clients")
        assert (ask(clients[-1]), ask(proxy.wire("bob"))) == (ALICE, BOB)


def test_20_renewals_and_20_failed_logins_a_minute(proxy, issuer):
    client, renewal = proxy.wire(), f"SET deputy.token = '{issuer.user_token('alice')}'"
    for _ in range(20):
        ask(client, renewal)
    assert refusal(client.query(renewal))[2] == "too_many_renewals"

    def guess():
        with pytest.raises(wire.LoginError) as refused:
            wire.Client(proxy.port, "support-bot", proxy.db.name, "guess:token")
        return refused.value.fields["M"].partition(":")[0]

    assert [guess() for _ in range(21)] == ["agent_login_failed"] * 20 + ["too_many_failed_logins"]


def test_a_callback_of_256_kib(start_proxy):
    proxy = start_proxy({"issuer": {"ciba_mode": "ping"}, "callback": {"listen": "127.0.0.1:0"}})

    def status(length):
        body, url = {"a": "x" * (length - 9)}, f"http://{address(proxy, 'callback')}/ciba"
        return http.request("POST", url, json=body, headers={"Authorization": "Bearer a"}).status

    assert (status(256 * KB), status(256 * KB + 1)) == (401, 413)


def test_an_issuers_answer_of_1_mib(start_proxy):
    def report(length):
        with KeyServer() as server:
            server.body = server.body.ljust(length)
            proxy = start_proxy({"issuer": {"url": server.url}})
            return pg_deputy("check", "--config", proxy.config_path).stdout

    assert ("issuer_keys" in report(MB), "more than 1 MiB" in report(MB + 1)) == (False, True)


def test_a_config_of_4_mib(proxy):
    text, path = proxy.config_path.read_text() + "#", proxy.dir / "large.toml"

    def check(length):
        path.write_text(text.ljust(length, "x"))
        return pg_deputy("check", "--config", path)

    assert check(4 * MB).returncode == 0
    assert "larger than 4 MiB" in check(4 * MB + 1).stdout


def test_a_config_that_nests_without_end(proxy):
    path = proxy.dir / "deep.toml"
    path.write_text("a = " + "[" * 100_000)
    done = pg_deputy("serve", "--config", path)
    assert (done.returncode, "line 1" in done.stderr) == (1, True)


def test_inputs_at_ten_times_their_usual_size(start_proxy, issuer):
    scopes = ["orders:read", *(f"scope:{n}" for n in range(100))]
    others = {f"agent-{n}": {} for n in range(50)}
    proxy = start_proxy({"agents": others | {"support-bot": {"scopes": scopes}}})
    claims = {"groups": [f"group-{n}" for n in range(1000)]}
    issuer.behave(claims=claims)
    client = proxy.wire(token=issuer.user_token("alice", **claims))
    assert ask(client, "SELECT jsonb_array_length(deputy.claims() -> 'groups')") == [("1000",)]
    values = ", ".join(f"${n}" for n in range(1, 65_536))
    query = wire.parse(f"SELECT id FROM orders WHERE id IN ({values}) ORDER BY id")
    assert wire.rows(run(client, query, wire.bind(range(65_535)), wire.execute())) == ALICE
    assert ask(client, "TABLE orders;" * 10_000)[-2:] == ask(client, "TABLE orders")
    branches = " UNION ".join(["SELECT id FROM orders"] * 500)
    assert ask(client, f"{branches} ORDER BY 1") == ALICE
