import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from e2e.proxy.helpers import ALICE, BOB, ORDERS, agent, ask, refusal, refused_login, run
from harness import jose, wait_until, wire

TOKEN_ID = "SELECT deputy.claims() ->> 'jti'"


def exchanges(issuer):
    return [r for r in issuer.requests() if r["form"].get("grant_type", "").endswith("exchange")]


def outlive(token):
    wait_until(lambda: time.time() > jose.claims(token)["exp"], what="the token to expire")


def test_concurrent_logins_with_one_token_cause_one_exchange(proxy, issuer):
    token = issuer.user_token()
    issuer.behave(delay=0.3, paths=["/token"])
    with ThreadPoolExecutor(20) as threads:
        seen = list(threads.map(lambda _: ask(proxy.wire(token=token)), range(20)))
    assert seen == [ALICE] * 20
    assert (issuer.counts()["exchanges"], issuer.counts()["nonce_challenges"]) == (1, 1)


def test_the_cache_never_trusts_what_a_token_claims(proxy, issuer):
    token = issuer.user_token()
    assert ask(proxy.wire(token=token)) == ALICE
    forged = jose.Key().sign(jose.claims(token))
    assert refused_login(proxy, token=forged)[1].startswith("exchange_refused")


def test_the_cache_is_bounded(start_proxy, issuer):
    proxy = start_proxy({"limits": {"cached_tokens": 4}})
    tokens = [issuer.user_token(f"user{n}") for n in range(6)]
    for token in [*tokens, tokens[-1], tokens[0]]:
        proxy.wire(token=token).close()
    assert issuer.counts()["exchanges"] == 7


def test_bad_tokens_push_no_good_one_out_of_the_cache(start_proxy, issuer):
    proxy, token = start_proxy({"limits": {"cached_tokens": 4}}), issuer.user_token()
    proxy.wire(token=token)
    for n in range(6):
        refused_login(proxy, token=f"bad{n}")
    issuer.stop()
    assert ask(proxy.wire(token=token)) == ALICE


@pytest.mark.parametrize("proof", ["channel", "every-transaction"])
@pytest.mark.parametrize(("exchange", "tokens"), [("cached", 1), ("every-transaction", 3)])
def test_each_mode_serves_the_right_user(start_proxy, issuer, exchange, tokens, proof):
    proxy = start_proxy(agent(exchange=exchange, proof=proof) | {"database": {"pool_size": 1}})
    alice, bob, used = proxy.wire(), proxy.wire("bob"), set()
    for _ in range(3):
        issuer.rotate_nonce()
        assert ask(bob) == BOB
        *orders, token_id = ask(alice, f"{ORDERS}; {TOKEN_ID}")
        assert orders == ALICE
        used.add(token_id)
    assert len(used) == tokens


@pytest.mark.parametrize(
    ("behaviour", "problem"),
    [
        ({"unbound": True}, "not bound"),
        ({"claims": {"cnf": {"jkt": "another-key"}}}, "not bound"),
        ({"extra_scope": "admin"}, '"admin"'),
        ({"claims": {"aud": "elsewhere"}}, "audience"),
        ({"claims": {"exp": None}}, "exp"),
    ],
)
def test_an_answer_that_is_unbound_or_wider_is_refused(proxy, issuer, behaviour, problem):
    issuer.behave(**behaviour)
    sqlstate, message = refused_login(proxy)
    assert sqlstate == "28000" and message.startswith("exchange_invalid") and problem in message


@pytest.mark.parametrize("method", ["basic", "post", "private_key_jwt"])
def test_client_authentication(start_proxy, issuer, tmp_path, method):
    key, secret = jose.Key(kid="k1"), "a+b c:%20&é"
    (tmp_path / "client.pem").write_text(key.pem)
    name = method if method == "private_key_jwt" else f"client_secret_{method}"
    issuer.add_client("my:app", client_secret=secret, jwks=jose.jwks(key), auth_method=name)
    keys = {"client_id": "my:app", "client_auth": method, "client_secret": secret}
    keys |= {"client_key": str(tmp_path / "client.pem"), "client_key_id": "k1"}
    assert ask(start_proxy(agent(**keys)).wire()) == ALICE


def test_a_wrong_client_secret_points_at_the_config(start_proxy):
    message = refused_login(start_proxy(agent(client_secret="not-the-secret")))[1]
    assert "invalid_client" in message and "config" in message


def test_the_audience_can_go_in_resource(start_proxy, issuer, shop):
    shop.trust(issuer, audience="https://shop.example/db")
    keys = {"audience": "https://shop.example/db", "audience_parameter": "resource"}
    assert ask(start_proxy({"issuer": keys}).wire()) == ALICE
    form = exchanges(issuer)[-1]["form"]
    assert form["resource"] == keys["audience"] and "audience" not in form


