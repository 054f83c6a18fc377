"""Many users over few backends never see one another."""

import random

import pytest

from e2e.proxy.helpers import METRICS, backends, metric
from harness import wait_until, wire
from harness.wire import SYNC, bind, execute, parse, query

USERS, TRANSACTIONS, BATCH = 50, 100_000, 20
READ = "SELECT owner_sub FROM notes"
WRITE = "UPDATE notes SET edits = edits + 1 RETURNING owner_sub"
UNNAMED = [parse(READ), bind(), execute()]
NAMED = [bind([], "read"), execute()]

# Messages, and the tags of the replies. Each is one transaction, and each row must be its user's.
WORK = [
    ([query(READ)], "TDCZ"),
    ([*UNNAMED, SYNC], "12DCZ"),
    ([*NAMED, SYNC], "2DCZ"),
    ([query(WRITE)], "TDCZ"),
    ([query(f"{READ}; SELECT 1 / 0")], "TDCEZ"),
    ([parse("SELECT nonsense"), *NAMED, SYNC], "EZ"),
    ([query("BEGIN"), *NAMED, SYNC, query("COMMIT")], "CZ2DCZCZ"),
    ([query(f"BEGIN; {WRITE}; SELECT 1 / 0"), query("ROLLBACK")], "CTDCEZCZ"),
    ([query(f"BEGIN; COMMIT; {READ}")], "CCTDCZ"),
]
LAST_WORDS = [[query(f"BEGIN; {WRITE}")], [*UNNAMED], [query(READ)[:9]], [wire.TERMINATE]]


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("threads", "transactions"), [(1, TRANSACTIONS), (4, TRANSACTIONS // 10)])
def test_50_users_over_a_pool_of_2_never_see_one_another(
    start_proxy, shop, issuer, threads, transactions
):
    shop.sql(f"""
        CREATE TABLE notes (owner_sub text PRIMARY KEY, edits int NOT NULL DEFAULT 0);
        INSERT INTO notes SELECT 'user' || n FROM generate_series(0, {USERS - 1}) n;
        SELECT deputy.protect('notes', read => 'orders:read', update => 'orders:read')""")
    proxy = start_proxy({"threads": threads, "database": {"pool_size": 2}} | METRICS)
    tokens = {f"user{n}": issuer.user_token(f"user{n}") for n in range(USERS)}
    chance, edits = random.Random(2), dict.fromkeys(tokens, 0)

    def connect(user):
        client = proxy.wire(token=tokens[user])
        client.send(parse(READ, "read"), SYNC)
        assert wire.tags(client.until_ready()) == "1Z"
        return client

    clients = {user: connect(user) for user in tokens}
    for _ in range(transactions // (USERS * BATCH)):
        batches = {user: chance.choices(WORK, k=BATCH) for user in clients}
        for user, batch in batches.items():
            clients[user].send(*(message for messages, _ in batch for message in messages))
        for user, batch in batches.items():
            expected = "".join(tags for _, tags in batch)
            replies = [clients[user].read() for _ in expected]
            assert wire.tags(replies) == expected
            assert set(wire.rows(replies)) == {(user,)}
            edits[user] += batch.count(WORK[3])
            if chance.random() < 0.04:
                clients[user].send(*chance.choice(LAST_WORDS))
                clients[user].close()
                clients[user] = connect(user)

    assert metric(proxy, "transactions_total") >= transactions
    assert dict(shop.sql("SELECT owner_sub, edits FROM notes")) == edits
    wait_until(lambda: backends(shop) == backends(shop, "idle"), what="all backends to be idle")
    assert len(backends(shop)) <= 2
