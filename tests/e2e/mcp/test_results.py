"""What `query` and `describe_schema` give a model."""

import json

from e2e.mcp.support import refunds


def size(answer):
    return len(json.dumps(answer, separators=(",", ":"), ensure_ascii=False).encode())


def test_values_keep_their_precision(shop, request):
    shop.sql(f'ALTER DATABASE "{shop.name}" SET extra_float_digits = 0')
    tools = request.getfixturevalue("tools")
    values = {
        "12345678901234567890.123456789012345678": "12345678901234567890.123456789012345678",
        "49.90": "49.90",
        "9007199254740991": 9007199254740991,
        "9007199254740993": "9007199254740993",
        "0.1::float8 + 0.2::float8": 0.30000000000000004,
        "'NaN'::float8": "NaN",
        "true": True,
        "NULL": None,
        "'{\"n\": 0.12345678901234567890}'::jsonb": '{"n": 0.12345678901234567890}',
        "'paid'::order_status": "paid",
        "interval '1 day'": "1 day",
    }
    assert tools.rows("SELECT " + ", ".join(values)) == [list(values.values())]


def test_bytes_that_are_not_text_are_never_read_as_text(tools):
    sql = "BEGIN; DECLARE c BINARY CURSOR FOR SELECT 825373492; FETCH c; COMMIT"
    assert tools.call("query", sql=sql)["results"][2]["rows"] == [["\\x31323334"]]
    assert tools.rows("COPY (SELECT 10) TO STDOUT (FORMAT binary)")[0][0].endswith("0000000a")
    assert tools.rows("SET client_encoding = 'LATIN1'; SELECT chr(233)") == [["\\xe9"]]


def test_parameters_arrive_as_they_were_sent(tools):
    long = "12345678901234567890.123456789"
    sql = "SELECT $1::numeric, $2::int8::text, $3::text IS NULL, $4::bool, $5::jsonb, $6::jsonb"
    assert tools.rows(sql, long, 2**63 - 1, None, True, {"a": [1]}, []) == [
        [long, str(2**63 - 1), True, True, '{"a": [1]}', "[]"]
    ]
    texts = ['a"b', "c\\", "NULL", None, "{x,y}", " é ", ""]
    assert tools.rows("SELECT unnest($1::text[])", texts) == [[text] for text in texts]
    assert "send it as a string" in tools.error("SELECT $1::numeric", float(long))["message"]


def test_columns_keep_their_order_names_and_types(tools):
    (result,) = tools.call("query", sql="SELECT 2 AS b, 'x' AS a, ARRAY[1.5] AS a")["results"]
    assert [(c["name"], c["type"]) for c in result["columns"]] == [
        ("b", "int4"),
        ("a", "text"),
        ("a", "numeric[]"),
    ]
    assert result["rows"] == [[2, "x", "{1.5}"]]


def test_a_result_is_cut_at_its_bounds_and_says_so(tools):
    whole = tools.call("query", sql="SELECT generate_series(1, 500)")
    assert not whole["truncated"] and "note" not in whole

    many = tools.call("query", sql="SELECT generate_series(1, 20000)")
    assert many["results"][0]["rows"] == [[n] for n in range(1, 501)]
    assert many["results"][0]["row_count"] == 20000
    assert many["truncated"] and "LIMIT" in many["note"]

    for sql, shown in [
        ("SELECT repeat('é', 5000) FROM generate_series(1, 100)", 6),
        ("SELECT repeat('x', n) FROM unnest(ARRAY[1, 5000000, 1]) n", 1),
    ]:
        wide = tools.call("query", sql=sql)
        assert wide["truncated"] and size(wide) <= 65536
        assert len(wide["results"][0]["rows"]) == shown

    error = tools.error("SELECT repeat('x', 5000000)::int")
    assert error["sqlstate"] == "22P02" and error["message"].endswith("(cut)")


def test_a_write_runs_in_full_when_its_answer_is_cut(proxy, start_mcp, shop, issuer):
    issuer.behave(auto_answer="approve")
    with start_mcp(proxy, {"limits": {"rows": 1}}, start=False).client("stdio") as tools:
        answer = tools.call("query", sql="UPDATE orders SET status = 'refunded' RETURNING id")
    assert answer["truncated"] and answer["results"][0]["row_count"] == 2
    assert shop.value("SELECT count(*) FROM orders WHERE status = 'refunded'") == 2


