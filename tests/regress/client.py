"""Prints what psql needs to act as an agent: `jwks`, `token SUBJECT SCOPE` or `proof TOKEN NONCE`."""

import sys

from cryptography.hazmat.primitives.asymmetric import ec

from harness import jose

# Each run must arrive at the same key.
jose._generate = lambda *_: ec.derive_private_key(9449, ec.SECP256R1())
key = jose.Key()

match sys.argv[1:]:
    case ["jwks"]:
        print(jose.json.dumps(jose.jwks(key)))
    case ["token", subject, scope]:
        print(jose.token(key, key, sub=subject, scope=scope))
    case ["proof", token, nonce]:
        print(jose.proof(key, "SQL", jose.target("regression"), nonce, token, may_request="refund"))
