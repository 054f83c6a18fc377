"""Measures the product beside its baselines, and prints Markdown."""

import argparse
import fnmatch
import os
import resource
import signal

from harness.process import BINARIES

from .experiments import EXPERIMENTS
from .lab import Lab


def main():
    parser = argparse.ArgumentParser(
        prog="scripts/bench", description=__doc__, epilog=f"Names: {', '.join(EXPERIMENTS)}"
    )
    parser.add_argument("names", nargs="*", default=["*"], help="experiments, or patterns")
    parser.add_argument("--rounds", type=int, default=5, help="for each side (5)")
    parser.add_argument("--seconds", type=int, default=3, help="in each round (3)")
    parser.add_argument("--scale", type=float, default=1, help="of the large counts (1)")
    options = parser.parse_args()
    for pattern in options.names:
        if not fnmatch.filter(EXPERIMENTS, pattern):
            parser.error(f"no experiment is named {pattern}: see --help")

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    lab = Lab(options)
    print(
        f"{BINARIES.name} build, PostgreSQL {lab.cluster.version}, {os.cpu_count()} cores,"
        f" {options.rounds} rounds of {options.seconds} s, scale {options.scale:g}."
        " A ratio is the median of the rounds' ratios, then the lowest and the highest.\n"
    )
    print("| Work | pg_deputy | Baseline | Result | Must reach | Aim |\n" + "|---" * 6 + "|")
    for name, experiment in EXPERIMENTS.items():
        if any(fnmatch.fnmatch(name, pattern) for pattern in options.names):
            with lab.experiment():
                for row in experiment(lab):
                    print(f"| {' | '.join(row)} |", flush=True)
    print(*lab.notes, sep="\n")


main()
