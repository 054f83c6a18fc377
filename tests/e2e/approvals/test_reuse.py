"""Neither a rollback nor a cancel gives an agent more than the user has allowed."""

import contextlib

import psycopg
import pytest

from e2e.approvals.support import NOTE, REFUND, refused


def test_a_call_that_is_rolled_back_has_used_its_approval(proxy, customer, shop, issuer):
    payouts = "SELECT last_value FROM payouts"
    before, call = shop.value(payouts), f"SELECT pay_out({customer.order}, 5)"
    with proxy.connect(customer.name) as agent:
        issuer.behave(auto_answer="approve")
        # What has committed cannot run again, so the approval is kept for the client's own retry.
        with pytest.raises(psycopg.errors.SerializationFailure):
            agent.execute(f"BEGIN; {NOTE}; COMMIT; {call}")
        issuer.behave(auto_answer="deny")
        for _ in range(3):
            with contextlib.suppress(psycopg.errors.InsufficientPrivilege):
                with agent.transaction(force_rollback=True):
                    agent.execute(call)
    assert shop.value(payouts) - before == 1


def test_a_cancelled_request_is_pending_while_the_user_can_still_answer(
    open_client, proxy, customer
):
    client = open_client("psycopg", proxy, customer)
    for number in [1, 2, 3]:
        waiting = client.start(REFUND, customer.order, 10)
        customer.asked(waiting, number)
        client.cancel()
        with refused("57014"):
            waiting.result(timeout=60)
    customer.issuer.behave(auto_answer="deny")
    with refused("42501", "approval_limit"):
        client.unit(REFUND, customer.order, 10)
