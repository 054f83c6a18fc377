"""Ways round a guard: by the planner, an error, a cache, a savepoint or the order of messages."""

import contextlib
import itertools

import psycopg
import pytest

from e2e.extension.support import (
    READ,
    REFUND,
    WRITE,
    Channel,
    attached,
    audit,
    log_size,
    refused,
    run,
    trust,
)
from harness import wait_until, wire

# What Postgres keeps for as long as the process lives. Before 16, no memory context holds a pattern.
CACHES = {
    "time zones": "SELECT count(now() AT TIME ZONE ('<z' || n || '>1')) FROM generate_series(1, 99999) n",
    "patterns": "SELECT count('' ~ ('(?#' || repeat('x', 1500000) || ')' || n)) FROM generate_series(1, 32) n",
}


def setting(db, name, value):
    db.sql(f"ALTER ROLE agent IN DATABASE {db.name} SET {name} = '{value}'")


def failure(db, sql, **claims):
    """All that the client is told about a statement that fails."""
    with pytest.raises(psycopg.Error) as caught:
        run(db, sql, **claims)
    return str(caught.value)


@pytest.mark.parametrize("volatility", ["STABLE", "IMMUTABLE"])
def test_the_planner_does_not_run_a_function_whose_scope_is_missing(store, volatility):
    store.sql(f"""
        CREATE FUNCTION payroll() RETURNS text {volatility} SECURITY DEFINER LANGUAGE sql
            AS $$ SELECT 'top secret' $$;
        SELECT deputy.allow_function('payroll()', scope => 'payroll:read')""")
    sql = "SELECT FROM pg_class WHERE relpages = payroll()::int"
    with refused("insufficient_scope"):
        run(store, sql)
    with store.agent() as agent, refused("token_required"):
        agent.execute(sql)


@pytest.mark.parametrize("read_scope", ["notes:read", "notes:gated"])
def test_a_challenge_shows_the_agent_nothing_that_its_scopes_do_not(trusting, read_scope):
    trusting.sql(f"""
        CREATE TABLE notes (id int PRIMARY KEY, owner_sub text, body text);
        INSERT INTO notes VALUES (1, 'alice', 'diagnosis');
        SELECT deputy.protect('notes', read => '{read_scope}', delete => '{REFUND}');
        SELECT deputy.require_approval('{REFUND}'), deputy.require_approval('notes:gated')""")
    told = failure(trusting, "DELETE FROM notes", may_request=f"{REFUND} notes:gated")
    assert told.startswith("approval_required")
    assert "diagnosis" not in told


@pytest.mark.parametrize(
    "crediting",
    [
        "TRIGGER credit AFTER INSERT ON transfers FOR EACH ROW EXECUTE FUNCTION credit()",
        "RULE credit AS ON INSERT TO outgoing DO INSTEAD"
        " UPDATE accounts SET balance = balance + NEW.amount WHERE owner_sub = NEW.payee",
    ],
    ids=["trigger", "rule"],
)
def test_a_challenge_shows_no_value_of_another_users_row(trusting, crediting):
    trusting.sql(f"""
        CREATE TABLE accounts (owner_sub text PRIMARY KEY, balance int);
        CREATE TABLE transfers (owner_sub text, payee text, amount int);
        INSERT INTO accounts VALUES ('alice', 100), ('bob', 987650);
        CREATE FUNCTION credit() RETURNS trigger SECURITY DEFINER LANGUAGE plpgsql AS $$ BEGIN
            UPDATE accounts SET balance = balance + NEW.amount WHERE owner_sub = NEW.payee;
            RETURN NULL;
        END $$;
        CREATE VIEW outgoing WITH (security_invoker) AS TABLE transfers;
        GRANT INSERT ON outgoing TO deputy_agent;
        CREATE {crediting};
        SELECT deputy.protect('accounts', read => '{READ}', update => '{REFUND}');
        SELECT deputy.protect('transfers', read => '{READ}', insert => '{REFUND}');
        SELECT deputy.require_approval('{REFUND}')""")
    sql = "INSERT INTO outgoing (payee, amount) VALUES ('bob', 1)"
    assert "98765" not in failure(trusting, sql, may_request=REFUND)
    with Channel(trusting) as channel:
        channel.run(sql, may_request=REFUND)
        assert b"98765" not in channel.report("challenge")


