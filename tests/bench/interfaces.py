"""The other ways in: MCP, the command line and the administrator's SQL, small and large."""

import itertools
import json
import time
from functools import partial
from http.client import HTTPConnection

from e2e.mcp.support import McpServer, bearer
from harness import binary, wire
from harness.process import run

from .lab import ALICES_ITEMS
from .measure import Row, figure, interleave, milliseconds, ratio


def mcp_query(lab):
    proxy = lab.proxy(lab.protected)
    call, token = _mcp(lab, proxy), lab.token("alice")

    def through_mcp(sql, rows):
        assert call("query", sql=sql)["results"][0]["row_count"] == rows

    def directly(sql, rows):
        with proxy.wire(token=token) as client:
            client.send(wire.query(sql))
            tail = b""
            while not tail.endswith(b"Z\0\0\0\5I"):
                tail = tail[-64:] + client.socket.recv(1 << 20)
            assert b"SELECT %d\0" % rows in tail

    for rows in 1, 400, ALICES_ITEMS:
        sql = f"SELECT * FROM items LIMIT {rows}"
        sides = [milliseconds(partial(side, sql, rows)) for side in (through_mcp, directly)]
        work = f"MCP `query` of {rows:,} rows, against a login and that SQL (lower is better)"
        yield ratio(work.replace(" 1 rows", " 1 row"), *interleave(lab.options, *sides), unit=" ms")


def growth(lab):
    """With few tables and with many."""
    counts, found = (10, lab.scaled(1000)), {}
    for count in counts:
        db = lab.with_tables(count)
        proxy, admin = lab.proxy(db), lab.until_the_end.enter_context(db.connect())
        check = [binary("pg-deputy"), "check", "--config", proxy.config_path]
        works = {
            "MCP `describe_schema`": partial(_mcp(lab, proxy), "describe_schema"),
            "`pg-deputy check --admin-url`": partial(
                run, [*check, "--admin-url", db.url("postgres")]
            ),
            "`deputy.protect`": partial(
                admin.execute, "SELECT deputy.protect('t1', read => 'read')"
            ),
        }
        for work, once in works.items():
            found.setdefault(work, []).extend(interleave(lab.options, milliseconds(once)))
    for work, (few, many) in found.items():
        title = f"{work} with {counts[1]:,} protected tables, and with {counts[0]}"
        yield Row(title, figure(many, " ms"), figure(few, " ms"))


def _mcp(lab, proxy):
    """A function that calls a tool, over one HTTP connection."""
    config = {"query": {"scopes": ["read"], "may_request": None}, "tools": None}
    server = lab.until_the_end.enter_context(McpServer(lab.issuer, proxy, config))
    connection, ids = HTTPConnection("127.0.0.1", server.port), itertools.count()
    headers = bearer(server.token(scope="read", exp=time.time() + 3600))
    headers |= {"Content-Type": "application/json"}
    headers |= {"Accept": "application/json, text/event-stream"}

    def call(tool, **arguments):
        request = {"jsonrpc": "2.0", "id": next(ids), "method": "tools/call"}
        body = json.dumps(request | {"params": {"name": tool, "arguments": arguments}})
        connection.request("POST", "/mcp", body.encode(), headers)
        text = connection.getresponse().read()
        result = json.loads(text[text.index(b"{") :])["result"]
        assert not result.get("isError"), result
        return result["structuredContent"]

    return call
