"""Tables that take their owner from a parent: good plans, and no condition on another's row."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from e2e.extension.support import attached, run, trust
from harness import wait_until


@pytest.fixture(scope="module")
def lines(cluster):
    with cluster.database() as db:
        trust(db).sql(f"""
            CREATE TABLE orders (id int PRIMARY KEY, owner_sub text, total numeric);
            CREATE TABLE lines (id int PRIMARY KEY, order_id int REFERENCES orders, n int, note text);
            CREATE TABLE parts (line_id int REFERENCES lines, n int);
            INSERT INTO orders SELECT n, CASE WHEN n <= 5 THEN 'alice' ELSE 'user' || n % 900 END, 1 FROM generate_series(1, 9000) n;
            INSERT INTO lines SELECT id * 2 + k, id, 1, CASE WHEN id <= 5 THEN '7' ELSE 'secret' END FROM orders, generate_series(0, 1) k;
            INSERT INTO parts SELECT id, 1 FROM lines;
            CREATE INDEX ON orders (owner_sub); CREATE INDEX ON lines (order_id); CREATE INDEX ON parts (line_id);
            SELECT deputy.protect('orders', read => 'orders:read');
            SELECT deputy.protect('lines', parent => 'orders', read => 'orders:read', update => 'orders:write');
            SELECT deputy.protect('parts', parent => 'lines', read => 'orders:read');
            ANALYZE;
            ALTER DATABASE {db.name} SET max_parallel_workers_per_gather = 0""")
        yield db


def plan(db, sql):
    return "\n".join(line for (line,) in run(db, f"EXPLAIN {sql}"))


@pytest.mark.parametrize(
    ("sql", "probes_each_row"),
    [
        ("SELECT sum(n) FROM lines", False),
        (
            "SELECT sum(n) FROM lines l JOIN orders o ON o.id = l.order_id WHERE total > 0 GROUP BY n",
            False,
        ),
        ("SELECT sum(n) FROM orders o, lines l WHERE l.order_id = o.id AND l.n = 1", False),
        ("SELECT sum(n) FROM lines WHERE note::int = 7", False),
        ("SELECT sum(n) FROM (SELECT n FROM lines) l", False),
        ("SELECT sum(n) FROM parts", False),
        ("SELECT sum(n) FROM orders o LEFT JOIN lines l ON l.order_id = o.id", False),
        ("SELECT sum(n) * 2 + 2 FROM orders o JOIN lines l ON l.id = o.id", True),
    ],
)
def test_a_scan_starts_from_the_users_parents(lines, sql, probes_each_row):
    assert run(lines, sql) == [(10,)]
    shown = plan(lines, sql)
    assert ("Seq Scan" in shown, "SubPlan" in shown) == (False, probes_each_row), shown


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT count(*) FROM lines l JOIN orders o ON o.id = l.n",
        "SELECT count(*) * 2 + 2 FROM lines l JOIN orders o ON o.id = l.id",
        "SELECT count(*) FROM orders o JOIN lines l ON l.order_id IN (o.id, o.id + 5)",
        "SELECT count(*) + 2 FROM orders o JOIN lines l ON l.order_id = o.id + 1",
        "SELECT count(*) FROM orders o, generate_series(1, 9) g JOIN lines l ON l.order_id = g WHERE o.id = 1",
        "SELECT count(*) FROM lines l JOIN orders o ON o.id = l.order_id OR o.id = 1 WHERE o.id = 1",
        "SELECT count(*) FROM lines l JOIN orders o ON o.id <= l.order_id AND o.id = 1",
        "SELECT count(*) FROM lines l LEFT JOIN orders o ON o.id = l.order_id",
        "SELECT count(l.n) FROM orders o FULL JOIN lines l ON o.id = l.order_id",
        "SELECT count(*) / 10 FROM lines a JOIN orders o ON o.id = a.order_id, lines b",
        "SELECT count(*) FROM lines l JOIN (SELECT generate_series(1, 99) id) o ON o.id = l.order_id",
    ],
)
def test_only_the_policys_own_join_stands_in_for_it(lines, sql):
    assert run(lines, sql) == [(10,)]


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT 1 FROM lines WHERE note::int = 7",
        "SELECT 1 FROM lines l JOIN orders o ON o.id = l.order_id AND l.note::int = 7",
        "SELECT 1 FROM lines l LEFT JOIN orders o ON o.id = l.note::int",
        "SELECT 1 FROM lines l WHERE EXISTS (SELECT WHERE l.note::int = 7)",
        "SELECT 1 FROM lines l, LATERAL (SELECT l.note::int OFFSET 0) s",
        "SELECT 1 FROM lines l, generate_series(1, l.note::int)",
        "SELECT 1 FROM lines GROUP BY note HAVING note::int = 7",
        "SELECT 1 FROM lines ORDER BY note::int",
        "SELECT 1 FROM lines GROUP BY note::int",
        "SELECT rank() OVER (ORDER BY note::int) FROM lines",
        "SELECT count(DISTINCT note::int) FROM lines",
        "SELECT 1 FROM (SELECT note FROM lines) l WHERE note::int = 7",
        "SELECT 1 FROM lines a FULL JOIN (SELECT '7' note) b USING (note) WHERE note::int = 7",
        "UPDATE lines SET n = n WHERE note::int = 7",
    ],
)
def test_nothing_that_could_print_a_row_runs_on_anothers(lines, sql):
    assert run(lines, sql)


def test_another_roles_policy_is_not_taken_for_the_probe(lines):
    with lines.connect() as admin, lines.agent() as agent:
        admin.execute("""
            CREATE ROLE clerk;
            GRANT SELECT ON orders, lines TO clerk;
            CREATE POLICY early ON orders AS RESTRICTIVE TO clerk USING (id < 3);
            CREATE POLICY few ON lines AS RESTRICTIVE TO clerk
                USING (EXISTS (SELECT FROM orders WHERE orders.id = lines.id));
            CREATE FUNCTION counted() RETURNS bigint LANGUAGE sql SECURITY DEFINER
                AS 'SELECT count(*) FROM orders o JOIN lines l ON l.order_id = o.id WHERE o.id < 3';
            ALTER FUNCTION counted OWNER TO clerk;
            SELECT deputy.allow_function('counted()')""")
        with attached(agent):
            counted = agent.execute("SELECT counted()").fetchone()
        admin.execute("DROP OWNED BY clerk; DROP ROLE clerk")
    assert counted == (1,)


def test_a_write_that_waits_finds_a_row_that_has_moved_to_another_parent(lines):
    waiting = "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'"
    with lines.connect() as other, ThreadPoolExecutor() as threads:
        with other.transaction():
            other.execute("UPDATE lines SET order_id = 2 WHERE id = 2")
            update = threads.submit(run, lines, "UPDATE lines SET n = n WHERE id = 2")
            wait_until(lambda: lines.value(waiting))
        changed = update.result()
        other.execute("UPDATE lines SET order_id = 1 WHERE id = 2")
    assert changed == 1


def test_a_cursor_can_still_update_its_row(lines):
    with lines.agent() as agent, attached(agent):
        agent.execute("DECLARE c CURSOR FOR SELECT id FROM lines; FETCH c")
        assert agent.execute("UPDATE lines SET n = n WHERE CURRENT OF c").rowcount == 1
