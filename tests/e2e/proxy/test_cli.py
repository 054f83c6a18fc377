import json
import re
import subprocess

import pytest

from e2e.extension.key_server import KeyServer
from e2e.proxy.helpers import ALICE, agent, ask, pg_deputy
from harness import ROOT, free_port


@pytest.fixture
def configure(start_proxy):
    return lambda overrides=None, **options: start_proxy(overrides, start=False, **options)


def check(proxy, *options):
    """The exit status, and the findings that are not waived, by id."""
    done = pg_deputy("check", "--config", proxy.config_path, "--json", *options)
    report = json.loads(done.stdout)
    assert report["ok"] == (done.returncode == 0)
    for finding in report["findings"]:
        assert finding["problem"] and finding["remedy"]
    return done.returncode, {f["id"]: f for f in report["findings"] if not f["waived"]}


def test_keygen_makes_a_private_key_that_works_and_never_overwrites(start_proxy, tmp_path):
    path = tmp_path / "agent.pem"
    thumbprint, pem = pg_deputy("keygen", path).stdout.strip(), path.read_text()
    assert path.stat().st_mode & 0o777 == 0o600
    again = pg_deputy("keygen", path)
    assert again.returncode == 1 and "exists" in again.stderr and path.read_text() == pem
    client = start_proxy(agent(key=str(path))).wire()
    assert ask(client, "SELECT deputy.claims() #>> '{cnf,jkt}'") == [(thumbprint,)]


def test_completions_are_a_script_that_bash_takes():
    script = pg_deputy("completions", "bash").stdout + "complete -p pg-deputy"
    assert subprocess.run(["bash"], input=script, text=True, capture_output=True).returncode == 0


def test_a_config_as_windows_saves_it_works(configure, issuer, shop):
    secrets = agent(secret={"env": "BOT_SECRET"}, client_secret={"file": "client.txt"})
    urls = {"issuer": {"url": issuer.url + "/"}, "database": {"url": shop.url() + "/"}}
    proxy = configure(secrets | urls, env={"BOT_SECRET": "bot-secret\n"})
    (proxy.dir / "client.txt").write_text(issuer.client_secret + "\n")
    for path in [proxy.config_path, proxy.dir / "client.txt", proxy.dir / "support-bot.pem"]:
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    proxy.cwd = "/"
    proxy.start()
    assert ask(proxy.wire()) == ALICE


def test_a_config_error_names_the_key_the_line_and_the_cause_but_no_secret(configure):
    hidden = "hunter2hunter2"
    for overrides, key, cause in [
        ({"lisen": "x"}, "lisen", "unknown field"),
        (agent(scope=["a"]), "scope", "unknown field"),
        ({"listen": "0.0.0.0:6543"}, "listen", "add [tls]"),
        ({"database": {"pool_size": 0}}, "pool_size", "nonzero"),
        ({"database": {"url": f"postgresql://a:{hidden}/x@h/db"}}, "url", "%2F"),
        (
            {"database": {"url": f"postgresql://a:{hidden}@h/db?sslmode=require"}},
            "url",
            "verify-full",
        ),
        ({"database": {"url": "postgresql://a@db.test/db?sslmode=disable"}}, "url", "loopback"),
        ({"issuer": {"ciba_mode": "ping"}}, "ciba_mode", "[callback]"),
        ({"issuer": {"binding_message": "{cod}"}}, "binding_message", "{code}"),
        ({"limits": {"wait_timeout": 30}}, "wait_timeout", "unit"),
        (agent(secret=f"a:{hidden}"), "secret", "colon"),
        (agent(secret={"env": "NO_SUCH_VARIABLE"}), "secret", "NO_SUCH_VARIABLE is not set"),
        (agent(secret=[hidden]), "secret", "a secret is a string"),
        (agent(key="absent.pem"), "key", "keygen"),
        (agent(scopes=["a b"]), "scopes", "not one scope"),
        (agent(certificate="bot.test"), "certificate", "client_ca"),
    ]:
        proxy = configure(overrides)
        done = pg_deputy("serve", "--config", proxy.config_path)
        assert done.returncode == 1 and key in done.stderr and cause in done.stderr, done.stderr
        number = int(re.search(r"line (\d+)", done.stderr)[1])
        assert key in proxy.config_path.read_text().splitlines()[number - 1], done.stderr
        assert hidden not in done.stderr


