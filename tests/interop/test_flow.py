"""Login, exchange, read, approve and deny, against issuers that we did not write."""

from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from functools import partial

import psycopg
import pytest

from harness import Proxy, http, jose, load_shop
from harness.proxy import merged
from interop.issuers import Issuerd, OidcProvider

ISSUERS = [
    pytest.param(partial(OidcProvider, "basic", "poll"), id="oidc-provider-basic-poll"),
    pytest.param(partial(OidcProvider, "post", "ping"), id="oidc-provider-post-ping"),
    pytest.param(partial(OidcProvider, "private_key_jwt", "ping"), id="oidc-provider-key-ping"),
    pytest.param(Issuerd, id="issuerd", marks=pytest.mark.issuerd),
]


@pytest.mark.parametrize("start_issuer", ISSUERS)
def test_a_user_reads_her_own_rows_approves_one_refund_and_denies_another(db, start_issuer):
    with start_issuer() as issuer, http.Receiver() as chat:
        db.trust(issuer, **issuer.trust)
        load_shop(db)
        binds = isinstance(issuer, OidcProvider)
        db.sql("SELECT deputy.require_approval('refunds:execute', issuer_must_bind => %s)", [binds])
        tokens = {name: issuer.user_token(name) for name in ["alice", "bob"]}
        for name, token in tokens.items():
            subject = jose.claims(token)["sub"]
            db.sql("UPDATE orders SET owner_sub = %s WHERE owner_sub = %s", [subject, name])
        webhook = {"agents": {"support-bot": {"webhook": {"url": chat.url, "secret": "s" * 32}}}}

        with (
            ThreadPoolExecutor() as background,
            Proxy(db, issuer, merged(issuer.overrides, webhook)) as proxy,
            proxy.connect(token=tokens["alice"]) as alice,
            proxy.connect(token=tokens["bob"]) as bob,
        ):
            assert alice.execute("SELECT id FROM orders ORDER BY id").fetchall() == [(1,), (2,)]
            assert bob.execute("SELECT id FROM orders").fetchall() == [(3,)]

            def refund(amount, action):
                sql = f"INSERT INTO refunds (order_id, amount) VALUES (1, {amount})"
                statement = background.submit(alice.execute, sql)
                while (event := chat.next()[1])["type"] != "approval.requested":
                    pass
                assert amount in event["data"]["summary"]
                issuer.answer("alice", event["data"]["auth_req_id"], action)
                statement.result(timeout=60)

            refund("5.25", "approve")
            with pytest.raises(psycopg.errors.InsufficientPrivilege, match="^approval_denied"):
                refund("44.65", "deny")

    assert db.sql("SELECT amount FROM refunds") == [(Decimal("5.25"),)]
    assert db.value("SELECT count(*) FROM deputy.approvals") == 1


def test_a_private_ca_is_not_trusted_unless_it_is_named(db):
    with OidcProvider("basic", "poll") as issuer:
        db.trust(issuer, **issuer.trust)
        without_ca = merged(issuer.overrides, {"issuer": {"ca_file": None}})
        with (
            Proxy(db, issuer, without_ca) as proxy,
            pytest.raises(psycopg.OperationalError, match="issuer_unavailable"),
        ):
            proxy.connect("alice")
