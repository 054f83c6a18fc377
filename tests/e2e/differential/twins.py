"""Holds one conversation with plain Postgres and with the proxy, and compares the replies.

A conversation is a list of steps. A step is a list of messages that are sent at once, and ends
with one that makes the server answer: Sync, Flush or Query.
"""

import itertools
from concurrent.futures import ThreadPoolExecutor

from harness import wire

# The replies that end the answer to each kind of message.
LAST_REPLY = {b"P": b"1", b"B": b"2", b"D": b"Tn", b"C": b"3", b"E": b"CIs", b"Q": b"Z", b"S": b"Z"}

# Of an error: severity, SQLSTATE, message and position. Row security hides a duplicate's DETAIL.
COMPARED_FIELDS = "SCMP"

ALICES_ROWS = "SELECT id, mood FROM notes WHERE owner_sub = 'alice' ORDER BY id"


class LeftToTheClient(Exception):
    """The proxy would not run a transaction again, so the conversations have parted."""


class Twins:
    def __init__(self, plain, proxy):
        self.plain, self.proxy, self.switches = plain, proxy, 0
        self._admins = [plain.connect(), proxy.db.connect()]
        self._rivals = [Rival(proxy, subject) for subject in ["bob", "carol"]]
        self.reset()
        self._rivals[0].take_backend()
        self._token = proxy.issuer.user_token("alice")
        self._sender = ThreadPoolExecutor(1)

    def compare(self, steps, **startup):
        """Returns the tags of the replies."""
        self.reset()
        with (
            wire.Client(self.plain.cluster.port, "plain", self.plain.name, **startup) as plain,
            self.proxy.wire(token=self._token, **startup) as proxied,
        ):
            peers, history, tags = [Peer(c, self._sender) for c in [plain, proxied]], [], ""
            for step in [*steps, [wire.SYNC], [wire.query("ROLLBACK")]]:
                expected, actual = (peer.exchange(step) for peer in peers)
                history.append(
                    f"{str([m[:1] + m[5:] for m in step])[:3000]} -> {tags_of(expected)}"
                )
                if self._has_lost_track(peers[0], expected):
                    return tags
                assert agree(expected, actual), explain(history, expected, actual)
                tags += tags_of(expected)
                if peers[1].is_idle:
                    self.switch_backend()
        expected, actual = (admin.execute(ALICES_ROWS).fetchall() for admin in self._admins)
        assert actual == expected, "\n".join([*history, f"plain: {expected}", f"proxy: {actual}"])
        return tags

    def _has_lost_track(self, plain, replies):
        """Postgres 18 does, of a pipeline that has a Query just before its Sync.

        It then fails with an internal error, or reports idle and has not committed.
        """
        if self.plain.cluster.version < 18:
            return False
        pid = int.from_bytes(plain.client.key[:4])
        state = "SELECT state FROM pg_stat_activity WHERE pid = %s"
        return any(reply[0] == b"E" and reply[1][1] == "XX000" for reply in replies) or (
            plain.is_idle and self._admins[0].execute(state, [pid]).fetchone() != ("idle",)
        )

    def reset(self):
        for admin in self._admins:
            admin.execute("DELETE FROM notes; INSERT INTO notes (id) SELECT generate_series(1, 5)")
        self._admins[1].execute("INSERT INTO notes VALUES ('bob', 1), ('bob', 9), ('carol', 7)")

    def alices_rows(self):
        return self._admins[1].execute(ALICES_ROWS).fetchall()

    def open_transactions(self):
        busy = """SELECT count(*) FROM pg_stat_activity
            WHERE usename = 'agent' AND datname = current_database() AND xact_start IS NOT NULL"""
        return self._admins[1].execute(busy).fetchone()[0]

    def switch_backend(self):
        """Of the two backends, the one that was free is now taken, and the other is free."""
        holder, other = self._rivals
        assert other.take_backend() != holder.backend
        holder.release_backend()
        self._rivals.reverse()
        self.switches += 1

    def close(self):
        for connection in [*self._admins, *(rival.client for rival in self._rivals)]:
            connection.close()
        self._sender.shutdown()


