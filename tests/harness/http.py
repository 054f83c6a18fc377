"""Just enough HTTP. The client follows no redirect and raises for no status."""

import http.client
import json as json_module
import queue
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlencode, urlsplit


@dataclass
class Response:
    status: int
    headers: http.client.HTTPMessage
    text: str

    def json(self):
        return json_module.loads(self.text) if self.text else None


def request(method, url, form=None, json=None, headers=None, timeout=30, tls=None):
    parts, headers, body = urlsplit(url), dict(headers or {}), None
    if form is not None:
        headers["Content-Type"], body = "application/x-www-form-urlencoded", urlencode(form, True)
    if json is not None:
        headers["Content-Type"], body = "application/json", json_module.dumps(json)
    if parts.scheme == "https":
        connection = http.client.HTTPSConnection(parts.netloc, timeout=timeout, context=tls)
    else:
        connection = http.client.HTTPConnection(parts.netloc, timeout=timeout)
    try:
        connection.request(method, parts._replace(scheme="", netloc="").geturl(), body, headers)
        response = connection.getresponse()
        return Response(response.status, response.headers, response.read().decode())
    finally:
        connection.close()


class Receiver(ThreadingHTTPServer):
    """Accepts any POST of JSON on loopback. `next()` returns its headers and body."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.received = f"http://127.0.0.1:{self.server_port}/", queue.Queue()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def next(self):
        headers, body = self.next_raw()
        return headers, json_module.loads(body)

    def next_raw(self):
        return self.received.get(timeout=60)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.received.put((self.headers, body))
        self.send_response(204)
        self.end_headers()
