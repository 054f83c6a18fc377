"""A confined user gets the answers that a superuser gets from that user's rows alone."""

import re
from pathlib import Path

import pytest

from e2e.extension.support import READ, attached, trust

FOLDER = Path(__file__).parent / "analytics"

RULES = f"""
    SELECT deputy.share(t, read => '{READ}') FROM unnest('{{region,nation,part}}'::regclass[]) t;
    SELECT deputy.protect(t, read => '{READ}')
    FROM unnest('{{supplier,customer,ticket}}'::regclass[]) t;
    SELECT deputy.protect('partsupp', parent => 'supplier', read => '{READ}');
    SELECT deputy.protect('orders', parent => 'customer', read => '{READ}');
    SELECT deputy.protect('lineitem', parent => 'orders', read => '{READ}');
    GRANT SELECT ON revenue TO deputy_agent;
"""

WITHOUT_BOB = """
    SET session_replication_role = replica;
    DELETE FROM ticket WHERE owner_sub = 'bob';
    DELETE FROM supplier WHERE owner_sub = 'bob';
    DELETE FROM customer WHERE owner_sub = 'bob';
    DELETE FROM partsupp WHERE ps_supplier NOT IN (SELECT s_key FROM supplier);
    DELETE FROM orders WHERE o_customer NOT IN (SELECT c_key FROM customer);
    DELETE FROM lineitem WHERE l_order NOT IN (SELECT o_key FROM orders);
"""

EAGER_FOR_WORKERS = {
    "parallel_setup_cost": 1,
    "parallel_tuple_cost": 0,
    "min_parallel_table_scan_size": 0,
    "max_parallel_workers_per_gather": 1,
}


def read_queries(file):
    _, *parts = re.split(r"^-- name: (\w+)$", (FOLDER / file).read_text(), flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


TPCH = read_queries("tpch.sql")
QUERIES = TPCH | read_queries("sample.sql")


@pytest.fixture(scope="module")
def everyone(cluster):
    with cluster.database() as db:
        trust(db).sql((FOLDER / "schema.sql").read_text() + RULES)
        yield db


@pytest.fixture(scope="module")
def superusers(cluster, everyone):
    """Connections to all the rows, and to Alice's in a database without the extension."""
    with cluster.database(extension=False) as alone:
        alone.sql((FOLDER / "schema.sql").read_text() + WITHOUT_BOB)
        with everyone.connect() as to_all, alone.connect() as to_alices:
            yield to_all, to_alices


@pytest.fixture(scope="module")
def agents(everyone):
    """One with the usual plans, and one for which workers cost next to nothing."""
    with everyone.agent() as serial:
        for name, value in EAGER_FOR_WORKERS.items():
            everyone.sql(f"ALTER ROLE agent IN DATABASE {everyone.name} SET {name} = {value}")
        with everyone.agent() as parallel:
            yield serial, parallel


def test_every_tpch_shape_is_here():
    assert [int(name[1:3]) for name in TPCH] == list(range(1, 23))


def test_confined_queries_can_use_workers(agents):
    with attached(agents[1]) as agent:
        plans = [str(agent.execute("EXPLAIN" + sql).fetchall()) for sql in TPCH.values()]
    assert sum("Gather" in plan for plan in plans) >= 3


@pytest.mark.parametrize("name", QUERIES)
def test_the_answer_is_that_of_the_users_rows_alone(superusers, agents, name):
    sql = QUERIES[name]
    of_all, expected = (superuser.execute(sql).fetchall() for superuser in superusers)
    assert any(any(row) for row in expected), "the query finds nothing"
    assert expected != of_all, "the query would not notice another user's rows"
    for agent in agents:
        with attached(agent):
            assert agent.execute(sql).fetchall() == expected