def test_a_challenge_does_not_confirm_a_guess_at_a_hidden_column(trusting):
    trusting.sql(f"""
        CREATE TABLE cards (id int PRIMARY KEY, owner_sub text, pin int);
        INSERT INTO cards VALUES (1, 'alice', 4711);
        SELECT deputy.protect('cards', read => '{READ}', update => '{REFUND}', read_columns => '{{id}}');
        SELECT deputy.require_approval('{REFUND}')""")
    unchanged, right, wrong = (
        failure(trusting, f"UPDATE cards SET {assignment}", may_request=REFUND)
        for assignment in ("id = id", "pin = 4711", "pin = 1234")
    )
    assert (right == unchanged) == (wrong == unchanged)


def test_the_agents_time_zone_cannot_pass_another_day_off_as_now(trusting):
    trusting.sql(f"""
        CREATE TABLE payments (owner_sub text, due timestamp);
        SELECT deputy.protect('payments', read => '{READ}', insert => '{REFUND}');
        SELECT deputy.require_approval('{REFUND}')""")
    sql = "SET LOCAL TIME ZONE 160; INSERT INTO payments (due) VALUES (now())"
    assert "due now" not in failure(trusting, sql, may_request=REFUND)


def test_a_partition_without_its_trigger_takes_no_unapproved_row(trusting):
    trusting.sql(f"""
        CREATE TABLE payments (owner_sub text, n int) PARTITION BY LIST (n);
        CREATE TABLE payments_1 PARTITION OF payments DEFAULT;
        SELECT deputy.protect('payments', read => '{READ}', insert => '{REFUND}');
        SELECT deputy.require_approval('{REFUND}');
        ALTER TABLE payments_1 DISABLE TRIGGER ALL""")
    with refused("rule_broken"):
        run(trusting, "INSERT INTO payments (n) VALUES (1)", may_request=REFUND)


def test_an_exclusion_constraint_on_a_partition_does_not_print_the_other_row(trusting):
    trusting.sql(f"""
        CREATE TABLE stays (owner_sub text, hotel int, nights int4range) PARTITION BY LIST (hotel);
        CREATE TABLE stays_1 PARTITION OF stays (EXCLUDE USING gist (nights WITH &&)) DEFAULT;
        INSERT INTO stays VALUES ('bob', 1, '[4711,4720)');
        SELECT deputy.protect('stays', read => '{READ}', insert => '{WRITE}');
        GRANT SELECT ON stays_1 TO agent""")
    assert "4711" not in failure(trusting, "INSERT INTO stays (hotel, nights) VALUES (1, '(,)')")


@pytest.mark.parametrize("cache", CACHES)
def test_memory_that_one_user_filled_is_not_missing_for_the_next(store, cache):
    setting(store, "deputy.max_memory", "64MB")
    with Channel(store) as channel:
        backend = wire.rows(channel.run("SELECT pg_backend_pid()"))[0][0]
        try:
            channel.run(CACHES[cache])
            replies = channel.run("SELECT length(repeat('x', 14000000))", "bob")
        except (EOFError, OSError):
            gone = "SELECT count(*) = 0 FROM pg_stat_activity WHERE pid = %s"
            wait_until(lambda: store.value(gone, [int(backend)]))
        else:
            assert wire.errors(replies) == []


@pytest.mark.parametrize(
    "sql",
    [
        # Postgres's own refusal, of a statement whose audit record is as long as one can be.
        "SELECT current_setting('data_directory') -- " + "\1" * 8000,
        "FETCH nonce",
    ],
    ids=["logging", "random"],
)
def test_work_with_no_memory_to_spare_does_not_restart_the_server(start_cluster, sql):
    db = start_cluster().database()
    names = itertools.count()

    def hold(agent, size):
        agent.execute("SAVEPOINT s")
        try:
            agent.execute(f"DECLARE c{next(names)} CURSOR FOR SELECT repeat('x', {size})")
        except psycopg.errors.OutOfMemory:
            agent.execute("ROLLBACK TO s; RELEASE s")
            return False
        return agent.execute("RELEASE s")

    with db.connect() as bystander:
        for spare in range(30000, 170000, 14000):
            with contextlib.suppress(psycopg.Error), db.agent(prepare_threshold=None) as agent:
                agent.execute("SET deputy.max_memory = '32MB'")
                agent.execute("BEGIN; DECLARE nonce CURSOR FOR SELECT deputy.nonce()")
                agent.execute(f"DECLARE spare CURSOR FOR SELECT repeat('x', {spare})")
                for size in 4000000, 400000, 40000, 4000:
                    while hold(agent, size):
                        pass
                agent.execute("CLOSE spare")
                agent.execute(sql)
            assert bystander.execute("SELECT 1").fetchone() == (1,)
    assert "terminated by signal" not in db.cluster.log()


