//! The formats that the database reads. Inputs are also signed, to reach what a signature guards.

use std::sync::LazyLock;

use aws_lc_rs::hmac;
use pg_deputy_core::channel::{Approval, Attach, Channel};
use pg_deputy_core::jwk::KeySet;
use pg_deputy_core::key::SigningKey;
use pg_deputy_core::secret::{Secret, redact_jwts};
use pg_deputy_core::token::{Trust, UnverifiedToken};
use pg_deputy_core::{Time, approval, crypto, proof, settings};
use serde_json::{Value, json};

use crate::split;

const NOW: Time = 1000.0;
const SECRET: &str = "the channel's secret";
const PROOF: proof::Request = proof::Request {
    method: "SQL",
    target: "postgresql:///shop",
    nonce: Some("n"),
    token_hash: None,
};

static KEY: LazyLock<SigningKey> = LazyLock::new(SigningKey::generate);
static KEYS: LazyLock<KeySet> = LazyLock::new(|| {
    KeySet::parse(json!({ "keys": [KEY.public().to_jwk()] }).to_string().as_bytes()).unwrap()
});

/// A token or a proof, or else the JSON of a header and of claims, on a line each.
pub fn token(data: &[u8]) {
    redact_jwts(data);
    let (header, claims) = split(data);
    let unsigned = format!(
        "{}.{}.{}",
        crypto::encode(header),
        crypto::encode(claims),
        crypto::encode([1; 64])
    );
    for text in [String::from_utf8_lossy(data).as_ref(), &unsigned] {
        assert!(!is_token(text, &KEYS), "a token passed without the issuer's signature");
        _ = PROOF.verify(text, NOW);
    }
    if let (Ok(Value::Object(mut header)), Ok(claims)) =
        (serde_json::from_slice(header), serde_json::from_slice(claims))
    {
        header.entry("jwk").or_insert_with(|| KEY.public().to_jwk());
        let signed = KEY.sign(header.into(), &claims);
        let (is_token, is_proof) = (is_token(&signed, &KEYS), PROOF.verify(&signed, NOW).is_ok());
        assert!(!(is_token && is_proof), "one JWT passed as both a token and a proof");
        assert!(!is_token || claims["exp"].as_f64().is_some_and(|exp| exp > NOW - 1.0));
        assert!(!is_proof || (claims["nonce"] == "n" && claims["htm"] == "SQL"));
    }
}

/// A key set, and on the next line the header of a token that no key has signed.
pub fn jwks(data: &[u8]) {
    let (set, header) = split(data);
    let Ok(keys) = KeySet::parse(set) else { return };
    let stored = keys.to_json();
    assert_eq!(KeySet::parse(stored.to_string().as_bytes()).unwrap().to_json(), stored);
    let (header, claims) = (crypto::encode(header), crypto::encode(token_claims().to_string()));
    for len in [64, 96, 256] {
        assert!(!is_token(&format!("{header}.{claims}.{}", crypto::encode(vec![1; len])), &keys));
    }
}

/// A channel's message without its MAC.
pub fn channel(data: &[u8]) {
    let mut channel = Channel::new(&Secret::new(SECRET), "n");
    assert!(channel.receive(data).is_err(), "a message passed without its MAC");
    let Some((len, rest)) = data.split_first_chunk() else { return };
    let Some((token, body)) = rest.split_at_checked(u32::from_be_bytes(*len) as usize) else {
        return;
    };
    let key = hmac::Key::new(hmac::HMAC_SHA256, SECRET.as_bytes());
    let message =
        [data, hmac::sign(&key, &[&crypto::sha256(token), body].concat()).as_ref()].concat();
    if let Ok(received) = channel.receive(&message) {
        for bytes in [received.attach.startup_settings, received.attach.session_settings] {
            let decoded = settings::decode(bytes);
            assert!(decoded.is_none_or(|d| settings::decode(&settings::encode(&d)) == Some(d)));
        }
        assert!(channel.receive(&message).is_err(), "a message passed twice");
    }
}

pub fn seeds() -> Vec<(&'static str, Vec<u8>)> {
    let proof = json!({ "jti": "1", "htm": "SQL", "htu": PROOF.target, "nonce": "n", "iat": NOW });
    let bytes = |len| crypto::encode(vec![0xc1; len]);
    let keys = json!({ "keys": [
        KEY.public().to_jwk(),
        { "kty": "RSA", "kid": "r", "use": "sig", "key_ops": ["verify"], "n": bytes(256), "e": "AQAB" },
        { "kty": "EC", "crv": "P-384", "alg": "ES384", "x": bytes(48), "y": bytes(48) },
        { "kty": "OKP", "crv": "Ed25519", "x": bytes(32) },
    ] });
    let attach = Attach {
        token: "token",
        startup_settings: b"timezone\0UTC\0",
        approvals: vec![Approval { token: "step-up", digest: "digest" }],
        ..Attach::default()
    };
    let mut message = Vec::new();
    Channel::new(&Secret::new(SECRET), "n").seal(&attach, &[0; 32], &mut message);
    message.truncate(message.len() - 32);

    let lines = |first: &Value, second: Value| format!("{first}\n{second}").into_bytes();
    let mut seeds = vec![
        ("token", lines(&json!({ "typ": "at+jwt", "alg": "ES256", "kid": "k" }), token_claims())),
        ("token", lines(&json!({ "typ": "dpop+jwt", "jwk": keys["keys"][1] }), proof.clone())),
        ("token", lines(&json!({ "typ": "dpop+jwt" }), proof)),
        ("token", SigningKey::generate().sign(json!({}), &token_claims()).into_bytes()),
        ("channel", message),
    ];
    let algorithms = ["ES256", "ES384", "RS256", "PS512", "EdDSA"];
    seeds.extend(algorithms.map(|alg| ("jwks", lines(&keys, json!({ "alg": alg })))));
    seeds
}

fn is_token(text: &str, keys: &KeySet) -> bool {
    let trust = Trust { issuer: "https://idp", audience: "db", subject_claim: "sub", keys };
    UnverifiedToken::parse(text).is_ok_and(|token| {
        approval::bound_details(&token.claims);
        token.verify(&trust, NOW).is_ok()
    })
}

fn token_claims() -> Value {
    json!({
        "iss": "https://idp/", "aud": ["db"], "sub": "alice", "exp": 2000.5, "iat": 990, "nbf": 990,
        "scp": ["a", "b"], "cnf": { "jkt": "k" }, "act": { "sub": "a", "act": { "client_id": 7 } },
        "authorization_details": [{ "type": approval::DETAILS_TYPE }],
    })
}

#[test]
fn the_seeds_get_past_the_signatures() {
    assert!(is_token(&KEY.sign(json!({}), &token_claims()), &KEYS));
    for (target, seed) in seeds() {
        match target {
            "token" => token(&seed),
            "jwks" => jwks(&seed),
            _ => channel(&seed),
        }
    }
}
