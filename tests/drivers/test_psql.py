import os

import pytest

from drivers.support import HERE, ORDERS


@pytest.fixture
def psql(site, cluster):
    def run(user, script):
        return site.run(
            *["sh", HERE / "with_psql.sh", "-X", "-v", "ON_ERROR_STOP=1", "-At"],
            input=script,
            PATH=f"{os.path.dirname(cluster.bin('psql'))}:{os.environ['PATH']}",
            USER_TOKEN=site.tokens(user)(),
        )

    return run


def test_each_user_sees_their_orders_on_both_backends(psql):
    for user, orders in ORDERS.items():
        lines = psql(user, "SELECT pg_backend_pid(), id, status FROM orders;\n" * 200).split()
        backends, rows = zip(*(line.split("|", 1) for line in lines), strict=True)
        assert len(set(backends)) == 2
        assert list(rows) == [f"{id}|{status}" for id, status in orders] * 200


def test_the_describe_commands_print_what_they_print_for_an_ordinary_role(psql, site):
    commands = r"""\pset tuples_only off
        \d
        \d+
        \d orders
        \d+ orders
        \d+ order_items
        \d+ orders_pkey
        \d orders_id_seq
        \dt
        \di
        \dn
        \du
        \df
        \df deputy.attach
        \df+ deputy.owner_sub
        \dT
        \dT+ order_status
        \dp
        \l
        \sf deputy.owner_sub
    """
    ordinary = site.proxy.db.psql("-At", input=commands)
    assert "Policies:" in ordinary.stdout
    assert psql("alice", commands) == ordinary.stdout


def test_gdesc_uses_the_unnamed_statement_across_a_sync(psql):
    described = psql("bob", "SELECT id, status, total FROM orders \\gdesc\n" * 20)
    assert described == "id|bigint\nstatus|order_status\ntotal|numeric(10,2)\n" * 20


def test_fetch_count_copy_and_on_error_rollback(psql, site):
    script = r"""\set QUIET on
        \set FETCH_COUNT 1
        SELECT id FROM orders ORDER BY id;
        \copy (SELECT status FROM orders ORDER BY id) TO STDOUT
        \set ON_ERROR_ROLLBACK on
        BEGIN;
        INSERT INTO notes (body) VALUES ('kept');
        COMMIT;
    """
    assert psql("alice", script).split() == ["1", "2", "paid", "shipped"]
    assert site.notes() == [("alice", "kept")]


def test_set_renews_the_token(psql, site):
    token = site.tokens("bob")()
    script = f"\\set token {token}\nSET deputy.token = :'token';\nSELECT id FROM orders;"
    assert psql("bob", script) == "SET\n3\n"
