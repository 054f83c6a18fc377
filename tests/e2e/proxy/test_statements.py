"""Prepared statements and settings belong to a client, though all share one backend."""

import pytest

from e2e.proxy.helpers import ALICE, BOB, ORDERS, ask, refusal, run
from harness import wire
from harness.wire import bind, describe, execute, parse


@pytest.fixture
def proxy(start_proxy):
    limits = {"prepared_statements": 20, "prepared_bytes": "64KB"}
    return start_proxy({"database": {"pool_size": 1, "prepared_statements": 3}, "limits": limits})


def prepare(client, name, sql):
    assert wire.tags(run(client, parse(sql, name), describe("S", name))) == "1tTZ"


def use(client, name):
    return run(client, bind([], name), execute())


def test_one_name_means_each_clients_own_statement(proxy):
    alice, bob = proxy.wire(), proxy.wire("bob")
    for n in range(10):
        prepare(alice, f"s{n}", f"SELECT 'alice {n}'")
        prepare(bob, f"s{n}", f"SELECT 'bob {n}'")
    for n in range(10):
        assert wire.rows(use(alice, f"s{n}")) == [(f"alice {n}",)]
        assert wire.rows(use(bob, f"s{n}")) == [(f"bob {n}",)]


def test_a_shared_statement_serves_each_user_with_a_generic_plan_too(proxy):
    alice, bob = proxy.wire(), proxy.wire("bob")
    prepare(alice, "a", ORDERS)
    prepare(bob, "b", ORDERS)
    for _ in range(8):
        assert (wire.rows(use(alice, "a")), wire.rows(use(bob, "b"))) == (ALICE, BOB)


def test_a_client_cannot_reach_what_another_left_on_the_backend(proxy):
    alice, bob = proxy.wire(), proxy.wire("bob")
    prepare(alice, "private", "SELECT 'a secret'")
    prepare(alice, "", "SELECT 'another secret'")
    for name in ["", "private", "pg_deputy_present", *(f"pg_deputy_{n}" for n in range(5))]:
        assert refusal(use(bob, name))[1] == "26000"
        assert wire.tags(run(bob, wire.close("S", name))) == "3Z"
    prepare(bob, "", "SELECT 'of the same shape'")
    assert wire.rows(use(alice, "")) == [("another secret",)]
    assert wire.rows(use(alice, "private")) == [("a secret",)]


@pytest.mark.parametrize("sql", ["DEALLOCATE s", "DEALLOCATE ALL", "DISCARD ALL"])
def test_deallocating_acts_on_that_client_alone(proxy, sql):
    alice, bob = proxy.wire(), proxy.wire("bob")
    prepare(alice, "s", ORDERS)
    prepare(bob, "s", ORDERS)
    ask(alice, sql)
    assert refusal(use(alice, "s"))[1] == "26000"
    assert wire.rows(use(bob, "s")) == BOB


def test_a_name_is_free_right_after_a_pipelined_deallocate(proxy):
    client = proxy.wire()
    prepare(client, "s", "SELECT 1")
    deallocate = [parse("DEALLOCATE ALL"), bind(), execute()]
    assert wire.errors(run(client, *deallocate, parse("SELECT 2", "s"))) == []
    assert wire.rows(use(client, "s")) == [("2",)]


@pytest.mark.parametrize("name", ["s", ""])
def test_after_a_schema_change_nobody_gets_rows_of_an_unexpected_shape(proxy, shop, name):
    old, new = proxy.wire(), proxy.wire("bob")
    prepare(old, name, "TABLE products")
    shop.sql("ALTER TABLE products ADD COLUMN stock int")
    shop.sql("SELECT deputy.share('products', read => 'orders:read')")
    prepare(new, name, "TABLE products")
    for _ in range(2):
        (error,) = wire.errors(use(old, name))
        assert (error["C"], error["R"]) == ("0A000", "RevalidateCachedQuery")
        assert len(wire.rows(use(new, name))[0]) == 4


