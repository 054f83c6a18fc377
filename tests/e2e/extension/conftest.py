import pytest

from e2e.extension.support import Channel, trust
from harness import load_shop


@pytest.fixture
def trusting(db):
    """A database that trusts the tests' own key."""
    return trust(db)


@pytest.fixture
def store(trusting):
    """The demo's shop."""
    return load_shop(trusting)


@pytest.fixture
def agent(store):
    with store.agent() as connection:
        yield connection


@pytest.fixture
def channel(store):
    with Channel(store) as channel:
        yield channel


@pytest.fixture
def role(db):
    """The name for a role that the test makes. Left in the cluster, it could fail others' checks."""
    name = f"{db.name}_role"
    yield name
    db.sql(f"REASSIGN OWNED BY {name} TO postgres; DROP OWNED BY {name}; DROP ROLE {name}")
