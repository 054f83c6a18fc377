"""What the agent and the application are told: the NOTICE and the webhook."""

import base64
import json
import unicodedata

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from e2e.approvals.clients import in_background
from e2e.approvals.support import REFUND, last_request
from harness import free_port, wire
from harness.http import Receiver

SECRET = "whsec_" + base64.b64encode(b"thirty-two bytes for a test hook").decode()


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture
def proxy(start_proxy, receiver):
    webhook = {"url": receiver.url, "secret": SECRET}
    return start_proxy({"agents": {"support-bot": {"webhook": webhook}}})


def verified(receiver):
    headers, body = receiver.next_raw()
    with pytest.raises(WebhookVerificationError):
        Webhook(SECRET).verify(body + b" ", dict(headers))
    return Webhook(SECRET).verify(body, dict(headers))


@pytest.mark.parametrize("outcome", ["approved", "denied", "expired", "cancelled"])
def test_the_webhook_tells_of_the_request_and_then_of_its_outcome(
    open_client, proxy, receiver, customer, issuer, outcome
):
    issuer.behave(request_lifetime=3 if outcome == "expired" else 120)
    client = open_client("psycopg", proxy, customer)
    client.start("UPDATE orders SET total = 1 WHERE id = %s", customer.order)
    requested = verified(receiver)
    data = requested["data"]
    assert requested["type"] == "approval.requested"
    assert data["summary"] == f"orders {customer.order}: total 50.00 → 1.00"
    assert (data["agent"], data["user"]["subject"]) == ("support-bot", customer.name)
    assert data["code"] == last_request(issuer)["binding_message"]

    match outcome:
        case "approved":
            issuer.approve(data["auth_req_id"])
        case "denied":
            issuer.deny(data["auth_req_id"])
        case "cancelled":
            client.cancel()
    resolved = verified(receiver)
    assert (resolved["type"], resolved["data"]) == (
        "approval.resolved",
        data | {"outcome": outcome},
    )


def test_the_notice_arrives_while_the_user_is_asked(proxy, customer):
    with proxy.wire(customer.name) as client:
        client.send(wire.query(REFUND % (customer.order, 10)))
        notice = client.until(b"N")[-1].fields
    (request,) = customer.pending()
    detail = json.loads(notice["D"])
    assert notice["M"].startswith("approval_pending: ") and detail["summary"] in notice["M"]
    assert detail == {
        "reason": "approval_pending",
        "code": request["binding_message"],
        "kind": "changes",
        "scopes": ["refunds:execute"],
        "summary": request["authorization_details"][0]["summary"],
        "expires_in": 120,
    }
    assert request["auth_req_id"] not in str(notice)


def test_a_value_cannot_fake_a_line_or_hide_text(proxy, receiver, customer):
    reason = 'gift"\norders 1: nothing changes\r\x1b[2K\u202e\u200b\u2028' + "x" * 2000 + "end"
    with proxy.connect(customer.name) as connection:
        insert = "INSERT INTO refunds (order_id, amount, reason) VALUES (%s, 10, %s)"
        waiting = in_background(connection.execute, insert, [customer.order, reason])
        summary = verified(receiver)["data"]["summary"]
        customer.approves(waiting)
    assert [c for c in summary if unicodedata.category(c) in ["Cc", "Cf", "Zl", "Zp"]] == []
    assert 'gift\\"' in summary and "x" * 2000 + 'end"' in summary


def test_the_user_is_shown_the_columns_that_the_agent_is_not(
    open_client, proxy, receiver, customer, shop
):
    shop.sql("INSERT INTO vouchers VALUES (DEFAULT, %s, 'SECRET-CODE')", [customer.name])
    client = open_client("psycopg", proxy, customer)
    customer.approves(client.start("DELETE FROM vouchers"))
    assert "SECRET-CODE" in verified(receiver)["data"]["summary"]
    (notice,) = client.notices
    assert "delete vouchers" in notice and "SECRET-CODE" not in notice


def test_an_absent_receiver_does_not_hold_up_an_approval(open_client, start_proxy, customer):
    webhook = {"url": f"http://127.0.0.1:{free_port()}/", "secret": SECRET}
    proxy = start_proxy({"agents": {"support-bot": {"webhook": webhook}}})
    client = open_client("psycopg", proxy, customer)
    assert customer.approves(client.start(REFUND, customer.order, 10)) == ["10.00"]


@pytest.mark.parametrize("encoding", ["LATIN1", "SJIS", "SQL_ASCII"])
def test_a_client_whose_encoding_cannot_show_the_summary_is_approved_too(
    open_client, proxy, receiver, customer, encoding
):
    client = open_client("psycopg", proxy, customer)
    client.execute(f"SET client_encoding = '{encoding}'")
    insert = "INSERT INTO refunds (order_id, amount, reason) VALUES (%s, 10, chr(128512))"
    customer.approves(client.start(insert, customer.order))
    customer.approves(client.start("UPDATE orders SET total = 1 WHERE id = %s", customer.order))
    assert "😀" in verified(receiver)["data"]["summary"]
    assert len(customer.approvals()) == len(client.notices) == 2
