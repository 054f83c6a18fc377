"""The development issuer, driven through its control endpoints."""

from collections import Counter

from . import http, jose
from .process import Service, binary, free_port, wait_until


class Issuer(Service):
    """A restart keeps the port and the first key, and forgets the rest."""

    client_id, client_secret = "chat-app", "chat-app-secret"

    def __init__(self, **behaviour):
        port = free_port()
        argv = [binary("pg-deputy-demo"), "issuer", "--control", "--port", port, "--key", "key.pem"]
        super().__init__(argv, port, start=False)
        self.url = f"http://127.0.0.1:{port}"
        self.key = jose.Key()
        (self.dir / "key.pem").write_text(self.key.pem)
        self.start()
        self.behave(**behaviour)

    def user_token(self, subject="alice", lifetime=3600, opaque=False, **claims):
        body = {"subject": subject, "lifetime": lifetime, "opaque": opaque, "claims": claims}
        return self._control("POST", "tokens", body)

    def counts(self):
        """Of discovery, jwks, exchanges, nonce_challenges, backchannel and polls."""
        return Counter(self._control("GET", "counts"))

    def requests(self):
        """The latest calls of /token and /backchannel, each with `path`, `auth` and `form`."""
        return self._control("GET", "requests")

    def pending(self):
        return self._control("GET", "pending")

    def wait_pending(self, n=1, timeout=60):
        def enough():
            pending = self.pending()
            return len(pending) >= n and pending

        return wait_until(enough, timeout, f"{n} requests for approval")

    def answer(self, action, auth_req_id=None):
        """Without an id, waits for a request and answers the oldest."""
        auth_req_id = auth_req_id or self.wait_pending()[0]["auth_req_id"]
        self._control("POST", f"pending/{auth_req_id}", {"action": action})

    def approve(self, auth_req_id=None):
        self.answer("approve", auth_req_id)

    def deny(self, auth_req_id=None):
        self.answer("deny", auth_req_id)

    def answer_all(self, action):
        for request in self.pending():
            self.answer(action, request["auth_req_id"])

    def add_client(self, client_id, **metadata):
        self._control("POST", "clients", {"client_id": client_id, **metadata})

    def rotate_key(self):
        """Signs with a new key from now on, and returns its kid. Old keys stay published."""
        return self._control("POST", "keys")

    def withdraw_key(self, kid):
        self._control("DELETE", f"keys/{kid}")

    def rotate_nonce(self):
        self._control("POST", "nonce")

    def behave(self, **changes):
        """Changes fields of `Behaviour` in demo/src/issuer/behaviour.rs."""
        self._control("POST", "behaviour", changes)

    def _control(self, method, path, body=None):
        response = http.request(method, f"{self.url}/control/{path}", json=body)
        if response.status != 200:
            raise RuntimeError(f"the issuer refused {path}: {response.text}")
        return response.json()