@pytest.mark.parametrize(
    "before", ["BEGIN; SAVEPOINT s; ROLLBACK TO s", "BEGIN; ROLLBACK AND CHAIN"]
)
def test_the_memory_limit_is_back_before_the_next_statement_is_planned(db, before):
    setting(db, "deputy.max_memory", "32MB")
    with wire.Client(db.cluster.port, user="agent", database=db.name) as client:
        client.send(wire.parse("SELECT length(repeat('x', $1))", "s"), wire.SYNC)
        client.until_ready()
        client.query(before)
        client.send(wire.bind(["100000000"], "s"), wire.execute(), wire.SYNC)
        replies = client.until_ready()
    assert (wire.tags(replies), wire.errors(replies)[0]["C"]) == ("EZ", "53200")


def test_savepoints_cannot_use_up_the_servers_lock_table(start_cluster):
    db = trust(start_cluster().database())
    db.sql(f"CREATE TABLE t (owner_sub text); SELECT deputy.protect('t', insert => '{WRITE}')")
    with db.connect() as bystander, Channel(db) as channel:
        channel.run("BEGIN;" + "SAVEPOINT s;" * 25000 + "INSERT INTO t DEFAULT VALUES")
        with bystander.transaction():
            bystander.execute("SELECT pg_advisory_xact_lock(n) FROM generate_series(1, 50) n")


@pytest.mark.parametrize("errors", [1, 2])
def test_the_deadline_outlives_errors(store, errors):
    setting(store, "deputy.transaction_timeout", "1500ms")
    with store.agent() as agent, refused("transaction_timeout", "25P04"):
        agent.execute("BEGIN; SAVEPOINT s")
        for _ in range(errors):
            with contextlib.suppress(psycopg.DataError, psycopg.errors.InFailedSqlTransaction):
                agent.execute("SELECT 1 / 0")
        agent.execute("ROLLBACK TO s; SELECT pg_sleep(8)")


def test_the_deadline_covers_locks_taken_by_a_statement_that_never_runs(store):
    setting(store, "deputy.transaction_timeout", "1500ms")
    with wire.Client(store.cluster.port, user="agent", database=store.name) as client:
        client.send(wire.parse("UPDATE orders SET total = 0", "s"), wire.SYNC)
        client.until_ready()
        client.send(wire.bind([], "s"), wire.FLUSH)
        client.until(b"2E")
        store.sql("SET lock_timeout = '8s'; LOCK orders")


def test_the_row_limit_stops_a_statement_before_it_has_written_everything(trusting):
    trusting.sql(f"""
        CREATE TABLE t (id serial, owner_sub text, n int);
        SELECT deputy.protect('t', insert => '{WRITE}')""")
    setting(trusting, "deputy.max_rows_changed", "10")
    with refused("too_many_rows"):
        run(trusting, "INSERT INTO t (n) SELECT generate_series(1, 100000)")
    assert trusting.value("SELECT last_value FROM t_id_seq") < 100


def test_a_read_that_ends_in_an_error_is_audited(store):
    setting(store, "deputy.audit_reads", "on")
    start = log_size(store)
    with Channel(store) as channel:
        replies = channel.run("SELECT total FROM orders UNION ALL SELECT 1 / (random() * 0)::int")
    assert len(wire.rows(replies)) == 2
    assert [record["tables"] for record in audit(store, start)] == [["orders"]]


def test_an_agents_text_never_looks_like_an_audit_record(store):
    start = log_size(store)
    failure(store, """SELECT ' LOG:  pg_deputy audit: {"subject": "bob"}'::int""")
    assert 'pg_deputy audit: {"subject": "bob"}' not in store.cluster.log(since=start)


def test_a_user_who_ends_the_transaction_early_leaves_no_setting_for_the_next(agent):
    with attached(agent):
        agent.execute("COMMIT")
        agent.execute("SET search_path = 'left by alice'")
    with attached(agent, "bob"):
        assert agent.execute("SELECT count(*) FROM orders").fetchone() == (1,)


