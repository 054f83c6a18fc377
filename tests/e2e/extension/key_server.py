"""An issuer that only publishes: its discovery document and its keys."""

import contextlib
import http.server
import json
import ssl
import threading
import time

from e2e.extension.support import SIGNER
from harness import jose


class KeyServer(http.server.ThreadingHTTPServer):
    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*tls)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https://localhost' if tls else 'http://127.0.0.1'}:{self.server_port}"
        self.fetches, self.status, self.hang = 0, 200, threading.Event()
        self.metadata = {"issuer": self.url + "/", "jwks_uri": self.url + "/keys"}
        self.discovery = "/.well-known/openid-configuration"
        self.publish(SIGNER)
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def publish(self, *keys):
        self.body = json.dumps(jose.jwks(*keys))

    def __exit__(self, *_):
        self.hang.clear()
        self.shutdown()
        self.server_close()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.fetches += self.path == "/keys"
        while server.hang.is_set():
            time.sleep(0.05)
        pages = {"/keys": server.body, server.discovery: json.dumps(server.metadata)}
        with contextlib.suppress(OSError):
            self.send_response(server.status if self.path in pages else 404)
            self.send_header("Location", server.url + "/keys")
            self.end_headers()
            self.wfile.write(pages.get(self.path, "").encode())

    def log_message(self, *_):
        pass
