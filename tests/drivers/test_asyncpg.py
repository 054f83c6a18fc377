import asyncio
import io

import asyncpg
import pytest

from drivers.python.with_asyncpg import open_pool
from drivers.support import ORDERS, Expiring, Rounds, orders_sql


def test_pools_with_an_enum_follow_each_user_from_backend_to_backend(site):
    async def main():
        async with (
            open_pool(site.url, site.tokens("alice")) as alice,
            open_pool(site.url, site.tokens("bob")) as bob,
        ):
            pools, rounds = {"alice": alice, "bob": bob}, Rounds()
            for user in rounds:
                rounds.check(user, await pools[user].fetch(orders_sql("$1"), 0))
            paid = "SELECT array_agg(id) FROM orders WHERE status = ANY($1::order_status[])"
            at_once = [pool.fetchval(paid, ["paid"]) for pool in [alice, bob] * 15]
            assert await asyncio.gather(*at_once) == [[1], [3]] * 15

    asyncio.run(main())


def test_cursors_batches_copy_and_timeouts(site):
    async def main():
        async with open_pool(site.url, site.tokens("alice")) as pool, pool.acquire() as alice:
            statement = await alice.prepare(orders_sql("$1"))
            async with alice.transaction(isolation="repeatable_read"):
                fetched = [tuple(row)[:2] async for row in statement.cursor(0, prefetch=1)]
                assert fetched == ORDERS["alice"]
            await alice.executemany("INSERT INTO notes (body) VALUES ($1)", [["a"], ["b"]])
            with pytest.raises(asyncpg.CheckViolationError):
                await alice.executemany("INSERT INTO notes (body) VALUES ($1)", [["c"], [""]])
            copied = io.BytesIO()
            await alice.copy_from_table("orders", columns=["owner_sub"], output=copied)
            assert copied.getvalue() == b"alice\nalice\n"
            with pytest.raises(TimeoutError):
                await alice.execute("SELECT pg_sleep(25)", timeout=0.3)
            assert await alice.fetchval("SELECT count(*) FROM orders", timeout=20) == 2

    asyncio.run(main())
    assert site.notes() == [("alice", "a"), ("alice", "b")]


def test_a_released_connection_loses_its_settings(site):
    async def main():
        async with open_pool(site.url, site.tokens("alice")) as pool:
            async with pool.acquire() as alice:
                await alice.execute("SET timezone = 'Europe/Oslo'")
                assert await alice.fetchval("SHOW timezone") == "Europe/Oslo"
                assert alice.get_settings().TimeZone == "Europe/Oslo"
            assert await pool.fetchval("SHOW timezone") == "UTC"

    asyncio.run(main())


def test_a_cached_statement_is_prepared_again_after_its_table_changes(site):
    async def main():
        async with open_pool(site.url, site.tokens("alice")) as pool:
            assert len(await pool.fetchrow("SELECT * FROM products")) == 3
            site.proxy.db.sql("ALTER TABLE products ADD colour text")
            try:
                for _ in range(10):
                    assert len(await pool.fetchrow("SELECT * FROM products")) == 4
            finally:
                site.proxy.db.sql("ALTER TABLE products DROP colour")

    asyncio.run(main())


def test_the_pool_takes_a_fresh_token_after_one_error(site):
    async def main():
        async with open_pool(site.url, Expiring(site)) as pool:
            with pytest.raises(asyncpg.PostgresError, match="token_expired"):
                while await pool.fetchval("SELECT deputy.owner_sub()") == "alice":
                    await asyncio.sleep(0.2)
            assert await pool.fetchval("SELECT deputy.owner_sub()") == "alice"

    asyncio.run(main())
