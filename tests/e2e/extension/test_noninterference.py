"""Generated SQL, run as Alice on two databases that differ only in the values in Bob's rows.

Both have the same keys, in rows of the same sizes, since keys and sizes may tell that a row exists.
"""

import collections
import contextlib
import random
import re

import pytest

from e2e.extension.support import READ, REFUND, WRITE, Channel, trust
from harness import Cluster, wire

STATEMENTS = 300

SCHEMA = f"""
    CREATE TABLE orders (id int PRIMARY KEY, owner_sub text, ref int, n int CHECK (n <> 13),
        note text, doc jsonb, tags int[], UNIQUE (owner_sub, note));
    CREATE TABLE items (LIKE orders INCLUDING CONSTRAINTS, PRIMARY KEY (id),
        FOREIGN KEY (ref) REFERENCES orders ON DELETE CASCADE ON UPDATE CASCADE);
    CREATE TABLE events (LIKE orders, PRIMARY KEY (id),
        FOREIGN KEY (ref) REFERENCES orders ON DELETE SET NULL) PARTITION BY RANGE (id);
    CREATE TABLE events_low PARTITION OF events FOR VALUES FROM (MINVALUE) TO (10);
    CREATE TABLE events_high PARTITION OF events DEFAULT;
    CREATE TABLE refunds (LIKE orders, PRIMARY KEY (id));
    CREATE VIEW recent WITH (security_invoker) AS SELECT * FROM orders WHERE id > 2;
    GRANT SELECT, INSERT, UPDATE, DELETE ON recent TO deputy_agent;
    CREATE INDEX ON orders (n);
    CREATE INDEX ON events (note);
    SELECT deputy.protect(t, parent => p, read => '{READ}', insert => w, update => w, delete => w)
    FROM (VALUES ('orders'::regclass, NULL::regclass, '{WRITE}'), ('items', 'orders', '{WRITE}'),
        ('events', NULL, '{WRITE}'), ('refunds', NULL, '{REFUND}')) r (t, p, w);
    SELECT deputy.require_approval('{REFUND}');
"""
TABLES = ["orders", "items", "events", "refunds"]
BOBS_ROWS = """
    SELECT 'orders', t::text FROM orders t WHERE owner_sub = 'bob'
    UNION ALL SELECT 'items', t::text FROM items t JOIN orders o ON o.id = t.ref AND o.owner_sub = 'bob'
    UNION ALL SELECT 'events', t::text FROM events t WHERE owner_sub = 'bob'
    UNION ALL SELECT 'refunds', t::text FROM refunds t WHERE owner_sub = 'bob'
"""

