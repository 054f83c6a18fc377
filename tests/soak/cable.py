"""A TCP relay on loopback that can be cut."""

import contextlib
import queue
import socket
import threading

from harness import free_port


class Cable:
    def __init__(self, target_port):
        self.port, self._target = free_port(), ("127.0.0.1", target_port)
        self._listener = socket.create_server(("127.0.0.1", self.port))
        self._cuts = queue.Queue()
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self, fraction):
        """Passes that much of the next bytes in either direction, and ends their connection."""
        self._cuts.put(fraction)
        self._cuts.join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._join, args=[near], daemon=True).start()

    def _join(self, near):
        with near, contextlib.suppress(OSError), socket.create_connection(self._target) as far:
            back = threading.Thread(target=self._carry, args=[far, near], daemon=True)
            back.start()
            self._carry(near, far)
            back.join()

    def _carry(self, source, sink):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(65536):
                try:
                    fraction = self._cuts.get_nowait()
                except queue.Empty:
                    sink.sendall(data)
                    continue
                self._cuts.task_done()
                sink.sendall(data[: int(len(data) * fraction)])
                break
        for end in [source, sink]:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
