"""protect, share and allow_function, as agents and other roles meet them."""

import contextlib

import psycopg
import pytest

from e2e.extension.support import HOLDER, READ, WRITE, attached, refused, run, trust
from harness import jose

NOTES = """
    CREATE TABLE notes (id serial PRIMARY KEY, owner_sub text NOT NULL DEFAULT 'nobody', body text, flag text);
    INSERT INTO notes (owner_sub, body) VALUES ('alice', 'a'), ('bob', 'b');
    SELECT deputy.protect('notes', read => 'orders:read', insert => 'orders:write',
        update => 'orders:write', delete => 'orders:write');
"""
BODIES = "SELECT body FROM notes ORDER BY id"


@pytest.fixture
def notes(trusting):
    trusting.sql(NOTES)
    return trusting


def test_without_a_token_there_are_no_rows_and_no_writes(notes):
    with notes.agent() as agent:
        warnings = []
        agent.add_notice_handler(lambda notice: warnings.append(notice.message_primary))
        assert agent.execute(BODIES).fetchall() == []
        assert [warning.partition(":")[0] for warning in warnings] == ["token_required"]
        for sql in "INSERT INTO notes DEFAULT VALUES", "DELETE FROM notes":
            with refused("token_required"):
                agent.execute(sql)


def test_reading_without_the_scope_names_it(store):
    for table in "orders", "order_items", "products":
        message = f"insufficient_scope: reading {table} needs the scope orders:read"
        with refused("insufficient_scope", saying=message):
            run(store, f"SELECT * FROM {table}", scope="other")


WRITES = [
    "INSERT INTO notes (body) VALUES ('x')",
    "UPDATE notes SET body = 'x'",
    "DELETE FROM notes",
    "WITH w AS (UPDATE notes SET body = 'x' RETURNING 1) SELECT 1",
    "MERGE INTO notes USING (SELECT 1 AS id) s ON notes.id = s.id WHEN MATCHED THEN DELETE",
    "INSERT INTO notes (id) VALUES (1) ON CONFLICT (id) DO UPDATE SET body = 'x'",
    "UPDATE through SET body = 'x'",
    "SELECT as_agent()",
    "SELECT as_owner()",
    "CALL as_procedure()",
    "INSERT INTO bell DEFAULT VALUES",
]


@pytest.mark.parametrize("sql", WRITES)
def test_a_write_needs_its_scope_however_it_is_spelt(notes, sql):
    notes.sql("""
        CREATE VIEW through WITH (security_invoker) AS SELECT * FROM notes;
        GRANT ALL ON through TO deputy_agent;
        CREATE FUNCTION as_agent() RETURNS void LANGUAGE sql AS $$ UPDATE notes SET body = 'x' $$;
        CREATE FUNCTION as_owner() RETURNS void LANGUAGE sql SECURITY DEFINER
            AS $$ UPDATE notes SET body = 'x' WHERE owner_sub = deputy.owner_sub() $$;
        CREATE PROCEDURE as_procedure() LANGUAGE sql AS $$ UPDATE notes SET body = 'x' $$;
        SELECT deputy.allow_function(f) FROM unnest('{as_agent(),as_owner(),as_procedure()}'::regprocedure[]) f;
        CREATE TABLE bell (owner_sub text);
        CREATE FUNCTION ring() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM as_agent(); RETURN NULL; END $$;
        CREATE TRIGGER ring AFTER INSERT ON bell EXECUTE FUNCTION ring();
        SELECT deputy.protect('bell', insert => 'orders:read')""")
    before = notes.sql("TABLE notes ORDER BY id")
    with refused("insufficient_scope", saying=WRITE):
        run(notes, sql, scope=READ)
    assert notes.sql("TABLE notes ORDER BY id") == before
    run(notes, sql)
    after = notes.sql("TABLE notes ORDER BY id")
    assert after != before
    assert before[1] in after


def test_an_operation_without_a_scope_is_forbidden(store):
    for sql in "DELETE FROM orders", "UPDATE products SET price = 0", "TABLE refunds FOR UPDATE":
        with refused("operation_forbidden"):
            run(store, sql)