def test_check_passes_a_sound_setup(configure, shop):
    proxy = configure()
    assert check(proxy, "--strict") == (0, {})
    assert check(proxy, "--admin-url", shop.url("postgres"))[0] == 0
    assert "errors: 0" in pg_deputy("check", "--config", proxy.config_path).stdout


def test_check_finds_each_fault_and_the_manual_explains_it(configure, shop, cluster):
    nowhere, manual = f"127.0.0.1:{free_port()}", (ROOT / "docs/proxy.md").read_text()
    for overrides, status, found in [
        ({"threads": "many"}, 1, "config_invalid"),
        ({"issuer": {"url": f"http://{nowhere}"}}, 1, "issuer_unreachable"),
        ({"issuer": {"url": f"http://{nowhere}"}}, 1, "issuer_not_trusted"),
        ({"issuer": {"audience": "other"}}, 1, "audience_mismatch"),
        ({"database": {"url": f"postgresql://agent@{nowhere}/shop"}}, 1, "database_unreachable"),
        ({"database": {"url": cluster.db("postgres").url()}}, 1, "extension_unusable"),
        ({"database": {"url": shop.url("postgres")}}, 1, "channel_failed"),
        (agent(scopes=["orders:read", "oders:read"]), 0, "unused_scope"),
        (agent(scopes=["orders:read", "refunds:execute"]), 0, "standing_approval_scope"),
        (agent(may_request=["orders:read"]), 0, "ungated_request_scope"),
    ]:
        actual, findings = check(configure(overrides))
        assert actual == status and found in findings and f"`{found}`" in manual, findings
    proxy = configure()
    (proxy.dir / "support-bot.pem").chmod(0o644)
    assert "key_file_readable" in check(proxy)[1]
    assert "admin_url_unusable" in check(proxy, "--admin-url", shop.url("agent"))[1]


def test_check_finds_what_an_issuer_lacks(configure):
    with KeyServer() as server:
        server.publish()
        server.metadata["grant_types_supported"] = ["authorization_code"]
        findings = check(configure({"issuer": {"url": server.url}}))[1]
    assert findings["issuer_endpoint"]["severity"] == "error"
    assert "none can verify" in findings["issuer_keys"]["problem"]
    assert "token-exchange" in findings["issuer_feature"]["problem"]


def test_check_finds_clock_skew_and_another_version(configure, shop):
    shop.sql("""
        ALTER FUNCTION deputy.describe RENAME TO true_description;
        CREATE FUNCTION deputy.describe() RETURNS jsonb LANGUAGE sql RETURN deputy.true_description()
            || jsonb_build_object('now', extract(epoch FROM now()) + 600, 'version', '0.0.1')""")
    findings = check(configure({"database": {"url": shop.url("postgres")}}))[1]
    assert findings["clock_skew"]["severity"] == "error"
    assert "0.0.1" in findings["version_mismatch"]["problem"]


def test_the_sql_in_a_remedy_mends_the_fault(configure, shop):
    proxy = configure({"issuer": {"audience": "it's new"}})
    shop.sql(check(proxy)[1]["audience_mismatch"]["remedy"].partition("or else ")[2])
    assert check(proxy) == (0, {})


def test_a_finding_of_the_databases_can_be_waived(configure, shop):
    proxy, options = configure(), ["--strict", "--admin-url", shop.url("postgres")]
    known = check(proxy, *options)[1]
    options += [f"--waive={name}" for name in known]
    shop.sql("DROP INDEX orders_owner_sub_idx")
    status, findings = check(proxy, *options)
    ((name, finding),) = findings.items()
    assert status == 1 and "CREATE INDEX" in finding["remedy"]
    assert check(proxy, *options, f"--waive={name}:another")[0] == 1
    proxy.configure({"check": {"waive": [f"{name}:{finding['object']}"]}})
    assert check(proxy, *options) == (0, {})
