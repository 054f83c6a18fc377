"""Tokens and proofs made by PyJWT: the good ones in every shape, and each kind of bad one."""

import time

import jwt
import psycopg
import pytest

from e2e.extension.support import (
    HOLDER,
    READ,
    SIGNER,
    attached,
    refused,
    run,
    token,
    trust,
)
from harness import jose, load_shop

ORDERS = "SELECT id FROM orders ORDER BY id"
OTHER = jose.Key()


@pytest.fixture(scope="module")
def store(cluster):
    with cluster.database() as db:
        yield load_shop(trust(db))


def orders(connection, text, holder=HOLDER):
    with connection.transaction():
        jose.attach(connection, holder, text)
        return connection.execute(ORDERS).fetchall()


@pytest.mark.parametrize(
    "alg", ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "EdDSA"]
)
def test_each_algorithm_signs_tokens_and_proofs(db, alg):
    key = jose.Key(alg)
    load_shop(trust(db, jwks=jose.jwks(key)))
    with db.agent() as agent:
        assert orders(agent, jose.token(key, key), key) == [(1,), (2,)]


@pytest.mark.parametrize(
    "shape",
    [
        {"header": {"typ": "application/at+jwt"}},
        {"header": {"typ": "JWT"}},
        {"header": {"typ": None, "kid": None}},
        {"scope": ["profile", READ]},
        {"scope": None, "scp": [READ]},
        {"scope": None, "scp": f"a {READ}"},
        {"aud": ["account", jose.AUDIENCE]},
        {"iss": jose.ISSUER + "/"},
        {"exp": time.time() + 7200.5, "nbf": time.time() - 0.25, "iat": None},
        {"jti": None},
        {"groups": ["g" * 100] * 160},
    ],
    ids=lambda shape: str(list(shape)),
)
def test_tokens_in_the_shapes_of_real_issuers_work(agent, shape):
    assert orders(agent, token(**shape)) == [(1,), (2,)]


def test_a_key_set_keeps_its_usable_entries(db):
    key = jose.Key("EdDSA")
    junk = [{"kty": "oct", "k": "AA"}, {"kty": "RSA"}, 7, {**SIGNER.jwk, "use": "enc"}]
    load_shop(trust(db, jwks={"keys": [*junk, key.jwk]}))
    with db.agent() as agent:
        assert orders(agent, jose.token(key, HOLDER, header={"alg": "Ed25519"})) == [(1,), (2,)]
        with refused("token_signature", "28000"):
            orders(agent, token())


@pytest.mark.parametrize("subject", ["auth0|65f", "o'brien\"; --", "é 漢\n\\", "a" * 3000])
def test_any_text_is_a_subject(store, subject):
    assert run(store, "SELECT deputy.owner_sub(), count(*) FROM orders", sub=subject) == [
        (subject, 0)
    ]


def test_the_accessors_describe_the_token(store, agent):
    accessors = (
        "SELECT deputy.owner_sub(), deputy.has_scope('orders:read'), deputy.has_scope('orders'),"
        " deputy.claims() ->> 'org', deputy.actors()"
    )
    with attached(agent, org="acme", act={"sub": "helper", "act": {"sub": "bot"}}):
        expected = ("alice", True, False, "acme", ["helper", "bot"])
        assert agent.execute(accessors).fetchone() == expected
    assert agent.execute(accessors).fetchone() == (None, False, False, None, None)


def altered(text):
    header, _, signature = text.split(".")
    return ".".join([header, token("bob").split(".")[1], signature])


