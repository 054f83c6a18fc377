import os
import shutil

import pytest

from e2e.proxy.helpers import ALICE, ENDLESS, ask, refused_login, wait_until_running
from harness import Cluster, wire
from harness.tls import Authority

PASSWORD = "p@ss/wörd"


@pytest.fixture(scope="module")
def ca():
    return Authority()


@pytest.fixture(scope="module")
def cluster(ca):
    hba = [
        "host all agent 127.0.0.1/32 scram-sha-256",
        "hostssl all by_cert 127.0.0.1/32 cert",
        "host all in_clear 127.0.0.1/32 password",
    ]
    with Cluster(hba=hba, start=False) as cluster:
        cluster.init()
        cert, key = ca.issue()
        own_key = shutil.copy(key, cluster.data / "server.key")
        os.chown(own_key, cluster.data.stat().st_uid, -1)
        os.chmod(own_key, 0o600)
        cluster.start({"ssl": "on", "ssl_cert_file": cert, "ssl_ca_file": ca.ca_file})
        cluster.database().sql(f"""
            ALTER ROLE agent PASSWORD '{PASSWORD}';
            CREATE ROLE by_cert LOGIN IN ROLE deputy_agent;
            CREATE ROLE trusted LOGIN IN ROLE deputy_agent;
            CREATE ROLE in_clear LOGIN IN ROLE deputy_agent""")
        yield cluster


@pytest.fixture
def through(start_proxy, shop):
    def start(query, user="agent", password=PASSWORD):
        return start_proxy({"database": {"url": f"{shop.url(user)}?{query}", "password": password}})

    return start


def test_scram_is_bound_to_verified_tls_and_cancel_goes_that_way(through, shop, ca):
    client = through(f"sslmode=verify-full&sslrootcert={ca.ca_file}&channel_binding=require").wire()
    client.send(wire.query(ENDLESS))
    wait_until_running(shop)
    client.cancel()
    assert "user request" in wire.errors(client.until_ready())[0]["M"]
    encrypted = "SELECT ssl FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE query = %s"
    assert shop.value(encrypted, [ENDLESS])


def test_scram_on_loopback_a_certificate_and_a_unix_socket(through, cluster, ca):
    cert, key = ca.issue("by_cert")
    for proxy in [
        through(""),
        through(f"sslrootcert={ca.ca_file}&sslcert={cert}&sslkey={key}", "by_cert", None),
        through(f"host={cluster.socket_dir}", password=None),
    ]:
        assert ask(proxy.wire()) == ALICE


def test_a_link_that_is_less_safe_than_asked_for_is_not_used(through, ca):
    bound = f"sslrootcert={ca.ca_file}&channel_binding=require"
    for proxy, logged in [
        (through(f"sslrootcert={Authority().ca_file}"), "invalid peer certificate"),
        (through(bound, "trusted"), "channel_binding=require needs"),
        (through("channel_binding=require"), "channel_binding=require needs"),
        (through("", "in_clear"), "choose scram-sha-256"),
        (through("", password="wrong"), "password authentication failed"),
    ]:
        assert refused_login(proxy)[1].startswith("database_unavailable")
        assert logged in proxy.log()
