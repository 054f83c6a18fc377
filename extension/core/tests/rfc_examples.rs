//! The worked examples of RFC 7520, RFC 8037 and RFC 9449, from the folder that JOSE_VECTORS names.
#![cfg(test)]

use pg_deputy_core::crypto;
use pg_deputy_core::jwk::PublicKey;
use pg_deputy_core::jws::Jws;
use pg_deputy_core::proof::Request;
use pg_deputy_core::reason::Reason;
use serde_json::Value;

fn example(name: &str) -> Value {
    let folder = std::env::var("JOSE_VECTORS").expect("JOSE_VECTORS names the examples' folder");
    serde_json::from_slice(&std::fs::read(format!("{folder}/{name}.json")).unwrap()).unwrap()
}

#[test]
#[ignore = "needs JOSE_VECTORS"]
fn the_signatures_of_rfc_7520_and_rfc_8037_verify() {
    for name in
        ["rfc7520_4_1.rsa_v15_signature", "rfc7520_4_2.rsa-pss_signature", "rfc8037_ed25519_jws"]
    {
        let example = example(name);
        let key = PublicKey::from_jwk(example["public_key"].as_object().unwrap()).unwrap();
        let text = example["jws"].as_str().unwrap();
        let jws = Jws::parse(text).unwrap();
        assert!(jws.is_signed_by(&key), "{name}");
        assert_eq!(jws.payload, example["payload"].as_str().unwrap().as_bytes());
        let altered = text.replacen('.', ".AAAA", 1);
        assert!(!Jws::parse(&altered).unwrap().is_signed_by(&key), "{name}");
    }
}

#[test]
#[ignore = "needs JOSE_VECTORS"]
fn the_proofs_of_rfc_9449_verify() {
    let example = example("rfc9449_proofs");
    let hash =
        crypto::sha256(example["access_token_of_the_last_proof"].as_str().unwrap().as_bytes());
    let token = Request {
        method: "POST",
        target: "https://server.example.com/token",
        nonce: None,
        token_hash: None,
    };
    let target = "https://RESOURCE.example.org:443/protectedresource?page=2";
    let resource = Request { method: "GET", target, nonce: None, token_hash: Some(&hash) };
    let cases = [(token, 1562262616.0), (token, 1562265296.0), (resource, 1562262618.0)];
    for (index, (request, now)) in cases.into_iter().enumerate() {
        let proof = example["proofs"][index].as_str().unwrap();
        assert_eq!(request.verify(proof, now).unwrap().thumbprint(), example["jkt"]);
        assert_eq!(request.verify(proof, now + 301.0).unwrap_err().reason, Reason::ProofTime);
    }
}
