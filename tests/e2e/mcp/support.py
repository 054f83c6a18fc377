"""The MCP server and the chat as processes, and the official MCP client without async."""

import contextlib
import json
import tomllib
from urllib.parse import urlsplit

import httpx2
import tomli_w
from anyio.from_thread import start_blocking_portal
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from harness import ROOT, Service, binary, free_port, http, jose, wait_until
from harness.proxy import merged

SHOP_TOOLS = tomllib.loads((ROOT / "demo/chat/tools.toml").read_text())
WEBHOOK_SECRET = "whsec_" + "c2VjcmV0" * 4


class McpServer(Service):
    """Without a proxy it can still authenticate callers and list its tools."""

    def __init__(self, issuer, proxy=None, overrides=None, start=True):
        port = free_port()
        argv = [binary("pg-deputy-mcp"), "serve", "--config", "mcp.toml"]
        super().__init__(argv, port, start=False)
        self.issuer, self.url = issuer, f"http://127.0.0.1:{port}/mcp"
        target = f"{proxy.port}/{proxy.db.name}" if proxy else f"{free_port()}/shop"
        config = {
            "listen": f"127.0.0.1:{port}",
            "issuer": {"url": issuer.url},
            "proxy": {
                "url": f"postgresql://support-bot@127.0.0.1:{target}",
                "secret": "bot-secret",
            },
        }
        self.config_path = self.dir / "mcp.toml"
        self.config_path.write_text(tomli_w.dumps(merged(config | SHOP_TOOLS, overrides or {})))
        if start:
            self.start()

    def token(self, subject="alice", **claims):
        claims = {"aud": self.url, "scope": "orders:read"} | claims
        return self.issuer.user_token(subject, **claims)

    def post(self, headers, method="tools/list", params=None, **options):
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params or {}}
        headers = {"Accept": "application/json, text/event-stream", **headers}
        return http.request("POST", self.url, json=body, headers=headers, **options)

    def dpop(self, key, token, **claims):
        proof = jose.proof(key, **{"htm": "POST", "htu": self.url, "token": token} | claims)
        return {"Authorization": f"DPoP {token}", "DPoP": proof}

    @contextlib.contextmanager
    def client(self, transport="http", token=None, mode="auto", auth=None):
        token = token or self.token()
        if transport == "stdio":
            server = StdioServerParameters(
                command=str(self.argv[0]),
                args=["stdio", "--config", str(self.config_path)],
                env={"PG_DEPUTY_TOKEN": token},
            )
        else:
            headers = {} if auth else bearer(token)
            web = httpx2.AsyncClient(headers=headers, auth=auth, timeout=60, trust_env=False)
            server = streamable_http_client(self.url, http_client=web)
        with (
            start_blocking_portal() as portal,
            portal.wrap_async_context_manager(Client(server, mode=mode)) as client,
        ):
            yield Tools(portal, client)


class Tools:
    def __init__(self, portal, client):
        self.portal, self.client, self.progress = portal, client, []

    def list(self):
        return {tool.name: tool for tool in self.portal.call(self.client.list_tools).tools}

    def begin(self, tool, **arguments):
        """Returns a future, whose `cancel()` cancels the call."""

        async def note(_progress, _total, message):
            self.progress.append(message)

        return self.portal.start_task_soon(self.client.call_tool, tool, arguments, None, note)

    def wait_for_progress(self):
        return wait_until(lambda: self.progress, 60)[0]

    def call(self, tool, **arguments):
        return answer(self.begin(tool, **arguments))

    def rows(self, sql, *params):
        found = self.call("query", sql=sql, params=list(params))
        assert "error" not in found, found
        return found["results"][-1]["rows"]

    def error(self, sql, *params):
        return self.call("query", sql=sql, params=list(params))["error"]


class Chat(Service):
    def __init__(self, port, proxy, mcp, env=None):
        self.url = f"http://127.0.0.1:{port}"
        argv = [binary("pg-deputy-chat"), "--listen", urlsplit(self.url).netloc]
        argv += ["--issuer", proxy.issuer.url, "--client-id", proxy.issuer.client_id]
        argv += ["--key", proxy.dir / "support-bot.pem", "--mcp", mcp.url]
        defaults = {
            "CHAT_CLIENT_SECRET": proxy.issuer.client_secret,
            "CHAT_WEBHOOK_SECRET": WEBHOOK_SECRET,
            # A developer's own settings must not send a test to a real model.
            "OPENAI_BASE_URL": "",
            "OPENAI_MODEL": "",
            "OPENAI_API_KEY": "",
        }
        super().__init__(argv, port, defaults | (env or {}))


def answer(future):
    """The structured result, which a client that reads only text must get too."""
    result = future.result(60)
    assert json.loads(result.content[0].text) == result.structured_content
    assert bool(result.is_error) == ("error" in result.structured_content)
    return result.structured_content


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def refunds(db):
    return db.sql("SELECT owner_sub, order_id, amount::text FROM refunds ORDER BY id")
