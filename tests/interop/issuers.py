"""Issuers that we did not write, set up as their pages in docs/issuers describe."""

import json
import os
from http.cookies import SimpleCookie
from pathlib import Path
from urllib.parse import parse_qsl, urlencode, urljoin, urlsplit

import tomli_w

from harness import ROOT, Service, free_port, http, jose
from harness.process import node
from harness.tls import Authority

EXCHANGE = "urn:ietf:params:oauth:grant-type:token-exchange"
CIBA = "urn:openid:params:grant-type:ciba"
REDIRECT = "https://127.0.0.1/callback"
VERIFIER = "v" * 43


class Browser:
    """Keeps cookies, and follows no redirect by itself."""

    def __init__(self, tls=None):
        self.tls, self.cookies = tls, {}

    def request(self, method, url, **body):
        cookies = "; ".join(f"{name}={value}" for name, value in self.cookies.items())
        response = http.request(method, url, **body, headers={"Cookie": cookies}, tls=self.tls)
        assert response.status < 400, response.text
        for line in response.headers.get_all("Set-Cookie", []):
            self.cookies |= {name: cookie.value for name, cookie in SimpleCookie(line).items()}
        return response


class ForeignIssuer(Service):
    """The application `chat-app` signs users in; `agent` holds the proxy's own settings."""

    client_id, client_secret = "chat-app", "chat-app-secret"
    tls = None

    def metadata(self):
        url = f"{self.url}/.well-known/openid-configuration"
        return Browser(self.tls).request("GET", url).json()

    def authorization_url(self, **parameters):
        parameters |= {
            "response_type": "code",
            "client_id": self.client_id,
            "redirect_uri": REDIRECT,
            "scope": "openid profile orders:read",
            "code_challenge": jose.sha256(VERIFIER),
            "code_challenge_method": "S256",
        }
        return f"{self.metadata()['authorization_endpoint']}?{urlencode(parameters)}"

    def redeem(self, code):
        form = {"grant_type": "authorization_code", "code": code, "code_verifier": VERIFIER}
        form |= {"redirect_uri": REDIRECT, **self.credentials()}
        response = Browser(self.tls).request("POST", self.metadata()["token_endpoint"], form=form)
        return response.json()["access_token"]

    def credentials(self):
        return {"client_id": self.client_id, "client_secret": self.client_secret}


class OidcProvider(ForeignIssuer):
    """On TLS under a private CA. It demands DPoP nonces, and binds approvals (RFC 9396)."""

    audience = "https://shop.example/db"

    def __init__(self, client_auth, ciba_mode):
        server = ROOT / "tests/interop/oidc-provider/server.js"
        port, callback_port, authority = free_port(), free_port(), Authority()
        environment = {"NODE_EXTRA_CA_CERTS": authority.ca_file}
        super().__init__([node(), server, "config.json"], port, environment, start=False)
        self.url, self.tls = f"https://127.0.0.1:{port}", authority.client_context()
        cert, key = authority.issue()
        self.trust = {"audience": self.audience, "ca_file": authority.ca_file}
        self.overrides = {
            "issuer": self.trust | {"audience_parameter": "resource", "ciba_mode": ciba_mode},
            "agents": {"support-bot": {"client_auth": client_auth}},
        }
        client = {
            "client_id": self.client_id,
            "redirect_uris": [REDIRECT],
            "grant_types": ["authorization_code", EXCHANGE, CIBA],
            "backchannel_token_delivery_mode": ciba_mode,
            "authorization_details_types": ["pg_deputy_approval"],
        }
        if ciba_mode == "ping":
            callback = f"127.0.0.1:{callback_port}"
            client["backchannel_client_notification_endpoint"] = f"https://{callback}/ciba"
            self.overrides["tls"] = {"cert": cert, "key": key}
            self.overrides["callback"] = {"listen": callback, "tls": True}
        self.client_key = jose.Key() if client_auth == "private_key_jwt" else None
        if self.client_key:
            client |= {
                "token_endpoint_auth_method": client_auth,
                "jwks": jose.jwks(self.client_key),
            }
            key_file = self.dir / "client.pem"
            key_file.touch(0o600)
            key_file.write_text(self.client_key.pem)
            agent = {"client_key": str(key_file), "client_secret": None}
            self.overrides["agents"]["support-bot"] |= agent
        else:
            client["token_endpoint_auth_method"] = f"client_secret_{client_auth}"
            client["client_secret"] = self.client_secret

        signer = jose.Key("RS256")
        config = {"port": port, "cert": cert, "key": key, "resource": self.audience}
        config |= {
            "clients": [client],
            "jwks": {"keys": [signer.private_jwk | {"kid": signer.kid}]},
        }
        (self.dir / "config.json").write_text(json.dumps(config))
        self.start()

    def user_token(self, subject):
        """Through its development pages, which ask for a login and then for consent."""
        browser, prompts = Browser(self.tls), iter(["login", "consent"])
        url = self.authorization_url(resource="https://shop.example/chat")
        while not url.startswith(REDIRECT):
            if "/interaction/" in url:
                form = {"prompt": next(prompts), "login": subject, "password": "any"}
                response = browser.request("POST", url, form=form)
            else:
                response = browser.request("GET", url)
            url = urljoin(url, response.headers["Location"])
        return self.redeem(_query(url)["code"])

    def answer(self, _username, auth_req_id, action):
        query = urlencode({"auth_req_id": auth_req_id, "action": action})
        Browser(self.tls).request("POST", f"{self.url}/device?{query}")

    def credentials(self):
        if not self.client_key:
            return super().credentials()
        claims = {"iss": self.client_id, "sub": self.client_id, "aud": self.url}
        return {
            "client_assertion_type": "urn:ietf:params:oauth:client-assertion-type:jwt-bearer",
            "client_assertion": jose.token(self.client_key, None, {"typ": None}, **claims),
        }


