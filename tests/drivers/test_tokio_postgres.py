"""The cases and their assertions are in rust/src/main.rs."""

import pytest

from harness import binary


@pytest.mark.parametrize("site", ["plaintext"], indirect=True)
@pytest.mark.parametrize("case", ["statements", "transactions", "expiry"])
def test_tokio_postgres(site, case):
    site.run(binary("pg-deputy-drivers"), site.url, case)
