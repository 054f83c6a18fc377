"""Streamable HTTP as an OAuth protected resource."""

import threading
import time
from urllib.parse import parse_qs

import httpx2
import pytest
from mcp.client.oauth import BrowserAuth, RegisteredClient, ServerSettings

from e2e.mcp.support import bearer
from harness import http, jose, wait_until


@pytest.fixture
def gate(start_mcp):
    return start_mcp()


def challenge(response, status=401):
    assert response.status == status, response.text
    return ", ".join(response.headers.get_all("WWW-Authenticate"))


def test_a_request_without_a_token_is_led_to_the_issuer(gate, issuer):
    url = f"http://127.0.0.1:{gate.port}/.well-known/oauth-protected-resource/mcp"
    asked = challenge(gate.post({}))
    assert asked.startswith(f'Bearer resource_metadata="{url}", scope="orders:read"')
    assert "DPoP " in asked and "error=" not in asked

    metadata = http.request("GET", url).json()
    assert metadata["resource"] == gate.url
    assert metadata["authorization_servers"] == [issuer.url]
    assert metadata["scopes_supported"] == ["orders:read"]
    assert metadata["dpop_bound_access_tokens_required"] is False


def test_the_official_client_finds_the_issuer_and_signs_in_by_itself(server, issuer):
    def sign_in_as_bob(url):
        endpoint, query = http.request("GET", url).headers["Location"].split("?")
        signed_in = http.request("POST", endpoint, form=parse_qs(query) | {"username": "bob"})
        http.request("GET", signed_in.headers["Location"])

    async def open_url(url):
        threading.Thread(target=sign_in_as_bob, args=[url]).start()

    client = RegisteredClient(
        issuer=issuer.url, client_id=issuer.client_id, client_secret=issuer.client_secret
    )
    auth = BrowserAuth(
        "test", server_settings={server.url: ServerSettings(client=client)}, open_url=open_url
    )
    with server.client(auth=auth) as tools:
        assert tools.rows("SELECT id FROM orders") == [[3]]


def test_only_a_good_token_for_this_server_gets_in(gate, issuer):
    assert gate.post(bearer(gate.token())).status == 200
    assert gate.post({"Authorization": f"bearer  {gate.token()}"}).status == 200
    claims = {"iss": issuer.url, "aud": gate.url}
    for token, reason in [
        (gate.token(aud="shop-db"), "wrong_audience"),
        (gate.token(exp=1), "token_expired"),
        (gate.token(iss="https://other.example"), "untrusted_issuer"),
        (jose.token(jose.Key(kid=issuer.key.kid), None, **claims), "token_signature"),
        (jose.token(jose.Key(), None, **claims), "unknown_key"),
        ("nonsense", "token_malformed"),
    ]:
        response = gate.post(bearer(token))
        assert f'error="invalid_token", error_description="{reason}' in challenge(response)
        assert token not in response.text + gate.log()
    assert http.request("POST", f"{gate.url}?access_token={gate.token()}", json={}).status == 401


def test_a_missing_scope_gets_403_with_the_scope_to_ask_for(gate):
    headers = bearer(gate.token(scope="other"))
    assert gate.post(headers).status == 200
    for tool in ["get_orders", "query"]:
        asked = challenge(gate.post(headers, "tools/call", {"name": tool}), 403)
        assert 'error="insufficient_scope"' in asked and 'scope="orders:read"' in asked


