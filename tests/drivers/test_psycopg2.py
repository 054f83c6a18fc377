import io
import time
from contextlib import closing

import psycopg2.extras
import pytest

from drivers.python.with_psycopg2 import connect, renew
from drivers.support import ORDERS, Rounds, orders_sql
from harness import jose, wait_until


@pytest.fixture
def connections(site):
    with (
        closing(connect(site.url, site.tokens("alice"))) as alice,
        closing(connect(site.url, site.tokens("bob"))) as bob,
    ):
        yield {"alice": alice, "bob": bob}


def rows(connection, query, params=None):
    with connection, connection.cursor() as cursor:
        cursor.execute(query, params)
        return cursor.fetchall()


def test_session_characteristics_follow_their_client_until_it_resets(connections):
    alice, rounds = connections["alice"], Rounds()
    alice.autocommit = True
    alice.set_session(isolation_level="SERIALIZABLE", readonly=True)
    alice.set_client_encoding("LATIN1")
    show = """SELECT current_setting('transaction_isolation'),
        current_setting('transaction_read_only'), current_setting('client_encoding'), 'é'"""
    expected = {
        "alice": [("serializable", "on", "LATIN1", "é")],
        "bob": [("read committed", "off", "UTF8", "é")],
    }
    for user in rounds:
        rounds.check(user, rows(connections[user], orders_sql("%s"), [0]))
        assert rows(connections[user], show) == expected[user]
    alice.reset()
    assert rows(alice, show) == expected["bob"]


def test_batches_named_cursors_and_copy(site, connections):
    bob, copied = connections["bob"], io.StringIO()
    with bob, bob.cursor() as cursor:
        psycopg2.extras.execute_batch(cursor, "INSERT INTO notes (body) VALUES (%s)", ["a", "b"])
        cursor.copy_expert("COPY (SELECT id FROM orders) TO STDOUT", copied)
    assert (site.notes(), copied.getvalue()) == ([("bob", "a"), ("bob", "b")], "3\n")
    with connections["alice"].cursor("recent") as cursor:
        cursor.itersize = 1
        cursor.execute(orders_sql("%s"), [0])
        assert [row[:2] for row in cursor] == ORDERS["alice"]


@pytest.mark.parametrize("autocommit", [False, True])
def test_a_renewed_connection_outlives_its_first_token(site, autocommit):
    first = site.short_token()
    with closing(connect(site.url, lambda: first)) as alice:
        alice.autocommit = autocommit
        renew(alice, site.tokens("alice"))
        alice.commit()
        wait_until(lambda: time.time() > jose.claims(first)["exp"])
        assert rows(alice, "SELECT deputy.owner_sub()") == [("alice",)]
