"""The fixtures that every suite shares."""

import contextlib
import os
import shutil
import signal

import pytest
from playwright.sync_api import sync_playwright

from harness import Cluster, Issuer, Proxy, load_shop, process

LOG_TAIL = 6000


@pytest.fixture(scope="session")
def cluster():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def db(cluster):
    """A new database with the extension."""
    with cluster.database() as db:
        yield db


@pytest.fixture
def issuer():
    with Issuer() as issuer:
        yield issuer


@pytest.fixture
def shop(db, issuer):
    """The demo's shop, protected, in a database that trusts `issuer`."""
    db.trust(issuer)
    return load_shop(db)


@pytest.fixture
def start_proxy(request, issuer):
    """Starts a proxy for `shop`, or for `db`, with changes to the default config."""
    proxies = []

    def start(overrides=None, db=None, **options):
        db = db or request.getfixturevalue("shop")
        proxies.append(Proxy(db, issuer, overrides, **options))
        return proxies[-1]

    yield start
    # A drain would wait for the connections that the test left open.
    for proxy in proxies:
        proxy.stop(signal.SIGKILL)


@pytest.fixture
def proxy(shop, start_proxy):
    return start_proxy()


@pytest.fixture
def start_cluster():
    with contextlib.ExitStack() as clusters:
        yield lambda **options: clusters.enter_context(Cluster(**options))


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    assert chromium, "install chromium, or name a browser in CHROMIUM"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--no-proxy-server"])


def pytest_configure():
    # A run that is told to end still stops its servers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)


_log_sizes = {}


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    for server in process.watched:
        _log_sizes[server] = server.log_path.stat().st_size


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Shows what each server logged during a test that failed."""
    report = yield
    for server in process.watched if report.failed else []:
        if logged := server.log(since=_log_sizes.get(server, 0)):
            report.sections.append((f"log of {server.dir.name}", logged[-LOG_TAIL:]))
    return report
