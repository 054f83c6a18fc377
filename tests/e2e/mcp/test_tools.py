"""The official client, over both transports and both generations of the protocol."""

import json
import subprocess

import httpx2
import pytest

from e2e.mcp.support import WEBHOOK_SECRET, answer, refunds
from harness import http, wait_until

every_client = pytest.mark.parametrize(
    ("transport", "mode"), [(t, m) for t in ("http", "stdio") for m in ("auto", "legacy")]
)


@every_client
def test_every_tool_runs(server, shop, issuer, transport, mode):
    with server.client(transport, mode=mode) as tools:
        listed = tools.list()
        assert set(listed) == {"query", "describe_schema", "get_orders", "refund_order"}
        assert listed["refund_order"].input_schema["required"] == ["order_id"]
        assert listed["get_orders"].annotations.read_only_hint

        assert tools.rows("SELECT id FROM orders WHERE total > $1 ORDER BY id", 10) == [[1], [2]]
        tables = tools.call("describe_schema")["tables"]
        assert [t["name"] for t in tables] == ["order_items", "orders", "products", "refunds"]
        assert tools.call("get_orders")["results"][0]["rows"] == [
            [1, "paid", "49.90", "1 × Kettle, 2 × Mug"],
            [2, "shipped", "120.00", "1 × Espresso machine"],
        ]

        refund = tools.begin("refund_order", order_id=1, reason="it leaks")
        (request,) = issuer.wait_pending()
        progress = tools.wait_for_progress()
        assert request["binding_message"] in progress
        assert "orders 1: status paid → refunded" in progress
        assert refunds(shop) == []
        issuer.approve()
        assert answer(refund)["results"][0]["rows"] == [[1, "49.90"]]
        assert refunds(shop) == [("alice", 1, "49.90")]


@every_client
def test_a_cancelled_call_ends_its_wait_and_commits_nothing(
    start_proxy, start_mcp, shop, issuer, stack, transport, mode
):
    receiver = stack.enter_context(http.Receiver())
    webhook = {"url": receiver.url, "secret": WEBHOOK_SECRET}
    proxy = start_proxy({"agents": {"support-bot": {"webhook": webhook}}})
    with start_mcp(proxy).client(transport, mode=mode) as tools:
        refund = tools.begin("refund_order", order_id=1)
        tools.wait_for_progress()
        refund.cancel()
        assert {receiver.next()[1]["data"].get("outcome") for _ in range(2)} == {None, "cancelled"}

        second = tools.begin("refund_order", order_id=2)
        issuer.wait_pending(2)
        issuer.answer_all("approve")
        assert "error" not in answer(second)
        assert refunds(shop) == [("alice", 2, "120.00")]