BAD_TOKENS = [
    ("token_malformed", lambda: "not-a-jwt"),
    ("token_malformed", lambda: token(exp=None)),
    ("token_malformed", lambda: token(exp="never")),
    ("token_malformed", lambda: token(header={"crit": ["b64"]})),
    ("token_malformed", lambda: token(padding="x" * 66_000)),
    ("token_malformed", lambda: token(act="bot")),
    ("token_type", lambda: token(header={"typ": "dpop+jwt"})),
    ("token_algorithm", lambda: jwt.encode(jose.claims(token()), None, "none")),
    ("token_algorithm", lambda: jwt.encode(jose.claims(token()), "k" * 32, "HS256")),
    ("untrusted_issuer", lambda: token(iss="https://other.example")),
    ("untrusted_issuer", lambda: token(iss=None)),
    ("unknown_key", lambda: jose.token(OTHER, HOLDER)),
    ("token_signature", lambda: jose.token(OTHER, HOLDER, header={"kid": SIGNER.kid})),
    ("token_signature", lambda: altered(token())),
    ("wrong_audience", lambda: token(aud="chat-app")),
    ("wrong_audience", lambda: token(aud=None)),
    ("token_expired", lambda: token(exp=time.time() - 1)),
    ("token_not_yet_valid", lambda: token(nbf=time.time() + 120)),
    ("subject_missing", lambda: token(sub=None)),
    ("subject_missing", lambda: token(sub="")),
    ("subject_missing", lambda: token(sub="alice\0bob")),
    ("bearer_token", lambda: token(cnf=None)),
    ("key_mismatch", lambda: jose.token(SIGNER, OTHER)),
]


@pytest.mark.parametrize(("why", "make"), BAD_TOKENS, ids=[why for why, _ in BAD_TOKENS])
def test_each_kind_of_bad_token_has_its_own_reason(agent, why, make):
    with refused(why, "28000"):
        orders(agent, make())


def test_a_signature_that_another_backend_checked_serves_only_that_token_and_key(store, cluster):
    text = token()
    with store.agent() as first, store.agent() as second:
        assert orders(first, text) == orders(second, text)
        for forged in altered(text), text.rpartition(".")[0] + "." + token().rpartition(".")[2]:
            for connection in first, second:
                with refused("token_signature", "28000"):
                    orders(connection, forged)
    namesake = {"keys": [OTHER.jwk | {"kid": SIGNER.kid}]}
    with trust(cluster.database(), jwks=namesake) as other, other.agent() as connection:
        with refused("token_signature", "28000"):
            orders(connection, text)


BAD_PROOFS = [
    ("proof_malformed", {"jti": None}),
    ("proof_malformed", {"iat": None}),
    ("proof_malformed", {"htm": None}),
    ("proof_malformed", {"htu": None}),
    ("proof_type", {"header": {"typ": "JWT"}}),
    ("proof_algorithm", {"header": {"alg": "none"}}),
    ("proof_algorithm", {"header": {"alg": "HS256"}}),
    ("proof_key", {"header": {"jwk": None}}),
    ("proof_key", {"header": {"jwk": HOLDER.private_jwk}}),
    ("proof_signature", {"header": {"jwk": OTHER.jwk}}),
    ("proof_method", {"htm": "CHANNEL"}),
    ("proof_target", {"htu": jose.target("postgres")}),
    ("proof_nonce", {"nonce": None}),
    ("proof_nonce", {"nonce": "guess"}),
    ("proof_time", {"iat": 1}),
    ("proof_time", {"iat": time.time() + 7200}),
    ("proof_token_hash", {"ath": None}),
    ("proof_token_hash", {"ath": jose.sha256("another")}),
]


@pytest.mark.parametrize(("why", "change"), BAD_PROOFS, ids=[why for why, _ in BAD_PROOFS])
def test_each_kind_of_bad_proof_has_its_own_reason(agent, why, change):
    with refused(why, "28000"):
        jose.attach(agent, HOLDER, token(), **change)


def test_null_arguments_are_refused(agent):
    with refused("proof_malformed", "28000"):
        agent.execute("SELECT deputy.attach(NULL, NULL)")


def test_a_proof_works_once_on_any_connection_even_after_a_crash(start_cluster):
    db = trust(start_cluster().database())
    attach, text = "SELECT deputy.attach(%s, %s)", token()
    with db.agent() as first, db.agent() as second:
        recorded = [text, jose.proof_for(first, HOLDER, text)]
        first.execute(attach, recorded)
        for connection in first, second:
            with refused("proof_nonce", "28000"):
                connection.execute(attach, recorded)
    db.cluster.crash()
    with db.agent() as later, refused("proof_nonce", "28000"):
        later.execute(attach, recorded)


def test_reading_the_nonce_keeps_it_and_a_failed_attach_spends_it(agent):
    text = token()
    proof = jose.proof_for(agent, HOLDER, text)
    assert agent.execute("SELECT deputy.nonce()").fetchone() == (jose.claims(proof)["nonce"],)
    with refused("proof_malformed", "28000"):
        agent.execute("SELECT deputy.attach(%s, 'junk')", [text])
    with refused("proof_nonce", "28000"):
        agent.execute("SELECT deputy.attach(%s, %s)", [text, proof])


