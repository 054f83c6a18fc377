"""From the Postgres of PG_CONFIG to that of NEW_PG_CONFIG. `make test-upgrade` runs it."""

import os
import re

import pytest

from e2e.extension.test_operations import check_furnished, furnish, stored
from harness import free_port


@pytest.mark.two_versions
@pytest.mark.timeout(300)
def test_pg_upgrade_keeps_issuers_rules_revocations_and_spent_approvals(start_cluster):
    old = start_cluster()
    db = old.database()
    approval, before = furnish(db), stored(db)
    # 15.20 gives every column the option pg_attver. 18.6 is an older release, which does not know
    # it, and so could take over no table at all.
    db.sql("UPDATE pg_attribute SET attoptions = NULL WHERE attoptions::text LIKE '{pg_attver=%}'")
    old.stop()
    new = start_cluster(
        pg_config=os.environ["NEW_PG_CONFIG"], library=os.environ["NEW_LIBRARY"], start=False
    )
    new.init()
    assert new.version > old.version
    if new.version >= 18:
        # From 18 on initdb turns them on, and the two clusters must agree.
        new.run("pg_checksums", "--disable", "--no-sync", "data")

    arguments = ["--username=postgres", "--no-sync"]
    for side, cluster in {"old": old, "new": new}.items():
        arguments += [f"--{side}-bindir={cluster.bin('')}", f"--{side}-datadir={cluster.data}"]
        arguments += [f"--{side}-port={free_port()}"]
    try:
        new.run("pg_upgrade", *arguments)
    except RuntimeError as failure:
        for log in new.data.glob("pg_upgrade_output.d/*/log/pg_upgrade_dump_*.log"):
            failure.add_note("\n".join(re.findall("pg_restore: error.*", log.read_text())))
        raise

    new.start()
    assert stored(new.db(db.name)) == before
    check_furnished(new.db(db.name), approval)
