"""A client that vanishes leaves no transaction, no identity and no setting behind.

`switch_backend` gives the backend that it had to another user, who checks what he finds there.
"""

import itertools
import socket
import struct

import pytest

from e2e.differential.shapes import ADD, ALL, run
from harness import wait_until, wire
from harness.wire import FLUSH, SYNC, bind, describe, execute, parse, query

DIRTY = "SET timezone = 'Asia/Tokyo'; SET datestyle = German; INSERT INTO notes (id) VALUES (6)"
BEGUN = query(f"BEGIN; {DIRTY}")
SLEEP = query("SELECT pg_sleep(100)")
IS_SLEEPING = "SELECT EXISTS (SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep')"
ENDLESS = "SELECT repeat('x', 1000) FROM generate_series(1, 1000) a, generate_series(1, 100000) b"

# What the client sends, and the tags of the replies that it waits for, one after the other.
STATES = {
    "idle": ([query("SET datestyle = German; SET default_transaction_read_only = on")], "Z"),
    "parsed": ([parse(ADD, "a"), describe("S", "a"), FLUSH], "n"),
    "bound": ([parse(ADD), bind([6]), FLUSH], "2"),
    "executed with no sync": ([*run(ADD, 6), FLUSH], "C"),
    "executed with no flush": (run(ADD, 6), ""),
    "portal suspended": ([*run(ADD, 6), parse(ALL), bind(), execute(limit=1), FLUSH], "s"),
    "skipping to sync": ([*run(ADD, 6), *run(ADD, 6), FLUSH], "E"),
    "in a transaction": ([BEGUN], "Z"),
    "in a savepoint": ([BEGUN, query(f"SAVEPOINT s; DECLARE p CURSOR FOR {ALL}")], "ZZ"),
    "in an aborted transaction": ([BEGUN, query("SELECT 1 / 0")], "ZZ"),
    "in a running statement": ([BEGUN, SLEEP], "Z"),
    "with a commit in the queue": ([BEGUN, SLEEP, query("COMMIT")], "Z"),
    "in the middle of rows": ([BEGUN, query(ENDLESS)], "ZD"),
    "in the middle of a copy": ([BEGUN, query(f"COPY ({ENDLESS}) TO STDOUT")], "Zd"),
    "in the middle of its commit": ([BEGUN, query("COMMIT")[:-1]], "Z"),
    "in the middle of its sync": ([*run(ADD, 6), FLUSH, SYNC[:-1]], "C"),
}


@pytest.mark.parametrize("state", STATES)
def test_a_client_is_dropped(twins, state):
    messages, awaited = STATES[state]
    for how in ["close", "reset", "terminate"]:
        # After Terminate the client wants what it sent carried out, and a torn message has no end.
        if how == "terminate" and (SLEEP in messages or "of its" in state):
            continue
        twins.reset()
        client = twins.proxy.wire("alice")
        client.send(*messages)
        for tag in awaited:
            client.until(tag.encode())
        if SLEEP in messages:
            wait_until(lambda: twins.proxy.db.value(IS_SLEEPING))
        drop(client, how)
        check_that_nothing_is_left(twins)


def test_a_client_is_dropped_in_each_message_of_a_transaction(twins):
    twins.reset()
    messages = [*run("BEGIN"), *run(ADD, 6), SYNC, query("SET datestyle = SQL; COMMIT")]
    token = twins.proxy.issuer.user_token("alice")
    for index, length in itertools.product(range(len(messages)), [0, 2, -1]):
        client = twins.proxy.wire(token=token)
        client.send(*messages[:index], messages[index][:length])
        drop(client, "close")
        check_that_nothing_is_left(twins)


def test_a_client_is_dropped_at_each_step_of_its_login(twins):
    twins.reset()
    startup = wire.startup_message(user="support-bot", database=twins.proxy.db.name)
    sent = startup + wire.message(b"p", twins.proxy.password("alice").encode() + b"\0")
    for length in [0, 3, 8, len(startup), len(startup) + 3, len(sent) - 1, len(sent)]:
        client = wire.Client(twins.proxy.port, login=False)
        client.send(sent[:length])
        drop(client, "close")
        check_that_nothing_is_left(twins)


def drop(client, how):
    if how == "reset":
        client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    if how == "terminate":
        client.send(wire.TERMINATE)
    client.close()


def check_that_nothing_is_left(twins):
    twins.switch_backend()
    # The one is the other user's. The wait is shorter than the deadlines that would also end it.
    wait_until(lambda: twins.open_transactions() == 1, timeout=20, what="the transaction to end")
    assert [id for id, _ in twins.alices_rows()] == [1, 2, 3, 4, 5]
