"""An agent cannot wear a user down, and people who think cost the database nothing."""

import itertools

import pytest

from e2e.approvals.support import REFUND, Customer, is_idle, refused
from harness import wait_until


@pytest.fixture
def connect(open_client, customer):
    return lambda proxy, customer=customer: open_client("psycopg", proxy, customer)


def test_a_user_has_at_most_three_requests_to_answer(connect, proxy, customer, shop, issuer):
    waiting = [connect(proxy).start(REFUND, customer.order, amount) for amount in [1, 2, 3]]
    customer.asked(waiting[0], 3)
    fourth = connect(proxy)
    with refused("42501", "approval_limit"):
        fourth.unit(REFUND, customer.order, 4)
    assert len(customer.pending()) == 3

    other = Customer(shop, issuer)
    assert other.approves(connect(proxy, other).start(REFUND, other.order, 5)) == ["5.00"]
    issuer.answer_all("approve")
    assert [statement.result(timeout=60) for statement in waiting] == [["1.00"], ["2.00"], ["3.00"]]
    assert customer.approves(fourth.start(REFUND, customer.order, 4)) == ["4.00"]


def test_a_user_is_asked_at_most_thirty_times_an_hour(connect, proxy, customer, issuer):
    issuer.behave(auto_answer="deny")
    client, asked = connect(proxy), issuer.counts()["backchannel"]
    for amount in range(1, 31):
        with refused("42501", "approval_denied"):
            client.unit(REFUND, customer.order, amount)
    with refused("42501", "approval_limit"):
        connect(proxy).unit(REFUND, customer.order, 31)
    assert issuer.counts()["backchannel"] - asked == 30


def test_cancelled_requests_count_too(connect, start_proxy, customer):
    client = connect(start_proxy({"approvals": {"max_per_hour": 2}}))
    for number in [1, 2]:
        waiting = client.start(REFUND, customer.order, 10)
        customer.asked(waiting, number)
        client.cancel()
        with refused("57014"):
            waiting.result(timeout=60)
    with refused("42501", "approval_limit"):
        client.unit(REFUND, customer.order, 10)


def test_a_denial_pauses_that_change_however_it_is_written(connect, proxy, customer):
    customer.denies(connect(proxy).start(REFUND, customer.order, 10))
    again = connect(proxy)
    again.execute("SET timezone = 'Asia/Tokyo'")
    with refused("42501", "approval_paused"):
        again.unit("INSERT INTO refunds (amount, order_id) SELECT 5 + 5, min(id) FROM orders")
    assert customer.approves(again.start(REFUND, customer.order, 9)) == ["9.00"]


def test_a_pause_ends(connect, start_proxy, customer, issuer):
    client = connect(start_proxy({"approvals": {"denial_pause": "1s"}}))
    customer.denies(client.start(REFUND, customer.order, 10))
    issuer.behave(auto_answer="approve")
    wait_until(lambda: not client.start(REFUND, customer.order, 10).exception(), interval=0.2)
    assert customer.refunds() == ["10.00"]


def test_a_change_too_large_to_show_is_refused_without_asking(connect, proxy, customer):
    many = "INSERT INTO refunds (order_id, amount) SELECT %s, n FROM generate_series(1, 1000) n"
    with refused("42501", "change_too_large"):
        connect(proxy).unit(many, customer.order)
    assert customer.pending() == []


@pytest.mark.timeout(300)
def test_500_pending_approvals_hold_no_backend_and_no_lock(open_client, start_proxy, shop, issuer):
    issuer.behave(interval=3)
    proxy = start_proxy({"database": {"pool_size": 2}, "approvals": {"max_pending": 10}})
    customers = [Customer(shop, issuer) for _ in range(50)]
    kinds = itertools.cycle(itertools.product(["psql", "psycopg", "pgjdbc"], [False, True]))
    clients = [
        (open_client(driver, proxy, customer, explicit), customer, amount)
        for customer in customers
        for amount, (driver, explicit) in zip(range(1, 11), kinds, strict=False)
    ]
    waiting = [client.start(REFUND, customer.order, amount) for client, customer, amount in clients]
    issuer.wait_pending(500)

    assert is_idle(shop)
    with proxy.connect("bob") as bob:
        for _ in range(50):
            assert bob.execute("SELECT id FROM orders").fetchall() == [(3,)]
    assert not any(statement.done() for statement in waiting)

    issuer.answer_all("approve")
    results = [statement.result(timeout=120) for statement in waiting]
    assert results == [[f"{amount}.00"] for _, _, amount in clients]
    assert {(len(c.refunds()), len(c.approvals())) for c in customers} == {(10, 10)}
