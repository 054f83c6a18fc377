"""Random conversations. Few names and few rows, so that messages often bear on each other.

They avoid three differences that the manual lists:
- DEALLOCATE of an absent name succeeds.
- A statement's literals are read under the settings at its Bind.
- Parse and Flush alone begin no transaction, so an isolation level can still be chosen after them.
"""

import random

from e2e.differential.twins import Rival
from harness import wire

STATEMENTS = ["", "", "a", "b", "c"]
PORTALS = ["", "", "", "p", "q"]

READS = [
    "SELECT * FROM notes ORDER BY id",
    "SELECT count(*) FROM notes",
    "SELECT id FROM notes WHERE id > $1 ORDER BY id",
    "SELECT $1::int + 1, chr(233)",
    "SELECT repeat('x', 30000) FROM generate_series(1, 5)",
    "SELECT to_timestamp(0), 0.1::float8 + 0.2, interval '1 day'",
    "COPY (SELECT id FROM notes ORDER BY id) TO STDOUT",
    "SHOW timezone",
    "SHOW transaction_isolation",
    "",
    ";",
    "-- nothing",
]
LITERALS = [Rival.SHARED, "SELECT '03/04/2020'::date", "SELECT length('é')"]
WRITES = [
    "UPDATE notes SET rank = 1 WHERE id < 3",
    "INSERT INTO notes (id) SELECT coalesce(max(id), 0) + 1 FROM notes RETURNING id",
    "INSERT INTO notes (id) VALUES ($1)",
    "INSERT INTO notes (id) VALUES (3)",
    "UPDATE notes SET mood = 'bad' WHERE id < 4 RETURNING mood",
    "DELETE FROM notes WHERE id = (SELECT min(id) FROM notes)",
]
TRANSACTIONS = [
    *["BEGIN", "COMMIT", "ROLLBACK"] * 3,
    "START TRANSACTION READ ONLY",
    "COMMIT AND CHAIN",
    "SAVEPOINT s",
    "ROLLBACK TO s",
    "RELEASE s",
]
ISOLATION = [
    "BEGIN ISOLATION LEVEL REPEATABLE READ",
    "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE",
]
SESSION = [
    "SET timezone = 'Asia/Tokyo'",
    "SET LOCAL timezone = 'Europe/Oslo'",
    "SELECT set_config('timezone', 'Africa/Cairo', false)",
    "SET datestyle = 'German, DMY'",
    "SET application_name = 'generated'",
    "SET extra_float_digits = 0",
    "SET search_path = pg_catalog",
    "SET client_encoding = 'LATIN1'",
    "SET SESSION CHARACTERISTICS AS TRANSACTION ISOLATION LEVEL REPEATABLE READ",
    "RESET timezone",
    "RESET ALL",
    "DEALLOCATE ALL",
    "DISCARD ALL",
]
CURSORS = [
    "DECLARE p SCROLL CURSOR FOR SELECT id FROM notes ORDER BY id",
    "FETCH 2 FROM p",
    "MOVE BACKWARD 1 IN p",
    "CLOSE p",
    "CLOSE ALL",
]
MISTAKES = [
    "SELEC 1",
    "SELECT * FROM absent",
    "SELECT 1 / (3 - n) FROM generate_series(1, 5) n",
    "SET timezone = 'Nowhere'",
]
KINDS = {"reads": 6, "writes": 3, "transactions": 4, "session": 2, "cursors": 1, "mistakes": 1}
SQL = dict(zip(KINDS, [READS, WRITES, TRANSACTIONS, SESSION, CURSORS, MISTAKES], strict=True))


class Generator(random.Random):
    def __init__(self, seed, suspend_writes=True):
        super().__init__(seed)
        self.suspend_writes, self.bound = suspend_writes, {}
        # Each conversation has its own mix, so that rare things are common in some.
        self.weights = [weight * self.choice([0.2, 1, 1, 3]) for weight in KINDS.values()]
        self.parsed = {}

    def startup(self):
        return self.choice([{}, {}, {"TimeZone": "Asia/Kolkata"}, {"options": "-c datestyle=SQL"}])

    def conversation(self):
        return [self.step() for _ in range(self.randint(4, 14))]

    def step(self):
        messages = [m for _ in range(self.choice([0, 1, 1, 1, 2, 3, 6])) for m in self.phrase()]
        endings = [[wire.SYNC], [wire.FLUSH], [wire.SYNC, wire.FLUSH], [self.query()]]
        return messages + self.choices(endings, [6, 2, 1, 4])[0]

    def phrase(self):
        name, portal = self.choice(STATEMENTS), self.choice(PORTALS)
        known = self.choice([*self.parsed] or [name])
        sure = 1 if self.parsed else 0.1
        phrases = [
            (6, lambda: [self.parse(""), self.bind("", ""), wire.describe(), self.execute("")]),
            (2, lambda: [wire.close("S", name), self.parse(name), wire.describe("S", name)]),
            (2, lambda: [self.parse(name)]),
            (6 * sure, lambda: [self.bind(known, portal), self.execute(portal)]),
            (0.5, lambda: [self.bind(name, portal)]),
            (1, lambda: [self.execute(portal)]),
            (1, lambda: [wire.describe("S", known)]),
            (0.5, lambda: [wire.describe("P", portal)]),
            (0.5, lambda: [wire.close("S", name)]),
            (0.5, lambda: [wire.close("P", portal)]),
            (1, lambda: self.once(self.choice(LITERALS))),
            (0.4, lambda: [wire.SYNC, *self.once(self.choice(ISOLATION))]),
            (0.4, lambda: [wire.SYNC, wire.query(self.choice(ISOLATION))]),
            (0.3, lambda: self.deallocate(name or "a")),
            (2, lambda: [wire.SYNC]),
            (0.5, lambda: [wire.FLUSH]),
            (1, lambda: [self.query()]),
            (0.2, lambda: [wire.message(b"d", b"stray"), wire.message(b"c")]),
        ]
        weights, makers = zip(*phrases, strict=True)
        return self.choices(makers, weights)[0]()

    def once(self, sql):
        made = [wire.close("S", "once"), wire.parse(sql, "once")]
        return [*made, wire.bind([], "once"), wire.execute()]

    def deallocate(self, name):
        made = [wire.close("S", name), self.parse(name)]
        return [*made, wire.query(f"DEALLOCATE {name}")]

    def sql(self):
        return self.choice(self.choices(list(SQL.values()), self.weights)[0])

    def query(self):
        self.parsed.pop("", None)
        statements = [self.sql() for _ in range(self.choice([1, 1, 1, 2, 4]))]
        return wire.query(";\n".join(statements).replace("$1", "2"))

    def parse(self, name):
        self.parsed[name] = self.sql()
        return wire.parse(self.parsed[name], name)

    def bind(self, name, portal):
        self.bound[portal] = self.parsed.get(name)
        wanted = self.parsed.get(name, "").count("$1")
        values = [self.choice([2, 2, 40, 41, None, "x"])] * (wanted if self.random() < 0.97 else 2)
        return wire.bind(values, name, portal, self.choice([[], [], [1]]))

    def execute(self, portal):
        limit = self.choice([0, 0, 0, 1, 2])
        is_whole = self.bound.get(portal) in WRITES and not self.suspend_writes
        return wire.execute(portal, 0 if is_whole else limit)
