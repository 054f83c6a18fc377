"""The development issuer is strict enough that passing against it means something."""

import base64
import json
from urllib.parse import parse_qsl, urlencode, urlsplit

import jwt
import pytest

from harness import Service, binary, free_port, http, jose

EXCHANGE = "urn:ietf:params:oauth:grant-type:token-exchange"
CIBA = "urn:openid:params:grant-type:ciba"
ACCESS_TOKEN = "urn:ietf:params:oauth:token-type:access_token"
CLIENT = {"client_id": "chat-app", "client_secret": "chat-app-secret"}
APP = "http://127.0.0.1:8080"
AUTHORIZATION = {
    "response_type": "code",
    "client_id": "chat-app",
    "redirect_uri": f"{APP}/callback",
    "code_challenge": jose.sha256("verifier"),
    "code_challenge_method": "S256",
    "scope": "openid orders:read",
}
DETAILS = [{"type": "pg_deputy_approval", "id": "x" * 16, "digest": "d", "summary": "s"}]
KEY = jose.Key()


def call(issuer, form, path="/token", key=KEY, client=CLIENT):
    url, nonce = issuer.url + path, None
    for _ in range(2):
        headers = key and {"DPoP": jose.proof(key, "POST", url, nonce)}
        response = http.request("POST", url, form=client | form, headers=headers)
        if response.json().get("error") != "use_dpop_nonce":
            return response.json()
        nonce = response.headers["DPoP-Nonce"]
    raise AssertionError("the issuer refused its own nonce")


def exchange_form(token, **form):
    return {
        "grant_type": EXCHANGE,
        "subject_token": token,
        "subject_token_type": ACCESS_TOKEN,
    } | form


def exchange(issuer, token, key=KEY, client=CLIENT, **form):
    return call(issuer, exchange_form(token, **form), key=key, client=client)


def verified(issuer, token, audience="shop-db"):
    keys = jwt.PyJWKSet.from_dict(http.request("GET", f"{issuer.url}/jwks").json())
    key = keys[jwt.get_unverified_header(token)["kid"]]
    return jwt.decode(token, key, audience=audience, issuer=issuer.url)


def sign_in(issuer, username):
    response = http.request(
        "POST", f"{issuer.url}/authorize", AUTHORIZATION | {"username": username}
    )
    code = dict(parse_qsl(urlsplit(response.headers["Location"]).query))["code"]
    return code, {"Cookie": response.headers["Set-Cookie"].split(";")[0]}


def redeem(issuer, code, verifier="verifier"):
    form = {"grant_type": "authorization_code", "code": code, "code_verifier": verifier}
    return call(issuer, form | {"redirect_uri": AUTHORIZATION["redirect_uri"]})


def ask(issuer, **form):
    form |= {"scope": "openid refunds:execute", "login_hint": "alice"}
    form["authorization_details"] = json.dumps(DETAILS)
    return call(issuer, form, "/backchannel")["auth_req_id"]


def poll(issuer, auth_req_id):
    return call(issuer, {"grant_type": CIBA, "auth_req_id": auth_req_id})


def test_a_code_needs_its_verifier_and_works_once(issuer):
    assert redeem(issuer, sign_in(issuer, "bob")[0], "other")["error"] == "invalid_grant"
    code, _ = sign_in(issuer, "bob")
    claims = verified(issuer, redeem(issuer, code)["access_token"], "chat-app")
    assert (claims["sub"], claims["cnf"]) == ("bob", {"jkt": KEY.thumbprint})
    assert redeem(issuer, code)["error"] == "invalid_grant"


def test_the_sign_in_page_keeps_parameters_as_text_and_redirects_only_to_loopback(issuer):
    def page(**changes):
        return http.request("GET", f"{issuer.url}/authorize?{urlencode(AUTHORIZATION | changes)}")

    assert 'value="&quot;>&lt;script>"' in page(state='"><script>').text
    assert page(redirect_uri="https://app.example/callback").status == 400


def test_an_exchange_binds_narrows_and_keeps_the_users_claims(issuer):
    user = issuer.user_token("alice", scope="a b", org_id=7)
    claims = verified(issuer, exchange(issuer, user, scope="a", resource="r")["access_token"], "r")
    assert (claims["sub"], claims["scope"], claims["org_id"]) == ("alice", "a", 7)
    assert claims["cnf"] == {"jkt": KEY.thumbprint}
    assert issuer.counts()["exchanges"] == issuer.counts()["nonce_challenges"] == 1
    assert exchange(issuer, user, scope="a c")["error"] == "invalid_scope"


def test_an_exchange_refuses_expired_forged_and_stolen_tokens(issuer):
    assert "access_token" in exchange(issuer, issuer.user_token(opaque=True))
    for token in [
        issuer.user_token(lifetime=-1),
        issuer.user_token(lifetime=-1, opaque=True),
        issuer.user_token(cnf={"jkt": jose.Key().thumbprint}),
        jose.token(jose.Key(kid=issuer.key.kid), None, iss=issuer.url, client_id="chat-app"),
    ]:
        assert exchange(issuer, token)["error"] == "invalid_grant"


def test_a_proof_works_once(issuer):
    issuer.behave(require_nonce=False)
    url, form = f"{issuer.url}/token", CLIENT | exchange_form(issuer.user_token())
    headers = {"DPoP": jose.proof(KEY, "POST", url)}
    assert http.request("POST", url, form, headers=headers).status == 200
    assert http.request("POST", url, form, headers=headers).json()["error"] == "invalid_dpop_proof"


