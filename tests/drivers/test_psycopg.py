import threading
from decimal import Decimal

import psycopg
import pytest

from drivers.python.with_psycopg import open_pool
from drivers.support import ORDERS, Expiring, Rounds, orders_sql
from harness import wait_until

INSERT = "INSERT INTO notes (body) VALUES (%s)"


@pytest.fixture
def pools(site):
    with (
        open_pool(site.url, site.tokens("alice")) as alice,
        open_pool(site.url, site.tokens("bob")) as bob,
    ):
        yield {"alice": alice, "bob": bob}


@pytest.fixture
def alice(pools):
    with pools["alice"].connection() as connection:
        yield connection


def test_prepared_statements_follow_each_user_from_backend_to_backend(pools):
    rounds = Rounds()
    for user in rounds:
        with pools[user].connection() as connection:
            rounds.check(user, connection.execute(orders_sql("%s"), [0]).fetchall())


def test_statements_are_prepared_again_after_the_deallocate_that_follows_a_rollback(pools):
    rounds = Rounds()
    for user in rounds:
        with pools[user].connection() as connection:
            rounds.check(user, connection.execute(orders_sql("%s"), [0], prepare=True).fetchall())
            if user == "alice":
                connection.rollback()


def test_a_pipeline_commits_midway_and_goes_on_as_the_same_user(site, alice):
    with alice.pipeline():
        alice.execute(INSERT, ["kept"])
        alice.commit()
        alice.execute(INSERT, ["dropped"])
        alice.rollback()
        cursors = [alice.execute(orders_sql("%s"), [0]) for _ in range(20)]
    assert [[row[:2] for row in cursor] for cursor in cursors] == [ORDERS["alice"]] * 20
    assert site.notes() == [("alice", "kept")]


def test_an_error_in_a_pipeline_undoes_its_group_alone(site, alice):
    alice.autocommit = True
    with alice.pipeline() as pipeline:
        alice.execute(INSERT, ["before"])
        pipeline.sync()
        with pytest.raises(psycopg.errors.CheckViolation):
            for body in ["undone", "", "skipped"]:
                alice.execute(INSERT, [body])
            pipeline.sync()
    alice.execute(INSERT, ["after"])
    assert site.notes() == [("alice", "after"), ("alice", "before")]


def test_a_pipeline_larger_than_every_buffer_does_not_deadlock(alice):
    cursor, text = alice.cursor(), "x" * 10_000
    cursor.executemany("SELECT %s::text", [[text]] * 2000, returning=True)
    assert [result.fetchone() for result in cursor.results()] == [(text,)] * 2000


def test_a_named_cursor_fetches_and_moves(alice):
    with alice.cursor("recent", scrollable=True) as cursor:
        cursor.execute(orders_sql("%s"), [0])
        assert [cursor.fetchone()[:2], cursor.fetchone()[:2]] == ORDERS["alice"]
        cursor.scroll(0, "absolute")
        assert [row[:2] for row in cursor] == ORDERS["alice"]


def test_binary_results_copy_and_nested_transactions(site, alice):
    totals = alice.execute("SELECT total FROM orders ORDER BY id", binary=True).fetchall()
    assert totals == [(Decimal("49.90"),), (Decimal("120.00"),)]
    with alice.cursor().copy("COPY (SELECT id FROM orders ORDER BY id) TO STDOUT") as copy:
        assert list(copy.rows()) == [("1",), ("2",)]
    alice.execute(INSERT, ["outer"])
    with pytest.raises(psycopg.errors.CheckViolation), alice.transaction():
        alice.execute(INSERT, [""])
    alice.commit()
    assert site.notes() == [("alice", "outer")]


def test_a_refused_copy_in_leaves_the_connection_usable(alice):
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="statement_not_allowed"):
        with alice.cursor().copy("COPY notes (body) FROM STDIN") as copy:
            copy.write_row(["smuggled"])
    alice.rollback()
    assert alice.execute("SELECT count(*) FROM notes").fetchone() == (0,)


def test_cancel_ends_the_statement(site, alice):
    def cancel_when_running():
        running = "SELECT FROM pg_stat_activity WHERE query = 'SELECT pg_sleep(25)'"
        wait_until(lambda: site.proxy.db.value(f"SELECT EXISTS ({running})"))
        alice.cancel_safe()

    canceller = threading.Thread(target=cancel_when_running)
    canceller.start()
    with pytest.raises(psycopg.errors.QueryCanceled, match="user request"):
        alice.execute("SELECT pg_sleep(25)")
    canceller.join()
    alice.rollback()


def test_the_pool_takes_a_fresh_token_without_an_error(site):
    tokens = Expiring(site)

    def is_renewed():
        with pool.connection() as connection:
            # The check is a moment before the query, and the token may expire between them.
            if tokens.given > 1:
                return connection.execute("SELECT deputy.owner_sub()").fetchone() == ("alice",)

    with open_pool(site.url, tokens) as pool:
        pool.wait()
        wait_until(is_renewed, interval=0.2)
