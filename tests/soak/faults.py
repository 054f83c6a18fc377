"""What goes wrong. Each fault has passed when its method returns."""

import contextlib
import os
import signal
import time
from dataclasses import dataclass
from random import Random

from harness import Proxy, wait_until
from soak.cable import Cable

# Exchanged tokens end soon, so that an outage of the issuer is felt.
ISSUER = {"token_lifetime": 6, "request_lifetime": 3, "interval": 0, "delay": 0.0, "fault": None}


@dataclass
class Faults:
    chance: Random
    proxy: Proxy
    agents_cable: Cable
    database_cable: Cable

    def all_but_the_proxy(self):
        faults = [
            self.terminate_backends,
            self.kill_a_backend,
            self.crash_postgres,
            self.cut_agents_connections,
            self.cut_database_connections,
            self.slow_issuer,
            self.absent_issuer,
            self.malformed_issuer,
        ]
        return self.chance.sample(faults, len(faults))

    def kill_proxy(self):
        """Starting it again is the job of a service manager, and the only aid that is given."""
        self.proxy.kill()
        self.proxy.start()

    def terminate_backends(self):
        for _ in range(5):
            self.proxy.db.sql("SELECT pg_terminate_backend(%s)", [self._backend()])
            self._last(0.1)

    def kill_a_backend(self):
        """The postmaster then ends every other process and recovers."""
        log = self.proxy.db.cluster.log_path
        recoveries = log.read_bytes().count(b"ready to accept connections")
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._backend(), signal.SIGKILL)
            wait_until(lambda: log.read_bytes().count(b"ready to accept connections") > recoveries)

    def crash_postgres(self):
        self.proxy.db.cluster.crash()

    def cut_agents_connections(self):
        self._cut(self.agents_cable)

    def cut_database_connections(self):
        self._cut(self.database_cable)

    def slow_issuer(self):
        self._misbehave(**self.chance.choice([{"delay": 0.8}, {"fault": "hang"}]))

    def malformed_issuer(self):
        self._misbehave(fault=self.chance.choice(["malformed", "oversized", "unavailable"]))

    def absent_issuer(self):
        self.proxy.issuer.kill()
        self._last(3)
        self.proxy.issuer.start()
        self.proxy.issuer.behave(**ISSUER)

    def _misbehave(self, **behaviour):
        self.proxy.issuer.behave(**behaviour)
        self._last(3)
        self.proxy.issuer.behave(**ISSUER)

    def _cut(self, cable):
        for _ in range(20):
            cable.cut(self.chance.random())
            self._last(0.05)

    def _backend(self):
        return self.chance.choice(wait_until(lambda: backends(self.proxy.db)))

    def _last(self, at_most):
        time.sleep(self.chance.uniform(at_most / 3, at_most))


def backends(db):
    return [pid for (pid,) in db.sql("SELECT pid FROM pg_stat_activity WHERE usename = 'agent'")]
