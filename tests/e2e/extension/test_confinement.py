"""What stock Postgres lets one user of a shared role do to another."""

import contextlib
import re
import struct

import psycopg
import pytest

from e2e.extension.support import READ, WRITE, Channel, attached, reason, refused, run, trust
from harness import ROOT, wire

SCHEMA = f"""
    CREATE TABLE orders (id serial PRIMARY KEY, owner_sub text, note text, amount int, UNIQUE (owner_sub, note));
    INSERT INTO orders (owner_sub, note) VALUES ('alice', 'a1'), ('alice', 'a2'), ('bob', 'secret');
    CREATE TABLE archived () INHERITS (orders);
    CREATE TABLE events (owner_sub text, n int) PARTITION BY LIST (n);
    SELECT deputy.protect(t, read => '{READ}', insert => '{WRITE}', update => '{WRITE}')
    FROM unnest('{{orders,events}}'::regclass[]) t;
    CREATE TABLE events_1 PARTITION OF events DEFAULT;
    INSERT INTO events VALUES ('alice', 1), ('bob', 2);
    CREATE TABLE closed AS SELECT 1;
    CREATE FUNCTION all_orders() RETURNS SETOF orders LANGUAGE sql SECURITY DEFINER AS 'TABLE orders';
    CREATE VIEW as_owner AS TABLE orders;
    CREATE VIEW as_invoker WITH (security_invoker) AS TABLE orders;
    CREATE VIEW nested WITH (security_invoker) AS TABLE as_owner;
    CREATE VIEW by_function WITH (security_invoker) AS SELECT * FROM all_orders();
    CREATE VIEW activity AS SELECT query FROM pg_stat_activity;
    CREATE MATERIALIZED VIEW stored AS TABLE orders;
    CREATE EXTENSION pg_stat_statements;
    GRANT ALL ON as_owner, as_invoker, nested, by_function, activity, stored, closed, archived, events_1,
        orders_id_seq TO agent;
    GRANT TRUNCATE, TRIGGER ON orders TO agent;
    GRANT CREATE ON SCHEMA public TO agent;
    ANALYZE;
"""

CLOSED = {
    "setting_not_allowed": [
        "select set_config('app.sub','bob',true), (select note from orders where id=3)",
        "set role deputy_agent",
        "reset role",
        "select set_config('ROLE', 'deputy_agent', false)",
        "select set_config('ro' || 'le', 'deputy_agent', false)",
        "set session authorization agent",
        "reset transaction_read_only",
        "set standard_conforming_strings = off",
        "select set_config('standard_conforming_strings', 'o' || 'ff', false)",
        "set synchronous_commit = off",
        "set x.y = 'secret'",
        "set debug_print_plan = on",
        "set client_min_messages = log",
        "set row_security = off",
        "set enable_seqscan = off",
        "set deputy.statement_timeout = 0",
        "set deputy.token = 'x'",
        "show app.jwt_secret",
        "select current_setting('app.jwt_secret', true)",
        "select current_setting('app' || '.jwt_secret')",
    ],
    "statement_not_allowed": [
        "do $$ begin perform set_config('app.sub','bob',true); end $$",
        "prepare p as select 1",
        "create temp view orders as select 1",
        "create domain pg_temp.text as int",
        "select * into temp t from orders",
        "explain create table t as select 1",
        "create function f() returns int language sql as 'select 1'",
        "declare c cursor with hold for select * from orders",
        "listen news",
        "notify news",
        "alter role agent password 'x'",
        "alter role agent set search_path = x",
        "alter role agent reset all",
        "alter default privileges grant all on tables to public",
        "explain analyze select * from orders",
        "explain (costs) select * from orders where owner_sub = 'bob'",
        "explain (costs off, analyze, timing off) update orders set amount = 1",
        "explain (costs off, costs on) select * from orders",
        "insert into orders(id) values (3) on conflict (id) do update set amount = 0 where orders::text::int = 1",
        "insert into orders(id) values (3) on conflict on constraint orders_pkey do update set amount = 0 where true",
        "with w as (insert into as_invoker(id) values (3) on conflict (id) do update set amount = 0"
        " where as_invoker::text::int = 1) select 1",
        "lock orders",
        "prepare transaction 'x'",
        "truncate orders",
        "set transaction snapshot '0-0-1'",
        "set constraints all immediate",
        "copy orders from stdin",
        "copy orders to '/tmp/orders'",
        "analyze orders",
        "load 'plpgsql'",
    ],
    "function_not_allowed": [
        "select query_to_xml('select 1', true, true, '')",
        "select ts_stat('select to_tsvector(note) from orders')",
        "select pg_advisory_lock(1)",
        "select setseed(0.5)",
        "select lo_from_bytea(0, 'x')",
        "select pg_stat_get_activity(null)",
        "select pg_stat_get_backend_activity(1)",
        "select * from pg_prepared_statement()",
        "table pg_stat_statements",
        "select pg_cancel_backend(0)",
        "select pg_terminate_backend(0)",
        "select pg_notify('news', '')",
        "select setval('orders_id_seq', 1)",
        "select nextval('orders_id_seq') from generate_series(1, 9)",
        "select * from all_orders()",
        "table by_function",
        "select deputy.unprotect('orders')",
        "select 1 order by (select pg_lock_status()::text limit 1)",
        "select count(*) filter (where pg_try_advisory_lock(1)) over () from orders",
        "update orders set amount = 1 returning txid_current()",
        "merge into orders using (select 1) s on true when matched then update set amount = nextval('orders_id_seq')",
        "declare c cursor for select pg_advisory_lock(1)",
        "explain select pg_advisory_lock(1)",
        "copy (select pg_advisory_lock(1)) to stdout",
    ],
    "relation_not_allowed": [
        *(
            f"table {name}"
            for name in """pg_stat_activity pg_prepared_statements pg_cursors pg_locks
            pg_stats pg_stat_user_tables pg_sequences pg_largeobject_metadata pg_db_role_setting as_owner nested
            activity stored events_1 archived closed orders_id_seq deputy.approvals""".split()
        ),
        "select 1 where exists (with t as (table closed) table t)",
        "insert into closed values (2)",
        "update as_owner set amount = 0",
        "update pg_settings set setting = 'off' where name = 'row_security'",
        "select rolconfig from pg_roles",
        "select u from pg_user u",
        "copy events_1 to stdout",
        "copy pg_db_role_setting to stdout",
    ],
    "permission_denied": [
        "insert into orders(id) values (3) on conflict (id) do update set amount = 0"
    ],
}


