"""What the proxy's tests have in common."""

import signal
import subprocess

import pytest

from harness import binary, http, wait_until, wire

ORDERS = "SELECT id FROM orders ORDER BY id"
ALICE, BOB = [("1",), ("2",)], [("3",)]

# Runs until it is cancelled, with no function that an agent may not call.
ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n"


def agent(**keys):
    return {"agents": {"support-bot": keys}}


def ask(client, sql=ORDERS):
    """The rows of a query that must succeed."""
    replies = client.query(sql)
    assert wire.errors(replies) == []
    return wire.rows(replies)


def refusal(replies):
    """The severity, SQLSTATE and reason of the only error."""
    (error,) = wire.errors(replies)
    return error["S"], error["C"], error["M"].partition(":")[0]


def refused_login(proxy, *args, **options):
    """The SQLSTATE and message of a login that must fail."""
    with pytest.raises(wire.LoginError) as refused:
        proxy.wire(*args, **options)
    assert refused.value.fields["S"] == "FATAL"
    return refused.value.fields["C"], refused.value.fields["M"]


def run(client, *messages):
    client.send(*messages, wire.SYNC)
    return client.until_ready()


def reload(proxy, overrides):
    """Returns what the proxy logged about it."""
    since = len(proxy.log().encode())
    proxy.configure(overrides)
    proxy.process.send_signal(signal.SIGHUP)
    return wait_until(lambda: "reload" in (logged := proxy.log(since)) and logged, what="a reload")


def address(proxy, name):
    """Where the proxy said that `name` listens."""
    line = wait_until(lambda: proxy.log().partition("pg-deputy ready ")[2], what="the ready line")
    return dict(pair.split("=") for pair in line.splitlines()[0].split())[name]


def get(proxy, path):
    return http.request("GET", f"http://{address(proxy, 'metrics')}{path}")


def metric(proxy, name):
    lines = [line.rpartition(" ") for line in get(proxy, "/metrics").text.splitlines()]
    return next((int(value) for key, _, value in lines if key == f"pg_deputy_{name}"), 0)


METRICS = {"metrics": {"listen": "127.0.0.1:0"}}


def backends(db, state="%"):
    """The process ids of the proxy's backends."""
    query = """SELECT pid FROM pg_stat_activity
        WHERE datname = current_database() AND usename = 'agent' AND state LIKE %s"""
    return {pid for (pid,) in db.sql(query, [state])}


def wait_until_running(db):
    running = "SELECT count(*) FROM pg_stat_activity WHERE state = 'active' AND query = %s"
    wait_until(lambda: db.value(running, [ENDLESS]), what="the statement to run")


def pg_deputy(*args, **options):
    argv = [binary("pg-deputy"), *map(str, args)]
    return subprocess.run(argv, capture_output=True, text=True, timeout=60, **options)
