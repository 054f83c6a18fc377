import json

import pytest

from e2e.edges.support import capped
from e2e.mcp.support import McpServer, bearer

MB = 1 << 20


@pytest.fixture
def server(issuer, proxy):
    with McpServer(issuer, proxy) as server:
        yield capped(server)


@pytest.fixture
def tools(server):
    with server.client() as tools:
        yield tools


def test_a_request_of_1_mib(server):
    def status(length):
        empty = {"jsonrpc": "2.0", "id": 1, "method": "tools/list", "params": {"cursor": ""}}
        cursor = "x" * (length - len(json.dumps(empty)))
        return server.post(bearer(server.token()), params={"cursor": cursor}).status

    assert (status(MB), status(MB + 1)) == (200, 413)


def test_10000_parameters(tools):
    def count(parameters):
        values = ", ".join(f"${n + 1}::int" for n in range(parameters))
        return f"SELECT cardinality(ARRAY[{values}])", *range(parameters)

    assert tools.rows(*count(10_000)) == [[10_000]]
    assert tools.error(*count(10_001))["reason"] == "invalid_arguments"


def test_arguments_that_nest_too_deep(server):
    deep = json.loads("[" * 500 + "]" * 500)
    params = {"name": "query", "arguments": {"sql": "SELECT $1", "params": [deep]}}
    assert 400 <= server.post(bearer(server.token()), "tools/call", params).status < 500


def test_500_rows_and_a_result_larger_than_the_cap(tools):
    def shown(sql):
        (result,) = tools.call("query", sql=sql)["results"]
        return len(result["rows"]), result["row_count"], result["truncated"]

    assert shown("SELECT generate_series(1, 500)") == (500, 500, False)
    assert shown("SELECT generate_series(1, 501)") == (500, 501, True)
    assert shown("SELECT repeat('x', 60000000) FROM generate_series(1, 10)") == (0, 10, True)