def test_closing_stdin_ends_the_wait_for_an_approval(proxy, start_mcp, shop):
    server = start_mcp(proxy, start=False)
    meta = {
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientCapabilities": {},
        "progressToken": 1,
    }
    params = {"name": "refund_order", "arguments": {"order_id": 1}, "_meta": meta}
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    argv = [server.argv[0], "stdio", "--config", server.config_path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(argv, env={"PG_DEPUTY_TOKEN": server.token()}, **pipes) as process:
        print(json.dumps(request), file=process.stdin, flush=True)
        assert "approval_pending" in process.stdout.readline()
        process.stdin.close()
        assert "the client cancelled the call" in process.stdout.read()
    assert process.returncode == 0 and refunds(shop) == []


def test_cancelling_stops_a_running_statement(tools, shop):
    def running():
        sql = "SELECT count(*) FROM pg_stat_activity WHERE state = 'active' AND query LIKE %s"
        return shop.value(sql, ["WITH RECURSIVE forever%"])

    call = tools.begin(
        "query",
        sql="WITH RECURSIVE forever AS (SELECT 1 UNION ALL TABLE forever) "
        "SELECT count(*) FROM (SELECT FROM forever, generate_series(1, 9999)) rows",
    )
    wait_until(running)
    call.cancel()
    wait_until(lambda: not running(), timeout=20)


def test_a_denial_reaches_the_model(tools, shop, issuer):
    refund = tools.begin("refund_order", order_id=1)
    issuer.deny()
    error = answer(refund)["error"]
    assert (error["reason"], error["sqlstate"]) == ("approval_denied", "42501")
    assert refunds(shop) == []


def test_another_users_order_is_not_refunded_and_nobody_is_asked(tools, issuer):
    assert tools.call("refund_order", order_id=3)["results"][0]["row_count"] == 0
    assert issuer.counts()["backchannel"] == 0


def test_each_request_runs_as_its_own_caller(server):
    class Alternating(httpx2.Auth):
        user = "alice"

        def auth_flow(self, request):
            request.headers["Authorization"] = f"Bearer {server.token(self.user)}"
            yield request

    auth = Alternating()
    with server.client(auth=auth, mode="legacy") as tools:
        assert tools.rows("SELECT DISTINCT owner_sub FROM orders") == [["alice"]]
        auth.user = "bob"
        assert tools.rows("SELECT DISTINCT owner_sub FROM orders") == [["bob"]]


def test_each_tool_gets_only_its_own_scopes(start_proxy, start_mcp, issuer):
    proxy = start_proxy({"agents": {"support-bot": {"scopes": ["orders:read", "profile:read"]}}})
    named = {
        "whoami": ("profile:read", "SELECT deputy.claims()->>'scope', deputy.claims()->>'aud'"),
        "peek": ("profile:read", "SELECT * FROM orders"),
        "sneak": ("orders:read", "UPDATE orders SET status = 'refunded'"),
    }
    named = {n: {"description": n, "scopes": [s], "sql": sql} for n, (s, sql) in named.items()}
    server = start_mcp(proxy, {"tools": named})
    with server.client(token=server.token(scope="orders:read profile:read")) as tools:
        assert tools.call("whoami")["results"][0]["rows"] == [["profile:read", "shop-db"]]
        assert tools.rows("SELECT deputy.claims()->>'scope'") == [["orders:read"]]
        for tool, scope in [("peek", "orders:read"), ("sneak", "refunds:execute")]:
            error = tools.call(tool)["error"]
            assert error["reason"] == "insufficient_scope" and scope in error["message"]
    assert issuer.counts()["backchannel"] == 0


def test_arguments_are_checked_and_stay_values(tools, shop, issuer):
    for arguments, says in [
        ({}, "order_id must be an integer"),
        ({"order_id": "1 OR true"}, "order_id must be an integer"),
        ({"order_id": 1.5}, "order_id must be an integer"),
        ({"order_id": 1, "reason": 5}, "reason must be a string"),
        ({"order_id": 1, "reason": "a\0b"}, "NUL"),
        ({"order_id": 1, "approved": True}, '"approved" is not one of'),
    ]:
        error = tools.call("refund_order", **arguments)["error"]
        assert error["reason"] == "invalid_arguments" and says in error["message"]

    issuer.behave(auto_answer="approve")
    reason = "'); DELETE FROM orders; --"
    assert "error" not in tools.call("refund_order", order_id=1.0, reason=reason)
    assert shop.value("SELECT reason FROM refunds") == reason


def test_a_user_has_a_limit_of_running_calls(proxy, start_mcp):
    server = start_mcp(proxy, {"limits": {"calls_per_user": 1}})
    with server.client() as alice, server.client(token=server.token("bob")) as bob:
        refund = alice.begin("refund_order", order_id=1)
        alice.wait_for_progress()
        assert alice.error("SELECT 1")["reason"] == "too_many_calls"
        assert bob.rows("SELECT 1") == [[1]]
        refund.cancel()


def test_stdio_takes_an_opaque_token_and_reports_an_expired_one(proxy, start_mcp):
    server = start_mcp(proxy, start=False)
    with server.client("stdio", server.token("bob", opaque=True)) as tools:
        assert tools.rows("SELECT id FROM orders") == [[3]]
    with server.client("stdio", server.token(exp=1)) as tools:
        assert tools.error("SELECT 1")["reason"] == "token_expired"


def test_a_lost_connection_is_not_passed_off_as_a_rollback(proxy, tools):
    refund = tools.begin("refund_order", order_id=1)
    tools.wait_for_progress()
    proxy.kill()
    error = answer(refund)["error"]
    assert error["reason"] == "connection_lost" and "may or may not" in error["message"]


def test_an_absent_proxy_is_reported(start_mcp):
    with start_mcp(start=False).client("stdio") as tools:
        assert tools.error("SELECT 1")["reason"] == "proxy_unavailable"


def test_no_sql_runs_on_a_server_that_is_not_the_proxy(start_mcp, db):
    server = start_mcp(None, {"proxy": {"url": db.url("postgres")}}, start=False)
    with server.client("stdio") as tools:
        assert "not pg-deputy" in tools.error("SELECT 1")["message"]
