"""What one client does to a backend costs the others nothing."""

import pytest

from e2e.proxy.helpers import BOB, ask, refusal


@pytest.fixture
def proxy(start_proxy):
    return start_proxy({"database": {"pool_size": 1}})


def test_a_backend_that_has_lost_its_statements_is_replaced(shop, proxy):
    shop.sql("""
        CREATE FUNCTION tidy() RETURNS void LANGUAGE plpgsql AS $$ BEGIN EXECUTE 'DEALLOCATE ALL'; END $$;
        SELECT deputy.allow_function('tidy()')""")
    with proxy.wire("alice") as alice, proxy.wire("bob") as bob:
        alice.query("SELECT tidy()")
        assert ask(bob) == BOB


def test_a_long_setting_is_refused_when_it_is_made(proxy):
    with proxy.wire("alice") as alice:
        backend = ask(alice, "SELECT pg_backend_pid()")
        replies = alice.query("SET search_path = " + ", ".join(["public"] * 3000))
        assert refusal(replies) == ("ERROR", "42501", "setting_not_allowed")
        assert ask(alice, "SELECT pg_backend_pid()") == backend
