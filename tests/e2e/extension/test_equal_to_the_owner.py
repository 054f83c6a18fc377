"""An agent says that the owner equals a value of its own, and has that value change in mid-scan.

Left alone, the planner compares that value with the policy's once, and only it with each row.
"""

import re

import pytest

from e2e.extension.support import READ, WRITE, attached, run, trust

CHANGING = "current_setting('application_name')"
CHANGE = "(SELECT set_config('application_name', 'bob', true))"
TABLES = ["plain", "indexed", "parted", "inherited", "seen"]


@pytest.fixture(scope="module")
def owners(cluster):
    with cluster.database() as db:
        trust(db).sql(f"""
            CREATE TABLE plain (id int PRIMARY KEY, owner_sub text, secret text);
            INSERT INTO plain SELECT n, (ARRAY['bob', 'alice'])[n % 2 + 1], 's' || n FROM generate_series(1, 6) n;
            CREATE TABLE indexed (LIKE plain);
            CREATE INDEX ON indexed (owner_sub, id);
            CREATE INDEX ON indexed (secret) WHERE owner_sub = 'alice';
            INSERT INTO indexed SELECT n, 'user' || n, '' FROM generate_series(7, 9000) n;
            CREATE TABLE parted (LIKE plain) PARTITION BY RANGE (id);
            CREATE TABLE upper (LIKE plain) PARTITION BY HASH (id);
            CREATE TABLE leaf (secret text, owner_sub text, id int NOT NULL);
            ALTER TABLE upper ATTACH PARTITION leaf FOR VALUES WITH (MODULUS 1, REMAINDER 0);
            ALTER TABLE parted ATTACH PARTITION upper DEFAULT;
            CREATE TABLE inherited (LIKE plain);
            CREATE TABLE heir () INHERITS (inherited);
            INSERT INTO indexed TABLE plain; INSERT INTO parted TABLE plain; INSERT INTO heir TABLE plain;
            CREATE TABLE child (id int PRIMARY KEY REFERENCES plain);
            INSERT INTO child SELECT id FROM plain;
            CREATE VIEW seen WITH (security_invoker) AS TABLE plain;
            GRANT SELECT, DELETE ON seen TO deputy_agent;
            SELECT deputy.protect(t, read => '{READ}', delete => '{WRITE}')
            FROM unnest('{{plain,indexed,parted,inherited}}'::regclass[]) t;
            SELECT deputy.protect('child', parent => 'plain', read => '{READ}', delete => '{WRITE}');
            ALTER DATABASE {db.name} SET application_name = 'alice'""")
        db.sql("VACUUM ANALYZE")
        yield db


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize(
    "sql",
    [
        "SELECT id FROM {t} WHERE owner_sub = {changing} AND owner_sub >= {change}",
        "SELECT id FROM {t} a JOIN (SELECT {changing} x) s ON x = owner_sub AND owner_sub >= {change}",
        "SELECT a.id FROM {t} a JOIN {t} b USING (owner_sub) WHERE b.owner_sub = {changing}"
        " AND a.owner_sub >= {change}",
        "SELECT c.id FROM child c JOIN {t} USING (id) WHERE owner_sub = {changing} AND owner_sub >= {change}",
        "SELECT id FROM (TABLE {t} OFFSET 0) s WHERE owner_sub = {changing} AND owner_sub >= {change}",
        "SELECT min(id) FROM {t} WHERE owner_sub = {changing} AND owner_sub >= {change}",
        "SELECT id FROM {t} WHERE owner_sub = CASE WHEN true IN"
        " (SELECT {changing} = 'alice') THEN 'alice' ELSE 'bob' END AND owner_sub >= {change}",
        "DELETE FROM {t} WHERE owner_sub = {changing} AND owner_sub >= {change} RETURNING id",
    ],
)
def test_one_statement_reaches_none_of_bobs_rows(owners, table, sql):
    with owners.agent() as agent, attached(agent), agent.transaction(force_rollback=True):
        found = agent.execute(sql.format(t=table, changing=CHANGING, change=CHANGE)).fetchall()
    assert set(found) <= {(1,), (3,), (5,), (None,)}


@pytest.mark.parametrize("table", TABLES)
def test_a_cursor_reaches_none_of_bobs_rows(owners, table):
    with owners.agent() as agent, attached(agent):
        agent.execute(f"DECLARE c CURSOR FOR SELECT id FROM {table} WHERE owner_sub = {CHANGING}")
        assert agent.execute("FETCH c").fetchall() == [(1,)]
        agent.execute(f"SELECT {CHANGE}")
        assert set(agent.execute("FETCH ALL c")) <= {(3,), (5,)}


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("value", ["'alice'", "deputy.owner_sub()", CHANGING])
def test_an_honest_comparison_finds_the_users_rows(owners, table, value):
    sql = f"SELECT secret FROM {table} WHERE owner_sub = {value} ORDER BY secret"
    assert run(owners, sql) == [("s1",), ("s3",), ("s5",)]
    plan = "\n".join(line for (line,) in run(owners, f"EXPLAIN {sql}"))
    compared = set(re.findall(r"owner_sub = (.\w+)", plan))
    assert compared == {"$1"} or "using indexed_secret_idx" in plan, plan


@pytest.mark.parametrize("kind", ["smallint", "int", "bigint"])
def test_an_owner_of_another_type_than_the_policys_value(trusting, kind):
    trusting.sql(f"""
        CREATE TABLE t (owner_sub {kind}, n int);
        INSERT INTO t SELECT n % 5000, n FROM generate_series(1, 5000) n;
        CREATE INDEX ON t (owner_sub);
        SELECT deputy.protect('t', read => '{READ}');
        ANALYZE t;
        ALTER DATABASE {trusting.name} SET application_name = '7'""")
    sql = f"SELECT n FROM t WHERE owner_sub = {CHANGING}::int"
    assert run(trusting, sql, sub="7") == [(7,)]
    assert run(trusting, sql, sub="9" * 12) == []
    (key,) = [line for (line,) in run(trusting, f"EXPLAIN {sql}") if "Index Cond" in line]
    assert "$1" in key and "current_setting" not in key


@pytest.mark.parametrize("policy", ["org = {}", "{} = org"])
def test_a_policy_of_the_administrators_is_held_to_as_well(trusting, policy):
    trusting.sql(f"""
        CREATE TABLE t (owner_sub text, org text);
        INSERT INTO t VALUES ('alice', 'acme'), ('alice', 'bob');
        SELECT deputy.protect('t', read => '{READ}');
        CREATE POLICY own ON t AS RESTRICTIVE USING ({policy.format("(SELECT deputy.claims() ->> 'org')")});
        ALTER DATABASE {trusting.name} SET application_name = 'acme'""")
    sql = f"SELECT org, {CHANGE} FROM t WHERE org = {CHANGING}"
    assert run(trusting, sql, org="acme") == [("acme", "bob")]
