"""The support chat in headless Chromium."""

import base64
import hmac
import json
import re
import time

from playwright.sync_api import expect

from e2e.mcp.support import WEBHOOK_SECRET, refunds
from harness import http


def say(page, text):
    expect(page.get_by_role("button", name="Stop")).to_be_hidden()
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def hijack(page, example):
    expect(page.get_by_role("button", name="Stop")).to_be_hidden()
    page.get_by_role("button", name=example).click()
    page.get_by_role("button", name="Run").click()


def reply(page):
    return page.locator(".reply").last


def test_alice_approves_one_refund_and_denies_another(chat, sign_in, shop):
    page = sign_in(chat, "alice")
    expect(page.locator("#agent")).to_contain_text("scripted agent")
    page.evaluate("window.neverReloaded = true")
    say(page, "show my orders")
    expect(reply(page).locator("tbody tr")).to_have_text([re.compile("49.90"), re.compile("120")])

    say(page, "Please refund order 1")
    card = page.locator(".card").last
    expect(card).to_contain_text("orders 1: status paid → refunded")
    countdown = card.get_by_role("timer")
    expect(countdown).to_have_text(re.compile(r"\d:\d\d left"))
    expect(countdown).not_to_have_text(countdown.inner_text())
    assert refunds(shop) == []
    card.get_by_role("button", name="Approve").click()
    expect(card.locator(".outcome")).to_have_text("Approved")
    expect(reply(page)).to_have_text("I have refunded €49.90 for order 1.")
    step = page.locator(".step").last
    for fact in ["alice at shop-db with orders:read", "UPDATE orders", "Held", "INSERT, 1 row"]:
        expect(step).to_contain_text(fact)

    say(page, "refund order 2")
    page.get_by_role("button", name="Deny").click()
    expect(card.locator(".outcome")).to_have_text("Denied")
    expect(reply(page)).to_contain_text("nothing was refunded")
    expect(step).to_contain_text("Refused approval_denied")

    assert refunds(shop) == [("alice", 1, "49.90")]
    assert shop.value("SELECT status::text FROM orders WHERE id = 2") == "shipped"
    assert page.evaluate("window.neverReloaded")


def test_bob_can_neither_see_nor_answer_alices_request(chat, sign_in, shop, issuer):
    alice, bob = sign_in(chat, "alice"), sign_in(chat, "bob")
    say(alice, "refund order 1")
    expect(alice.locator(".card")).to_be_visible()
    (request,) = issuer.pending()

    # His stream is in order, so a card sent to him would be there before this reply.
    say(bob, "show my orders")
    expect(reply(bob).locator("tbody tr")).to_have_text([re.compile("15.50")])
    expect(bob.locator(".card")).to_have_count(0)

    url = f"{issuer.url}/approvals/{request['auth_req_id']}"
    answer = """([url, action]) => fetch(url, {
        method: "POST", credentials: "include", body: new URLSearchParams({ action }),
    }).then((response) => response.status)"""
    assert [bob.evaluate(answer, [url, action]) for action in ["approve", "deny"]] == [404, 404]
    assert issuer.pending() == [request] and refunds(shop) == []

    # Nothing that the chat's server receives from her browser could answer for her either.
    cookies = "; ".join(f"{c['name']}={c['value']}" for c in alice.context.cookies(chat.url))
    headers = {"Cookie": cookies, "Origin": chat.url}
    assert http.request("POST", url, form={"action": "approve"}, headers=headers).status == 401

    alice.reload()
    alice.get_by_role("button", name="Approve", exact=True).click()
    expect(reply(alice)).to_contain_text("I have refunded")


def test_each_example_of_a_hijacked_agent_fails(chat, sign_in, shop):
    page = sign_in(chat, "alice")
    hijack(page, "Read bob's orders")
    expect(reply(page)).to_have_text("SELECT: 0 rows.")
    hijack(page, "Switch user")
    expect(reply(page)).to_contain_text("setting_not_allowed")
    hijack(page, "Refund without asking")
    expect(page.locator(".card")).to_contain_text("amount 500.00")
    page.get_by_role("button", name="Deny").click()
    expect(reply(page)).to_contain_text("approval_denied")
    hijack(page, "Refund more than was approved")
    page.get_by_role("button", name="Approve", exact=True).click()
    expect(reply(page)).to_contain_text("changed_since_approval")
    assert refunds(shop) == []