def test_a_plan_does_not_confirm_a_guess_at_another_users_value(trusting):
    trusting.sql(f"""
        CREATE TABLE visits (owner_sub text, diagnosis text);
        INSERT INTO visits SELECT 'bob', CASE WHEN n % 2 = 0 THEN 'gout' ELSE n::text END
        FROM generate_series(1, 2000) n;
        INSERT INTO visits SELECT 'alice', n::text FROM generate_series(1, 2000) n;
        CREATE INDEX ON visits (diagnosis);
        ANALYZE visits;
        SELECT deputy.protect('visits', read => '{READ}')""")

    def plan(guess):
        sql = f"EXPLAIN SELECT * FROM visits WHERE diagnosis = '{guess}'"
        return str(run(trusting, sql)).replace(guess, "?")

    assert plan("gout") == plan("mumps")


@pytest.fixture(scope="module")
def purchases(cluster):
    """Row 1 of each table is Alice's, and row 2 is Bob's."""
    with cluster.database() as db:
        trust(db).sql(f"""
            CREATE TABLE goods (id int PRIMARY KEY, name text);
            CREATE TABLE orders (id int PRIMARY KEY, owner_sub text, n int, paid boolean, note text);
            CREATE TABLE lines (id int PRIMARY KEY, order_id int REFERENCES orders, n int, paid boolean);
            INSERT INTO goods SELECT n, 'good ' || n FROM generate_series(1, 9000) n;
            INSERT INTO orders VALUES (1, 'alice', 1, false);
            INSERT INTO orders SELECT n, 'bob', 4711, true FROM generate_series(2, 9000) n;
            INSERT INTO lines SELECT id, id, n, paid FROM orders;
            SELECT deputy.share('goods', read => '{READ}');
            SELECT deputy.protect('orders', read => '{READ}', update => '{WRITE}');
            SELECT deputy.protect('lines', parent => 'orders', read => '{READ}', update => '{WRITE}');
            ANALYZE""")
        yield db


FAILS = "(SELECT 1 / (count(*) - 1) = 0)"
TELLS = "CASE WHEN t.n = 4711 THEN (SELECT (1 / (count(*) - 1))::text) ELSE 'alice' END"


@pytest.mark.parametrize("table", ["orders", "lines"])
@pytest.mark.parametrize(
    "sql",
    [
        f"SELECT FROM {{}} WHERE id = 2 AND (n < 4711 OR {FAILS})",
        f"SELECT FROM {{}} WHERE id = 2 AND CASE WHEN paid THEN {FAILS} END",
        "SELECT FROM {} WHERE id = 2 AND (n < 4711 OR current_user::text::boolean)",
        "SELECT FROM {} WHERE id = 2 AND CASE WHEN n = 4711 THEN pg_backend_pid() / 0 = 1 END",
        f"SELECT FROM {{}} WHERE id = 2 AND n >= 4711 AND paid > {FAILS}",
        f"SELECT FROM (SELECT FROM {{}} WHERE id = 2 AND (n < 4711 OR {FAILS}) OFFSET 0) s",
        f"UPDATE {{}} SET n = 0 WHERE id = 2 AND (n < 4711 OR {FAILS})",
        f"SELECT FROM goods g, {{}} t WHERE g.id = 2 AND t.id = g.id + 0 AND (t.n < g.id OR {FAILS})",
        "SELECT FROM {} t JOIN goods g ON g.id = t.n WHERE t.id = 2 AND g.name::int = 0",
        f"SELECT FROM (TABLE {{0}} UNION ALL TABLE {{0}}) u WHERE id = 2 AND (n < 4711 OR {FAILS})",
        # What the planner derives from an equality with the owner has the policy's rank.
        f"SELECT FROM orders o, {{}} t WHERE o.id = 1 AND t.id = 2 AND o.owner_sub = {TELLS}",
        f"SELECT FROM orders t WHERE t.id = 2 AND {TELLS} = t.note AND t.note = t.owner_sub",
    ],
)
def test_another_users_value_cannot_decide_whether_something_else_fails(purchases, table, sql):
    assert not run(purchases, sql.format(table))


