"""Calls and reads, which are asked about before they run."""

from e2e.approvals.support import REFUND, refused
from harness import wait_until

PAY_OUT = "SELECT pay_out(%s, %s)"
CARD = "SELECT number FROM cards"


def test_a_function_runs_only_after_approval_and_then_once(client, customer, shop):
    def payouts():
        return shop.value("SELECT last_value FROM payouts") - before

    before = shop.value("SELECT last_value FROM payouts")
    customer.denies(client.start(PAY_OUT, customer.order, 1000))
    assert payouts() == 0
    assert customer.approves(client.start(PAY_OUT, customer.order, 10)) == ["paid out"]
    assert payouts() == 1
    assert customer.approvals() == [f"call pay_out(order_id {customer.order}, amount 10)"]

    customer.denies(client.start(PAY_OUT, customer.order, 10))
    assert (payouts(), customer.refunds()) == (1, ["10.00"])


def test_a_function_is_not_called_for_each_row_under_one_approval(client, customer, issuer):
    issuer.behave(auto_answer="approve")
    with refused("42501", "function_not_allowed"):
        client.unit("SELECT pay_out(id, 10) FROM orders")
    assert customer.refunds() == []


def test_a_denied_read_shows_nothing(client, customer, shop):
    shop.sql("INSERT INTO cards VALUES (%s, '4111')", [customer.name])
    customer.denies(client.start(CARD))


def test_an_approved_read_holds_for_later_reads_but_not_for_writes(client, customer, shop, issuer):
    shop.sql("INSERT INTO cards VALUES (%s, '4111')", [customer.name])
    assert customer.approves(client.start(CARD)) == ["4111"]
    issuer.behave(auto_answer="deny")
    assert [client.unit(CARD) for _ in range(3)] == [["4111"]] * 3
    with refused("42501", "approval_denied"):
        client.unit(REFUND, customer.order, 10)
    assert customer.approvals() == ["read with the scope cards:read for 120 s"]


def test_an_approved_read_ends_after_120_seconds(open_client, proxy, customer, issuer):
    client = open_client("psycopg", proxy, customer)
    issuer.behave(iat_offset=-115)
    customer.approves(client.start(CARD))
    issuer.behave(auto_answer="deny")
    with refused("42501", "approval_denied"):
        wait_until(lambda: client.execute(CARD), interval=0.2)


def test_an_approved_read_holds_for_its_connection_alone(open_client, proxy, customer):
    customer.approves(open_client("psycopg", proxy, customer).start(CARD))
    customer.denies(open_client("psycopg", proxy, customer).start(CARD))