def test_a_bound_token_needs_a_fresh_proof_by_its_key(gate):
    key = jose.Key()
    token = gate.token(cnf={"jkt": key.thumbprint})
    headers = gate.dpop(key, token)
    assert gate.post(headers).status == 200

    for bad, error, reason in [
        (headers, "invalid_dpop_proof", "proof_replayed"),
        (bearer(token), "invalid_token", "proof_required"),
        (gate.dpop(key, token) | bearer(token), "invalid_token", "proof_required"),
        ({"Authorization": f"DPoP {token}"}, "invalid_dpop_proof", "proof_required"),
        (gate.dpop(jose.Key(), token), "invalid_token", "key_mismatch"),
        (gate.dpop(key, gate.token()), "invalid_token", "bearer_token"),
        (gate.dpop(key, token, htm="GET"), "invalid_dpop_proof", "proof_method"),
        (gate.dpop(key, token, htu=gate.url + "x"), "invalid_dpop_proof", "proof_target"),
        (gate.dpop(key, token, ath=jose.sha256("x")), "invalid_dpop_proof", "proof_token_hash"),
        (gate.dpop(key, token, iat=1), "invalid_dpop_proof", "proof_time"),
    ]:
        assert f'error="{error}", error_description="{reason}' in challenge(gate.post(bad))


def test_a_proof_does_not_work_again_after_a_restart(gate):
    key = jose.Key()
    token = gate.token(cnf={"jkt": key.thumbprint})
    ahead = int(time.time()) + 200
    response = gate.post(gate.dpop(key, token, iat=ahead))
    assert 'error="use_dpop_nonce"' in challenge(response)
    nonce = response.headers["DPoP-Nonce"]
    recorded = [gate.dpop(key, token), gate.dpop(key, token, iat=ahead, nonce=nonce)]
    assert [gate.post(headers).status for headers in recorded] == [200, 200]

    gate.kill()
    gate.start()
    assert [gate.post(headers).status for headers in recorded] == [401, 401]
    assert gate.post(gate.dpop(key, token)).status == 200


def test_dpop_can_be_demanded_of_every_caller(proxy, start_mcp):
    server = start_mcp(proxy, {"require_dpop": True})
    asked = challenge(server.post(bearer(server.token())))
    assert asked.startswith("DPoP ") and "Bearer resource" not in asked and "algs=" in asked

    token = server.token(cnf={"jkt": proxy.key.thumbprint})

    class Dpop(httpx2.Auth):
        def auth_flow(self, request):
            request.headers.update(server.dpop(proxy.key, token, htm=request.method))
            yield request

    with server.client(auth=Dpop()) as tools:
        assert tools.rows("SELECT count(*) FROM orders") == [[2]]


def test_the_callers_token_is_only_exchanged(server, issuer):
    token = server.token(jti="the-callers")
    with server.client(token=token) as tools:
        assert tools.rows("SELECT deputy.claims()->>'jti' = 'the-callers'") == [[False]]
    assert {request["form"]["subject_token"] for request in issuer.requests()} == {token}
    assert token not in server.log() and "bot-secret" not in server.log()


def test_a_new_issuer_key_is_fetched_but_not_for_every_unknown_one(gate, issuer):
    assert gate.post(bearer(gate.token())).status == 200
    issuer.rotate_key()
    wait_until(lambda: gate.post(bearer(gate.token())).status == 200)

    stranger = bearer(jose.token(jose.Key(), None, iss=issuer.url, aud=gate.url))
    before, began = issuer.counts()["jwks"], time.monotonic()
    assert {gate.post(stranger).status for _ in range(30)} == {401}
    assert issuer.counts()["jwks"] - before <= 1 + (time.monotonic() - began) / 2


def test_without_the_issuers_keys_nobody_gets_in(start_mcp, issuer):
    issuer.behave(fault="unavailable")
    gate = start_mcp()
    response = gate.post(bearer(gate.token()))
    assert response.status == 503 and "keys_unavailable" in response.text
    issuer.behave(fault=None)
    wait_until(lambda: gate.post(bearer(gate.token())).status == 200)


def test_a_foreign_origin_or_host_and_a_huge_body_are_refused(gate):
    headers = bearer(gate.token())
    assert gate.post(headers | {"Origin": "https://other.example"}).status == 403
    assert gate.post(headers | {"Host": "other.example"}).status == 403
    response = gate.post(headers, params={"x": "x" * 2**20})
    assert response.status == 413 and "1 MiB" in response.text