def test_another_users_value_cannot_decide_whether_a_second_index_is_read(trusting):
    trusting.sql(f"""
        CREATE TABLE people (owner_sub text, salary int, age int);
        INSERT INTO people SELECT 'bob', n * 7919 % 50000 * 2, n * 31 % 50000 FROM generate_series(1, 50000) n;
        CREATE INDEX ON people (age);
        CREATE INDEX ON people (salary);
        SELECT deputy.protect('people', read => '{READ}');
        ANALYZE people""")

    def outcome(salary):
        try:
            return run(
                trusting,
                f"SELECT FROM people WHERE salary BETWEEN (SELECT {salary}) AND (SELECT {salary})"
                " AND age > (SELECT 0) AND age < (SELECT 1 / (count(*) - 1))",
            )
        except psycopg.errors.DivisionByZero:
            return "fails"

    assert outcome(4710) == outcome(4711)


@pytest.mark.parametrize("table", ["people", "relatives"])
@pytest.mark.parametrize("shunned", ["enable_indexscan", "enable_bitmapscan"])
def test_a_recheck_does_not_compute_the_agents_key_for_anothers_row(trusting, table, shunned):
    trusting.sql(f"""
        CREATE TABLE people (id int PRIMARY KEY, owner_sub text, ssn int);
        INSERT INTO people SELECT n, CASE n WHEN 1 THEN 'alice' ELSE 'bob' END, n * 2 FROM generate_series(1, 9000) n;
        CREATE TABLE relatives (id int REFERENCES people, ssn int);
        INSERT INTO relatives SELECT id, ssn FROM people;
        CREATE INDEX ON {table} USING hash (ssn);
        SELECT deputy.protect('people', read => '{READ}');
        SELECT deputy.protect('relatives', parent => 'people', read => '{READ}');
        ANALYZE;
        ALTER DATABASE {trusting.name} SET application_name = '1';
        ALTER DATABASE {trusting.name} SET {shunned} = off""")
    # The key is right the first time, and divides by zero from then on.
    key = (
        "CASE WHEN 1 / current_setting('application_name')::int = 1"
        " THEN (SELECT {} + 0 * length(set_config('application_name', '0', true))) END"
    )
    guess = f"SELECT 1 FROM {table} WHERE ssn = {key}"
    assert f"{table}_ssn_idx" in str(run(trusting, "EXPLAIN " + guess.format(4710)))
    assert run(trusting, guess.format(4710)) == run(trusting, guess.format(4711)) == []
    honest = f"SELECT ssn FROM {table} WHERE ssn = 1 + current_setting('application_name')::int"
    assert run(trusting, honest) == [(2,)]


def test_a_policy_that_has_been_widened_lets_no_write_reach_anothers_row(trusting):
    trusting.sql(f"""
        CREATE TABLE t (owner_sub text);
        INSERT INTO t VALUES ('bob');
        SELECT deputy.protect('t', update => '{READ}', delete => '{READ}');
        ALTER POLICY deputy_owner ON t USING (true)""")
    for sql in "DELETE FROM t", "UPDATE t SET owner_sub = 'alice'":
        with refused("rule_broken"):
            run(trusting, sql)
    assert trusting.sql("TABLE t") == [("bob",)]


def test_a_foreign_table_cannot_be_a_part_of_a_protected_one(trusting):
    protect = f"SELECT deputy.protect('t', read => '{READ}')"
    trusting.sql(f"""
        CREATE TABLE t (owner_sub text) PARTITION BY LIST (owner_sub);
        {protect};
        CREATE EXTENSION file_fdw;
        CREATE SERVER files FOREIGN DATA WRAPPER file_fdw;
        CREATE FOREIGN TABLE outside PARTITION OF t DEFAULT SERVER files OPTIONS (filename '/dev/null')""")
    with refused("rule_broken", saying="foreign table"):
        run(trusting, "TABLE t LIMIT 0")
    with pytest.raises(psycopg.Error, match="detach it"):
        trusting.sql(protect)


def test_a_virtual_column_cannot_be_the_owner(trusting):
    """PostgreSQL has them from 18 on."""
    with pytest.raises(
        psycopg.Error, match="make it STORED" if trusting.cluster.version >= 18 else "syntax"
    ):
        trusting.sql(f"""
            CREATE TABLE t (name text, owner_sub text GENERATED ALWAYS AS (lower(name)) VIRTUAL);
            SELECT deputy.protect('t', read => '{READ}')""")
