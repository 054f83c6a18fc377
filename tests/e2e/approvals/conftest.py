import contextlib
import signal

import pytest

from drivers.jdbc import java
from e2e.approvals import clients
from e2e.approvals.support import CONFIG, HERE, Customer, open_shop
from harness import Cluster, Issuer, Proxy, Service, free_port
from harness.proxy import merged

USUAL_BEHAVIOUR = {
    "interval": 0,
    "request_lifetime": 120,
    "slow_down": 0,
    "authorization_details": True,
    "step_up_audience": None,
    "auto_answer": None,
    "iat_offset": 0,
    "claims": {},
    "fault": None,
    "paths": [],
}


@pytest.fixture(scope="session")
def shared_issuer():
    with Issuer() as issuer:
        yield issuer


@pytest.fixture(scope="session")
def shared_shop(shared_issuer):
    """On a cluster of its own, which tests may crash."""
    with Cluster() as cluster:
        yield open_shop(cluster.database(), shared_issuer)


@pytest.fixture(scope="session")
def bridge():
    port = free_port()
    with Service([*java(HERE / "java"), "Bridge", port], port) as bridge:
        yield bridge


@pytest.fixture
def issuer(shared_issuer):
    shared_issuer.behave(**USUAL_BEHAVIOUR)
    shared_issuer.answer_all("deny")
    return shared_issuer


@pytest.fixture
def shop(shared_shop):
    return shared_shop


@pytest.fixture
def start_proxy(shop, issuer):
    with contextlib.ExitStack() as started:

        def start(overrides=None, db=shop):
            proxy = started.enter_context(Proxy(db, issuer, merged(CONFIG, overrides or {})))
            started.callback(proxy.stop, signal.SIGKILL)
            return proxy

        yield start


@pytest.fixture
def customer(shop, issuer):
    return Customer(shop, issuer)


@pytest.fixture
def open_client(request, shop):
    """Takes a driver's name, a proxy and a customer."""
    with contextlib.ExitStack() as opened:

        def open_client(driver, proxy, customer, explicit=False):
            params = proxy.params(customer.name)
            match driver:
                case "psql":
                    client = clients.Psql(params, shop.cluster.bin("psql"))
                case "psycopg":
                    client = clients.Psycopg(params)
                case "pgjdbc":
                    client = clients.Jdbc(params, request.getfixturevalue("bridge"))
            opened.callback(client.hang_up)
            client.explicit = explicit
            return client

        yield open_client


@pytest.fixture(params=["psql", "psycopg", "pgjdbc"])
def driver(request):
    return request.param


@pytest.fixture(params=["autocommit", "transaction"])
def mode(request):
    return request.param


@pytest.fixture
def connect(open_client, driver, mode, customer):
    """Opens a client of each driver in each mode."""

    def connect(proxy, customer=customer):
        return open_client(driver, proxy, customer, explicit=mode == "transaction")

    return connect


@pytest.fixture
def client(connect, proxy):
    return connect(proxy)