def test_literals_are_read_under_each_clients_own_settings(proxy):
    sql = "SELECT extract(month FROM date '01/02/2030')"
    us, eu = proxy.wire(DateStyle="ISO, MDY"), proxy.wire("bob")
    ask(eu, "SET DateStyle = 'ISO, DMY'")
    prepare(us, "s", sql)
    prepare(eu, "s", sql)
    assert [wire.rows(use(client, "s")) for client in (us, eu)] == [[("1",)], [("2",)]]


@pytest.mark.parametrize(
    "steps",
    [
        "SET client_encoding = LATIN1",
        "BEGIN; SET LOCAL client_encoding = LATIN1",
        "BEGIN; SET client_encoding = LATIN1; SAVEPOINT p; SET client_encoding = UTF8; ROLLBACK TO p",
        "BEGIN; SET client_encoding = LATIN1; SET LOCAL client_encoding = UTF8; COMMIT",
    ],
)
def test_a_setting_changed_in_mid_pipeline_does_not_poison_a_shared_statement(proxy, steps):
    alice, bob, sql = proxy.wire(), proxy.wire("bob"), "SELECT length('é')"
    prepare(alice, "s", sql)
    pipeline = [parse(step) + bind() + execute() for step in steps.split(";")]
    assert wire.errors(run(bob, *pipeline, parse(sql, "s"))) == []
    ask(bob, "COMMIT")
    assert wire.rows(use(alice, "s")) == [("1",)]


@pytest.mark.parametrize("name", ["s", ""])
def test_a_statements_bytes_are_never_read_again_in_another_encoding(proxy, name):
    client, other = proxy.wire(), proxy.wire("bob")
    for encoding in ["LATIN1", "utf-8"]:
        run(client, parse(f"SET client_encoding = '{encoding}'", encoding))
    assert wire.tags(run(client, parse("SELECT length('é')", name))) == "1Z"
    use(client, "LATIN1")
    ask(other)
    assert refusal(use(client, name))[1] == "0A000"
    use(client, "utf-8")
    assert wire.rows(use(client, name)) == [("1",)]


def test_each_client_is_told_only_its_own_parameters(proxy):
    alice, bob = proxy.wire(application_name="a", TimeZone="Asia/Tokyo"), proxy.wire("bob")
    default = bob.parameters["TimeZone"]
    assert wire.tags(alice.query("SET TimeZone = 'Europe/Oslo'")) == "CSZ"
    for _ in range(2):
        for client, zone in [(bob, default), (alice, "Europe/Oslo")]:
            replies = client.query("SHOW TimeZone")
            assert (wire.tags(replies), wire.rows(replies)) == ("TDCZ", [(zone,)])
    ask(alice, "RESET ALL")
    assert (alice.parameters["TimeZone"], alice.parameters["application_name"]) == (
        "Asia/Tokyo",
        "a",
    )
    assert not any(name.startswith("deputy") for name in alice.parameters)


def test_a_client_keeps_a_limited_number_and_size_of_statements(proxy):
    client = proxy.wire()
    too_long = run(client, parse(f"SELECT '{'x' * 70_000}'", "long"))
    assert refusal(too_long) == ("ERROR", "54000", "too_many_statements")
    replies = run(client, *(parse("SELECT 1", f"s{n}") for n in range(22)))
    assert wire.tags(replies) == "1" * 20 + "EZ"
    assert wire.tags(run(client, wire.close("S", "s0"), parse("SELECT 1", "s21"))) == "31Z"


def test_an_error_of_the_proxys_waits_for_sync_and_aborts_the_transaction(proxy):
    client = proxy.wire()
    ask(client, "BEGIN")
    client.send(parse(ORDERS), bind(), execute(), bind([], "absent"), execute())
    assert wire.tags(client.until(b"E")) == "12DDCE"
    assert [m.status for m in run(client, parse(ORDERS))] == ["E"]
    assert client.query("COMMIT")[0].status == "ROLLBACK"


def test_fast_path_calls_are_refused(proxy):
    client = proxy.wire()
    client.send(wire.message(b"F", bytes([0, 0, 0, 89, 0, 0, 0, 0, 0, 0])))
    assert refusal(client.until_ready()) == ("ERROR", "0A000", "unsupported")
    assert ask(client) == ALICE
