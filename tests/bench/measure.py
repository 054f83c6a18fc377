"""Load generators, interleaved rounds, and the rows of the report.

A side of a comparison is a function from seconds to a figure.
"""

import os
import re
import statistics
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

from psycopg.conninfo import make_conninfo

from harness import binary
from harness.process import run, scratch


class Row(NamedTuple):
    work: str
    product: str
    baseline: str = ""
    result: str = ""
    must: str = ""
    aim: str = ""


def interleave(options, *sides):
    """The figures of each side, after a warm-up. The order turns round, so drift cancels."""
    figures = [[] for _ in sides]
    for side in sides:
        side(1)
    turns = list(zip(sides, figures, strict=True))
    for _ in range(options.rounds):
        for side, its_figures in turns:
            its_figures.append(side(options.seconds))
        turns.reverse()
    return figures


def ratio(work, product, baseline, must=None, aim=None, unit="/s"):
    ratios = [ours / theirs for ours, theirs in zip(product, baseline, strict=True)]
    median = statistics.median(ratios)
    return Row(
        work,
        figure(product, unit),
        figure(baseline, unit),
        f"{median:.2f}x ({min(ratios):.2f} to {max(ratios):.2f})",
        f"{must}x: {verdict(median >= must)}" if must else "",
        f"{aim}x" if aim else "",
    )


def figure(values, unit):
    median = statistics.median(values)
    return f"{median:,.{0 if median >= 100 else 2}f}{unit}"


def verdict(holds):
    return "met" if holds else "**missed**"


def milliseconds(once):
    """A side that gives the mean time of `once()`."""

    def side(seconds):
        start, count = time.monotonic(), 0
        while (elapsed := time.monotonic() - start) < seconds:
            once()
            count += 1
        return 1000 * elapsed / count

    return side


def checked(query, expected):
    """A pgbench script that fails unless `query` returns one row whose `result` is `expected`."""
    return f"{query} \\gset\n\\if :result != {expected}\n\\set wrong_result 1 / 0\n\\endif\n"


class Pgbench:
    """Calling it gives transactions a second."""

    def __init__(self, cluster, login, script, clients=8, protocol="prepared", options=()):
        self.dir, self.clients = scratch("pgbench"), clients
        (self.dir / "script").write_text(script)
        self.argv = [cluster.bin("pgbench"), "--no-vacuum", "--file=script", *options]
        self.argv += [f"--client={clients}", f"--protocol={protocol}"]
        self.argv += [f"--jobs={min(clients, os.cpu_count())}"]
        self.conninfo = make_conninfo(**{"sslmode": "disable", "gssencmode": "disable", **login})

    def __call__(self, seconds, *options):
        output = run([*self.argv, *options, f"--time={seconds}", self.conninfo], cwd=self.dir)
        return float(re.search(r"tps = ([\d.]+)", output)[1])

    def milliseconds(self, seconds):
        return 1000 * self.clients / self(seconds)

    def p99_milliseconds(self, seconds):
        self(seconds, "--log")
        microseconds = []
        for log in self.dir.glob("pgbench_log.*"):
            microseconds += [int(line.split()[2]) for line in log.read_text().splitlines()]
            log.unlink()
        return statistics.quantiles(microseconds, n=100)[-1] / 1000


class Load:
    """The program in load/, which keeps its connections from round to round."""

    def __init__(self, login, *args):
        argv = [binary("pg-deputy-load"), make_conninfo(**login), *map(str, args)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(argv, **pipes, text=True)
        self._answer()

    def __call__(self, amount):
        print(amount, file=self.process.stdin, flush=True)
        return float(self._answer())

    def close(self):
        self.process.kill()
        self.process.wait()

    def _answer(self):
        if line := self.process.stdout.readline():
            return line
        raise RuntimeError(f"the load generator exited with {self.process.wait()}")


def memory(pid, kind="VmRSS"):
    """In bytes. VmHWM is the peak, and RssAnon leaves out shared memory."""
    return 1024 * int(re.search(rf"{kind}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])
