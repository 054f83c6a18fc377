"""A Postgres client that sends exactly the messages that a test writes."""

import socket
import struct
from dataclasses import dataclass

PROTOCOL = 3 << 16
CANCEL_REQUEST = 80877102


class Client:
    """Logs in by trust or with a cleartext password. `login=False` only connects."""

    def __init__(
        self, port, user="postgres", database="postgres", password=None, login=True, **startup
    ):
        self.port, self.parameters, self.key = port, {}, None
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=60)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._input = self.socket.makefile("rb")
        if login:
            self.send(startup_message(user=user, database=database, **startup))
            self._log_in(password)

    def send(self, *messages):
        self.socket.sendall(b"".join(messages))

    def read(self):
        """The next message. Raises EOFError once the server has closed."""
        tag, length = struct.unpack("!ci", self._exactly(5))
        received = Message(tag, self._exactly(length - 4))
        if tag == b"S":
            name, value, _ = received.body.split(b"\0")
            self.parameters[name.decode()] = value.decode()
        elif tag == b"K":
            self.key = received.body
        return received

    def until(self, tags):
        """The messages up to and including the first with one of `tags`, or a fatal error."""
        messages = [self.read()]
        while messages[-1].tag not in tags and not messages[-1].is_fatal:
            messages.append(self.read())
        return messages

    def until_ready(self):
        return self.until(b"Z")

    def query(self, sql):
        self.send(query(sql))
        return self.until_ready()

    def cancel(self):
        """Returns when the server has closed the connection that carried the request."""
        with socket.create_connection(("127.0.0.1", self.port), timeout=60) as side:
            side.sendall(message(b"", struct.pack("!i", CANCEL_REQUEST) + self.key))
            side.recv(1)

    def close(self):
        """Hangs up without a Terminate message."""
        self._input.close()
        self.socket.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _log_in(self, password):
        while (received := self.read()).tag != b"Z":
            if received.tag == b"E":
                self.close()
                raise LoginError(received.fields)
            if received.tag == b"R" and received.body == struct.pack("!i", 3):
                self.send(message(b"p", _string(password)))
            elif received.tag == b"R" and received.body != struct.pack("!i", 0):
                raise NotImplementedError(f"authentication request {received.body!r}")

    def _exactly(self, length):
        data = self._input.read(length)
        if len(data) < length:
            raise EOFError("the server closed the connection")
        return data


class LoginError(Exception):
    def __init__(self, fields):
        super().__init__(fields["M"])
        self.fields = fields


@dataclass(frozen=True)
class Message:
    tag: bytes
    body: bytes

    @property
    def fields(self):
        """Of an error or a notice, by their letters: C is the SQLSTATE, M the message."""
        fields = self.body.decode(errors="replace").split("\0")
        return {field[0]: field[1:] for field in fields if field}

    @property
    def is_fatal(self):
        return self.tag == b"E" and self.fields["S"] == "FATAL"

    @property
    def row(self):
        """Of a DataRow in text format."""
        values, offset = [], 2
        while offset < len(self.body):
            (length,) = struct.unpack_from("!i", self.body, offset)
            start, offset = offset + 4, offset + 4 + max(length, 0)
            values.append(None if length < 0 else self.body[start:offset].decode())
        return tuple(values)

    @property
    def status(self):
        """Of a ReadyForQuery or a CommandComplete."""
        return self.body.rstrip(b"\0").decode()


def tags(messages):
    return b"".join(m.tag for m in messages).decode()


def rows(messages):
    return [m.row for m in messages if m.tag == b"D"]


def errors(messages):
    return [m.fields for m in messages if m.tag == b"E"]


def message(tag, body=b""):
    return tag + struct.pack("!i", len(body) + 4) + body


SYNC, FLUSH, TERMINATE = message(b"S"), message(b"H"), message(b"X")


def startup_message(protocol=PROTOCOL, **parameters):
    pairs = b"".join(_string(name) + _string(value) for name, value in parameters.items())
    return message(b"", struct.pack("!i", protocol) + pairs + b"\0")


def query(sql):
    return message(b"Q", _string(sql))


def parse(sql, name="", types=()):
    return message(b"P", _string(name) + _string(sql) + _array("I", types))


def bind(params=(), statement="", portal="", result_formats=()):
    """Bytes are sent in binary format, None as NULL, and anything else as text."""
    body = _string(portal) + _string(statement)
    body += _array("h", [int(isinstance(param, bytes)) for param in params])
    body += struct.pack("!H", len(params))
    for param in params:
        data = _bytes(param)
        body += struct.pack("!i", -1) if param is None else struct.pack("!i", len(data)) + data
    return message(b"B", body + _array("h", result_formats))


def describe(kind="P", name=""):
    """`kind` is S for a statement or P for a portal, as in `close`."""
    return message(b"D", _bytes(kind) + _string(name))


def execute(portal="", limit=0):
    return message(b"E", _string(portal) + struct.pack("!i", limit))


def close(kind="S", name=""):
    return message(b"C", _bytes(kind) + _string(name))


def _bytes(value):
    return value if isinstance(value, bytes) else str(value).encode()


def _string(value):
    return _bytes(value) + b"\0"


def _array(kind, values):
    return struct.pack(f"!H{len(values)}{kind}", len(values), *values)