@pytest.fixture(scope="module")
def store(cluster):
    with cluster.database() as db:
        trust(db).sql(SCHEMA)
        yield db


@pytest.fixture(scope="module")
def channel(store):
    with Channel(store) as channel:
        yield channel


@pytest.mark.parametrize(("why", "sql"), [(why, sql) for why in CLOSED for sql in CLOSED[why]])
def test_it_is_refused_on_a_direct_connection_and_on_a_channel(agent, channel, why, sql):
    with refused(why) as refusal, attached(agent):
        agent.execute(sql, prepare=True)
    assert "secret" not in str(refusal.value)
    assert reason(channel.run(sql)) == why


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("select n from events", [("1",)]),
        ("select note from as_invoker order by 1", [("a1",), ("a2",)]),
        (
            "begin; declare c cursor for table events; move 0 c; fetch c; close c; commit",
            [("alice", "1")],
        ),
        ("select pg_advisory_unlock_all(); close all; unlisten *; reset all", [("",)]),
        (
            "set session characteristics as transaction read only; set time zone 'UTC'; set names 'utf8'",
            [],
        ),
        ("set standard_conforming_strings = on; set client_min_messages = warning", []),
        ("select count(*) from information_schema.columns where table_name = 'events'", [("2",)]),
        (
            "insert into orders (note) values ('a1') on conflict (owner_sub, note)"
            " do update set amount = 5 where orders.id > 0 returning id",
            [("1",)],
        ),
    ],
)
def test_useful_sql_runs(channel, sql, expected):
    replies = channel.run(sql)
    assert (wire.errors(replies), wire.rows(replies)) == ([], expected)


def test_copy_out_gives_the_users_rows(channel):
    replies = channel.run("copy events to stdout; copy (select n from events) to stdout", "bob")
    assert [m.body for m in replies if m.tag == b"d"][-1:] == [b"2\n"]
    assert b"alice" not in b"".join(m.body for m in replies)


def test_explain_shows_a_plan_without_estimates(store):
    plan = str(run(store, "explain select * from orders where owner_sub = 'bob'"))
    assert "Scan" in plan
    assert "rows=" not in plan


def test_set_config_takes_a_bound_name_and_checks_it_each_time(agent):
    sql = "select set_config(%s, %s, false)"
    for _ in range(7):
        assert agent.execute(sql, ["jit", "off"], prepare=True).fetchone() == ("off",)
    with refused("setting_not_allowed"):
        agent.execute(sql, ["role", "deputy_agent"], prepare=True)


