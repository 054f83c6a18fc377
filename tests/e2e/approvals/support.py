"""A shop that many tests share, and a customer who belongs to one test."""

import itertools
import re
from pathlib import Path

import pytest

from e2e.approvals.clients import Refused
from harness import load_shop, wait_until

HERE = Path(__file__).parent

REFUND = "INSERT INTO refunds (order_id, amount) VALUES (%s, %s) RETURNING amount"
NOTE = "INSERT INTO notes (body) VALUES ('a note')"

CONFIG = {
    "database": {"pool_size": 2},
    "agents": {
        "support-bot": {
            "scopes": ["orders:read", "notes"],
            "may_request": ["refunds:execute", "cards:read"],
        },
    },
}

_numbers = itertools.count(1)


def open_shop(db, issuer):
    db.trust(issuer)
    load_shop(db).sql((HERE / "schema.sql").read_text())
    return db


def refused(sqlstate, reason=""):
    return pytest.raises(Refused, match=f"^{sqlstate} {re.escape(reason)}")


def last_request(issuer):
    return [call["form"] for call in issuer.requests() if call["path"] == "/backchannel"][-1]


def is_idle(db):
    """Whether no agent's backend is in a transaction or holds a lock."""
    return not db.value(
        """SELECT count(*) FROM pg_stat_activity WHERE usename = 'agent' AND datname = %s
           AND (state <> 'idle' OR pid IN (SELECT pid FROM pg_locks))""",
        [db.name],
    )


class Customer:
    """Has two paid orders, of 50.00 each."""

    def __init__(self, db, issuer):
        self.db, self.issuer, self.name = db, issuer, f"customer-{next(_numbers)}"
        new = "INSERT INTO orders (owner_sub, status, total) VALUES (%s, 'paid', 50), (%s, 'paid', 50)"
        (self.order,), (self.other_order,) = db.sql(f"{new} RETURNING id", [self.name] * 2)

    def pending(self):
        return [request for request in self.issuer.pending() if request["subject"] == self.name]

    def asked(self, waiting, n=1):
        """The requests, once there are `n`. Fails at once if the `waiting` statement ends first."""

        def enough():
            assert not waiting.done(), f"nobody was asked: {waiting.result()}"
            pending = self.pending()
            return len(pending) >= n and pending

        return wait_until(enough, what="a request for approval")

    def answer(self, action, waiting):
        """Returns the statement's result."""
        self.issuer.answer(action, self.asked(waiting)[-1]["auth_req_id"])
        return waiting.result(timeout=60)

    def approves(self, waiting):
        return self.answer("approve", waiting)

    def denies(self, waiting):
        with refused("42501", "approval_denied"):
            self.answer("deny", waiting)

    def refunds(self):
        return self._column("SELECT amount::text FROM refunds WHERE owner_sub = %s ORDER BY id")

    def notes(self):
        return self._column("SELECT body FROM notes WHERE owner_sub = %s ORDER BY id")

    def approvals(self):
        return self._column("SELECT summary FROM deputy.approvals WHERE subject = %s ORDER BY 1")

    def _column(self, query):
        return [value for (value,) in self.db.sql(query, [self.name])]