class Issuerd(ForeignIssuer):
    """Its subjects are UUIDs, and it asks for approval by user name."""

    def __init__(self):
        target = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))
        port = free_port()
        super().__init__([target / "tools/bin/issuerd", "daemon"], port, start=False)
        self.base = f"http://127.0.0.1:{port}"
        self.url, self.browsers = f"{self.base}/realms/shop", {}
        self.trust = {"audience": "shop-db"}
        self.overrides = {
            "issuer": {"login_hint": "{preferred_username}"},
            "agents": {"support-bot": {"client_auth": "post"}},
        }
        config = {"bind": "127.0.0.1", "port": port, "issuer_url": self.base}
        config |= {"provision": "provision.toml", "bootstrap_admin_password": "Admin-password-1"}
        config["dpop"] = {"nonce": {"mode": "required"}}
        (self.dir / "issuerd.toml").write_text(tomli_w.dumps(config))
        (self.dir / "provision.toml").write_text(tomli_w.dumps(self._provision()))
        self.start()
        self._add_the_database_as_a_client()

    def user_token(self, username):
        browser = self.browsers[username] = Browser()
        location = browser.request("GET", self.authorization_url()).headers["Location"]
        login = {"execution_id": _query(location)["execution_id"], "username": username}
        login["password"] = f"Password-of-{username}-1"
        response = browser.request("POST", f"{self.base}/api/v1/auth/login?realm=shop", json=login)
        return self.redeem(response.json()["code"])

    def answer(self, username, auth_req_id, action):
        url = f"{self.url}/protocol/openid-connect/ext/ciba/approve"
        form = {"auth_req_id": auth_req_id, "action": action}
        self.browsers[username].request("POST", url, form=form)

    def _provision(self):
        client = {
            "realm": "shop",
            "client_id": self.client_id,
            "secret": self.client_secret,
            "redirect_uris": [REDIRECT],
            "default_scopes": ["openid", "profile"],
            "optional_scopes": ["orders:read", "refunds:execute"],
        }
        users = [
            {"realm": "shop", "username": name, "password": f"Password-of-{name}-1"}
            for name in ["alice", "bob"]
        ]
        return {"realms": [{"name": "shop"}], "clients": [client], "users": users}

    def _add_the_database_as_a_client(self):
        """The provision file cannot give a client attributes."""
        form = {"grant_type": "password", "client_id": "admin-cli"}
        form |= {"username": "admin", "password": "Admin-password-1"}
        url = f"{self.base}/realms/master/protocol/openid-connect/token"
        token = Browser().request("POST", url, form=form).json()["access_token"]
        client = {
            "client_id": "shop-db",
            "optional_scopes": ["openid", "orders:read", "refunds:execute"],
            "attributes": {"token.exchange.enabled": "true"},
        }
        url, headers = (
            f"{self.base}/admin/realms/shop/clients",
            {"Authorization": f"Bearer {token}"},
        )
        response = http.request("POST", url, json=client, headers=headers)
        assert response.status == 201, response.text


def _query(url):
    return dict(parse_qsl(urlsplit(url).query))
