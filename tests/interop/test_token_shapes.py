"""Tokens shaped as Keycloak, Auth0 and Okta document theirs. None of the three runs here."""

import json
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from harness import jose, load_shop

SIGNER, HOLDER = jose.Key("RS256"), jose.Key()
ENCRYPTION_KEY = {**jose.Key("RS256").jwk, "kid": "enc", "use": "enc", "alg": "RSA-OAEP"}

KEYCLOAK = {
    "header": {"typ": "JWT"},
    "iss": "https://sso.example/realms/shop",
    "sub": "6f1b7c1e-52a4-4d0e-9a57-0c5d3e8f2b11",
    "aud": ["shop-db", "account"],
    "typ": "DPoP",
    "azp": "chat-app",
    "scope": "profile orders:read",
    "realm_access": {"roles": ["offline_access"]},
}
AUTH0 = {
    "header": {"typ": "JWT"},
    "iss": "https://shop.auth.example/",
    "sub": "auth0|65a1f0c2d4",
    "aud": ["shop-db", "https://shop.auth.example/userinfo"],
    "jti": None,
    "act": {"sub": "worker@clients", "act": {"sub": "planner@clients"}},
}
OKTA = {
    "header": {"typ": None},
    "iss": "https://shop.login.example/oauth2/default",
    "sub": "alice@shop.example",
    "uid": "00u1abcd2EFGH3ijk4l5",
    "cid": "0oa9zyxw8VUTS7rqp6o5",
    "ver": 1,
    "scope": None,
    "scp": ["openid", "orders:read"],
}


@pytest.mark.parametrize(
    ("shape", "subject_claim", "actors"),
    [
        pytest.param(KEYCLOAK, "sub", [], id="keycloak"),
        pytest.param(AUTH0, "sub", ["worker@clients", "planner@clients"], id="auth0"),
        pytest.param(OKTA, "uid", [], id="okta"),
    ],
)
def test_the_database_finds_the_user_scopes_and_actors(db, shape, subject_claim, actors):
    (key,) = jose.jwks(SIGNER)["keys"]
    keys = {"keys": [ENCRYPTION_KEY, key | {"x5c": ["MIIB"], "x5t": "dGh1bWI"}]}
    db.trust(shape["iss"], jwks=keys, subject_claim=subject_claim)
    load_shop(db).sql("UPDATE orders SET owner_sub = %s WHERE id = 2", [shape[subject_claim]])

    with db.agent() as agent, agent.transaction():
        jose.attach(agent, HOLDER, jose.token(SIGNER, HOLDER, **shape))
        assert agent.execute("SELECT id, deputy.actors() FROM orders").fetchall() == [(2, actors)]


def test_the_proxy_refuses_a_scope_that_the_exchange_added_as_keycloak_can(issuer, proxy):
    issuer.behave(extra_scope="refunds:execute")
    with pytest.raises(psycopg.OperationalError, match="scope"):
        proxy.connect("alice")


def test_the_proxy_reads_oktas_scp_and_uid(db, issuer, start_proxy):
    db.trust(issuer, subject_claim="uid")
    issuer.behave(claims={"scope": None, "scp": ["orders:read"]})
    proxy = start_proxy({"issuer": {"subject_claim": "uid"}}, load_shop(db))
    with proxy.connect(token=issuer.user_token("bob@shop.example", uid="bob")) as agent:
        assert agent.execute("SELECT id FROM orders").fetchall() == [(3,)]


def test_the_login_hint_can_be_auth0s_json_object(issuer, start_proxy):
    hint = '{"format": "iss_sub", "iss": "{iss}", "sub": "{sub}"}'
    proxy = start_proxy({"issuer": {"login_hint": hint}})
    with ThreadPoolExecutor() as background, proxy.connect("alice") as agent:
        background.submit(agent.execute, "UPDATE orders SET status = 'refunded' WHERE id = 1")
        (request,) = issuer.wait_pending()
        issuer.deny()
    assert json.loads(request["subject"]) == {
        "format": "iss_sub",
        "iss": issuer.url,
        "sub": "alice",
    }
