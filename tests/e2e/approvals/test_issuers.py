"""CIBA's three modes, with and without RFC 9396, and issuers that fail."""

import pytest

from e2e.approvals.support import REFUND, last_request, refused
from harness import free_port, http, wait_until


@pytest.fixture
def connect_in(open_client, start_proxy, issuer, customer):
    """Takes a delivery mode, and returns a client and the URL of its proxy's callback."""

    def connect_in(delivery, **settings):
        address = f"127.0.0.1:{free_port()}"
        callback = f"http://{address}/ciba"
        issuer.add_client(
            delivery, client_secret="secret", delivery=delivery, notification_endpoint=callback
        )
        config = {
            "issuer": {"ciba_mode": delivery, **settings},
            "callback": {"listen": address},
            "agents": {"support-bot": {"client_id": delivery, "client_secret": "secret"}},
        }
        return open_client("psycopg", start_proxy(config), customer), callback

    return connect_in


@pytest.mark.parametrize("details", [True, False], ids=["rfc9396", "key-bound"])
@pytest.mark.parametrize("delivery", ["poll", "ping", "push"])
def test_each_mode_approves_denies_and_expires(
    connect_in, customer, issuer, shop, delivery, details
):
    issuer.behave(authorization_details=details)
    client, _ = connect_in(delivery)
    polls = issuer.counts()["polls"]
    assert customer.approves(client.start(REFUND, customer.order, 10)) == ["10.00"]
    assert ("authorization_details" in last_request(issuer)) == details
    bound = "SELECT bound_by_issuer FROM deputy.approvals WHERE subject = %s"
    assert shop.value(bound, [customer.name]) == details

    customer.denies(client.start(REFUND, customer.order, 20))
    if delivery != "poll":
        assert issuer.counts()["polls"] - polls == {"ping": 2, "push": 0}[delivery]
    issuer.behave(request_lifetime=1)
    with refused("42501", "approval_expired"):
        client.unit(REFUND, customer.order, 30)
    assert customer.refunds() == ["10.00"]


@pytest.mark.parametrize("delivery", ["ping", "push"])
def test_a_callback_needs_the_bearer_token_of_its_own_request(
    connect_in, customer, issuer, delivery
):
    client, callback = connect_in(delivery)
    waiting = client.start(REFUND, customer.order, 10)
    (request,) = customer.asked(waiting)
    wait_until(lambda: client.notices)
    bearer = last_request(issuer)["client_notification_token"]
    for token, id in [(None, request["auth_req_id"]), ("x", request["auth_req_id"]), (bearer, "x")]:
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        denial = {"auth_req_id": id, "error": "access_denied"}
        assert http.request("POST", callback, json=denial, headers=headers).status == 401
    assert customer.approves(waiting) == ["10.00"]


def test_a_pushed_token_needs_the_id_token_that_ties_it_to_the_request(
    connect_in, customer, issuer
):
    client, callback = connect_in("push")
    waiting = client.start(REFUND, customer.order, 10)
    (request,) = customer.asked(waiting)
    pushed = {
        "auth_req_id": request["auth_req_id"],
        "token_type": "DPoP",
        "access_token": issuer.user_token(customer.name, scope="refunds:execute"),
        "id_token": issuer.user_token(customer.name, aud="push"),
    }
    bearer = last_request(issuer)["client_notification_token"]
    http.request("POST", callback, json=pushed, headers={"Authorization": f"Bearer {bearer}"})
    with refused("42501", "approval_unavailable"):
        waiting.result(timeout=60)
    assert customer.refunds() == []


def test_an_administrator_can_insist_that_the_issuer_binds(connect_in, customer, issuer, shop):
    shop.sql("SELECT deputy.require_approval('refunds:execute', issuer_must_bind => true)")
    try:
        issuer.behave(auto_answer="approve")
        connect_in("poll")[0].unit(REFUND, customer.order, 10)
        issuer.behave(authorization_details=False)
        with refused("42501", "approval_invalid"):
            connect_in("poll")[0].unit(REFUND, customer.order, 20)
    finally:
        shop.sql("SELECT deputy.require_approval('refunds:execute')")
    assert customer.refunds() == ["10.00"]


def test_a_step_up_token_for_the_application_is_exchanged_once_more(connect_in, customer, issuer):
    issuer.behave(step_up_audience="chat-app", authorization_details=False)
    client, _ = connect_in("poll")
    assert customer.approves(client.start(REFUND, customer.order, 10)) == ["10.00"]


def test_the_binding_message_is_the_whole_summary_or_the_code_alone(connect_in, customer, issuer):
    client, _ = connect_in("poll", binding_message="{code} {summary}", binding_message_limit=60)
    issuer.behave(auto_answer="approve")
    client.unit("UPDATE orders SET total = 1 WHERE id = %s", customer.order)
    assert last_request(issuer)["binding_message"][10:] == customer.approvals()[0]
    client.unit(REFUND, customer.order, 10)
    assert len(last_request(issuer)["binding_message"]) == len("K7QM-3XWD")


@pytest.mark.parametrize("fault", ["unavailable", "malformed", "oversized", "hang"])
def test_an_issuer_that_cannot_ask_fails_the_statement_alone(connect_in, customer, issuer, fault):
    client, _ = connect_in("poll", timeout="3s")
    issuer.behave(fault=fault, paths=["/backchannel"])
    with refused("42501", "approval_unavailable"):
        client.unit(REFUND, customer.order, 10)
    assert client.unit("SELECT count(*) FROM refunds") == ["0"]


def test_polling_outlasts_a_short_outage(connect_in, customer, issuer):
    client, _ = connect_in("poll")
    waiting = client.start(REFUND, customer.order, 10)
    customer.asked(waiting)
    issuer.behave(fault="unavailable", paths=["/token"])
    issuer.approve()
    with pytest.raises(TimeoutError):
        waiting.result(timeout=0.5)
    issuer.behave(fault=None)
    assert waiting.result(timeout=60) == ["10.00"]