def test_each_actor_token_nests_the_chain(issuer):
    token = issuer.user_token()
    for actor in ["planner", "worker"]:
        form = {"actor_token": issuer.user_token(actor), "actor_token_type": ACCESS_TOKEN}
        token = exchange(issuer, token, jose.Key(), **form)["access_token"]
    assert verified(issuer, token)["act"] == {"sub": "worker", "act": {"sub": "planner"}}


def test_a_client_authenticates_only_as_it_registered(issuer):
    key, form = jose.Key("RS256"), {"grant_type": "client_credentials"}

    def status(form, headers=None):
        return http.request("POST", f"{issuer.url}/token", form, headers=headers).status

    def assertion(signer):
        return form | {
            "client_assertion_type": "urn:ietf:params:oauth:client-assertion-type:jwt-bearer",
            "client_assertion": jose.token(signer, None, iss="c", sub="c", aud=issuer.url),
        }

    issuer.add_client("c", client_secret="s +&", auth_method="client_secret_basic")
    assert (
        status(form, {"Authorization": f"Basic {base64.b64encode(b'c:s+%2B%26').decode()}"}) == 200
    )
    assert status(form, {"Authorization": f"Basic {base64.b64encode(b'c:wrong').decode()}"}) == 401
    assert status(form | {"client_id": "c", "client_secret": "s +&"}) == 401
    issuer.add_client("c", jwks=jose.jwks(key))
    signed = assertion(key)
    assert [status(signed), status(signed), status(assertion(KEY))] == [200, 401, 401]


def test_a_request_gives_one_token_once_it_is_approved(issuer):
    auth_req_id = ask(issuer)
    assert poll(issuer, auth_req_id)["error"] == "authorization_pending"
    issuer.approve()
    claims = verified(issuer, poll(issuer, auth_req_id)["access_token"])
    assert claims["authorization_details"] == DETAILS
    assert poll(issuer, auth_req_id)["error"] == "invalid_grant"


def test_a_denied_or_expired_request_gives_no_token(issuer):
    denied = ask(issuer)
    issuer.deny()
    assert poll(issuer, denied)["error"] == "access_denied"
    assert poll(issuer, ask(issuer, requested_expiry="0"))["error"] == "expired_token"


def test_only_the_user_who_was_asked_sees_and_answers_a_request(issuer):
    (_, alice), (_, bob) = sign_in(issuer, "alice"), sign_in(issuer, "bob")
    url = f"{issuer.url}/approvals/{ask(issuer)}"

    def approve(headers):
        return http.request("POST", url, {"action": "approve"}, headers=headers)

    assert http.request("GET", f"{issuer.url}/approvals", headers=bob).json() == []
    assert http.request("GET", url, headers=bob).status == approve(bob).status == 404
    assert approve({"Authorization": f"Bearer {issuer.user_token('alice')}"}).status == 401
    assert approve(alice | {"Origin": "http://127.0.0.1:8081"}).status == 403
    assert http.request("GET", url, headers=alice).json()["authorization_details"] == DETAILS
    answered = approve(alice | {"Origin": APP})
    assert (answered.status, answered.headers["Access-Control-Allow-Origin"]) == (204, APP)
    assert issuer.pending() == []


@pytest.mark.parametrize("delivery", ["ping", "push"])
def test_the_client_is_notified_with_its_own_token(issuer, delivery):
    with http.Receiver() as endpoint:
        issuer.add_client(**CLIENT, delivery=delivery, notification_endpoint=endpoint.url)
        auth_req_id = ask(issuer, client_notification_token="mine")
        issuer.approve()
        headers, body = endpoint.next()

    assert (headers["Authorization"], body["auth_req_id"]) == ("Bearer mine", auth_req_id)
    assert ("access_token" in body) == (delivery == "push")
    tokens = body if delivery == "push" else poll(issuer, auth_req_id)
    assert verified(issuer, tokens["access_token"])["cnf"] == {"jkt": KEY.thumbprint}


def test_a_withdrawn_key_is_no_longer_published_or_accepted(issuer):
    old = issuer.user_token()
    kid = issuer.rotate_key()
    issuer.withdraw_key(issuer.key.kid)
    published = http.request("GET", f"{issuer.url}/jwks").json()["keys"]
    assert [key["kid"] for key in published] == [kid]
    assert exchange(issuer, old)["error"] == "invalid_grant"


def test_it_misbehaves_as_it_is_told(issuer):
    issuer.behave(unbound=True, extra_scope="admin", claims={"jti": None})
    issuer.behave(fault="unavailable", paths=["/jwks"])
    claims = jose.claims(exchange(issuer, issuer.user_token(), scope="a")["access_token"])
    assert claims["scope"] == "a admin"
    assert not {"cnf", "jti"} & claims.keys()
    assert http.request("GET", f"{issuer.url}/jwks").status == 503
    assert issuer.counts()["jwks"] == 1


def test_the_control_endpoints_are_off_unless_asked_for():
    port = free_port()
    with Service([binary("pg-deputy-demo"), "issuer", "--port", port], port):
        assert http.request("GET", f"http://127.0.0.1:{port}/control/pending").status == 404
