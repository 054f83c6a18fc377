"""psql, psycopg 3 and pgjdbc behind one interface.

`execute` takes SQL with %s for each value, and returns the first column as text.
"""

import contextlib
import re
import signal
import socket
import subprocess
import tempfile
import threading
from concurrent.futures import Future

import psycopg
from psycopg import sql as compose
from psycopg.conninfo import make_conninfo


class Refused(Exception):
    def __init__(self, sqlstate, message):
        super().__init__(f"{sqlstate} {message}")


class Client:
    explicit = False

    def unit(self, statement, *values):
        """One statement in autocommit, or else in a transaction that begins with a read."""
        if not self.explicit:
            return self.execute(statement, *values)
        with self.transaction():
            self.execute("SELECT count(*) FROM products")
            return self.execute(statement, *values)

    def start(self, statement, *values):
        return in_background(self.unit, statement, *values)

    @contextlib.contextmanager
    def transaction(self):
        self.begin()
        try:
            yield
        except Refused:
            # The worst that an agent can do after a refusal is to commit all the same.
            with contextlib.suppress(Refused, OSError):
                self.commit()
            raise
        self.commit()


def in_background(function, *arguments):
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class Psql(Client):
    def __init__(self, params, program):
        self._errors = tempfile.TemporaryFile("a+")
        self.notices = []
        self._process = subprocess.Popen(
            [program, "-XAtq", "-v", "VERBOSITY=verbose", "-d", make_conninfo(**params)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
        )
        self.execute("SELECT 1")

    def execute(self, statement, *values):
        literals = tuple(compose.quote(str(value)) for value in values)
        self._process.stdin.write(statement.replace("; ", r"\; ") % literals + ";\n\\echo done\n")
        self._process.stdin.flush()
        rows = []
        while (line := self._process.stdout.readline()) not in ["done\n", ""]:
            rows.append(line.rstrip("\n").split("|")[0])
        self._errors.seek(0)
        errors = self._errors.read()
        self._errors.truncate(0)
        self.notices += re.findall(r"NOTICE:  \w+: (.*)", errors)
        if error := re.search(r"(?:ERROR|FATAL):  (\w+): (.*)", errors):
            raise Refused(*error.groups())
        if not line:
            raise Refused("08006", errors)
        return rows

    def begin(self):
        self.execute("BEGIN")

    def commit(self):
        self.execute("COMMIT")

    def cancel(self):
        self._process.send_signal(signal.SIGINT)

    def hang_up(self):
        self._process.kill()
        self._process.wait()


class Psycopg(Client):
    def __init__(self, params):
        self.notices = []
        self._connection = psycopg.connect(**params, autocommit=True)
        self._connection.add_notice_handler(lambda n: self.notices.append(n.message_primary))
        self._socket = socket.fromfd(self._connection.fileno(), socket.AF_INET, socket.SOCK_STREAM)

    def execute(self, statement, *values):
        with self._refusals():
            cursor = self._connection.execute(statement, [str(value) for value in values] or None)
            return [str(row[0]) for row in cursor] if cursor.description else []

    def begin(self):
        self._connection.autocommit = False

    def commit(self):
        with self._refusals():
            try:
                self._connection.commit()
            finally:
                self._connection.autocommit = True

    def cancel(self):
        self._connection.cancel_safe()

    def hang_up(self):
        with self._socket, contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    @contextlib.contextmanager
    def _refusals(self):
        try:
            yield
        except psycopg.Error as error:
            raise Refused(error.sqlstate or "08006", str(error)) from None


class Jdbc(Client):
    """Through java/Bridge.java."""

    def __init__(self, params, bridge):
        self.notices = []
        self._socket = socket.create_connection(("127.0.0.1", bridge.port))
        self._answers = self._socket.makefile("r", encoding="utf-8")
        url = "jdbc:postgresql://{host}:{port}/{dbname}".format(**params)
        self._command("connect", url, params["user"], params["password"])

    def execute(self, statement, *values):
        return self._command("execute", " ".join(statement.replace("%s", "?").split()), *values)

    def begin(self):
        self._command("begin")

    def commit(self):
        self._command("commit")

    def cancel(self):
        self._socket.sendall(b"cancel\n")

    def hang_up(self):
        with self._socket, contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _command(self, *words):
        self._socket.sendall("\t".join(map(str, words)).encode() + b"\n")
        rows = []
        for line in self._answers:
            match line.rstrip("\n").split("\t", 2):
                case ["row", value]:
                    rows.append(value)
                case ["notice", message]:
                    self.notices.append(message)
                case ["error", sqlstate, message]:
                    raise Refused(sqlstate, message)
                case ["ok"]:
                    return rows
        raise Refused("08006", "the bridge has hung up")
