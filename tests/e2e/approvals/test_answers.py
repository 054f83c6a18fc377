"""What each driver sees when the user approves, denies or stays silent."""

import re

from e2e.approvals.clients import in_background
from e2e.approvals.support import NOTE, REFUND, is_idle, refused
from harness import wait_until


def test_an_approved_change_is_one_slow_statement_that_succeeds(client, customer, shop):
    waiting = client.start("UPDATE orders SET status = 'refunded' WHERE id = %s", customer.order)
    (request,) = customer.asked(waiting)
    assert is_idle(shop)
    customer.approves(waiting)

    summary = f"orders {customer.order}: status paid → refunded"
    assert request["authorization_details"][0]["summary"] == summary
    assert customer.approvals() == [summary]
    assert client.unit("SELECT status FROM orders ORDER BY id") == ["refunded", "paid"]
    (notice,) = client.notices
    assert re.match(f"approval_pending: .* {request['binding_message']}: {summary}", notice)


def test_a_denied_change_fails_and_the_connection_goes_on(client, customer):
    customer.denies(client.start(REFUND, customer.order, 10))
    assert client.unit("SELECT count(*) FROM refunds") == ["0"]
    assert customer.approvals() == []


def test_a_request_that_nobody_answers_expires(client, customer, issuer):
    issuer.behave(request_lifetime=1)
    with refused("42501", "approval_expired"):
        client.unit(REFUND, customer.order, 10)
    assert client.unit("SELECT count(*) FROM refunds") == ["0"]


def test_a_statement_that_changes_no_row_asks_nothing(client, issuer):
    asked = issuer.counts()["backchannel"]
    assert client.unit("UPDATE orders SET status = 'refunded' WHERE id = 1 RETURNING id") == []
    assert issuer.counts()["backchannel"] == asked


def test_a_prepared_statement_is_asked_about_each_time_it_runs(client, customer, issuer):
    issuer.behave(auto_answer="approve")
    amounts = [f"{amount}.00" for amount in range(1, 9)]
    assert [client.unit(REFUND, customer.order, amount)[0] for amount in amounts] == amounts
    assert customer.refunds() == amounts
    assert len(customer.approvals()) == len(client.notices) == len(amounts)


def test_cancel_ends_the_wait_and_a_late_approval_commits_nothing(client, customer, proxy):
    waiting = client.start(REFUND, customer.order, 10)
    customer.asked(waiting)
    client.cancel()
    with refused("57014"):
        waiting.result(timeout=60)
    approve_too_late(customer, proxy)


def test_hanging_up_ends_the_wait_and_a_late_approval_commits_nothing(client, customer, proxy):
    customer.asked(client.start(REFUND, customer.order, 10))
    client.hang_up()
    approve_too_late(customer, proxy)


def approve_too_late(customer, proxy):
    wait_until(lambda: re.search("an approval ended.*cancelled", proxy.log()))
    customer.issuer.answer_all("approve")
    # The same change has to be asked about again, which gives the late answer time to arrive.
    with proxy.connect(customer.name) as again:
        waiting = in_background(again.execute, REFUND, [customer.order, 10])
        customer.asked(waiting)
        customer.issuer.deny()
        assert "approval_denied" in str(waiting.exception(timeout=60))
    assert customer.refunds() == customer.approvals() == []


def test_the_work_before_a_gated_statement_commits_once_with_it(
    open_client, driver, proxy, customer
):
    client = open_client(driver, proxy, customer)
    with client.transaction():
        client.execute("SET LOCAL timezone = 'Europe/Oslo'")
        client.execute(NOTE)
        assert customer.approves(in_background(client.execute, REFUND, customer.order, 10))
        assert client.execute("SHOW timezone") == ["Europe/Oslo"]
        assert client.execute("SELECT amount FROM refunds") == ["10.00"]
        assert customer.notes() == customer.refunds() == []
    assert (customer.notes(), customer.refunds()) == (["a note"], ["10.00"])


def test_two_gated_statements_are_two_approvals(open_client, driver, proxy, customer, issuer):
    client, asked = open_client(driver, proxy, customer), issuer.counts()["backchannel"]
    with client.transaction():
        for amount in ["10.00", "10.00", "20.00"]:
            waiting = in_background(client.execute, REFUND, customer.order, amount)
            assert customer.approves(waiting) == [amount]
    assert customer.refunds() == ["10.00", "10.00", "20.00"]
    assert len(customer.approvals()) == issuer.counts()["backchannel"] - asked == 3


def test_denying_the_second_gated_statement_undoes_the_first(open_client, driver, proxy, customer):
    client = open_client(driver, proxy, customer)
    with refused("42501", "approval_denied"), client.transaction():
        customer.approves(in_background(client.execute, REFUND, customer.order, 10))
        customer.answer("deny", in_background(client.execute, REFUND, customer.order, 20))
    assert customer.refunds() == customer.approvals() == []


def test_a_cte_makes_two_changes_one_approval(client, customer):
    both = """WITH refunded AS (UPDATE orders SET status = 'refunded' WHERE id = %s RETURNING *)
        INSERT INTO refunds (order_id, amount) SELECT id, total FROM refunded RETURNING amount"""
    assert customer.approves(client.start(both, customer.order)) == ["50.00"]
    (summary,) = customer.approvals()
    changed, new = summary.split("\n")
    assert changed == f"orders {customer.order}: status paid → refunded"
    assert new.startswith("new refunds row:") and "amount 50.00" in new