def test_an_insert_gets_the_user_and_other_roles_keep_the_default(notes):
    insert = "INSERT INTO notes (body) VALUES ('x') RETURNING owner_sub"
    assert (run(notes, insert), notes.sql(insert)) == ([("alice",)], [("nobody",)])
    for sql in "INSERT INTO notes (owner_sub) VALUES ('bob')", "UPDATE notes SET owner_sub = 'bob'":
        with refused("row_not_owned", saying="owner_sub"):
            run(notes, sql)


UUID = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"


@pytest.mark.parametrize(
    ("column", "owner", "others"),
    [
        ("int", "7", ["007", "+7", " 7", "7.0", "alice", "99999999999999999999"]),
        ("smallint", "-7", ["7", "65529"]),
        ("bigint", "9007199254740993", ["9007199254740992"]),
        ("uuid", UUID, [UUID.upper(), UUID.replace("-", ""), "{" + UUID + "}", "7"]),
        ("varchar(5)", "alice", ["alice ", "Alice", "alice2"]),
    ],
)
def test_only_the_canonical_text_of_an_owner_matches(trusting, column, owner, others):
    trusting.sql(f"""
        CREATE DOMAIN who AS {column}; CREATE TABLE t (who who); INSERT INTO t VALUES ('{owner}');
        SELECT deputy.protect('t', owner => 'who', read => '{READ}', insert => '{READ}')""")
    assert run(trusting, "INSERT INTO t DEFAULT VALUES", sub=owner) == 1
    assert run(trusting, "SELECT count(*) FROM t", sub=owner) == [(2,)]
    for other in others:
        assert run(trusting, "SELECT count(*) FROM t", sub=other) == [(0,)]
        with contextlib.suppress(psycopg.Error):
            run(trusting, "INSERT INTO t DEFAULT VALUES", sub=other)
        assert trusting.value("SELECT count(*) FROM t WHERE who::text = %s", [owner]) == 2


def test_claim_shares_rows_within_an_organization(trusting):
    trusting.sql(f"""
        CREATE TABLE t (org int); INSERT INTO t VALUES (1), (2);
        SELECT deputy.protect('t', owner => 'org', claim => 'org_id', read => '{READ}')""")
    seen = [run(trusting, "TABLE t", sub="2", org_id=org) for org in (1, "2", None, [1], 1.0)]
    assert seen == [[(1,)], [(2,)], [], [], []]


def test_parent_takes_the_owner_through_foreign_keys_and_needs_only_its_own_scope(store):
    store.sql("""
        CREATE TABLE gifts (o bigint, p bigint, FOREIGN KEY (o, p) REFERENCES order_items);
        INSERT INTO gifts VALUES (1, 1), (3, 4), (NULL, NULL);
        SELECT deputy.protect('gifts', parent => 'order_items', read => 'gifts', insert => 'gifts')""")
    assert run(store, "TABLE gifts", scope="gifts") == [(1, 1)]
    assert run(store, "INSERT INTO gifts VALUES (2, 3)", scope="gifts") == 1
    for values in "3, 4", "9, 9":
        with refused("row_not_owned"):
            run(store, f"INSERT INTO gifts VALUES ({values})", scope="gifts")
    with refused("relation_not_allowed"):
        run(store, "SELECT * FROM orders deputy_parent", scope="gifts")


def test_another_issuers_alice_is_someone_else(store):
    other = jose.Key()
    store.trust("https://other.example", jwks=jose.jwks(other))
    with store.agent() as agent, refused("insufficient_scope"), agent.transaction():
        jose.attach(agent, HOLDER, jose.token(other, HOLDER, iss="https://other.example"))
        for table in "orders", "order_items":
            assert agent.execute(f"TABLE {table}").fetchall() == []
        agent.execute("TABLE products")