def test_several_statements_and_copy_run_in_one_call(tools):
    sql = "BEGIN; SELECT 1; COPY (SELECT id, total FROM orders ORDER BY id) TO STDOUT; COMMIT"
    results = tools.call("query", sql=sql)["results"]
    assert [(r["command"], r["rows"]) for r in results] == [
        ("BEGIN", []),
        ("SELECT", [[1]]),
        ("COPY", [["1\t49.90"], ["2\t120.00"]]),
        ("COMMIT", []),
    ]


def test_an_answer_is_truthful_about_what_committed(tools, shop, issuer):
    issuer.behave(auto_answer="approve")
    insert = "INSERT INTO refunds (order_id, amount) VALUES (1, 5)"
    for sql, reason in [
        (f"BEGIN; {insert}", "transaction_open"),
        (f"{insert}; SELECT 1/0", "sql_error"),
    ]:
        answer = tools.call("query", sql=sql)
        assert answer["error"]["reason"] == reason and "committed" not in answer
        assert refunds(shop) == []

    answer = tools.call("query", sql=f"BEGIN; {insert}; COMMIT; SELECT 1; SELECT 1/0")
    assert answer["error"]["sqlstate"] == "22012"
    assert [r["command"] for r in answer["committed"]["results"]] == ["BEGIN", "INSERT", "COMMIT"]
    assert refunds(shop) == [("alice", 1, "5.00")]


def test_refusals_and_errors_carry_their_reason_and_remedy(tools):
    assert tools.error("DELETE FROM orders")["reason"] == "operation_forbidden"
    assert tools.error("DROP TABLE orders")["reason"] == "statement_not_allowed"
    assert '"orders.total"' in tools.error("SELECT totl FROM orders")["hint"]
    assert tools.error("SELEKT $1", [1])["sqlstate"] == "42601"


def test_the_schema_has_comments_enums_keys_and_approvals(tools):
    orders, refunds = tools.call("describe_schema", tables=["refunds", "orders"])["tables"]
    columns = {column.pop("name"): column for column in orders["columns"]}
    assert orders["comment"] == "The orders that a customer has placed."
    assert orders["primary_key"] == ["id"]
    assert columns["status"]["values"] == ["pending", "paid", "shipped", "refunded"]
    assert columns["total"] == {
        "type": "numeric(10,2)",
        "nullable": False,
        "comment": "What the customer paid, in euros.",
    }
    assert orders["operations"] == [
        {"operation": "read", "scope": "orders:read", "needs_approval": False},
        {"operation": "update", "scope": "refunds:execute", "needs_approval": True},
    ]
    assert refunds["foreign_keys"] == [
        {"columns": ["order_id"], "table": "orders", "references": ["id"]}
    ]


def test_the_schema_shows_only_what_the_user_may_use(shop, tools):
    shop.sql("""
        CREATE TABLE closed (id int PRIMARY KEY);
        CREATE TABLE salaries (owner_sub text);
        CREATE DOMAIN statuses AS order_status[];
        CREATE TABLE "My Notes" (
            owner_sub text, seen statuses, hidden text PRIMARY KEY, link int REFERENCES closed);
        SELECT deputy.protect('salaries', read => 'hr:read');
        SELECT deputy.protect('"My Notes"', read => 'orders:read',
                              read_columns => '{owner_sub, seen, link}');
    """)
    answer = tools.call("describe_schema")
    assert not any(word in json.dumps(answer) for word in ["closed", "salaries", "hidden"])
    (notes,) = [table for table in answer["tables"] if table["name"] == '"My Notes"']
    assert [column["name"] for column in notes["columns"]] == ["owner_sub", "seen", "link"]
    assert notes["columns"][1]["values"] == ["pending", "paid", "shipped", "refunded"]


def test_a_schema_that_is_cut_names_the_other_tables(proxy, start_mcp):
    with start_mcp(proxy, {"limits": {"bytes": 1500}}, start=False).client("stdio") as tools:
        answer = tools.call("describe_schema")
        assert answer["truncated"] and size(answer) <= 1500
        assert len(answer["tables"]) + len(answer["more_tables"]) == 4
        last = answer["more_tables"][-1]
        assert tools.call("describe_schema", tables=[last])["tables"][0]["name"] == last
