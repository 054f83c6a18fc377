"""DIFFERENTIAL_SEEDS=FIRST:END runs other conversations, or more."""

import contextlib
import os

import pytest

from e2e.differential.generate import Generator
from e2e.differential.twins import LeftToTheClient

SEEDS = range(*map(int, os.environ.get("DIFFERENTIAL_SEEDS", "0:300").split(":")))
BATCHES = [SEEDS[start : start + 100] for start in range(0, len(SEEDS), 100)]


@pytest.mark.parametrize("seeds", BATCHES, ids=lambda seeds: f"from{seeds[0]}")
def test_the_proxy_answers_as_postgres_does(twins, seeds):
    tags = "".join(compare(twins, seed) for seed in seeds)
    if len(seeds) == 100:
        assert set(tags) >= set("123CDEHINTZcdnst") and twins.switches > 300


@pytest.mark.parametrize("twins", ["approving"], indirect=True)
@pytest.mark.parametrize("seeds", BATCHES, ids=lambda seeds: f"from{seeds[0]}")
def test_second_runs_do_not_show(twins, seeds):
    asked, finished = twins.proxy.issuer.counts()["backchannel"], 0
    for seed in seeds:
        with contextlib.suppress(LeftToTheClient):
            # Postgres hides a suspended write from the next statement, unless a command ran
            # between them, as spending an approval is.
            compare(twins, seed, suspend_writes=False)
            finished += 1
    if len(seeds) == 100:
        assert finished > 70 and twins.proxy.issuer.counts()["backchannel"] - asked > 30


def compare(twins, seed, **options):
    generator = Generator(seed, **options)
    try:
        return twins.compare(generator.conversation(), **generator.startup())
    except AssertionError as difference:
        difference.add_note(f"DIFFERENTIAL_SEEDS={seed}:{seed + 1}")
        raise