def test_columns_can_be_limited_and_a_new_rule_replaces_the_old(notes):
    with notes.agent() as agent:
        with attached(agent):
            agent.execute("SELECT flag FROM notes", prepare=True)
        notes.sql(f"""SELECT deputy.protect('notes', read => '{READ}', update => '{WRITE}',
            read_columns => '{{id,body}}', update_columns => '{{body}}')""")
        with refused("column_not_allowed", saying="id, body"), attached(agent):
            agent.execute("SELECT flag FROM notes", prepare=True)
    assert run(notes, "UPDATE notes SET body = 'x' RETURNING id") == [(1,)]
    for sql in "TABLE notes", "SELECT notes FROM notes", "UPDATE notes SET flag = 'x'":
        with refused("column_not_allowed"):
            run(notes, sql)
    with refused("operation_forbidden"):
        run(notes, "DELETE FROM notes")


def test_other_roles_see_what_they_saw_and_keep_their_indexes(notes):
    app = f"{notes.name}_app"
    notes.sql(f"""
        CREATE ROLE {app} LOGIN; GRANT ALL ON notes TO {app};
        CREATE INDEX by_body ON notes (lower(body))""")
    with notes.connect(app) as connection:
        assert connection.execute(BODIES).fetchall() == [("a",), ("b",)]
        connection.execute("SET enable_seqscan = off")
        plan = str(connection.execute("EXPLAIN TABLE notes").fetchall())
        assert "Filter" not in plan
        plan = connection.execute("EXPLAIN SELECT * FROM notes WHERE lower(body) = 'a'").fetchall()
        assert "by_body" in str(plan)


def test_existing_policies_still_hold_others_and_do_not_widen_an_agent(trusting):
    app = f"{trusting.name}_app"
    trusting.sql(
        NOTES.replace(
            "SELECT deputy",
            f"""CREATE ROLE {app} LOGIN; GRANT SELECT ON notes TO {app};
            ALTER TABLE notes ENABLE ROW LEVEL SECURITY;
            CREATE POLICY old ON notes USING (body = 'b'); SELECT deputy""",
        )
    )
    with trusting.connect(app) as connection:
        assert (run(trusting, BODIES), connection.execute(BODIES).fetchall()) == (
            [("a",)],
            [("b",)],
        )
        trusting.sql("SELECT deputy.unprotect('notes')")
        assert connection.execute(BODIES).fetchall() == [("b",)]


def test_a_generic_plan_never_keeps_a_user_or_a_scope(notes):
    with notes.agent() as agent:
        for user in ["alice", "bob"] * 8:
            with attached(agent, user):
                rows = agent.execute("SELECT owner_sub FROM notes WHERE id > %s", [0], prepare=True)
                assert rows.fetchall() == [(user,)]
        assert notes.value("SELECT count(*) FROM deputy.sessions") == 0
        with refused("insufficient_scope"), attached(agent, scope="other"):
            agent.execute("SELECT owner_sub FROM notes WHERE id > %s", [0], prepare=True)


def test_parallel_workers_serve_the_leaders_user(notes):
    notes.sql(f"""
        INSERT INTO notes (owner_sub) SELECT CASE WHEN n % 3 = 0 THEN 'alice' ELSE 'bob' END FROM generate_series(1, 30000) n;
        CREATE FUNCTION mine() RETURNS bigint LANGUAGE plpgsql STABLE PARALLEL SAFE
            AS $$ BEGIN RETURN (SELECT count(*) FROM notes WHERE id = 1); END $$;
        SELECT deputy.allow_function('mine()');
        ANALYZE notes;
        ALTER DATABASE {notes.name} SET parallel_setup_cost = 0;
        ALTER DATABASE {notes.name} SET parallel_leader_participation = off;
        ALTER DATABASE {notes.name} SET min_parallel_table_scan_size = 0""")
    count = "SELECT count(*) FROM notes"
    with notes.agent() as agent:
        for user, expected in [("alice", 10001), ("bob", 20001)] * 2:
            with attached(agent, user):
                assert "Parallel Seq Scan" in str(agent.execute(f"EXPLAIN {count}").fetchall())
                assert agent.execute(count, prepare=True).fetchone() == (expected,)
    assert run(notes, f"{count} WHERE id < 50 AND mine() = 1") == [(16,)]


