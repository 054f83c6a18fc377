"""What `make package` makes is enough, with the manual, to reach a protected query."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from harness import ROOT, Cluster, Service, binary, free_port, load_shop
from harness.cluster import LIBRARY
from harness.process import run, scratch, snapshot

MANUAL = (ROOT / "docs/install.md").read_text()


@pytest.fixture(scope="module")
def packages():
    output = scratch("packages")
    (programs,) = {binary(name).parent for name in ["pg-deputy", "pg-deputy-mcp"]}
    built = {"DEPUTY_BINARIES": str(programs), "DEPUTY_LIBRARY": str(snapshot(LIBRARY))}
    run([ROOT / "scripts/package", output], env=os.environ | built)
    return output


def from_the_manual(start):
    """The block of code that starts with these words."""
    return re.search(rf"```\w+\n({re.escape(start)}.*?)```", MANUAL, re.DOTALL)[1]


@pytest.mark.timeout(300)
def test_the_tarball_and_the_manual_lead_to_a_protected_query(packages, issuer):
    home, port = scratch("newcomer"), free_port()
    run(["tar", "-xzf", *packages.glob("*.tar.gz"), "--strip-components=1", "-C", home])
    scram = ["host all agent 127.0.0.1/32 scram-sha-256"]
    with Cluster(preload=False, hba=scram, library="/absent", start=False) as cluster:
        environment = {"PG_CONFIG": cluster.bin("pg_config"), "PREFIX": str(home / "usr")}
        environment["PATH"] = f"{home}/usr/bin:{cluster.dir}/bin:{os.environ['PATH']}"
        environment["TOKEN"] = issuer.user_token("bob")
        run([home / "install"], env=environment)
        cluster.start({"shared_preload_libraries": "pg_deputy"})

        def as_ours(text):
            text = text.replace("https://idp.example/realms/shop", issuer.url)
            text = text.replace("the client secret", issuer.client_secret)
            return re.sub(
                "5432|6543", lambda m: str(cluster.port if m[0] == "5432" else port), text
            )

        def follow(start):
            return run(["sh", "-ec", as_ours(from_the_manual(start))], cwd=home, env=environment)

        db = load_shop(cluster.database(extension=False, name="shop"), rules=False)
        db.sql(as_ours(from_the_manual("CREATE EXTENSION")))
        config = home / "pg-deputy.toml"
        config.write_text(as_ours(config.read_text()))
        follow("umask")
        program = home / "usr/bin/pg-deputy"
        run([program, "check", "--config", config])
        with Service([program, "serve", "--config", config], port):
            orders = follow("PGPASSWORD")

    assert "bob" in orders
    assert "(1 row)" in orders


@pytest.mark.timeout(300)
def test_only_debians_postgres_gets_debs_and_they_put_each_file_in_its_place(packages):
    pg_config, tree = os.environ["PG_CONFIG"], scratch("debs")
    libraries = Path(run([pg_config, "--pkglibdir"]).strip())
    debs = list(packages.glob("*.deb"))
    if not libraries.is_relative_to("/usr/lib/postgresql"):
        assert debs == []
        return
    for deb in debs:
        run(["dpkg-deb", "--extract", deb, tree])
        assert "libc6" in run(["dpkg-deb", "--field", deb, "Depends"])

    unit = (tree / "lib/systemd/system/pg-deputy.service").read_text()
    program, config = re.search(r"ExecStart=(\S+) serve --config (\S+)", unit).groups()
    assert run([f"{tree}{program}", "--version"]).startswith("pg-deputy ")
    assert Path(f"{tree}{config}").is_file()
    assert Path(f"{tree}{libraries}/pg_deputy.so").is_file()
    assert (tree / "usr/share/bash-completion/completions/pg-deputy").stat().st_size > 0
    assert list(tree.glob("usr/share/postgresql/*/extension/pg_deputy--*.sql"))


@pytest.mark.parametrize(
    ("licence", "is_allowed"),
    [("MIT OR GPL-3.0", True), ("(MIT OR ISC) AND GPL-3.0", False), ("", False)],
)
def test_the_licence_check_reads_spdx_expressions(licence, is_allowed, tmp_path):
    manifest = f'[package]\nname = "a"\nlicense = "{licence}"\n[lib]\npath = "lib.rs"\n'
    (tmp_path / "Cargo.toml").write_text(manifest)
    run(["cargo", "generate-lockfile", "--offline"], cwd=tmp_path)
    check = [ROOT / "scripts/check-dependencies", tmp_path]
    done = subprocess.run(check, capture_output=True, text=True)
    assert (done.returncode == 0, "has the licence" not in done.stderr) == (is_allowed, is_allowed)
