import contextlib
import struct
import threading
import time
from pathlib import Path

import pytest

from e2e.proxy.helpers import (
    ALICE,
    BOB,
    ENDLESS,
    METRICS,
    ORDERS,
    ask,
    backends,
    metric,
    refusal,
    refused_login,
    reload,
    run,
    wait_until_running,
)
from harness import wait_until, wire


def pool(size, **limits):
    return {"database": {"pool_size": size}, "limits": limits} | METRICS


def waiting(proxy, clients):
    wait_until(lambda: metric(proxy, "clients_waiting") == clients, what=f"{clients} to wait")


def megabytes(proxy, field):
    status = Path(f"/proc/{proxy.pid}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) / 1024


def test_one_user_cannot_hold_every_backend(start_proxy, shop):
    proxy = start_proxy(pool(3))
    alices, bob = [proxy.wire() for _ in range(5)], proxy.wire("bob")
    for client in alices:
        client.send(wire.query("BEGIN"))
    waiting(proxy, 3)
    assert ask(bob) == BOB
    assert len(backends(shop)) == 3


def test_a_wait_has_a_limit_and_the_connection_survives_it(start_proxy):
    proxy = start_proxy(pool(1, wait_timeout="300ms"))
    holder, client = proxy.wire("bob"), proxy.wire()
    ask(holder, "BEGIN")
    assert refusal(client.query(ORDERS)) == ("ERROR", "53300", "pool_timeout")
    assert wire.tags(run(client, wire.parse(ORDERS), wire.bind(), wire.execute())) == "EZ"
    ask(holder, "COMMIT")
    assert ask(client) == ALICE


def test_what_follows_a_begin_that_got_no_backend_does_not_commit_by_itself(start_proxy):
    proxy = start_proxy(pool(1, wait_timeout="300ms"))
    holder, client = proxy.wire("bob"), proxy.wire()
    ask(holder, "BEGIN")
    assert client.query("BEGIN")[-1].status == "E"
    ask(holder, "COMMIT")
    assert refusal(client.query(ORDERS))[1] == "25P02"
    assert [m.status for m in client.query("COMMIT")] == ["ROLLBACK", "I"]


def test_a_full_queue_refuses_the_user_who_filled_it(start_proxy):
    proxy = start_proxy(pool(1, max_waiting=1))
    holder, first, second, bob = proxy.wire(), proxy.wire(), proxy.wire(), proxy.wire("bob")
    ask(holder, "BEGIN")
    first.send(wire.query(ORDERS))
    waiting(proxy, 1)
    assert refusal(second.query(ORDERS))[2] == "pool_queue_full"
    bob.send(wire.query(ORDERS))
    waiting(proxy, 2)
    first.close()
    waiting(proxy, 1)
    ask(holder, "COMMIT")
    assert wire.rows(bob.until_ready()) == BOB


def test_dead_backends_are_replaced_unseen(proxy, shop):
    client = proxy.wire()
    for _ in range(3):
        (pid,) = backends(shop)
        assert shop.value("SELECT pg_terminate_backend(%s, 30000)", [pid])
        assert ask(client) == ALICE


def test_a_backend_that_dies_in_a_transaction_ends_that_session(proxy, shop):
    client = proxy.wire()
    ask(client, "BEGIN")
    shop.sql("SELECT pg_terminate_backend(%s)", list(backends(shop)))
    assert refusal(client.until_ready())[:2] == ("FATAL", "57P01")
    assert ask(proxy.wire()) == ALICE


@pytest.mark.parametrize("limit", ["idle_timeout", "max_lifetime"])
def test_old_backends_are_closed(start_proxy, shop, limit):
    client = start_proxy({"database": {limit: "200ms"}}).wire()
    wait_until(lambda: not backends(shop), what="the backend to go")
    assert ask(client) == ALICE


def test_a_busy_pool_keeps_its_backends(start_proxy):
    proxy = start_proxy(pool(4))
    clients = [proxy.wire(f"user{n}") for n in range(12)]
    several_sweeps = time.monotonic() + 4
    while time.monotonic() < several_sweeps:
        for client in clients:
            client.send(wire.query("SELECT 1") * 50)
        for client in clients * 50:
            assert wire.tags(client.until_ready()) == "TDCZ"
    assert metric(proxy, "backends_opened_total") <= 4


def test_a_reload_can_shrink_the_pool(start_proxy, shop):
    proxy = start_proxy(pool(4))
    clients = [proxy.wire(f"user{n}") for n in range(4)]
    for client in clients:
        ask(client, "BEGIN")
    ask(clients[0], "COMMIT")
    reload(proxy, pool(1))
    for client in clients[1:]:
        ask(client, "COMMIT")
    wait_until(lambda: len(backends(shop)) == 1, what="three backends to close")


def test_a_client_that_vanishes_leaves_nothing_running(start_proxy, shop):
    proxy = start_proxy(pool(1))
    bob, between, running = proxy.wire("bob"), proxy.wire(), proxy.wire()
    before = backends(shop)
    ask(between, "BEGIN")
    between.close()
    assert ask(bob) == BOB and backends(shop, "idle") == before
    running.send(wire.query(ENDLESS))
    wait_until_running(shop)
    running.close()
    assert ask(bob) == BOB
    wait_until(lambda: not backends(shop) & before, timeout=10, what="the statement to end")


def test_a_vanished_clients_unsynced_write_does_not_commit(start_proxy, shop):
    shop.sql("SELECT deputy.protect('orders', read => 'orders:read', update => 'orders:read')")
    proxy = start_proxy(pool(1))
    client = proxy.wire()
    client.send(wire.parse("UPDATE orders SET total = 0"), wire.bind(), wire.execute(), wire.FLUSH)
    assert client.until(b"CE")[-1].status == "UPDATE 2"
    client.close()
    assert ask(proxy.wire(), "SELECT count(*) FROM orders WHERE total = 0") == [("0",)]


@pytest.mark.parametrize("protocol", [wire.PROTOCOL, wire.PROTOCOL + 2])
def test_cancel_reaches_its_own_statement_only(start_proxy, shop, protocol):
    proxy = start_proxy(pool(1))
    busy, idle, queued = proxy.wire(protocol=protocol), proxy.wire(), proxy.wire("bob")
    busy.send(wire.query(ENDLESS))
    wait_until_running(shop)
    queued.send(wire.query(ORDERS))
    waiting(proxy, 1)
    idle.cancel()
    idle.key = busy.key[:-1] + bytes([busy.key[-1] ^ 1])
    idle.cancel()
    queued.cancel()
    assert refusal(queued.until_ready()) == ("ERROR", "57014", "cancelled")
    assert backends(shop, "active")
    busy.cancel()
    assert refusal(busy.until_ready())[:2] == ("ERROR", "57014")
    assert (ask(busy), ask(queued), ask(idle)) == (ALICE, BOB, ALICE)


def test_a_late_cancel_never_hits_the_next_client(start_proxy):
    proxy = start_proxy(pool(1))
    alice, bob = proxy.wire(), proxy.wire("bob")
    for rows in range(0, 6000, 100):
        alice.send(wire.query(f"SELECT count(*) FROM generate_series(1, {rows})"))
        bob.send(wire.query("SELECT count(*) FROM generate_series(1, 50000)"))
        alice.cancel()
        alice.until_ready()
        assert wire.errors(bob.until_ready()) == []


def test_a_large_result_streams_to_a_slow_reader(start_proxy, shop):
    proxy = start_proxy()
    client, before = proxy.wire(), megabytes(proxy, "RssAnon")
    client.send(
        wire.query(
            "SELECT repeat('x', 50000000); COPY (SELECT repeat('y', 1000000) FROM generate_series(1, 50)) TO STDOUT"
        )
    )
    blocked = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'ClientWrite'"
    wait_until(lambda: shop.value(blocked), what="back-pressure")
    other = proxy.wire("bob")
    for _ in range(300):
        assert ask(other) == BOB
    assert megabytes(proxy, "RssAnon") - before < 10
    replies = client.until_ready()
    assert wire.tags(replies) == "TDCH" + "d" * 50 + "cCZ"
    assert replies[1].row == ("x" * 50_000_000,)


def test_a_client_that_stops_reading_loses_its_backend(start_proxy):
    proxy = start_proxy(pool(1, slow_reader_timeout="300ms"))
    stalled, bob = proxy.wire(), proxy.wire("bob")
    stalled.send(wire.query("SELECT repeat('x', 1000000) FROM generate_series(1, 100)"))
    assert stalled.read().tag == b"T"
    assert ask(bob) == BOB
    assert "slow_reader" in proxy.log()


def test_a_pipeline_larger_than_every_buffer_does_not_deadlock(proxy):
    client, step = proxy.wire(), wire.bind(["x" * 1000]) + wire.execute()
    messages = [wire.parse("SELECT $1::text"), step * 20_000, wire.SYNC]
    threading.Thread(target=client.send, args=messages).start()
    assert wire.tags(client.until_ready()) == "1" + "2DC" * 20_000 + "Z"


def test_a_huge_error_is_cut(proxy):
    client = proxy.wire()
    (error,) = wire.errors(client.query("SELECT repeat('é', 2000000)::int"))
    assert error["C"] == "22P02" and len(error["M"]) < 2**20
    assert ask(client) == ALICE


def test_a_claimed_length_costs_nothing_and_one_over_the_limit_is_refused(start_proxy):
    proxy = start_proxy({"limits": {"max_message": "1GB"}})
    clients = [proxy.wire() for _ in range(4)]
    before = megabytes(proxy, "VmSize")
    for client in clients[1:]:
        client.send(b"Q" + struct.pack("!i", 2**30) + b"SELECT")
    clients[0].send(b"Q" + struct.pack("!i", 2**30 + 5))
    assert refusal(clients[0].until_ready()) == ("FATAL", "54000", "message_too_large")
    assert megabytes(proxy, "VmSize") - before < 500


@pytest.mark.parametrize(
    "junk", [b"?", b"Q\0\0\0\0", wire.message(b"B", b"x"), wire.message(b"S", b"x")]
)
def test_a_broken_message_ends_only_that_session(start_proxy, junk):
    proxy = start_proxy(pool(1))
    client = proxy.wire()
    ask(client, "BEGIN")
    client.send(junk)
    assert refusal(client.until_ready()) == ("FATAL", "08P01", "protocol_violation")
    assert ask(proxy.wire("bob")) == BOB


def test_one_user_cannot_take_every_client_or_all_memory(start_proxy):
    proxy = start_proxy(pool(2, clients_per_user=3, memory_per_user="5MB"))
    first, second, third = (proxy.wire() for _ in range(3))
    assert refused_login(proxy)[1].startswith("too_many_clients: this user has 3")
    long = "SELECT 1 --" + "x" * 1_500_000
    for client, name in (first, "a"), (first, "b"):
        assert wire.errors(run(client, wire.parse(long, name))) == []
    with contextlib.suppress(ConnectionError):
        second.send(wire.query(long * 2)[:-1])
    assert refusal(second.until_ready()) == ("FATAL", "53200", "too_much_memory")
    assert ask(proxy.wire("bob"), long * 2) == [("1",)]

    first.close()
    wait_until(lambda: metric(proxy, "clients") <= 2, what="the client to be gone")
    assert (ask(third, long * 2), ask(proxy.wire())) == ([("1",)], ALICE)


def test_clients_are_limited_and_cancel_works_at_the_limit(start_proxy, shop):
    proxy = start_proxy(pool(2, max_clients=1))
    with proxy.wire() as client:
        assert refused_login(proxy)[1].startswith("too_many_clients")
        client.send(wire.query(ENDLESS))
        wait_until_running(shop)
        client.cancel()
        assert refusal(client.until_ready())[1] == "57014"
    wait_until(lambda: metric(proxy, "clients") == 0, what="the place to be free")
    assert ask(proxy.wire()) == ALICE


def test_an_idle_client_costs_at_most_16_kb_whatever_it_did_before(proxy, issuer):
    token, clients = issuer.user_token(), 400
    with contextlib.ExitStack() as stack:

        def connect():
            client = stack.enter_context(proxy.wire(token=token))
            ask(client, f"SELECT '{'x' * 100_000}'")

        connect()
        before = megabytes(proxy, "RssAnon")
        for _ in range(clients):
            connect()
        assert (megabytes(proxy, "RssAnon") - before) * 1024 / clients <= 16


def test_a_client_that_waits_after_a_describe_holds_no_backend(start_proxy):
    proxy = start_proxy(pool(1))
    first, second = proxy.wire(), proxy.wire()
    first.send(wire.parse(ORDERS), wire.describe("S"), wire.FLUSH)
    assert wire.tags(first.until(b"T")) == "1tT"
    assert ask(second, "SELECT 1") == [("1",)]
    assert wire.rows(run(first, wire.bind(), wire.execute())) == ALICE
