"""Agents that read, write and refund for many users, and the people who answer them.

Each write carries a mark of its own, under which the ledger notes what its client was told.
"""

import contextlib
import http.client
import itertools
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psycopg

from harness import wait_until

USERS = [f"user-{number}" for number in range(40)]
AGENTS = 10

SCHEMA = """
CREATE TABLE notes (id serial PRIMARY KEY, owner_sub text NOT NULL, mark text NOT NULL);
CREATE INDEX ON notes (owner_sub, id);
SELECT deputy.protect('notes', read => 'orders:read', insert => 'notes');
"""

NOTE = "INSERT INTO notes (mark) VALUES (%s)"
REFUND = "INSERT INTO refunds (order_id, amount, reason) SELECT id, 1, %s FROM orders"
OWNERS = """SELECT deputy.owner_sub(), ARRAY(SELECT owner_sub FROM orders
    UNION SELECT owner_sub FROM refunds UNION SELECT owner_sub FROM notes)"""

# These promise that the transaction was rolled back, or never began.
REFUSALS = {
    "approval_denied",
    "approval_expired",
    "approval_retry",
    "approval_limit",
    "approval_unavailable",
    "database_unavailable",
    "issuer_unavailable",
    "pool_timeout",
    "token_expired",
}


class Workload:
    def __init__(self, seed, proxy, port):
        self.proxy, self.port, self.seed = proxy, port, seed
        self.counts, self.outcomes, self.approved = Counter(), {}, set()
        self._tokens = {user: proxy.issuer.user_token(user, lifetime=86400) for user in USERS}
        self._marks, self._lock, self._runs = itertools.count(), threading.Lock(), itertools.count()

    @contextlib.contextmanager
    def running(self):
        """On leaving, each agent finishes its statement and disconnects."""
        agents_stop, people_stop = threading.Event(), threading.Event()
        with ThreadPoolExecutor(AGENTS + 1) as threads:
            people = threads.submit(self._answer_requests, people_stop)
            agents = [
                threads.submit(
                    self._act, random.Random(f"{self.seed} {next(self._runs)}"), agents_stop
                )
                for _ in range(AGENTS)
            ]
            self._threads = [people, *agents]
            try:
                yield
            finally:
                agents_stop.set()
                failures = [agent.exception() for agent in agents]
                people_stop.set()
            for failure in filter(None, [*failures, people.exception()]):
                raise failure

    def wait_for_progress(self, each=5, timeout=60):
        """Until each kind of work has succeeded that many more times."""
        goals = {kind: self.counts[kind] + each for kind in ["read", "write", "refund"]}

        def has_progressed():
            for thread in self._threads:
                if thread.done():
                    thread.result()
            return all(self.counts[kind] >= goal for kind, goal in goals.items())

        wait_until(has_progressed, timeout, "the service to recover")

    def _act(self, chance, stop):
        while not stop.is_set():
            user = chance.choice(USERS)
            params = self.proxy.params(token=self._tokens[user]) | {"port": self.port}
            try:
                connection = psycopg.connect(**params, autocommit=True, prepare_threshold=2)
            except psycopg.OperationalError:
                self._count("failed login")
                stop.wait(0.1)
                continue
            with contextlib.closing(connection):
                for _ in range(chance.randint(1, 40)):
                    if stop.is_set() or not self._work(connection, user, chance):
                        break

    def _work(self, connection, user, chance):
        """Returns whether the connection can go on."""
        kind = chance.choices(["read", "write", "refund"], [5, 3, 1])[0]
        answer = chance.choices(["approve", "deny", "ignore"], [40, 8, 1])[0]
        mark = f"{kind}.{user}.{next(self._marks)}.{answer}"
        explicit = chance.random() < 0.5
        try:
            with connection.transaction() if explicit else contextlib.nullcontext():
                if explicit or kind == "read":
                    seen = connection.execute(OWNERS).fetchone()
                    assert seen == (user, [user]), f"{user} saw {seen}"
                if kind == "write":
                    connection.execute(NOTE, [mark])
                elif kind == "refund" and explicit:
                    connection.execute(NOTE, [mark])
                    connection.execute(REFUND, [mark])
                elif kind == "refund":
                    connection.execute(f"WITH noted AS ({NOTE}) {REFUND}", [mark, mark])
            outcome = "acknowledged"
            self._count(kind)
        except psycopg.Error as error:
            reason = str(error).partition(":")[0]
            assert reason in REFUSALS or connection.closed, f"{mark}: {error!r}"
            outcome = "refused" if reason in REFUSALS else "unknown"
            self._count(reason if reason in REFUSALS else "connection lost")
        if kind != "read":
            self.outcomes[mark] = outcome
        # As in a pool. A BEGIN that got no backend leaves an aborted transaction.
        return connection.info.transaction_status == psycopg.pq.TransactionStatus.IDLE

    def _answer_requests(self, stop):
        issuer = self.proxy.issuer
        while not stop.wait(0.03):
            # The issuer may be down, and a request may expire before its answer.
            with contextlib.suppress(OSError, http.client.HTTPException, RuntimeError):
                for request in issuer.pending():
                    (details,) = request["authorization_details"]
                    if ".approve" in details["summary"]:
                        self.approved.add(details["id"])
                        issuer.approve(request["auth_req_id"])
                    elif ".deny" in details["summary"]:
                        issuer.deny(request["auth_req_id"])

    def _count(self, event):
        with self._lock:
            self.counts[event] += 1
