"""Keys, tokens and proofs from PyJWT, which shares no code with the product.

In every function a claim or header whose value is None is left out.
"""

import base64
import hashlib
import json
import secrets
import time
from urllib.parse import quote

import jwt
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

ISSUER = "https://issuer.example"
AUDIENCE = "shop-db"


class Key:
    def __init__(self, alg="ES256", kid=None, bits=2048):
        self.alg = alg
        self.private = _generate(alg, bits)
        self._algorithm = jwt.get_algorithm_by_name(alg)
        public = self._algorithm.to_jwk(self.private.public_key(), as_dict=True)
        self.jwk = {k: v for k, v in public.items() if k in ("crv", "e", "kty", "n", "x", "y")}
        self.thumbprint = sha256(json.dumps(self.jwk, sort_keys=True, separators=(",", ":")))
        self.kid = kid or self.thumbprint

    @property
    def private_jwk(self):
        return _present(self._algorithm.to_jwk(self.private, as_dict=True) | {"key_ops": None})

    @property
    def pem(self):
        return self.private.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        ).decode()

    def sign(self, claims, **header):
        """Signs with this key's algorithm, whatever the header says."""
        parts = [{"alg": self.alg, "kid": self.kid, **header}, claims]
        signed = ".".join(b64(json.dumps(_present(part)).encode()) for part in parts)
        return f"{signed}.{b64(self._algorithm.sign(signed.encode(), self.private))}"


def jwks(*keys):
    return {"keys": [{**key.jwk, "kid": key.kid, "alg": key.alg, "use": "sig"} for key in keys]}


def token(signer, holder, header=None, **claims):
    """An access token that is bound to the key `holder`, or with None a bearer token."""
    now = int(time.time())
    defaults = {
        "iss": ISSUER,
        "aud": AUDIENCE,
        "sub": "alice",
        "scope": "orders:read",
        "iat": now,
        "exp": now + 300,
        "jti": secrets.token_urlsafe(12),
        "cnf": holder and {"jkt": holder.thumbprint},
    }
    return signer.sign(defaults | claims, **{"typ": "at+jwt", **(header or {})})


def proof(holder, htm="SQL", htu=None, nonce=None, token=None, header=None, **claims):
    defaults = {
        "jti": secrets.token_urlsafe(12),
        "iat": int(time.time()),
        "htm": htm,
        "htu": htu,
        "nonce": nonce,
        "ath": token and sha256(token),
    }
    header = {"typ": "dpop+jwt", "jwk": holder.jwk, "kid": None, **(header or {})}
    return holder.sign(defaults | claims, **header)


def target(dbname):
    return f"postgresql:///{quote(dbname, safe='')}"


def claims(token):
    """Unverified."""
    return jwt.decode(token, options={"verify_signature": False})


def proof_for(connection, holder, token=None, **claims):
    """A proof over the connection's current nonce."""
    (nonce,) = connection.execute("SELECT deputy.nonce()").fetchone()
    return proof(
        holder, **{"htu": target(connection.info.dbname), "nonce": nonce, "token": token} | claims
    )


def attach(connection, holder, token, **claims):
    """Call it inside a transaction. Returns the next nonce."""
    arguments = [token, proof_for(connection, holder, token, **claims)]
    return connection.execute("SELECT deputy.attach(%s, %s)", arguments).fetchone()[0]


def approve(connection, holder, token, digest, **claims):
    claims = {"htm": "APPROVE", "digest": digest} | claims
    arguments = [token, proof_for(connection, holder, token, **claims)]
    return connection.execute("SELECT deputy.approve(%s, %s)", arguments).fetchone()[0]


def sha256(text):
    return b64(hashlib.sha256(text.encode()).digest())


def b64(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def _present(members):
    return {name: value for name, value in members.items() if value is not None}


def _generate(alg, bits):
    curves = {"ES256": ec.SECP256R1, "ES384": ec.SECP384R1, "ES512": ec.SECP521R1}
    if alg in curves:
        return ec.generate_private_key(curves[alg]())
    if alg == "EdDSA":
        return ed25519.Ed25519PrivateKey.generate()
    return rsa.generate_private_key(65537, bits)
