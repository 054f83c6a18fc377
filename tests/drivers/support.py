"""What every driver must see."""

from pathlib import Path

HERE = Path(__file__).parent

ORDERS = {"alice": [(1, "paid"), (2, "shipped")], "bob": [(3, "paid")]}

# Past the number of runs after which drivers prepare a statement, and Postgres fixes its plan.
MIN_ROUNDS = 12


class Rounds:
    """Yields the users in turn, until each has been served by both backends."""

    def __init__(self):
        self.backends = {user: set() for user in ORDERS}

    def __iter__(self):
        for number in range(1000):
            if number >= MIN_ROUNDS and all(len(pids) > 1 for pids in self.backends.values()):
                return
            yield from ORDERS
        raise AssertionError(f"a user never changed backend: {self.backends}")

    def check(self, user, rows):
        """Takes the rows of `orders_sql`."""
        assert [tuple(row)[:2] for row in rows] == ORDERS[user]
        self.backends[user].add(rows[0][2])


def orders_sql(placeholder):
    return f"SELECT id, status, pg_backend_pid() FROM orders WHERE id > {placeholder} ORDER BY id"


class Expiring:
    """A source of alice's tokens, of which the first soon expires."""

    def __init__(self, site):
        self.site, self.given = site, 0

    def __call__(self):
        self.given += 1
        return self.site.short_token() if self.given == 1 else self.site.tokens("alice")()
