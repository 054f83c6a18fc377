import pytest

from e2e.extension.support import trust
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
