"""The cases and their assertions are in java/Cases.java."""

import pytest

from drivers.jdbc import java
from drivers.support import HERE

CASES = ["statements", "fetchSize", "batches", "autosave", "metadata", "session", "expiry"]


@pytest.mark.parametrize("case", CASES)
def test_pgjdbc(site, case):
    address, _, options = site.url.replace("support-bot@", "").partition("?")
    site.run(*java(HERE / "java"), "Cases", f"jdbc:{address}?{options}", case)
