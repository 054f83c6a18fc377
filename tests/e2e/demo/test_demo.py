"""`make demo`, less its build."""

import os
import pty
import pwd
import re
import shutil
import subprocess
import threading
from pathlib import Path

import pytest
from playwright.sync_api import expect

from harness import ROOT, binary, wait_until
from harness.cluster import LIBRARY
from harness.process import scratch, snapshot

PROGRAMS = ["pg-deputy", "pg-deputy-demo", "pg-deputy-mcp", "pg-deputy-chat"]


@pytest.fixture
def environment():
    (directory,) = {binary(name).parent for name in PROGRAMS}
    built = {"DEPUTY_BINARIES": str(directory), "DEPUTY_LIBRARY": str(snapshot(LIBRARY))}
    return os.environ | built


def assert_nothing_is_left(output):
    directory = re.search(r"/tmp/pg_deputy-demo\.\w+", output)[0]
    assert not Path(directory).exists()
    processes = subprocess.run(["ps", "-eww", "-o", "args"], capture_output=True, text=True)
    assert directory not in processes.stdout


def test_without_a_terminal_an_ordinary_user_gets_the_tour_and_it_ends(environment):
    checkout, user = scratch("checkout"), {}
    ignored = shutil.ignore_patterns("node_modules")
    for name in ["scripts", "sql", "demo", "extension"]:
        shutil.copytree(ROOT / name, checkout / name, ignore=ignored)
    shutil.copy(ROOT / "Cargo.toml", checkout)
    if os.geteuid() == 0:
        nobody = pwd.getpwnam("nobody")
        user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    demo = subprocess.run(
        [checkout / "scripts/demo"],
        **user,
        cwd=checkout,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )

    assert demo.returncode == 0, demo.stdout + demo.stderr
    for shown in ["49.90", "proof_nonce", "key_mismatch", "Approve? yes", "approval_denied"]:
        assert shown in demo.stdout
    assert_nothing_is_left(demo.stderr)


class Terminal:
    def __init__(self, argv, env):
        self.keyboard, terminal = pty.openpty()
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
        # Tests that run in the background inherit an ignored SIGINT, which no terminal's job has.
        argv = ["env", "--default-signal=INT", "setsid", "--ctty", *argv]
        self.process = subprocess.Popen(argv, env=env, **streams)
        os.close(terminal)
        self.screen, self._seen = "", 0
        threading.Thread(target=self._read, daemon=True).start()

    def expect(self, pattern):
        try:
            match = wait_until(lambda: re.compile(pattern).search(self.screen, self._seen), 60)
        except TimeoutError:
            pytest.fail(f"{pattern} is not on the screen:\n{self.screen}")
        self._seen = match.end()
        return match

    def type(self, keys):
        os.write(self.keyboard, keys.encode())

    def _read(self):
        try:
            while data := os.read(self.keyboard, 4096):
                self.screen += data.decode(errors="replace")
        except OSError:
            pass


def test_on_a_terminal_it_asks_and_serves_until_ctrl_c(environment, browser):
    terminal = Terminal([ROOT / "scripts/demo"], environment)
    try:
        # The opposite of the tour's own answers.
        terminal.expect(r"(?s)5\.00.*Approve\? \[Y/n\]")
        terminal.type("n\n")
        terminal.expect(r"(?s)approval_denied.*120\.00.*Approve\? \[y/N\]")
        terminal.type("y\n")
        line = terminal.expect(r"(PGPASSWORD=.*)\r")[1]
        chat = terminal.expect(r"chat is at (\S+)\r")[1]

        sql = "INSERT INTO refunds (order_id, amount) VALUES (1, 7.25)"
        command = f"{line} -XqAt -c '{sql}' -c 'SELECT amount FROM refunds ORDER BY id'"
        psql = subprocess.Popen(command, shell=True, stdout=subprocess.PIPE, text=True)
        terminal.expect(r"(?s)7\.25.*Approve\? \[y/N\]")
        terminal.type("y\n")
        assert psql.communicate(timeout=60)[0].split() == ["120.00", "7.25"]

        page = browser.new_page()
        page.goto(chat)
        page.get_by_role("link", name="Sign in").click()
        page.get_by_role("button", name="Sign in as bob").click()
        page.get_by_label("Message").fill("refund order 3")
        page.keyboard.press("Enter")
        page.get_by_role("button", name="Approve", exact=True).click()
        expect(page.get_by_text("I have refunded €15.50")).to_be_visible(timeout=60_000)
    finally:
        if terminal.process.poll() is None:
            terminal.type("\x03")
    assert terminal.process.wait(30) == 0
    assert_nothing_is_left(terminal.screen)


def test_the_tour_fails_when_a_step_goes_wrong(shop, issuer, proxy):
    shop.sql("UPDATE orders SET owner_sub = 'alice'")
    tour = subprocess.run(
        [binary("pg-deputy-demo"), "tour", "--issuer", issuer.url, "--database", shop.url()]
        + ["--client-id", issuer.client_id, "--client-secret", issuer.client_secret]
        + ["--proxy", f"postgresql://support-bot@127.0.0.1:{proxy.port}/{shop.name}"]
        + ["--agent-secret", "bot-secret"],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert tour.returncode == 1
    assert 'should give ["1", "2"], and gave ["1", "2", "3"]' in tour.stderr