def test_current_setting_takes_a_bound_name_and_checks_it_each_time(store):
    store.sql(f"ALTER DATABASE {store.name} SET app.jwt_secret = 'hunter2'")
    sql = "select count(*) from pg_class where relname = current_setting(%s)::int::text"
    with store.agent() as agent:
        for name in ["app.jwt_secret", *["extra_float_digits"] * 7, "app.jwt_secret"]:
            with refused("setting_not_allowed") if "." in name else contextlib.nullcontext():
                agent.execute(sql, [name], prepare=True)


def test_a_fast_path_call_is_refused(store, channel):
    function = store.value("SELECT 'pg_backend_pid'::regproc::oid")
    channel.send(wire.message(b"F", struct.pack("!Ihhh", function, 0, 0, 0)))
    assert reason(channel.until_ready()) == "function_not_allowed"


@pytest.mark.parametrize(
    "options",
    [
        "-c role=deputy_agent",
        "-c row_security=off",
        "--synchronous-commit=off",
        "-c x.y=1",
        "-S 999999",
    ],
)
def test_startup_options_meet_the_same_list(store, options):
    with pytest.raises(psycopg.OperationalError, match="setting_not_allowed"):
        store.agent(options=options)


def test_permitted_startup_options_apply(store):
    with store.agent(options=r"-c TimeZone=Asia/Tokyo -cdatestyle=ISO,\ DMY") as agent:
        shown = "select current_setting('timezone'), current_setting('datestyle')"
        assert agent.execute(shown).fetchone() == ("Asia/Tokyo", "ISO, DMY")


def test_a_replication_connection_is_refused(store):
    role = f"{store.name}_replicator"
    store.sql(f"CREATE ROLE {role} LOGIN REPLICATION IN ROLE deputy_agent")
    with pytest.raises(psycopg.OperationalError, match="statement_not_allowed"):
        store.connect(role, replication="database")


def test_an_agent_is_confined_in_a_database_without_the_extension(cluster, store):
    with cluster.database(extension=False) as bare, bare.agent() as agent:
        bare.sql("CREATE TABLE t (); GRANT ALL ON t TO PUBLIC")
        assert agent.execute("select 1").fetchone() == (1,)
        with refused("statement_not_allowed"):
            agent.execute("alter role agent password 'x'")
        with refused("relation_not_allowed"):
            agent.execute("table t")


def test_ddl_is_refused_before_it_queues_for_a_lock(store, agent):
    with store.connect() as other, other.transaction():
        other.execute("update orders set amount = 1 where id = 3")
        with refused("statement_not_allowed"):
            agent.execute(
                "create trigger t before update on orders execute function suppress_redundant_updates_trigger()"
            )


def test_sequence_state_is_one_users_alone(agent, channel):
    insert = "insert into orders (note) values (gen_random_uuid()); select lastval() > 0"
    for ending in "commit", "rollback":
        assert wire.rows(channel.run(f"begin; {insert}; {ending}", "carol")) == [("t",)]
        with attached(agent, "carol"):
            agent.execute(insert)
        for sql in "select lastval()", "select currval('orders_id_seq')":
            assert wire.errors(channel.run(sql, "bob"))[0]["C"] == "55000"
            with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState), attached(agent, "bob"):
                agent.execute(sql)


def test_on_a_direct_connection_a_users_settings_end_with_the_user(agent):
    agent.execute("set timezone = 'Europe/Paris'")
    with attached(agent):
        agent.execute("set timezone = 'Asia/Tokyo'; set search_path = nowhere")
    assert agent.info.parameter_status("TimeZone") == "Europe/Paris"
    with attached(agent, "bob"):
        shown = "select current_setting('timezone'), count(*) from orders"
        assert agent.execute(shown).fetchone() == ("Europe/Paris", 1)


def test_every_built_in_function_is_classified(store):
    def names(path):
        return set(re.sub("#.*", "", (ROOT / path).read_text()).split())

    opened = names("extension/src/confine/functions.txt")
    closed = names("tests/e2e/extension/closed_functions.txt")
    callable_from_sql = store.sql("""
        SELECT proname FROM pg_proc WHERE oid < 16384 AND provolatile <> 'i'
        AND prorettype <> ALL ('{internal,trigger,event_trigger}'::regtype[]) AND 'internal'::regtype <> ALL (proargtypes)""")
    assert opened & closed == set()
    assert {name for (name,) in callable_from_sql} - opened - closed == set()