def test_a_function_is_closed_until_it_is_allowed_and_again_after(notes):
    notes.sql("""
        CREATE FUNCTION everyone() RETURNS bigint LANGUAGE sql SECURITY DEFINER AS 'SELECT count(*) FROM notes';
        CREATE FUNCTION answer() RETURNS int LANGUAGE sql IMMUTABLE AS 'SELECT 42'""")
    with notes.agent() as agent:

        def call(function, **claims):
            with attached(agent, **claims):
                return agent.execute(f"SELECT {function}", prepare=True).fetchone()[0]

        for function, result in ("everyone()", 2), ("answer()", 42):
            with refused("function_not_allowed", saying="allow_function"):
                call(function)
            notes.sql("SELECT deputy.allow_function(%s, scope => 'stats')", [function])
            assert [call(function, scope="stats") for _ in range(7)] == [result] * 7
            with refused("insufficient_scope", saying="stats"):
                call(function)
            notes.sql("SELECT deputy.allow_function(%s)", [function])
            assert call(function) == result
            with refused("token_required"):
                agent.execute(f"SELECT {function}", prepare=True)
            notes.sql("SELECT deputy.disallow_function(%s)", [function])
            with refused("function_not_allowed"):
                call(function)


def test_an_extensions_functions_and_operators_open_in_one_call(notes):
    notes.sql("CREATE EXTENSION pg_trgm; CREATE EXTENSION citext; CREATE EXTENSION tablefunc")
    sql = "SELECT 'word' OPERATOR(public.%%) %s, 'A'::citext = 'a'::citext"
    with refused("function_not_allowed"):
        run(notes, sql, ["words"])
    notes.sql(
        "SELECT deputy.allow_extension(e) FROM unnest('{pg_trgm,citext,tablefunc}'::name[]) e"
    )
    assert run(notes, sql, ["words"]) == [(True, True)]
    with refused("function_not_allowed"):
        run(notes, "SELECT set_limit(0.1)")
    # SQL that an extension's function runs for the agent is still the agent's.
    with refused("relation_not_allowed"):
        run(notes, "SELECT * FROM crosstab2('SELECT query, query, query FROM pg_stat_activity')")
    with notes.agent() as agent:
        agent.execute(sql, ["words"], prepare=True)
        notes.sql("SELECT deputy.disallow_extension('pg_trgm')")
        with refused("function_not_allowed"):
            agent.execute(sql, ["words"], prepare=True)


def test_what_the_owner_wrote_keeps_working(trusting):
    trusting.sql(f"""
        CREATE FUNCTION slug(text) RETURNS text LANGUAGE sql IMMUTABLE AS 'SELECT lower($1)';
        CREATE DOMAIN title AS text CHECK (slug(VALUE) <> 'bad');
        CREATE TYPE span AS RANGE (subtype = float8);
        CREATE TABLE members (who text); INSERT INTO members VALUES ('alice');
        GRANT SELECT ON members TO deputy_agent;
        CREATE TABLE history (line text);
        CREATE TABLE posts (
            id bigserial, owner_sub text, day date NOT NULL, title title CONSTRAINT short CHECK (length(title) < 9),
            slug text GENERATED ALWAYS AS (slug(title)) STORED, xid bigint DEFAULT txid_current(), span span
        ) PARTITION BY RANGE (day);
        CREATE FUNCTION keep() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER AS $$ BEGIN
            INSERT INTO history VALUES (deputy.owner_sub() || NEW.slug); RETURN NULL; END $$;
        CREATE FUNCTION tell() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            PERFORM pg_notify('posts', NEW.slug), pg_advisory_xact_lock(1); RETURN NULL; END $$;
        CREATE TRIGGER keep AFTER INSERT ON posts FOR EACH ROW EXECUTE FUNCTION keep();
        CREATE CONSTRAINT TRIGGER tell AFTER INSERT ON posts INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION tell();
        SELECT deputy.protect('posts', read => '{READ}', insert => '{WRITE}');
        CREATE POLICY members_only ON posts AS RESTRICTIVE USING (owner_sub IN (TABLE members));
        CREATE TABLE posts_2027 PARTITION OF posts FOR VALUES FROM ('2027-01-01') TO ('2028-01-01');
        CREATE VIEW titles WITH (security_invoker) AS SELECT slug(title) FROM posts;
        GRANT SELECT ON titles TO deputy_agent""")
    insert = (
        "INSERT INTO posts (day, title, span) VALUES ('2027-05-01', %s, span(1, 2)) RETURNING slug"
    )
    with trusting.connect() as listener:
        listener.execute("LISTEN posts")
        assert run(trusting, insert, ["Hello"]) == [("hello",)]
        assert next(listener.notifies(timeout=30)).payload == "hello"
    assert trusting.sql("TABLE history") == [("alicehello",)]
    assert (run(trusting, "TABLE titles"), run(trusting, "TABLE titles", sub="bob")) == (
        [("hello",)],
        [],
    )
    with pytest.raises(psycopg.errors.CheckViolation) as violation:
        run(trusting, insert, ["much too long"])
    assert violation.value.diag.constraint_name == "short"


