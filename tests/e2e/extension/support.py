"""A client of the extension that is written from docs/wire.md alone."""

import base64
import contextlib
import hashlib
import hmac
import json
import struct

import psycopg
import pytest

from harness import jose, wire

SIGNER, HOLDER = jose.Key(), jose.Key()
READ, WRITE, REFUND = "orders:read", "orders:write", "refunds:execute"


def trust(db, **options):
    db.trust(jose.ISSUER, **{"jwks": jose.jwks(SIGNER)} | options)
    return db


def token(sub="alice", **claims):
    return jose.token(SIGNER, HOLDER, **{"sub": sub, "scope": f"{READ} {WRITE}"} | claims)


@contextlib.contextmanager
def attached(connection, sub="alice", may_request=None, **claims):
    """A transaction on behalf of `sub`."""
    with connection.transaction():
        jose.attach(connection, HOLDER, token(sub, **claims), may_request=may_request)
        yield connection


def run(db, sql, params=None, sub="alice", **claims):
    """One transaction on a new connection. Returns the rows, or else how many were changed."""
    with db.agent() as connection, attached(connection, sub, **claims):
        cursor = connection.execute(sql, params)
        return cursor.fetchall() if cursor.description else cursor.rowcount


@contextlib.contextmanager
def refused(reason, sqlstate="42501", saying=""):
    with pytest.raises(psycopg.Error) as caught:
        yield caught
    message = caught.value.diag.message_primary
    assert (message.partition(":")[0], caught.value.sqlstate) == (reason, sqlstate), message
    assert saying in message


def reason(messages):
    """The reason of the one error among wire messages."""
    (error,) = wire.errors(messages)
    return error["M"].partition(":")[0]


def audit(db, since=0):
    """The audit records in the server log, from the byte `since` on."""
    lines = db.cluster.log(since=since).splitlines()
    marker = " LOG:  pg_deputy audit: "
    found = [line.partition(marker)[2] for line in lines if marker in line and line[0] != "\t"]
    return [json.loads(record) for record in found]


def log_size(db):
    return db.cluster.log_path.stat().st_size


class Channel(wire.Client):
    def __init__(self, db, holder=HOLDER):
        super().__init__(db.cluster.port, user="agent", database=db.name)
        self.db, self.holder, self.counter = db, holder, 0
        ((self.nonce,),) = wire.rows(self.query("SELECT deputy.nonce()"))
        self.opening = jose.proof(holder, "CHANNEL", jose.target(db.name), self.nonce)
        ((self.secret,),) = wire.rows(self.call("SELECT deputy.open_channel($1)", self.opening))

    def call(self, sql, *params):
        self.send(wire.parse(sql), wire.bind(params), wire.execute(), wire.SYNC)
        return self.until_ready()

    def seal(self, token, may_request="", startup=b"", session=b"", proof="", approvals=()):
        self.counter += 1
        fields = [may_request, startup, session, proof, *(x for pair in approvals for x in pair)]
        body = struct.pack("!Q", self.counter) + b"".join(map(_field, fields))
        signed = hashlib.sha256(token.encode()).digest() + body
        return _field(token) + body + hmac.digest(self.secret.encode(), signed, "sha256")

    def attach(self, message):
        self.send(wire.close("P"), wire.message(b"d", message))

    def run(self, sql, sub="alice", message=None, **parts):
        """The replies to `sql` in one message, less those to the attach if it works."""
        self.attach(message or self.seal(token(sub), **parts))
        self.send(wire.FLUSH)
        replies = self.until(b"3E")
        if replies[-1].tag == b"E":
            self.send(wire.SYNC)
            return replies + self.until_ready()
        return self.query(sql)

    def report(self, name):
        value = self.parameters.pop(f"deputy.{name}")
        return base64.urlsafe_b64decode(value + "==")


def _field(value):
    data = value if isinstance(value, bytes) else value.encode()
    return struct.pack("!I", len(data)) + data
