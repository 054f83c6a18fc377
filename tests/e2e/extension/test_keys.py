"""Fetching an issuer's keys: rotation, outages and limits."""

import concurrent.futures
import threading
import time

import psycopg
import pytest

from e2e.extension.key_server import KeyServer
from e2e.extension.support import HOLDER, SIGNER, refused
from harness import jose, wait_until
from harness.tls import Authority


@pytest.fixture
def server():
    with KeyServer() as server:
        yield server


def works(connection, text):
    try:
        return bool(jose.attach(connection, HOLDER, text))
    except psycopg.errors.InvalidAuthorizationSpecification:
        return False


def trouble(db, url, **options):
    named = "".join(f", {name} => %({name})s" for name in options)
    db.sql(f"SELECT deputy.trust_issuer(%(url)s, 'shop-db'{named})", {"url": url, **options})
    return db.value("SELECT last_error FROM deputy.keys")


def test_keys_come_by_either_discovery_or_from_jwks_url(db, server):
    with db.agent() as agent:
        db.trust(jose.ISSUER, jwks_url=server.url + "/keys")
        assert works(agent, jose.token(SIGNER, HOLDER))
        server.discovery = "/.well-known/oauth-authorization-server"
        db.trust(server.url + "/")
        assert works(agent, jose.token(SIGNER, HOLDER, iss=server.url))
    assert db.sql("SELECT DISTINCT kid, alg, fetched_at <= now(), last_error FROM deputy.keys") == [
        (SIGNER.kid, "ES256", True, None)
    ]


def test_a_private_ca_is_trusted_only_when_named(db):
    authority = Authority()
    with KeyServer(authority.issue("localhost")) as server:
        assert "certificate" in trouble(db, server.url)
        assert "cannot be read" in trouble(db, server.url, ca_file="/absent.pem")
        assert trouble(db, server.url, ca_file=str(authority.ca_file)) is None


@pytest.mark.parametrize(
    ("fault", "saying"),
    [
        ({"status": 503}, "503"),
        ({"status": 302}, "302"),
        ({"body": "<html>"}, "JSON"),
        ({"body": " " * 1_100_000}, "limit"),
        ({"metadata": {"issuer": "https://other.example", "jwks_uri": ""}}, "other.example"),
    ],
    ids=["down", "redirect", "malformed", "oversized", "another name"],
)
def test_a_failed_fetch_says_why_and_refuses_tokens(db, server, fault, saying):
    vars(server).update(fault)
    assert saying in trouble(db, server.url)
    with db.agent() as agent, refused("keys_unavailable", "28000", saying):
        jose.attach(agent, HOLDER, jose.token(SIGNER, HOLDER, iss=server.url))


def test_keys_rotate_under_load_with_no_failure_and_a_withdrawn_one_stops(start_cluster, server):
    db = start_cluster(settings={"deputy.key_refresh": "2s"}).database()
    db.trust(server.url)
    keys, done = [SIGNER], threading.Event()

    def load():
        with db.agent() as agent:
            used = set()
            while not done.is_set() or keys[-1] not in used:
                used.add(key := keys[-1])
                jose.attach(agent, HOLDER, jose.token(key, HOLDER, iss=server.url))

    with concurrent.futures.ThreadPoolExecutor() as pool, db.agent() as agent:
        clients = [pool.submit(load) for _ in range(3)]
        cached = jose.token(SIGNER, HOLDER, iss=server.url)
        try:
            assert works(agent, cached)
            for key in jose.Key(), jose.Key("RS256"):
                server.publish(*keys, key)
                keys.append(key)
                assert works(agent, jose.token(key, HOLDER, iss=server.url))
            server.publish(*keys[1:])
            wait_until(lambda: not works(agent, cached))
        finally:
            done.set()
        for client in clients:
            client.result()


def test_unknown_key_ids_cannot_make_us_hammer_the_issuer(db, server):
    db.trust(server.url)
    began, before = time.monotonic(), server.fetches

    def guess(number):
        with db.agent() as agent, refused("unknown_key", "28000"):
            header = {"kid": str(number)}
            jose.attach(agent, HOLDER, jose.token(SIGNER, HOLDER, header, iss=server.url))

    with concurrent.futures.ThreadPoolExecutor(20) as pool:
        list(pool.map(guess, range(40)))
    assert 1 <= server.fetches - before <= time.monotonic() - began + 2


def test_the_last_good_keys_serve_until_they_are_too_old(start_cluster, server):
    settings = {"deputy.key_refresh": "1s", "deputy.key_max_age": "1h"}
    db = start_cluster(settings=settings).database()
    db.trust(server.url)
    text = jose.token(SIGNER, HOLDER, iss=server.url)
    with db.agent() as agent:
        server.status = 503
        wait_until(lambda: db.value("SELECT last_error FROM deputy.keys"))
        assert works(agent, text)
        db.cluster.configure({"deputy.key_max_age": "3s"})
        wait_until(lambda: not works(agent, text))
        server.status = 200
        wait_until(lambda: works(agent, text))


def test_an_issuer_that_hangs_holds_up_neither_others_nor_a_shutdown(start_cluster, server):
    db = start_cluster(settings={"deputy.key_refresh": "1s"}).database()
    db.trust(jose.ISSUER, jwks_url=server.url + "/keys")
    server.hang.set()
    wait_until(lambda: "timeout" in (db.value("SELECT last_error FROM deputy.keys") or ""))
    with KeyServer() as other:
        db.trust(other.url)
    db.cluster.restart()
    assert db.value("SELECT count(*) FROM deputy.issuers") == 2
