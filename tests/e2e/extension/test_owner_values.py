"""A policy gets its owner as a bind value that follows the statement's own."""

import pytest

from e2e.extension.support import Channel, attached, token
from harness import wire

TEXT, ALICES = 25, [("1",), ("2",)]


@pytest.mark.parametrize("mode", ["force_custom_plan", "force_generic_plan"])
def test_a_bind_value_of_the_agents_never_stands_for_the_owner(store, mode):
    store.sql(f"ALTER DATABASE {store.name} SET plan_cache_mode = {mode}")
    with Channel(store) as channel:
        for condition, values in ("true", ["bob"] * 3), ("$2 = 'bob'", ["bob"] * 4):
            sql = f"SELECT id FROM orders WHERE {condition} ORDER BY id"
            channel.attach(channel.seal(token()))
            channel.send(wire.parse(sql, types=[TEXT] * len(values)), wire.bind(values))
            channel.send(wire.execute(), wire.SYNC)
            assert wire.rows(channel.until_ready()) == ALICES


@pytest.mark.parametrize("mode", ["force_custom_plan", "force_generic_plan"])
def test_the_variables_of_the_owners_functions_keep_their_values(trusting, mode):
    trusting.sql(f"""
        ALTER DATABASE {trusting.name} SET plan_cache_mode = {mode};
        CREATE TABLE t (owner_sub text, n int);
        INSERT INTO t VALUES ('alice', 1), ('alice', 2), ('bob', 4), ('bob', 8);
        SELECT deputy.protect('t', read => 'orders:read', update => 'orders:write');
        CREATE FUNCTION above(low int, unused text) RETURNS bigint LANGUAGE sql
            AS 'SELECT sum(n) FROM t WHERE n > low';
        CREATE FUNCTION doubled(low int, unused text) RETURNS bigint LANGUAGE plpgsql AS $$
        DECLARE
            one record;
            rows CURSOR FOR SELECT n FROM t WHERE n > low FOR UPDATE;
        BEGIN
            FOR one IN rows LOOP
                UPDATE t SET n = 2 * n WHERE CURRENT OF rows;
            END LOOP;
            RETURN (SELECT sum(n) FROM t WHERE n > low);
        END $$;
        SELECT deputy.allow_function('above(int, text)'), deputy.allow_function('doubled(int, text)')""")
    with trusting.agent() as agent:
        for user, other, sums in ("alice", "bob", (2, 4)), ("bob", "alice", (12, 24)):
            with attached(agent, user):
                found = agent.execute("SELECT above(1, %s), doubled(1, %s)", [other, other])
                assert found.fetchone() == sums


def test_a_function_that_runs_for_each_row_keeps_no_memory(store, agent):
    store.sql("""
        CREATE FUNCTION status(wanted int) RETURNS text LANGUAGE sql
            AS 'SELECT status::text FROM orders WHERE id = wanted';
        SELECT deputy.allow_function('status(int)')""")
    with attached(agent):
        agent.execute("SET LOCAL deputy.max_memory = '32MB'")
        each = "SELECT count(status(n)) FROM generate_series(1, 60000) n"
        assert agent.execute(each).fetchone() == (2,)


def test_the_plan_is_that_of_a_bind_value(store, agent):
    with attached(agent):
        plan = [line for (line,) in agent.execute("EXPLAIN TABLE orders")]
    assert "(owner_sub = $1)" in "".join(plan)
    assert "Plan" not in "".join(plan)