@pytest.mark.parametrize(
    "migration",
    [
        "ALTER TABLE notes DISABLE ROW LEVEL SECURITY",
        "DROP POLICY deputy_owner ON notes",
        "ALTER TABLE notes DISABLE TRIGGER ALL",
        "ALTER TABLE notes RENAME owner_sub TO who",
        "ALTER TABLE notes OWNER TO agent",
        "CREATE TABLE late () INHERITS (notes)",
    ],
)
def test_a_rule_that_a_migration_broke_fails_closed(notes, migration):
    errors = "SELECT id FROM deputy.check() WHERE severity = 'error'"
    assert notes.sql(errors) == []
    with notes.agent() as agent:
        with attached(agent):
            agent.execute("UPDATE notes SET body = body", prepare=True)
        notes.sql(migration)
        with refused("rule_broken"), attached(agent):
            agent.execute("UPDATE notes SET body = body", prepare=True)
    assert notes.sql(errors)


def test_a_noinherit_member_gets_nothing_even_with_grants_of_its_own(notes, role):
    notes.sql(
        f"CREATE ROLE {role} LOGIN NOINHERIT IN ROLE deputy_agent; GRANT ALL ON notes TO {role}"
    )
    with notes.connect(role) as connection, refused("role_not_confined", "28000", "INHERIT"):
        connection.execute(BODIES)


def test_agents_get_nothing_without_the_library_or_the_extension(start_cluster):
    cluster = start_cluster()
    db = trust(cluster.database())
    db.sql(f"""{NOTES}
        CREATE TABLE codes AS SELECT 1 AS code; SELECT deputy.share('codes', read => '{READ}');
        CREATE ROLE app LOGIN; CREATE ROLE aloof LOGIN NOINHERIT IN ROLE deputy_agent;
        GRANT SELECT ON notes, codes TO PUBLIC""")
    db.sql("ALTER SYSTEM SET shared_preload_libraries = 'plpgsql'")
    cluster.restart()

    def counts(role):
        with db.connect(role) as connection:
            both = "SELECT (SELECT count(*) FROM notes), (SELECT count(*) FROM codes)"
            return connection.execute(both).fetchone()

    with refused("role_not_confined", "28000", "preload"):
        run(db, BODIES)
    assert [counts(role) for role in ("agent", "aloof", "app")] == [(0, 0), (0, 0), (2, 1)]
    with pytest.raises(psycopg.errors.DependentObjectsStillExist):
        db.sql("DROP EXTENSION pg_deputy")
    db.sql("DROP EXTENSION pg_deputy CASCADE")
    assert [counts(role) for role in ("agent", "aloof", "app")] == [(0, 0), (0, 0), (2, 1)]
    assert db.value("INSERT INTO notes DEFAULT VALUES RETURNING owner_sub") == "nobody"
    with pytest.raises(psycopg.Error, match="shared_preload_libraries"):
        db.sql("CREATE EXTENSION pg_deputy")
