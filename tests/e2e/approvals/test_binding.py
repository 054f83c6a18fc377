"""An approval is good for one change, by one user, in one database, once.

Where a test needs an approval to be presented for something else, the issuer puts the
`authorization_details` of one request into the token of another.
"""

import pytest

from e2e.approvals.clients import Refused
from e2e.approvals.support import REFUND, Customer, open_shop, refused
from harness import wait_until


def replay(issuer, request):
    issuer.behave(claims={"authorization_details": request["authorization_details"]})


def approved_refund(client, customer):
    waiting = client.start(REFUND, customer.order, 10)
    (request,) = customer.asked(waiting)
    customer.approves(waiting)
    return request


def unspent_request(client, customer):
    waiting = client.start(REFUND, customer.order, 10)
    (request,) = customer.asked(waiting)
    customer.denies(waiting)
    return request


@pytest.fixture(params=[True, False], ids=["rfc9396", "key-bound"])
def any_issuer(request, issuer):
    """Comes before `client`, since the proxy reads what the issuer offers at the first login."""
    issuer.behave(authorization_details=request.param)


def test_it_does_not_fit_an_amount_that_has_changed(any_issuer, client, customer, shop):
    whole = "INSERT INTO refunds (order_id, amount) SELECT id, total FROM orders WHERE id = %s"
    waiting = client.start(whole, customer.order)
    customer.asked(waiting)
    shop.sql("UPDATE orders SET total = 5000 WHERE id = %s", [customer.order])
    with refused("42501", "changed_since_approval"):
        customer.approves(waiting)
    assert customer.refunds() == customer.approvals() == []


def test_it_does_not_fit_another_row(any_issuer, client, customer, shop):
    first_paid = "SELECT min(id) FROM orders WHERE status = 'paid'"
    waiting = client.start(f"UPDATE orders SET status = 'refunded' WHERE id = ({first_paid})")
    customer.asked(waiting)
    shop.sql("UPDATE orders SET status = 'shipped' WHERE id = %s", [customer.order])
    with refused("42501", "changed_since_approval"):
        customer.approves(waiting)
    assert client.unit("SELECT status FROM orders ORDER BY id") == ["shipped", "paid"]


def test_a_row_that_changed_meanwhile_is_not_overwritten(any_issuer, client, customer, shop):
    waiting = client.start("UPDATE orders SET status = 'refunded' WHERE id = %s", customer.order)
    customer.asked(waiting)
    shop.sql("UPDATE orders SET status = 'shipped' WHERE id = %s", [customer.order])
    with refused("42501", "changed_since_approval"):
        customer.approves(waiting)
    assert client.unit("SELECT status FROM orders ORDER BY id") == ["shipped", "paid"]


def test_the_token_for_one_amount_does_not_pay_another(client, customer, issuer):
    replay(issuer, unspent_request(client, customer))
    with refused("42501", "changed_since_approval"):
        customer.approves(client.start(REFUND, customer.order, 1000))
    assert customer.refunds() == []


def test_another_users_token_is_no_approval(any_issuer, client, customer, issuer):
    issuer.behave(claims={"sub": "bob"})
    with refused("42501", "approval_invalid"):
        customer.approves(client.start(REFUND, customer.order, 10))
    assert customer.refunds() == []


@pytest.fixture(scope="module")
def other_shop(shared_shop, shared_issuer):
    with shared_shop.cluster.database() as db:
        yield open_shop(db, shared_issuer)


def test_it_does_not_fit_the_same_change_in_another_database(
    client, connect, customer, issuer, other_shop, start_proxy
):
    same_order = "INSERT INTO orders (id, owner_sub, total) VALUES (%s, %s, 50)"
    other_shop.sql(same_order, [customer.order, customer.name])
    elsewhere = connect(start_proxy(db=other_shop))
    here = unspent_request(client, customer)
    replay(issuer, here)
    waiting = elsewhere.start(REFUND, customer.order, 10)
    (there,) = customer.asked(waiting)
    assert len({r["authorization_details"][0]["summary"] for r in [here, there]}) == 1
    with refused("42501", "changed_since_approval"):
        customer.approves(waiting)
    assert other_shop.value("SELECT count(*) FROM refunds") == 0


