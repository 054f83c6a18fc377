import json
import signal

import pytest

from e2e.proxy.helpers import (
    ALICE,
    BOB,
    ENDLESS,
    METRICS,
    ORDERS,
    address,
    agent,
    ask,
    backends,
    get,
    metric,
    pg_deputy,
    refusal,
    refused_login,
    reload,
    wait_until_running,
)
from harness import ROOT, free_port, load_shop, wait_until, wire


def test_a_reload_adds_an_agent_and_disturbs_no_session(proxy, shop, issuer):
    client = proxy.wire()
    ask(client, "BEGIN")
    before = backends(shop)
    assert "configuration reloaded" in reload(proxy, {"agents": {"new": {}}})
    assert ask(client, f"COMMIT; {ORDERS}") == ask(client) == ALICE
    assert backends(shop) == before and issuer.counts()["exchanges"] == 1
    assert ask(proxy.wire("bob", agent="new")) == BOB


def test_a_scope_that_a_reload_takes_away_is_gone_at_the_next_transaction(proxy):
    client = proxy.wire()
    reload(proxy, agent(scopes=["other:read"]))
    assert refusal(client.query(ORDERS))[2] == "insufficient_scope"


def test_a_removed_agent_or_a_changed_secret_ends_its_sessions(start_proxy, shop):
    proxy = start_proxy({"agents": {"old": {}}})
    clients, old_password = [proxy.wire(), proxy.wire(agent="old")], proxy.password()
    reload(proxy, {"agents": {"old": None, "support-bot": {"secret": "rotated"}}})
    wait_until(lambda: len(backends(shop)) == 1, what="the removed agent's backend to close")
    for client in clients:
        assert refusal(client.query(ORDERS)) == ("FATAL", "28000", "agent_changed")
    with pytest.raises(wire.LoginError, match="agent_login_failed"):
        wire.Client(proxy.port, "support-bot", shop.name, old_password)
    assert ask(proxy.wire()) == ALICE


@pytest.mark.parametrize("fault", [{"threads": 2}, {"limits": {"max_client": 1}}])
def test_a_reload_with_an_error_changes_nothing(proxy, fault):
    logged = reload(proxy, fault | {"agents": {"new": {}}})
    assert "reload failed" in logged and "line" in logged
    assert refused_login(proxy, agent="new")[0] == "28P01"
    assert ask(proxy.wire()) == ALICE


def test_a_drain_lets_transactions_finish(start_proxy):
    proxy = start_proxy(METRICS)
    idle, busy = proxy.wire(), proxy.wire("bob")
    ask(busy, "BEGIN")
    proxy.process.send_signal(signal.SIGTERM)
    assert refusal(idle.until_ready()) == ("FATAL", "57P01", "shutting_down")
    assert get(proxy, "/health").status == 503
    assert refused_login(proxy)[0] == "57P01"
    assert ask(busy, f"{ORDERS}; COMMIT") == BOB
    assert proxy.process.wait(20) == 0


def test_a_drain_has_a_limit_and_leaves_nothing_running(start_proxy, shop):
    proxy = start_proxy({"limits": {"drain_timeout": "200ms"}})
    client = proxy.wire()
    client.send(wire.query(ENDLESS))
    wait_until_running(shop)
    assert proxy.stop(patience=20) == 0
    assert refusal(client.until_ready())[2] == "shutting_down"
    wait_until(lambda: not backends(shop), timeout=10, what="the statement to end")


def test_metrics_count_and_the_manual_lists_them_all(start_proxy):
    proxy = start_proxy(METRICS)
    client = proxy.wire()
    ask(client, "BEGIN")
    refused_login(proxy, agent="nobody")
    expected = {
        "clients": 1,
        "backends_busy": 1,
        "transactions_total": 2,
        'logins_total{outcome="ok"}': 1,
        'logins_total{outcome="agent_login_failed"}': 1,
        'exchanges_total{outcome="ok"}': 1,
    }
    assert {name: metric(proxy, name) for name in expected} == expected
    manual = (ROOT / "docs/proxy.md").read_text()
    for line in get(proxy, "/metrics").text.splitlines():
        assert not line.startswith("# TYPE") or f"`{line.split()[2]}" in manual


def test_it_starts_without_a_database_and_says_that_it_is_not_ready(start_proxy, shop):
    nowhere = f"postgresql://agent@127.0.0.1:{free_port()}/{shop.name}"
    proxy = start_proxy({"database": {"url": nowhere}} | METRICS)
    assert (get(proxy, "/health").status, get(proxy, "/ready").status) == (200, 503)
    assert refused_login(proxy)[0] == "08006"
    reload(proxy, {"database": {"url": shop.url()}})
    assert get(proxy, "/ready").status == 200


def test_port_0_is_reported(start_proxy):
    proxy = start_proxy({"listen": "127.0.0.1:0"})
    proxy.port = int(address(proxy, "listen").rpartition(":")[2])
    assert ask(proxy.wire()) == ALICE


def test_a_port_in_use_is_named(proxy):
    done = pg_deputy("serve", "--config", proxy.config_path)
    assert (
        done.returncode == 1 and f"listen: cannot listen on 127.0.0.1:{proxy.port}" in done.stderr
    )


@pytest.mark.parametrize("style", ["text", "json"])
def test_a_subject_cannot_fake_a_line_of_the_log(start_proxy, style):
    proxy, subject = start_proxy({"log": {"format": style, "level": "debug"}}), 'x"\nERROR \x1b[2J'
    ask(proxy.wire(subject))
    *_, line = proxy.log().splitlines()
    assert "logged in" in line and "\x1b" not in line
    assert style == "text" or json.loads(line)["subject"] == subject


def test_readers_use_the_standby_and_writers_follow_its_promotion(
    start_cluster, start_proxy, issuer
):
    primary = start_cluster()
    db = primary.database()
    db.trust(issuer)
    load_shop(db).sql(
        "SELECT deputy.protect('orders', read => 'orders:read', update => 'orders:read')"
    )
    with primary.standby() as standby:
        hosts = f"127.0.0.1:{standby.port},127.0.0.1:{primary.port}"
        url = f"postgresql://agent@{hosts}/{db.name}?target_session_attrs=primary"
        agents = {
            "reader": {"target_session_attrs": "standby"},
            "either": {"target_session_attrs": "prefer-standby"},
        }
        first, second = (
            start_proxy({"database": {"url": url}, "agents": agents}, db) for _ in "12"
        )
        writer = first.wire()
        reader, either = second.wire(agent="reader"), second.wire(agent="either")
        roles = [client.parameters["in_hot_standby"] for client in (writer, reader, either)]
        assert roles == ["off", "on", "on"]
        ask(writer, "UPDATE orders SET total = 1")
        primary.wait_for_replay(standby)
        assert ask(reader, "SELECT sum(total) FROM orders") == [("2.00",)]

        primary.stop("immediate")
        assert refusal(writer.query(ORDERS)) == ("ERROR", "08006", "database_unavailable")
        standby.promote()
        ask(writer, "UPDATE orders SET total = 2")
        assert ask(either, "SELECT sum(total) FROM orders") == [("4.00",)]
        assert either.parameters["in_hot_standby"] == "off"
        errors = wait_until(lambda: wire.errors(reader.query(ORDERS)), what="no standby")
        assert errors[0]["M"].startswith("database_unavailable")
