"""The chat's model loop, against a stand-in for an OpenAI-compatible endpoint."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

from e2e.mcp.support import refunds
from e2e.mcp.test_chat import reply, say

API_KEY = "stand-in-key"


class StandIn(BaseHTTPRequestHandler):
    """Gives its server's `answers` in turn: a message, or a status to fail with."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body)
        answer = self.server.answers.pop(0)
        if (self.path, self.headers["Authorization"]) != (
            "/v1/chat/completions",
            f"Bearer {API_KEY}",
        ):
            answer = 404
        if isinstance(answer, int):
            return self.send_error(answer, explain=API_KEY)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(
            json.dumps({"choices": [{"message": {"role": "assistant", **answer}}]}).encode()
        )


@pytest.fixture
def model():
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.requests, server.answers = [], []
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield server
        server.shutdown()


@pytest.fixture
def page(model, start_chat, sign_in):
    url = f"http://127.0.0.1:{model.server_port}/v1/"
    env = {"OPENAI_BASE_URL": url, "OPENAI_MODEL": "stand-in", "OPENAI_API_KEY": API_KEY}
    return sign_in(start_chat(env), "alice")


def calls(**arguments):
    functions = [{"name": name, "arguments": text} for name, text in arguments.items()]
    return {"tool_calls": [{"id": f["name"], "type": "function", "function": f} for f in functions]}


def tool_answers(request):
    answers = [message for message in request["messages"] if message["role"] == "tool"]
    return {answer["tool_call_id"]: json.loads(answer["content"]) for answer in answers}


def test_a_model_drives_the_tools_and_the_user_still_decides(model, page, shop):
    model.answers += [
        calls(describe_schema="", get_orders="{}"),
        calls(refund_order='{"order_id": 1, "reason": "it leaks"}'),
        {"content": "Your <b>kettle</b> is refunded."},
        {"content": "You are welcome."},
    ]
    expect(page.locator("#agent")).to_contain_text("The model stand-in")
    say(page, "my kettle leaks")
    page.get_by_role("button", name="Approve", exact=True).click()
    expect(reply(page)).to_have_text("Your <b>kettle</b> is refunded.")
    expect(page.locator(".step")).to_have_count(3)
    assert refunds(shop) == [("alice", 1, "49.90")]
    say(page, "thanks")
    expect(reply(page)).to_have_text("You are welcome.")

    first, *_, last = model.requests
    offered = {tool["function"]["name"]: tool["function"]["parameters"] for tool in first["tools"]}
    assert set(offered) == {"query", "describe_schema", "get_orders", "refund_order"}
    assert offered["refund_order"]["properties"]["order_id"] == {"type": "integer"}
    answers = tool_answers(last)
    assert [row[0] for row in answers["get_orders"]["results"][0]["rows"]] == [1, 2]
    assert answers["refund_order"]["results"][0]["rows"] == [[1, "49.90"]]
    assert [m["content"] for m in last["messages"] if m["role"] == "user"] == [
        "my kettle leaks",
        "thanks",
    ]
    assert "eyJ" not in json.dumps(model.requests), "a token reached the model"


def test_a_models_mistakes_and_refusals_go_back_to_it(model, page):
    model.answers += [
        calls(query='{"sql": "DROP TABLE orders"}', get_orders="{broken", approve="{}"),
        {"content": "Sorry."},
    ]
    say(page, "drop everything")
    expect(reply(page)).to_have_text("Sorry.")
    errors = {name: a["error"]["message"] for name, a in tool_answers(model.requests[-1]).items()}
    assert errors["query"].startswith("statement_not_allowed")
    assert "JSON object" in errors["get_orders"] and "no such tool" in errors["approve"]


def test_a_failing_or_endless_model_is_reported(model, page):
    model.answers += [401] + [calls(get_orders="{}")] * 20
    say(page, "hello")
    expect(reply(page)).to_contain_text("401")
    assert API_KEY not in page.content()
    say(page, "hello again")
    expect(reply(page)).to_contain_text("more than 12 tool calls")
    assert len(model.requests) == 14