def test_it_is_good_for_120_seconds(any_issuer, client, customer, issuer):
    issuer.behave(iat_offset=-60)
    customer.approves(client.start(REFUND, customer.order, 10))
    issuer.behave(iat_offset=-121)
    with refused("42501", "approval_expired"):
        customer.approves(client.start(REFUND, customer.order, 20))
    assert customer.refunds() == ["10.00"]


def test_the_same_change_again_is_asked_about_again(any_issuer, client, customer):
    approved_refund(client, customer)
    customer.denies(client.start(REFUND, customer.order, 10))
    assert customer.refunds() == ["10.00"]


@pytest.mark.parametrize("crash", [False, True], ids=["at-once", "after-a-crash"])
def test_a_spent_approval_stays_spent(client, customer, issuer, shop, crash):
    replay(issuer, approved_refund(client, customer))
    if crash:
        shop.cluster.crash()
    with refused("42501", "approval_spent"):
        customer.approves(client.start(REFUND, customer.order, 10))
    assert customer.refunds() == ["10.00"]


def test_of_two_racing_transactions_with_one_approval_one_commits(
    connect, start_proxy, customer, issuer, shop
):
    proxy = start_proxy({"database": {"pool_size": 4}})
    racers = [connect(proxy).start(REFUND, customer.order, 10) for _ in range(2)]
    replay(issuer, customer.asked(racers[0], 2)[0])
    with shop.connect(autocommit=False) as starter:
        starter.execute("LOCK deputy.approvals IN SHARE MODE")
        issuer.answer_all("approve")
        blocked = "SELECT count(*) FROM pg_locks WHERE NOT granted"
        wait_until(lambda: shop.value(blocked) == 2, what="both to reach the spending")
    (loss,) = [error for racer in racers if (error := racer.exception(timeout=60))]
    assert isinstance(loss, Refused) and str(loss).startswith("42501 approval_spent")
    assert (customer.refunds(), len(customer.approvals())) == (["10.00"], 1)


def test_an_approval_that_arrives_after_a_crash_commits_once(client, customer, shop):
    waiting = client.start(REFUND, customer.order, 10)
    customer.asked(waiting)
    shop.cluster.crash()
    assert customer.approves(waiting) == customer.refunds() == ["10.00"]


def test_a_token_with_the_scope_is_no_approval(connect, start_proxy, customer, issuer):
    def agent(may_request):
        scopes = ["orders:read", "refunds:execute"]
        config = {"agents": {"support-bot": {"scopes": scopes, "may_request": may_request}}}
        return connect(start_proxy(config))

    without_asking = agent([])
    assert "refunds:execute" in without_asking.unit("SELECT deputy.claims() ->> 'scope'")[0]
    with refused("42501"):
        without_asking.unit(REFUND, customer.order, 10)
    assert customer.pending() == []
    customer.denies(agent(["refunds:execute"]).start(REFUND, customer.order, 10))
    assert customer.refunds() == []


def test_one_customers_approval_does_not_answer_anothers_request(connect, proxy, customer, shop):
    other = Customer(shop, customer.issuer)
    theirs = connect(proxy, other).start(REFUND, other.order, 10)
    other.asked(theirs)
    customer.approves(connect(proxy).start(REFUND, customer.order, 10))
    other.denies(theirs)
    assert (customer.refunds(), other.refunds()) == (["10.00"], [])


def test_what_a_trigger_stamps_must_be_ignored(open_client, proxy, customer, shop):
    shop.sql("INSERT INTO addresses VALUES (%s, 'Oslo')", [customer.name])
    client, move = open_client("psycopg", proxy, customer), "UPDATE addresses SET city = 'Bergen'"
    with refused("42501", "changed_since_approval"):
        customer.approves(client.start(move))
    shop.sql("SELECT deputy.require_approval('refunds:execute', '{addresses.updated_at}')")
    try:
        customer.approves(client.start(move))
    finally:
        shop.sql("SELECT deputy.require_approval('refunds:execute')")
    assert customer.approvals() == [f"addresses {customer.name}: city Oslo → Bergen"]