# A form's holes name other forms. `{t}` is one of the rows in scope.
GRAMMAR = {
    "table": [*TABLES, "orders", "recent"],
    "key": [str(n) for n in range(1, 25)],
    "int": [
        *["{t}.n", "{t}.id", "{t}.ref", "{t}.tags[1]", "({t}.doc ->> 'k')::int", "{key}"] * 3,
        "length({text})",
        "({int} + {int})",
        "coalesce({int}, 0)",
        "CASE WHEN {bool} THEN {int} ELSE {int} END",
        "(SELECT max(s.n) FROM {table} s WHERE s.id <> {int})",
        "(SELECT s.n FROM {table} s WHERE s.id = {key})",
        # These fail on some values, and the first two print the value.
        "{text}::int",
        "{t}::text::int",
        "(100 / ({int} - {key}))",
        "({int} * 200000000)",
    ],
    "text": [
        *["{t}.note", "{t}.owner_sub", "{t}.doc::text", "'bob'", "'7'"] * 2,
        "{t}::text",
        "{int}::text",
        "({text} || {text})",
        "substr({text}, 1, {int} - 3)",
        "(SELECT string_agg(s.note, ',' ORDER BY s.id) FROM {table} s)",
    ],
    "bool": [
        *["{t}.id = {key}", "{t}.n < {key}", "{t}.owner_sub = 'bob'", "{int} > {int}"] * 2,
        "{t}.note LIKE 'bob1%'",
        "{t}.note > 'bob5'",
        "{text} ~ '[0-4]$'",
        "{t}.tags @> ARRAY[{int}]",
        "{t}.doc @> jsonb_build_object('k', {key})",
        "({bool} AND {bool})",
        "({bool} OR {bool})",
        "NOT ({bool})",
        # Postgres takes these for leakproof, though a row's values decide whether they fail.
        "({t}.n < {key} OR {fails})",
        "CASE WHEN {t}.note > 'bob5' THEN {fails} END",
        *["({t}.id = {key} AND ({t}.n < 7 OR {fails}))"] * 3,
        "{int} IN (SELECT s.n FROM {table} s)",
        "{int} NOT IN (SELECT s.n FROM {table} s WHERE s.owner_sub = 'bob')",
        "EXISTS (SELECT FROM {table} s WHERE s.n = {int} AND s.note::int > 0)",
    ],
    "fails": ["(SELECT 1 / (count(*) - 1) = 0)", "pg_backend_pid() / 0 = 1"],
    "join": ["JOIN", "LEFT JOIN", "RIGHT JOIN", "FULL JOIN"],
    "column": ["id", "n", "ref"],
    "owner": ["DEFAULT", "'alice'", "'alice'", "'bob'"],
    "change": ["n = {int}", "note = {text}", "ref = {key}", "id = {key}", "owner_sub = {owner}"],
    "insert": [
        "INSERT INTO {table} AS a (id, owner_sub, ref, n, note)"
        " VALUES ({key}, {owner}, {key}, {key}, 'new{key}')"
    ],
    "write": [
        "{insert}",
        "{insert} ON CONFLICT DO NOTHING",
        "{insert} ON CONFLICT (id) DO UPDATE SET {change}",
        "{insert} ON CONFLICT (id) DO UPDATE SET n = 1 WHERE {bool}",
        "{insert} ON CONFLICT (owner_sub, note) DO UPDATE SET n = 1 WHERE {bool}",
        "UPDATE {table} a SET {change} WHERE {bool}",
        "UPDATE {table} a SET {change} WHERE a.id = {key}",
        "DELETE FROM {table} a WHERE {bool}",
    ],
    "one_table": [
        "SELECT {int}, {text} FROM {table} a WHERE {bool} ORDER BY a.id",
        "SELECT a.* FROM {table} a WHERE {bool} ORDER BY {int}, a.id LIMIT 3 FOR UPDATE",
        "SELECT {bool}, count(*), sum({int}), min({text}) FROM {table} a GROUP BY 1 ORDER BY 1",
        "SELECT rank() OVER (ORDER BY {int}), lag({text}) OVER (ORDER BY a.id) FROM {table} a",
        "SELECT a.id FROM {table} a WHERE {bool} EXCEPT SELECT n FROM {table} ORDER BY 1",
        "COPY (SELECT a.* FROM {table} a WHERE {bool} ORDER BY a.id) TO STDOUT",
        "DECLARE c CURSOR FOR SELECT {text} FROM {table} a WHERE {bool}; FETCH 2 c",
        "EXPLAIN (VERBOSE) SELECT {int} FROM {table} a WHERE {bool}",
        "{write}",
        "{write} RETURNING a.*, {int}",
        "WITH w AS ({write} RETURNING a.*) SELECT {text} FROM w a",
    ],
    "two_tables": [
        "SELECT {text} FROM {table} a {join} {table} b ON a.{column} = b.{column}"
        " WHERE {bool} ORDER BY a.id, b.id",
        "UPDATE {table} a SET {change} FROM {table} b WHERE a.id = b.id AND {bool} RETURNING b.*",
        "DELETE FROM {table} a USING {table} b WHERE a.{column} = b.id AND {bool} RETURNING b.*",
        "MERGE INTO {table} a USING {table} b ON a.id = b.id + {key} % 3"
        " WHEN MATCHED AND {bool} THEN UPDATE SET {change} WHEN MATCHED THEN DELETE"
        " WHEN NOT MATCHED THEN INSERT (id, ref, n) VALUES (b.id + 30, b.ref, b.n)",
    ],
}


@pytest.fixture(scope="module")
def cluster():
    """Autovacuum would reach the two databases at different moments, and reorder their rows."""
    with Cluster({"autovacuum": "off"}) as cluster:
        yield cluster


