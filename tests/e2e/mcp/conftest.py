import contextlib

import pytest
from playwright.sync_api import expect

from e2e.mcp.support import WEBHOOK_SECRET, Chat, McpServer
from harness import free_port

expect.set_options(timeout=30_000)


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def start_mcp(issuer, stack):
    issuer.behave(interval=0.1)
    return lambda *args, **options: stack.enter_context(McpServer(issuer, *args, **options))


@pytest.fixture
def server(proxy, start_mcp):
    return start_mcp(proxy)


@pytest.fixture
def tools(proxy, start_mcp):
    """Alice's client, for what is the same on every transport."""
    with start_mcp(proxy, start=False).client("stdio") as tools:
        yield tools


@pytest.fixture
def start_chat(shop, start_proxy, start_mcp, stack):
    def start(env=None, proxy_config=None):
        port = free_port()
        webhook = {"url": f"http://127.0.0.1:{port}/webhook", "secret": WEBHOOK_SECRET}
        proxy = start_proxy(
            {"agents": {"support-bot": {"webhook": webhook}}, **(proxy_config or {})}
        )
        mcp = start_mcp(proxy, {"require_dpop": True, "trace": True})
        return stack.enter_context(Chat(port, proxy, mcp, env))

    return start


@pytest.fixture
def chat(start_chat):
    return start_chat()


@pytest.fixture
def sign_in(browser, stack):
    """Opens the chat in a browser profile of its own. A script error fails the test."""
    errors = []

    def sign_in(chat, user, **options):
        page = stack.enter_context(browser.new_context(**options)).new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(chat.url)
        page.get_by_role("link", name="Sign in").press("Enter")
        page.get_by_role("button", name=f"Sign in as {user}").press("Enter")
        expect(page.locator("#user")).to_have_text(user)
        return page

    yield sign_in
    assert errors == []