def test_a_connection_stays_with_its_first_key(agent):
    orders(agent, token())
    with refused("key_mismatch", "28000", "new connection"):
        orders(agent, jose.token(SIGNER, OTHER), OTHER)


def test_a_transaction_has_one_identity_whatever_its_savepoints_do(agent):
    with agent.transaction():
        with agent.transaction(force_rollback=True):
            jose.attach(agent, HOLDER, token())
        with refused("already_attached", "28000"), agent.transaction():
            jose.attach(agent, HOLDER, token("bob"))
        assert agent.execute(ORDERS).fetchall() == [(1,), (2,)]
    assert agent.execute(ORDERS).fetchall() == []


def test_a_cached_token_expires_in_mid_transaction(agent):
    text = token(exp=time.time() + 3)
    assert orders(agent, text)
    with refused("token_expired", "28000"), agent.transaction():
        jose.attach(agent, HOLDER, text)
        agent.execute("SELECT pg_sleep_until(to_timestamp(%s))", [jose.claims(text)["exp"] + 0.01])
        agent.execute(ORDERS)


def test_a_cached_token_loses_its_issuers_trust(trusting):
    text = token()
    with load_shop(trusting).agent() as agent:
        assert orders(agent, text)
        trust(trusting, audience="elsewhere")
        with refused("wrong_audience", "28000"):
            orders(agent, text)
        trusting.sql("SELECT deputy.distrust_issuer(%s)", [jose.ISSUER])
        with refused("untrusted_issuer", "28000"):
            orders(agent, text)


def test_subject_claim_names_the_user(db):
    load_shop(trust(db, subject_claim="uid"))
    assert run(db, ORDERS, sub="alice", uid="bob") == [(3,)]


def test_a_plan_that_started_without_a_token_is_checked_when_it_runs(agent):
    with refused("insufficient_scope"), agent.transaction():
        agent.execute("DECLARE early CURSOR FOR SELECT * FROM orders")
        jose.attach(agent, HOLDER, token(scope="other"))
        agent.execute("FETCH ALL early")
    text = token(scope="other")
    with refused("already_attached", "28000", "statement of its own"):
        agent.execute(
            "SELECT deputy.attach(%s, %s), (SELECT count(*) FROM orders)",
            [text, jose.proof_for(agent, HOLDER, text)],
        )


@pytest.mark.parametrize(
    "power",
    ["ALTER ROLE {} SUPERUSER", "ALTER ROLE {} BYPASSRLS", "ALTER TABLE orders OWNER TO {}"],
)
def test_a_role_that_policies_do_not_hold_cannot_attach(trusting, role, power):
    load_shop(trusting).sql(f"CREATE ROLE {role} LOGIN IN ROLE deputy_agent; {power.format(role)}")
    with trusting.connect(role) as connection:
        with refused("role_not_confined", "28000"):
            orders(connection, token())
        if "SUPERUSER" not in power:
            for sql in ORDERS, "COPY orders TO STDOUT":
                with refused("role_not_confined", "28000"):
                    connection.execute(sql)


def test_tokens_stay_out_of_the_log_whatever_it_records(start_cluster):
    loud = {
        "log_statement": "all",
        "log_min_duration_statement": "0",
        "log_parameter_max_length_on_error": "-1",
        "debug_print_plan": "on",
        "debug_pretty_print": "off",
    }
    db = trust(start_cluster(settings=loud).database())
    text = token()
    with db.agent() as agent, db.connect() as admin:
        jose.attach(agent, HOLDER, text)
        proof = jose.proof_for(agent, HOLDER, text)
        agent.execute(f"SELECT deputy.attach('{text}', '{proof}')")
        shown = db.value("SELECT query FROM pg_stat_activity WHERE usename = 'agent'")
        for connection in agent, admin:
            with pytest.raises(psycopg.Error):
                connection.execute("SELECT deputy.attach(%s, %s)", [text, proof])
    log = db.cluster.log()
    assert "[redacted]" in log
    for part in *text.split(".")[1:], proof.split(".")[2]:
        assert part not in log + shown