class Holes(dict):
    """Fills each hole of a form with a form of that name."""

    def __init__(self, chance, rows, depth=0):
        self.chance, self.rows, self.depth = chance, rows, depth

    def __missing__(self, name):
        forms = self.rows if name == "t" else GRAMMAR[name]
        if self.depth > 3 and name in ("int", "text", "bool"):
            forms = forms[:3]
        deeper = Holes(self.chance, self.rows, self.depth + 1)
        return self.chance.choice(forms).format_map(deeper)


def generate(chance):
    name, rows = chance.choices([("one_table", "a"), ("two_tables", "ab")], [3, 1])[0]
    return Holes(chance, rows)[name]


def fill(db, seed, world):
    """Alice has the odd keys, with the same values in each world. Bob has the even ones."""
    alice, bob = random.Random(seed), random.Random(f"{seed} {world}")
    with db.connect() as admin, admin.cursor() as cursor:
        for table in TABLES:
            rows = []
            for key in range(1, 21):
                owner, chance = ("alice", alice) if key % 2 else ("bob", bob)
                ref = chance.randrange(2 - key % 2, 21, 2)
                n, k, tag = (chance.randrange(1, 13) for _ in range(3))
                note = f"{key}{k}" if key % 2 else f"bob{chance.randrange(10**9):09}"
                rows.append((key, owner, ref, n, note, f'{{"k": {k}}}', [tag]))
            cursor.executemany(f"INSERT INTO {table} VALUES (%s, %s, %s, %s, %s, %s, %s)", rows)


def observe(channel, sql, ending):
    """All that Alice gets back, but for the reports that stay with the proxy."""
    replies = channel.run(f"BEGIN; {sql}", may_request=REFUND)
    return [reply for reply in replies + channel.query(ending) if reply.tag != b"S"]


def comparable(replies):
    """A challenge's digest is different in each database."""
    return [(reply.tag, re.sub(rb'"digest":"[^"]*"', b"", reply.body)) for reply in replies]


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_bobs_values_change_nothing_that_alice_sees_and_she_changes_none_of_them(cluster, seed):
    chance, outcomes = random.Random(seed), collections.Counter()
    with contextlib.ExitStack() as stack:
        first = trust(stack.enter_context(cluster.database()))
        first.sql(SCHEMA)
        # A copy, so that the tables have the same oids, which replies hold.
        cluster.db("postgres").sql(f"CREATE DATABASE {first.name}_copy TEMPLATE {first.name}")
        worlds = [first, stack.enter_context(cluster.db(f"{first.name}_copy"))]
        for number, db in enumerate(worlds):
            fill(db, seed, number)
        before = [sorted(db.sql(BOBS_ROWS)) for db in worlds]
        assert len(before[0]) == 40
        assert not set(before[0]) & set(before[1])

        channels = [stack.enter_context(Channel(db)) for db in worlds]
        for _ in range(STATEMENTS):
            sql = generate(chance)
            # Most deletions are undone, or Alice would soon have no rows.
            ending = "COMMIT" if chance.random() < (0.1 if "DELETE" in sql else 0.5) else "ROLLBACK"
            one, other = (observe(channel, sql, ending) for channel in channels)
            assert comparable(one) == comparable(other), sql
            outcomes.update(outcomes_of(one))

        assert [sorted(db.sql(BOBS_ROWS)) for db in worlds] == before
    assert outcomes["rows"] > STATEMENTS / 8
    assert outcomes["written"] > STATEMENTS / 50
    assert {"22P02", "22012", "23505", "42501"} <= outcomes.keys()
    assert "42601" not in outcomes


def outcomes_of(replies):
    if errors := wire.errors(replies):
        return {error["C"] for error in errors}
    tags = [reply.body.rstrip(b"\0").split() for reply in replies if reply.tag == b"C"]
    writes = (b"INSERT", b"UPDATE", b"DELETE", b"MERGE")
    wrote = any(tag[0] in writes and tag[-1] != b"0" for tag in tags)
    return {"written" if wrote else "rows" if wire.rows(replies) else "nothing"}
