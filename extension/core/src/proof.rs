//! DPoP proofs (RFC 9449), for HTTP and for our profile of it over SQL.

use serde_json::{Value, json};
use url::Url;

use crate::Time;
use crate::crypto::{self, Hash};
use crate::jwk::{Algorithm, PublicKey};
use crate::jws::{Jws, Object, text};
use crate::key::SigningKey;
use crate::reason::{Reason, Refusal, require};

/// `htm` of a proof that attaches a token.
pub const ATTACH: &str = "SQL";
/// `htm` of a proof that opens a channel.
pub const CHANNEL: &str = "CHANNEL";
/// `htm` of a proof that presents an approval.
pub const APPROVE: &str = "APPROVE";

/// How far `iat` may be from the verifier's clock, in seconds.
pub const MAX_AGE: Time = 300.0;

/// `htu` for a database.
pub fn database_target(database: &str) -> String {
    let name: String = url::form_urlencoded::byte_serialize(database.as_bytes()).collect();
    format!("postgresql:///{}", name.replace('+', "%20"))
}

/// What a proof is for. The signer and the verifier must agree on all of it.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub method: &'a str,
    pub target: &'a str,
    pub nonce: Option<&'a str>,
    /// SHA-256 of the access token that goes with the proof.
    pub token_hash: Option<&'a Hash>,
}

/// A key whose holder has signed one particular request.
#[derive(Debug)]
pub struct ProvenKey {
    thumbprint: String,
    claims: Object,
}

impl ProvenKey {
    pub fn thumbprint(&self) -> &str {
        &self.thumbprint
    }

    /// `jti`, for a verifier that has no nonce and so keeps a replay cache.
    pub fn id(&self) -> &str {
        self.claim("jti").unwrap_or_default()
    }

    pub fn claim(&self, name: &str) -> Option<&str> {
        text(&self.claims, name)
    }
}

impl Request<'_> {
    pub fn sign(&self, key: &SigningKey, now: Time) -> String {
        let mut claims = json!({
            "jti": crypto::random_id(), "htm": self.method, "htu": self.target, "iat": now as i64,
        });
        if let Some(nonce) = self.nonce {
            claims["nonce"] = json!(nonce);
        }
        if let Some(hash) = self.token_hash {
            claims["ath"] = json!(crypto::encode(hash));
        }
        key.sign(json!({ "typ": "dpop+jwt", "jwk": key.public().to_jwk() }), &claims)
    }

    /// The checks of RFC 9449 section 4.3, but for the token's binding, which is
    /// [`crate::token::VerifiedToken::check_binding`].
    pub fn verify(&self, proof: &str, now: Time) -> Result<ProvenKey, Refusal> {
        let malformed = |what: &str| Reason::ProofMalformed.because(format!("the proof {what}"));
        let jws = Jws::parse(proof).map_err(malformed)?;
        let claims = jws.claims().map_err(malformed)?;
        let required = |name| {
            text(&claims, name)
                .filter(|value| !value.is_empty())
                .ok_or_else(|| malformed(&format!("has no {name} claim")))
        };
        let (_, method, target) = (required("jti")?, required("htm")?, required("htu")?);
        let issued_at = claims.get("iat").and_then(Value::as_f64);
        let issued_at = issued_at.ok_or_else(|| malformed("has no numeric iat claim"))?;
        let key = signer(&jws)?;

        if method != self.method {
            return Err(
                Reason::ProofMethod.because(format!("the proof's htm must be {}", self.method))
            );
        }
        if !same_target(target, self.target) {
            return Err(
                Reason::ProofTarget.because(format!("the proof's htu must be {}", self.target))
            );
        }
        require(
            self.nonce.is_none_or(|nonce| text(&claims, "nonce") == Some(nonce)),
            Reason::ProofNonce,
            "the proof lacks the current nonce, and a proof works once: get the nonce and sign a new proof",
        )?;
        require(
            (issued_at - now).abs() <= MAX_AGE,
            Reason::ProofTime,
            "the proof's iat is more than 5 minutes from this server's clock: sign a new proof, and check both clocks",
        )?;
        require(
            self.token_hash.is_none_or(|hash| text(&claims, "ath") == Some(&crypto::encode(hash))),
            Reason::ProofTokenHash,
            "the proof's ath must be the base64url SHA-256 of the token that goes with it",
        )?;
        Ok(ProvenKey { thumbprint: key.thumbprint(), claims })
    }
}

fn signer(jws: &Jws) -> Result<PublicKey, Refusal> {
    require(
        text(&jws.header, "typ") == Some("dpop+jwt"),
        Reason::ProofType,
        "the proof's typ must be dpop+jwt",
    )?;
    if jws.algorithm().is_none() {
        let message = format!("the proof must be signed with {}", Algorithm::SUPPORTED);
        return Err(Reason::ProofAlgorithm.because(message));
    }
    let key = jws.header.get("jwk").and_then(Value::as_object).and_then(PublicKey::from_jwk);
    let key = key.ok_or_else(|| {
        Reason::ProofKey
            .because("the proof's jwk header must be a public key, with no private part")
    })?;
    require(
        jws.is_signed_by(&key),
        Reason::ProofSignature,
        "the proof was not signed by the key in its jwk header",
    )?;
    Ok(key)
}

/// Compares normalized URLs without their query and fragment.
fn same_target(claimed: &str, expected: &str) -> bool {
    let normal = |target| {
        let mut url = Url::parse(target).ok()?;
        url.set_query(None);
        url.set_fragment(None);
        Some(url)
    };
    claimed == expected || normal(claimed).is_some_and(|url| Some(url) == normal(expected))
}