def test_an_actor_token_is_read_anew_and_extends_the_chain(start_proxy, issuer, tmp_path):
    file = tmp_path / "actor"
    file.write_text(issuer.user_token("planner") + "\n")
    proxy = start_proxy(agent(actor_token={"file": str(file)}))
    assert ask(proxy.wire(), "SELECT deputy.actors()") == [("{planner}",)]
    file.write_text(issuer.user_token("worker"))
    delegated = issuer.user_token(act={"sub": "planner"})
    assert ask(proxy.wire(token=delegated), "SELECT deputy.actors()") == [("{worker,planner}",)]


def test_a_short_lived_token_is_replaced_unseen(proxy, issuer):
    issuer.behave(token_lifetime=3)
    client = proxy.wire(token=issuer.user_token(opaque=True))
    first = ask(client, TOKEN_ID)
    wait_until(lambda: ask(client, TOKEN_ID) != first, what="another token")


def test_after_expiry_the_next_use_is_fatal_and_renewal_still_works(proxy, issuer):
    proxy.wire().close()
    token = issuer.user_token(lifetime=4)
    ended, simple, extended = (proxy.wire(token=token) for _ in range(3))
    outlive(token)
    assert refusal(ended.query(ORDERS)) == ("FATAL", "28000", "token_expired")
    renewal = f"set /* fresh */ deputy.token TO '{issuer.user_token()}';"
    for replies in [
        simple.query(renewal),
        run(extended, wire.parse(renewal), wire.bind(), wire.execute())[2:],
    ]:
        assert [m.status for m in replies] == ["SET", "I"]
    assert ask(simple) == ask(extended) == ALICE


def test_renewal_cannot_change_the_user(proxy, issuer):
    client = proxy.wire()
    for token, reason in [(issuer.user_token("bob"), "subject_changed"), ("x", "exchange_refused")]:
        assert refusal(client.query(f"SET deputy.token = '{token}'")) == ("ERROR", "28000", reason)
        assert ask(client) == ALICE


def test_sql_cannot_make_the_proxy_hammer_the_issuer(proxy, issuer):
    client = proxy.wire()
    reasons = [refusal(client.query(f"SET deputy.token = 'x{n}'"))[2] for n in range(22)]
    assert reasons == ["exchange_refused"] * 20 + ["too_many_renewals"] * 2
    assert ask(client) == ALICE


@pytest.mark.parametrize("fault", ["unavailable", "malformed", "oversized", "hang", "stopped"])
def test_without_the_issuer_new_logins_fail_and_live_tokens_go_on(start_proxy, issuer, fault):
    proxy, token = start_proxy({"issuer": {"timeout": "2s"}}), issuer.user_token()
    client, unseen = proxy.wire(token=token), issuer.user_token("bob")
    issuer.stop() if fault == "stopped" else issuer.behave(fault=fault, paths=["/token"])
    sqlstate, message = refused_login(proxy, token=unseen)
    assert sqlstate == "08006" and message.startswith("issuer_unavailable")
    assert ask(client) == ask(proxy.wire(token=token)) == ALICE
    issuer.start() if fault == "stopped" else issuer.behave(fault=None)
    assert ask(proxy.wire("bob")) == BOB


def test_a_token_that_cannot_be_replaced_serves_to_its_end(proxy, issuer):
    issuer.behave(token_lifetime=8)
    client = proxy.wire()
    ((expiry,),) = ask(client, "SELECT deputy.claims() ->> 'exp'")
    issuer.behave(fault="unavailable", paths=["/token"])
    errors = wait_until(lambda: wire.errors(client.query(ORDERS)), what="the token's end")
    assert time.time() >= float(expiry) and "the issuer is unavailable" in proxy.log()
    assert errors[0]["M"].startswith(("issuer_unavailable", "token_expired"))
    issuer.behave(fault=None)
    assert ask(client) == ALICE


def test_a_withdrawn_signing_key_fails_no_transaction(start_cluster, start_proxy, issuer):
    db = start_cluster(settings={"deputy.key_refresh": "1s"}).database()
    db.trust(issuer)
    client, old_key = start_proxy(db=db).wire(), db.value("SELECT kid FROM deputy.keys")
    first = ask(client, TOKEN_ID)
    # An opaque token, since the issuer stops honouring what its old key signed.
    ask(client, f"SET deputy.token = '{issuer.user_token(opaque=True)}'")
    second = ask(client, TOKEN_ID)
    issuer.rotate_key()
    issuer.withdraw_key(old_key)
    wait_until(lambda: ask(client, TOKEN_ID) not in (first, second), what="a token of the new key")


def test_a_revoked_user_fails_each_statement_in_order_until_it_is_undone(proxy, shop, issuer):
    client = proxy.wire()
    shop.sql("SELECT deputy.revoke(subject => 'alice')")
    client.send(wire.query(ORDERS), wire.parse(ORDERS, "s"), wire.bind([], "s"), wire.execute())
    assert [wire.tags(client.until_ready()), wire.tags(client.until(b"E"))] == ["EZ", "E"]
    assert wire.tags(run(client)) == "Z"
    shop.sql("SELECT deputy.unrevoke(subject => 'alice')")
    assert (
        wire.rows(run(client, wire.parse(ORDERS, "s"), wire.bind([], "s"), wire.execute())) == ALICE
    )
    assert issuer.counts()["exchanges"] == 1
