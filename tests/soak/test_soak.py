"""Many users' work while things break. `make soak` sets SOAK_SECONDS and SOAK_SEED.

Without them each fault comes twice, in a fixed order. A seed repeats the faults and each agent's
choices, but not how they fall in time.
"""

import os
import random
import re
import time
from collections import Counter
from pathlib import Path

import pytest

from harness import load_shop, wait_until
from soak.cable import Cable
from soak.faults import ISSUER, Faults, backends
from soak.workload import AGENTS, SCHEMA, USERS, Workload

SECONDS = float(os.environ.get("SOAK_SECONDS", 0))
SEED = os.environ.get("SOAK_SEED", "1").replace("random", str(random.randrange(10**9)))

POOL_SIZE = 4
# What an allocator may keep beyond its earlier level, however long the run.
SLACK_KB = 4096


@pytest.mark.timeout(SECONDS + 600)
def test_nothing_is_leaked_lost_or_unapproved(start_cluster, start_proxy, issuer):
    print(f"\nSOAK_SEED={SEED}")
    db = start_cluster().database()
    db.trust(issuer)
    load_shop(db).sql(SCHEMA)
    db.sql("INSERT INTO orders (owner_sub, total) SELECT unnest(%s::text[]), 50", [USERS])
    issuer.behave(**ISSUER)
    with Cable(db.cluster.port) as database_cable:
        proxy = start_proxy(config(db, database_cable), db)
        with Cable(proxy.port) as agents_cable:
            work = Workload(SEED, proxy, agents_cable.port)
            faults = Faults(random.Random(SEED), proxy, agents_cable, database_cable)

            endure(work, 0.45, lambda: [faults.kill_proxy, *faults.all_but_the_proxy()])
            before = usage(proxy.pid)
            endure(work, 0.45, faults.all_but_the_proxy)
            print(dict(work.counts), dict(Counter(work.outcomes.values())))
            check_the_books(work, db)
            check_that_the_proxy_stays_flat(proxy, before)
            check_that_backends_stay_flat(work, db)

    assert "panicked" not in proxy.log()
    assert set(re.findall(r"terminated by signal (\d+)", db.cluster.log())) == {"9"}


def config(db, cable):
    url = f"postgresql://agent@127.0.0.1:{cable.port}/{db.name}"
    return {
        "database": {"url": url, "pool_size": POOL_SIZE},
        "issuer": {"timeout": "2s"},
        "approvals": {"max_per_hour": 100_000, "denial_pause": "1s"},
        "agents": {"support-bot": {"scopes": ["orders:read", "notes"]}},
    }


def endure(work, share, round_of_faults):
    """Whole rounds, for that share of the run. After each fault, all work must succeed again."""
    end = time.monotonic() + SECONDS * share
    with work.running():
        work.wait_for_progress()
        while True:
            for fault in round_of_faults():
                fault()
                work.wait_for_progress()
            if time.monotonic() >= end:
                return


def check_that_the_proxy_stays_flat(proxy, before):
    # Its pools, of backends and of connections to the issuer, may have been empty before.
    most_files = before[1] + POOL_SIZE + AGENTS
    wait_until(lambda: usage(proxy.pid)[1] <= most_files, what="the proxy to close its files")
    after = usage(proxy.pid)
    print(f"the proxy's KB and open files: {before}, then {after}")
    assert after[0] <= before[0] + SLACK_KB


def check_that_backends_stay_flat(work, db):
    """With no faults, since those keep backends young."""
    with work.running():
        work.wait_for_progress(each=50)
        before = {pid: usage(pid) for pid in backends(db)}
        end = time.monotonic() + SECONDS * 0.1
        work.wait_for_progress(each=100)
        while time.monotonic() < end:
            work.wait_for_progress()
        assert before.keys() <= set(backends(db)), "a healthy backend was closed"
        after = {pid: usage(pid) for pid in before}
    print(f"each backend's KB and open files: {before}, then {after}")
    for pid, (memory, files) in before.items():
        # A backend opens a table's files when it first needs them.
        assert after[pid][0] <= memory + SLACK_KB and after[pid][1] <= files + 10


def check_the_books(work, db):
    notes = db.sql("SELECT mark, owner_sub FROM notes")
    refunds = db.sql("SELECT reason, owner_sub FROM refunds")
    assert all(mark.split(".")[1] == owner for mark, owner in notes + refunds)

    written = Counter(mark for mark, _ in notes)
    allowed = {"acknowledged": [1], "refused": [0], "unknown": [0, 1]}
    assert [m for m, told in work.outcomes.items() if written[m] not in allowed[told]] == []
    assert written.keys() <= work.outcomes.keys()
    # A refund and its note are one transaction.
    assert sorted(refunds) == sorted(note for note in notes if note[0].startswith("refund"))

    approvals = db.sql(
        "SELECT id, substring(summary FROM 'reason ([^ ,]+)'), subject FROM deputy.approvals"
    )
    assert sorted(refunds) == sorted((mark, subject) for _, mark, subject in approvals)
    assert {id for id, _, _ in approvals} <= work.approved
    assert work.counts["connection lost"] and work.counts["approval_denied"]


def usage(pid):
    """Private memory in KB, and open files."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.search(r"RssAnon:\s+(\d+)", status)[1]), len(os.listdir(f"/proc/{pid}/fd"))
