import json
import os
import socket
import ssl
import struct
import threading

import psycopg
import pytest

from e2e.proxy.helpers import (
    ALICE,
    ENDLESS,
    address,
    agent,
    ask,
    refusal,
    refused_login,
    reload,
    wait_until_running,
)
from harness import http, wire
from harness.tls import Authority

SSL_REQUEST = struct.pack("!ii", 8, 80877103)
WHO = "SELECT deputy.owner_sub()"


@pytest.fixture(scope="module")
def ca():
    return Authority()


def tls(ca, **keys):
    cert, key = ca.issue()
    return {"tls": {"cert": cert, "key": key, **keys}}


def identity(ca, name):
    """libpq's parameters for a client certificate."""
    cert, key = ca.issue(name)
    os.chmod(key, 0o600)
    return {"sslcert": cert, "sslkey": key}


def verified(ca):
    return {"sslmode": "verify-full", "sslrootcert": ca.ca_file}


def raw_tls(proxy, context):
    """A client that has done the handshake, and has sent nothing inside it."""
    client = wire.Client(proxy.port, login=False)
    client._input.close()
    client.socket = context.wrap_socket(client.socket, server_hostname="localhost")
    client._input = client.socket.makefile("rb")
    return client


@pytest.mark.parametrize("negotiation", ["postgres", "direct"])
def test_a_client_verifies_the_proxy_and_can_cancel(start_proxy, shop, ca, negotiation):
    proxy = start_proxy(tls(ca, required=True))
    client = proxy.connect(sslnegotiation=negotiation, max_protocol_version="3.2", **verified(ca))
    assert client.execute("SELECT repeat('x', 3000000)").fetchone() == ("x" * 3_000_000,)
    threading.Thread(target=lambda: (wait_until_running(shop), client.cancel_safe())).start()
    with pytest.raises(psycopg.errors.QueryCanceled, match="user request"):
        client.execute(ENDLESS)


def test_where_tls_is_required_no_password_is_asked_for_without_it(start_proxy, ca):
    client = wire.Client(start_proxy(tls(ca, required=True)).port, login=False)
    client.send(wire.startup_message(user="support-bot"))
    assert refusal([client.read()]) == ("FATAL", "28000", "tls_required")


def test_direct_tls_needs_alpn(start_proxy, ca):
    client = raw_tls(start_proxy(tls(ca)), ca.client_context())
    with pytest.raises((EOFError, OSError)):
        client.send(wire.startup_message(user="support-bot"))
        client.read()


def test_plaintext_behind_an_ssl_request_is_not_taken_for_encrypted(start_proxy, ca):
    with socket.create_connection(("127.0.0.1", start_proxy(tls(ca)).port), timeout=30) as raw:
        raw.sendall(SSL_REQUEST + wire.startup_message(user="support-bot"))
        assert raw.recv(1) == b"S"
        with pytest.raises(OSError):
            ca.client_context().wrap_socket(raw, server_hostname="localhost")


def test_a_certificate_takes_the_place_of_the_secret(start_proxy, issuer, ca):
    proxy = start_proxy(tls(ca, client_ca=ca.ca_file) | agent(secret=None, certificate="bot.test"))

    def connect(**certificate):
        return proxy.connect(password=issuer.user_token(), **verified(ca), **certificate)

    assert connect(**identity(ca, "bot.test")).execute(WHO).fetchone() == ("alice",)
    for wrong in [{}, identity(ca, "other.test")]:
        with pytest.raises(psycopg.OperationalError, match="agent_login_failed"):
            connect(**wrong)
    with pytest.raises(psycopg.OperationalError):
        connect(**identity(Authority(), "bot.test"))
    assert refused_login(proxy)[0] == "28P01"


def test_an_agent_with_both_needs_both(start_proxy, issuer, ca):
    proxy = start_proxy(tls(ca, client_ca=ca.ca_file) | agent(certificate="bot.test"))
    certificate = identity(ca, "bot.test") | verified(ca)
    assert proxy.connect(**certificate).execute(WHO).fetchone() == ("alice",)
    for options in [verified(ca), certificate | {"password": f"wrong:{issuer.user_token()}"}]:
        with pytest.raises(psycopg.OperationalError, match="agent_login_failed"):
            proxy.connect(**options)


def test_oauthbearer_names_the_issuer_and_takes_its_token(start_proxy, issuer, ca):
    keys = agent(secret=None, certificate="bot.test", oauthbearer=True)
    proxy = start_proxy(tls(ca, client_ca=ca.ca_file) | keys)

    def offer(auth, name="bot.test"):
        context = ca.client_context()
        context.set_alpn_protocols(["postgresql"])
        context.load_cert_chain(*ca.issue(name))
        client = raw_tls(proxy, context)
        client.send(wire.startup_message(user="support-bot", database=proxy.db.name))
        assert client.read().body == struct.pack("!i", 10) + b"OAUTHBEARER\0\0"
        data = f"n,,\x01auth={auth}\x01\x01".encode()
        client.send(wire.message(b"p", b"OAUTHBEARER\0" + struct.pack("!i", len(data)) + data))
        return client

    client = offer("")
    hint = json.loads(client.read().body[4:])
    assert hint["openid-configuration"] == f"{issuer.url}/.well-known/openid-configuration"
    client.send(wire.message(b"p", b"\x01"))
    assert refusal(client.until_ready())[2] == "user_token_missing"
    bearer = f"Bearer {issuer.user_token()}"
    assert refusal(offer(bearer, "other.test").until_ready())[2] == "agent_login_failed"
    client = offer(bearer)
    assert wire.errors(client.until_ready()) == []
    assert ask(client) == ALICE


def test_a_reload_brings_a_new_certificate(start_proxy, ca):
    proxy, new_ca = start_proxy(tls(ca)), Authority()
    before = proxy.connect(**verified(ca))
    reload(proxy, tls(new_ca))
    with pytest.raises(psycopg.OperationalError, match="SSL error"):
        proxy.connect(**verified(ca))
    for client in [before, proxy.connect(**verified(new_ca))]:
        assert client.execute(WHO).fetchone() == ("alice",)


def test_an_issuer_under_a_private_ca_needs_ca_file(start_proxy, ca):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*ca.issue())
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def refuse_every_request():
            while True:
                try:
                    raw = listener.accept()[0]
                except OSError:
                    return
                try:
                    with context.wrap_socket(raw, server_side=True) as peer:
                        peer.recv(65536)
                        peer.sendall(b"HTTP/1.1 418 Teapot\r\nContent-Length: 0\r\n\r\n")
                except OSError:
                    continue

        threading.Thread(target=refuse_every_request, daemon=True).start()
        url = f"https://127.0.0.1:{listener.getsockname()[1]}"
        for keys, logged in [({}, "UnknownIssuer"), ({"ca_file": ca.ca_file}, "answered 418")]:
            proxy = start_proxy({"issuer": {"url": url, **keys}})
            assert refused_login(proxy)[0] == "08006" and logged in proxy.log()


def test_callbacks_are_served_over_tls_and_need_their_token(start_proxy, ca):
    proxy = start_proxy(tls(ca) | {"callback": {"listen": "127.0.0.1:0", "tls": True}})
    url, body = f"https://{address(proxy, 'callback')}/ciba", {"auth_req_id": "x"}
    for headers in [{}, {"Authorization": "Bearer guess"}]:
        response = http.request("POST", url, json=body, headers=headers, tls=ca.client_context())
        assert response.status == 401
