"""Foreign keys ignore row-level security. An agent must not reach another user's row through one."""

import psycopg
import pytest

from e2e.extension.support import attached, refused, run

ALL = "read => 'orders:read', insert => 'orders:write', update => 'orders:write', delete => 'orders:write'"


@pytest.fixture
def folders(trusting):
    trusting.sql(f"""
        CREATE TABLE folders (id int PRIMARY KEY, owner_sub text);
        INSERT INTO folders VALUES (1, 'alice'), (2, 'alice'), (3, 'bob');
        SELECT deputy.protect('folders', {ALL})""")
    return trusting


def add_files(db, key="", rows="", rule=f"SELECT deputy.protect('files', {ALL})"):
    db.sql(f"""
        CREATE TABLE files (owner_sub text, folder int REFERENCES folders {key});
        {rows and f"INSERT INTO files VALUES {rows}"}""")
    db.sql(rule)


def failure(db, sql):
    with pytest.raises(psycopg.Error) as caught:
        run(db, sql)
    return caught.value.sqlstate, str(caught.value)


@pytest.mark.parametrize("key", ["", "DEFERRABLE", "DEFERRABLE INITIALLY DEFERRED"])
@pytest.mark.parametrize(
    "sql", ["INSERT INTO files (folder) VALUES ({})", "UPDATE files SET folder = {}"]
)
def test_anothers_row_gives_the_same_error_as_none_and_is_not_locked(folders, key, sql):
    add_files(folders, key, "('alice', 1)")
    assert run(folders, sql.format(2)) == 1
    assert failure(folders, sql.format(3)) == failure(folders, sql.format(99))
    assert failure(folders, sql.format(3))[0] == "23503"
    assert folders.value("SELECT xmax::text FROM folders WHERE id = 3") == "0"


def test_a_deferred_key_may_come_before_its_row(folders):
    add_files(folders, "DEFERRABLE INITIALLY DEFERRED")
    with folders.agent() as agent, attached(agent):
        agent.execute("INSERT INTO files (folder) VALUES (4)")
        agent.execute("INSERT INTO folders (id) VALUES (4)")
    assert folders.sql("TABLE files") == [("alice", 4)]


def test_a_key_added_after_protect_is_checked_also_into_partitions(folders):
    add_files(folders)
    folders.sql(f"""
        CREATE TABLE tags (id int PRIMARY KEY, owner_sub text) PARTITION BY HASH (id);
        CREATE TABLE tags_0 PARTITION OF tags FOR VALUES WITH (MODULUS 2, REMAINDER 0);
        CREATE TABLE tags_1 PARTITION OF tags FOR VALUES WITH (MODULUS 2, REMAINDER 1);
        INSERT INTO tags VALUES (1, 'alice'), (2, 'bob'); SELECT deputy.protect('tags', {ALL});
        ALTER TABLE files ADD tag int REFERENCES tags""")
    assert run(folders, "INSERT INTO files (tag) VALUES (1), (NULL)") == 2
    with refused("reference_not_found", "23503"):
        run(folders, "INSERT INTO files (tag) VALUES (2)")


def test_a_key_into_a_closed_table_is_only_for_defaults_and_the_owner(trusting):
    trusting.sql(f"""
        CREATE TABLE users (sub text PRIMARY KEY); INSERT INTO users VALUES ('alice');
        CREATE TABLE plans (id int PRIMARY KEY); INSERT INTO plans VALUES (1), (2);
        CREATE TABLE t (owner_sub text REFERENCES users, plan int DEFAULT 1 REFERENCES plans);
        SELECT deputy.protect('t', {ALL})""")
    assert run(trusting, "INSERT INTO t (owner_sub) VALUES ('alice')") == 1
    with refused("reference_not_allowed", saying="plans"):
        run(trusting, "UPDATE t SET plan = 2")
    trusting.sql("SELECT deputy.share('plans', read => 'orders:read')")
    assert run(trusting, "UPDATE t SET plan = 2") == 1


@pytest.mark.parametrize(
    ("action", "sql"),
    [
        ("ON DELETE CASCADE", "DELETE FROM folders WHERE id = {}"),
        ("ON DELETE SET NULL", "DELETE FROM folders WHERE id = {}"),
        ("ON UPDATE CASCADE", "UPDATE folders SET id = id + 10 WHERE id = {}"),
    ],
)
def test_a_cascade_reaches_only_the_users_rows(folders, action, sql):
    add_files(folders, action, "('alice', 1), ('bob', 2)")
    assert run(folders, sql.format(1)) == 1
    with refused("cascade_not_allowed"):
        run(folders, sql.format(2))
    assert folders.sql("SELECT * FROM files WHERE folder < 10") == [("bob", 2)]


def test_a_cascade_follows_parent_but_not_into_a_closed_table(folders):
    add_files(folders, "ON DELETE CASCADE", "('', 1)", rule="")
    assert run(folders, "DELETE FROM folders WHERE id = 2") == 1
    with refused("cascade_not_allowed", saying="files"):
        run(folders, "DELETE FROM folders")
    folders.sql("SELECT deputy.protect('files', parent => 'folders', delete => 'files:delete')")
    with refused("insufficient_scope", saying="files:delete"):
        run(folders, "DELETE FROM folders")
    folders.sql("SELECT deputy.protect('files', parent => 'folders')")
    assert run(folders, "DELETE FROM folders") == 1
    assert folders.sql("TABLE files") == []


def test_a_cascade_that_breaks_a_constraint_does_not_print_the_row(folders):
    add_files(folders, "ON DELETE SET NULL NOT NULL", "('bob-secret', 1)")
    sqlstate, text = failure(folders, "DELETE FROM folders")
    assert sqlstate == "23502"
    assert "bob-secret" not in text


def test_the_owners_code_can_change_anothers_row_that_has_a_deferred_key(trusting):
    trusting.sql("""
        CREATE TABLE t (id int PRIMARY KEY, owner_sub text, n int, next int REFERENCES t INITIALLY DEFERRED);
        SELECT deputy.protect('t', read => 'orders:read');
        INSERT INTO t VALUES (1, 'bob', 0, NULL);
        CREATE FUNCTION credit() RETURNS int LANGUAGE sql SECURITY DEFINER
            AS 'UPDATE t SET n = n + 1 RETURNING 1';
        SELECT deputy.allow_function('credit()')""")
    assert run(trusting, "SELECT credit()") == [(1,)]
    assert trusting.value("SELECT n FROM t") == 1
