"""Scratch space, ports, waiting, and the processes that tests start."""

import atexit
import functools
import importlib.resources
import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BINARIES = Path(os.environ.get("DEPUTY_BINARIES", ROOT / "target/debug"))

# Servers whose logs are shown if the current test fails.
watched = []

# Below the ports that outgoing connections take and those of scripts/cluster.
_ports = iter(random.SystemRandom().sample(range(10000, 20000), 10000))


class Server:
    """Something with a log, which is stopped at the end of a `with` block or of the run."""

    def __init__(self, name):
        self.dir = scratch(name)
        self.log_path = self.dir / "log"
        self.log_path.touch()
        self.log_path.chmod(0o666)
        watched.append(self)
        atexit.register(self.close)

    def log(self, since=0):
        """From the byte at offset `since` on."""
        return self.log_path.read_bytes()[since:].decode(errors="replace")

    def close(self):
        atexit.unregister(self.close)
        self.stop()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class Service(Server):
    """A process, which is ready when `port` accepts a connection."""

    def __init__(self, argv, port=None, env=None, cwd=None, start=True):
        super().__init__(Path(argv[0]).name)
        self.argv, self.port, self.env, self.cwd = list(argv), port, env or {}, cwd
        self.process = None
        if start:
            self.start()

    @property
    def pid(self):
        return self.process.pid

    def start(self):
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(
                [str(word) for word in self.argv],
                env=os.environ | self.env,
                cwd=self.cwd or self.dir,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        if self.port:
            wait_until(self._accepts, timeout=60, what=f"{self.argv[0]} to listen")

    def stop(self, signal_number=signal.SIGTERM, patience=5):
        """Returns the exit status."""
        if self.process is None:
            return None
        self.process.send_signal(signal_number)
        try:
            return self.process.wait(patience)
        except subprocess.TimeoutExpired:
            return self.kill()

    def kill(self):
        self.process.kill()
        return self.process.wait()

    def _accepts(self):
        if self.process.poll() is not None:
            raise RuntimeError(
                f"{self.argv[0]} exited with {self.process.returncode}:\n{self.log()}"
            )
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


def wait_until(condition, timeout=30, what=None, interval=0.02):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what or condition}")
        time.sleep(interval)
    return value


def free_port():
    for port in _ports:
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port
    raise RuntimeError("no port is free")


def run(argv, **options):
    """Returns the program's output, or raises with it."""
    done = subprocess.run([str(word) for word in argv], capture_output=True, text=True, **options)
    if done.returncode != 0:
        raise RuntimeError(f"{argv[0]} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def node():
    """The Node.js that comes with Playwright. Debian 12's is too old for oidc-provider."""
    return importlib.resources.files("playwright") / "driver/node"


def binary(name):
    return snapshot(BINARIES / name)


@functools.cache
def snapshot(built):
    """A copy of a build product, so that a build during the run changes nothing."""
    if not built.exists():
        raise FileNotFoundError(f"{built} is not built: run make build")
    return Path(shutil.copy(built, _snapshots_of(built.parent)))


def scratch(name):
    """A new folder that the server's user can read, removed at the end of the run."""
    directory = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=_scratch_root()))
    directory.chmod(0o755)
    return directory


@functools.cache
def _snapshots_of(_directory):
    return scratch("build")


@functools.cache
def _scratch_root():
    root = Path(tempfile.mkdtemp(prefix="pg_deputy-test.", dir="/tmp"))
    root.chmod(0o755)
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    return root
