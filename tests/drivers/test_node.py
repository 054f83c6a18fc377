"""The cases and their assertions are in node/."""

import pytest

from drivers.support import HERE
from harness.process import node


@pytest.mark.parametrize("case", ["statements", "cursors", "transactions", "timeouts", "expiry"])
def test_pg(site, case):
    site.run(node(), HERE / "node/pg-cases.js", case)


@pytest.mark.parametrize("version", [3, 4])
@pytest.mark.parametrize("case", ["statements", "types", "cursors", "transactions", "expiry"])
def test_postgres_js(site, case, version):
    site.run(node(), HERE / "node/postgres-cases.js", case, version)
