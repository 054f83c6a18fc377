import resource

import pytest

from e2e.edges.support import capped


@pytest.fixture
def start_proxy(start_proxy):
    return lambda *args, **options: capped(start_proxy(*args, **options))


@pytest.fixture
def many_files():
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