class Peer:
    def __init__(self, client, sender):
        self.client, self._sender = client, sender
        self.is_idle, self._skipping = True, False

    def exchange(self, step):
        # A step may be larger than the buffers, so it is written while the replies are read.
        sent = self._sender.submit(self.client.send, *step)
        replies = [reply for message in step for reply in self._answer(message[:1])]
        sent.result()
        return replies

    def _answer(self, tag):
        self._skipping &= tag != b"S"
        if self._skipping or tag not in LAST_REPLY:
            return
        self.is_idle = False
        while True:
            reply = self.client.read()
            reason = reply.fields["M"].partition(":")[0] if reply.tag in b"EN" else None
            if reason == "approval_retry":
                raise LeftToTheClient
            if reason == "approval_pending":
                continue
            if reply.tag in b"EN":
                yield reply.tag, [reply.fields.get(field) for field in COMPARED_FIELDS]
            elif reply.tag == b"Z":
                self.is_idle = reply.status == "I"
                yield (
                    reply.tag,
                    reply.status,
                    self.client.parameters | {"session_authorization": ""},
                )
            elif reply.tag != b"S":
                yield reply.tag, reply.body
            self._skipping = reply.tag == b"E" and tag not in b"QS"
            if self._skipping or reply.tag in LAST_REPLY[tag]:
                return


class Rival:
    """Another user, with other settings, and other statements under the same names."""

    LOOK = """SELECT pg_backend_pid(), deputy.owner_sub(), string_agg(DISTINCT owner_sub, ' '),
        current_setting('timezone'), current_setting('search_path'),
        current_setting('datestyle'), current_setting('transaction_read_only') FROM notes"""
    # Conversations use the same text, and it must not mean there what it means here.
    SHARED = "SELECT '2020-01-02 03:04'::timestamptz"

    def __init__(self, proxy, subject):
        self.client, self.subject, self.backend = proxy.wire(subject), subject, None
        self.client.query("SET timezone = 'America/Lima'; SET search_path = public")
        self.client.send(wire.parse(self.LOOK, "a"), wire.parse(self.SHARED, "b"), wire.SYNC)
        assert wire.tags(self.client.until_ready()) == "11Z"

    def take_backend(self):
        runs = [message for name in "ab" for message in [wire.bind([], name), wire.execute()]]
        self.client.send(wire.parse("BEGIN"), wire.bind(), wire.execute(), *runs, wire.SYNC)
        replies = self.client.until_ready()
        assert wire.errors(replies) == [], wire.errors(replies)
        (self.backend, *seen), shared = wire.rows(replies)
        assert seen == [self.subject, self.subject, "America/Lima", "public", "ISO, MDY", "off"], (
            seen
        )
        assert shared == ("2020-01-02 03:04:00-05",)
        return self.backend

    def release_backend(self):
        assert wire.tags(self.client.query("COMMIT")) == "CZ"


def agree(expected, actual):
    return len(expected) == len(actual) and all(map(is_same, expected, actual))


def is_same(plain, proxied):
    """A Bind with the wrong number of values, in an aborted transaction, may get either error."""
    if plain[0] == proxied[0] == b"E" and plain[1][2].startswith("bind message supplies"):
        return plain == proxied or proxied[1][1] == "25P02"
    return plain == proxied


def tags_of(replies):
    return b"".join(reply[0] for reply in replies).decode()


def explain(history, expected, actual):
    pairs = enumerate(itertools.zip_longest(expected, actual))
    index, (plain, proxied) = next(
        (i, pair) for i, pair in pairs if None in pair or not is_same(*pair)
    )
    return "\n".join([*history, f"at {index}", f"plain: {plain}"[:700], f"proxy: {proxied}"[:700]])
