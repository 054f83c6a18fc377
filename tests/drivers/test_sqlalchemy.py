import pytest
import sqlalchemy
from langchain_community.utilities import SQLDatabase
from sqlalchemy.ext.automap import automap_base
from sqlalchemy.orm import Session

from drivers.python.with_langchain import open_database
from drivers.python.with_sqlalchemy import open_engine
from drivers.support import Expiring, Rounds, orders_sql
from harness import wait_until

TABLES = ["notes", "order_items", "orders", "products", "refunds"]


@pytest.fixture(params=["psycopg", "psycopg2"])
def url(request, site):
    return site.url.replace("postgresql:", f"postgresql+{request.param}:")


@pytest.fixture
def engines(site, url):
    engines = {user: open_engine(url, site.tokens(user)) for user in ["alice", "bob"]}
    yield engines
    for engine in engines.values():
        engine.dispose()


def test_engines_follow_each_user_from_backend_to_backend(engines):
    rounds = Rounds()
    for user in rounds:
        with engines[user].begin() as connection:
            rows = connection.execute(sqlalchemy.text(orders_sql(":id")), {"id": 0})
            rounds.check(user, rows.all())


def test_reflection_finds_the_schema_and_the_orm_works_on_it(site, engines):
    base = automap_base()
    base.prepare(autoload_with=engines["bob"])
    orders = base.metadata.tables["orders"]
    assert sorted(base.metadata.tables) == TABLES
    assert orders.c.status.type.enums == ["pending", "paid", "shipped", "refunded"]
    assert orders.comment == "The orders that a customer has placed."
    assert [index.name for index in orders.indexes] == ["orders_owner_sub_idx"]
    with Session(engines["bob"]) as session, session.begin():
        (order,) = session.query(base.classes.orders)
        assert [item.products.name for item in order.order_items_collection] == ["Coffee beans"]
        notes = base.metadata.tables["notes"]
        session.execute(notes.insert().returning(notes.c.id), [{"body": "a"}, {"body": "b"}])
    assert site.notes() == [("bob", "a"), ("bob", "b")]


def test_langchain_samples_and_queries_only_the_users_rows(engines):
    databases = {user: open_database(engine) for user, engine in engines.items()}
    assert databases["bob"].get_usable_table_names() == TABLES
    described = databases["bob"].get_table_info()
    assert "3\tbob\tpaid\t15.50" in described and "alice" not in described
    assert databases["alice"].run("SELECT id FROM orders ORDER BY id") == "[(1,), (2,)]"
    assert "operation_forbidden" in databases["alice"].run_no_throw("DELETE FROM orders")


# LangChain sends the name as a bind value of SET, which only psycopg2 can do.
@pytest.mark.parametrize("url", ["psycopg2"], indirect=True)
def test_langchain_can_name_its_schema(engines):
    database = SQLDatabase(engines["bob"], schema="public", view_support=True)
    assert database.run("SELECT id FROM orders") == "[(3,)]"


def test_the_engine_takes_a_fresh_token_without_an_error(site, url):
    tokens = Expiring(site)
    engine = open_engine(url, tokens)

    def is_renewed():
        with engine.connect() as connection:
            return tokens.given > 1 and connection.scalar(sqlalchemy.func.deputy.owner_sub())

    assert wait_until(is_renewed, interval=0.2) == "alice"
    engine.dispose()