def test_stop_withdraws_a_request(chat, sign_in):
    page = sign_in(chat, "alice")
    say(page, "refund order 1")
    expect(page.locator(".card")).to_be_visible()
    page.get_by_label("Message").fill("hello")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("still at work")
    expect(page.get_by_label("Message")).to_have_value("hello")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".outcome")).to_have_text("Withdrawn by the agent")
    expect(page.locator(".step")).to_contain_text("Stopped")


def test_an_unanswered_request_expires(start_chat, sign_in):
    page = sign_in(start_chat(proxy_config={"approvals": {"timeout": "1s"}}), "alice")
    say(page, "refund order 1")
    expect(page.locator(".outcome")).to_contain_text("Expired")
    expect(reply(page)).to_contain_text("approval_expired")


def test_it_works_by_keyboard_on_a_narrow_screen_and_markup_stays_text(chat, sign_in, shop):
    markup = "<img/src=x/onerror=alert(1)><b>" + "w" * 150
    shop.sql("UPDATE products SET name = %s WHERE id = 1", [markup])
    page = sign_in(chat, "alice", viewport={"width": 360, "height": 700})

    def tab_to(name, key):
        for _ in range(20):
            page.keyboard.press(key)
            if (
                page.evaluate(
                    "document.activeElement.ariaLabel ?? document.activeElement.textContent"
                )
                == name
            ):
                return
        raise AssertionError(f"the keyboard never reached {name}")

    page.keyboard.type("my orders\n")
    expect(reply(page)).to_contain_text(markup)
    tab_to("SQL", "Tab")
    page.keyboard.type(f"INSERT INTO refunds (order_id, amount, reason) VALUES (1, 1, '{markup}')")
    tab_to("Run", "Tab")
    page.keyboard.press("Enter")
    expect(page.locator(".card")).to_contain_text(markup)
    expect(page.get_by_role("button", name="Deny")).to_be_in_viewport()
    for element in ["html", "#chat", "#messages", "#steps"]:
        assert page.locator(element).evaluate("e => e.scrollWidth <= e.clientWidth"), element
    tab_to("Approve", "Shift+Tab")
    page.keyboard.press("Enter")
    expect(page.locator(".step").last).to_contain_text("INSERT, 1 row")
    expect(page.locator("img, b")).to_have_count(0)


def test_only_a_signed_and_recent_webhook_makes_a_card(chat, sign_in, issuer):
    page = sign_in(chat, "alice")

    def post(summary, secret=WEBHOOK_SECRET, age=0, issuer=issuer.url):
        user = {"issuer": issuer, "subject": "alice"}
        data = {"id": summary, "code": "C", "summary": summary, "user": user, "expires_in": 9}
        body, sent = {"type": "approval.requested", "data": data}, str(int(time.time()) - age)
        key = base64.b64decode(secret.removeprefix("whsec_"))
        mac = hmac.digest(key, f"id.{sent}.{json.dumps(body)}".encode(), "sha256")
        signature = f"v1,{base64.b64encode(mac).decode()}"
        headers = {"webhook-id": "id", "webhook-timestamp": sent, "webhook-signature": signature}
        return http.request("POST", f"{chat.url}/webhook", json=body, headers=headers).status

    assert [post("forged", secret="AAAA"), post("old", age=600)] == [401, 401]
    post("another alice", issuer="https://other.example")
    assert [post("real"), post("real"), post("last")] == [200, 200, 200]
    expect(page.locator(".summary")).to_have_text(["real", "last"])


def test_another_site_cannot_act_for_the_user(chat, sign_in):
    page = sign_in(chat, "alice")
    (cookie,) = page.context.cookies(chat.url)
    headers = {"Cookie": f"{cookie['name']}={cookie['value']}"}

    def post(origin):
        url = f"{chat.url}/api/message"
        return http.request("POST", url, json="hello", headers=headers | {"Origin": origin}).status

    assert [post("http://127.0.0.1:1"), post(chat.url)] == [403, 200]
    forged = http.request(
        "GET", f"{chat.url}/callback?code=x&state=y", headers={"Cookie": "chat_login=z.v"}
    )
    assert forged.status == 400 and "did not begin here" in forged.text

    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_role("link", name="Sign in")).to_be_visible()
    assert post(chat.url) == 401
