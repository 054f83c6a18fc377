"""The command line, the config file and TLS."""

import re
import subprocess

import pytest

from e2e.mcp.support import bearer
from harness import ROOT, binary
from harness.process import run
from harness.tls import Authority


@pytest.fixture
def authority():
    return Authority()


@pytest.fixture
def tls(authority):
    """For 127.0.0.1, but not for localhost."""
    return dict(zip(["cert", "key"], authority.issue("server.test"), strict=True))


def refusal(server, command="serve"):
    argv = [server.argv[0], command, "--config", server.config_path]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=30, env={})
    assert done.returncode == 1
    return done.stderr


def test_help_version_and_completions():
    program = binary("pg-deputy-mcp")
    assert "PG_DEPUTY_TOKEN" in run([program, "--help"])
    assert re.fullmatch(r"pg-deputy-mcp \d+\.\d+\.\d+\n", run([program, "--version"]))
    for shell in ["bash", "zsh", "fish"]:
        assert "stdio" in run([program, "completions", shell])


def test_a_bad_config_is_refused_with_the_cause_and_without_its_secrets(start_mcp):
    tool = {"description": "", "sql": "SELECT 1", "scopes": ["a"]}
    twice = [{"name": "a", "type": "string"}] * 2
    for overrides, says in [
        ({"require_dopp": True}, "line 2: unknown field `require_dopp`"),
        ({"issuer": {"url": "ftp://127.0.0.1"}}, "url: it must start with https://"),
        ({"issuer": None}, "[issuer]"),
        ({"listen": "192.0.2.1:7070"}, "add [tls]"),
        ({"listen": "192.0.2.1:7070", "behind_tls_proxy": True}, "url: set it"),
        ({"proxy": {"url": "postgresql://bot:bot-secret@127.0.0.1/shop"}}, "proxy.secret"),
        ({"proxy": {"secret": {"env": "ABSENT"}}}, "ABSENT is not set"),
        ({"proxy": {"secret": ["bot-secret", 1]}}, "a secret is a string"),
        ({"query": {"scopes": ["a b"]}}, "not one scope"),
        ({"query": {"scopes": []}}, "at least one scope"),
        ({"query": None, "tools": None}, "there is no tool"),
        ({"tools": {"query": tool}}, "built-in"),
        ({"tools": {"t": tool | {"parameters": twice}}}, "two parameters"),
        ({"limits": {"bytes": 10}}, "1024"),
    ]:
        message = refusal(start_mcp(None, overrides, start=False))
        assert says in message and "bot-secret" not in message
    assert "PG_DEPUTY_TOKEN is not set" in refusal(start_mcp(start=False), "stdio")


def test_a_config_works_as_people_save_it(proxy, start_mcp, issuer):
    overrides = {"issuer": {"url": issuer.url + "/"}, "proxy": {"secret": {"file": "secret"}}}
    server = start_mcp(proxy, overrides, start=False)
    (server.dir / "secret").write_text("\ufeffbot-secret\r\n")
    text = f'url = "{server.url}/"\n{server.config_path.read_text()}'
    server.config_path.write_text("\ufeff" + text.replace("\n", "\r\n"))
    server.start()
    with server.client() as tools:
        assert tools.call("get_orders")["results"][0]["row_count"] == 2
    assert server.stop(patience=30) == 0


def test_the_manuals_example_runs(proxy, start_mcp):
    example = re.search(r"```toml\n(.*?)```", (ROOT / "docs/mcp.md").read_text(), re.S)[1]
    example = example.replace("6543/shop", f"{proxy.port}/{proxy.db.name}")
    server = start_mcp(start=False)
    server.config_path.write_text(example.replace('{ env = "BOT_SECRET" }', '"bot-secret"'))
    with server.client("stdio") as tools:
        assert tools.call("get_order", order_id=1)["results"][0]["rows"] == [[1, "paid", "49.90"]]


def test_it_serves_https(start_mcp, authority, tls):
    server = start_mcp(None, {"tls": tls})
    server.url = server.url.replace("http:", "https:")
    assert server.post(bearer(server.token()), tls=authority.client_context()).status == 200


def test_the_link_to_the_proxy_is_verified_and_never_falls_back(
    start_proxy, start_mcp, authority, tls
):
    def ask(proxy, host="127.0.0.1"):
        url = f"postgresql://support-bot@{host}:{proxy.port}/{proxy.db.name}"
        server = start_mcp(None, {"proxy": {"url": url, "ca_file": authority.ca_file}}, start=False)
        with server.client("stdio") as tools:
            return tools.call("query", sql="SELECT 1")

    secure = start_proxy({"tls": tls | {"required": True}})
    assert ask(secure)["results"][0]["rows"] == [[1]]
    assert "certificate" in ask(secure, "localhost")["error"]["message"]
    assert "offers no TLS" in ask(start_proxy())["error"]["message"]
