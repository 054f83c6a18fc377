//! Public keys and key sets (RFC 7517), and their thumbprints (RFC 7638).

use aws_lc_rs::signature::{self as lc, RsaPublicKeyComponents, UnparsedPublicKey};
use serde_json::{Value, json};

use crate::crypto::{self, decode, encode};
use crate::jws::{Object, text, texts};

/// The most keys in one set.
pub const MAX_KEYS: usize = 100;

/// An issuer's signing keys.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct KeySet(Vec<Entry>);

#[derive(Clone, Debug, PartialEq)]
struct Entry {
    kid: Option<String>,
    algorithm: Option<Algorithm>,
    key: PublicKey,
}

impl KeySet {
    /// Skips each entry that is unknown, malformed or not for signatures, and keeps the rest.
    pub fn parse(json: &[u8]) -> Result<Self, &'static str> {
        const SHAPE: &str = "it is not a JSON object with a \"keys\" array";
        let set: Value = serde_json::from_slice(json).map_err(|_| SHAPE)?;
        let entries = set.get("keys").and_then(Value::as_array).ok_or(SHAPE)?;
        let usable: Vec<_> = entries.iter().filter_map(Entry::parse).collect();
        if usable.len() > MAX_KEYS {
            return Err("it has more than 100 signing keys; withdraw old ones");
        }
        Ok(Self(usable))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The keys that could have signed a token with this header.
    pub fn candidates<'a>(
        &'a self,
        kid: Option<&'a str>,
        algorithm: Algorithm,
    ) -> impl Iterator<Item = &'a PublicKey> {
        self.0
            .iter()
            .filter(move |entry| {
                kid.is_none() || entry.kid.is_none() || entry.kid.as_deref() == kid
            })
            .filter(move |entry| entry.algorithm.is_none_or(|only| only == algorithm))
            .map(|entry| &entry.key)
    }

    /// The set with only the members that verification uses.
    pub fn to_json(&self) -> Value {
        let keys = self.0.iter().map(|entry| {
            let mut jwk = entry.key.to_jwk();
            if let Some(kid) = &entry.kid {
                jwk["kid"] = json!(kid);
            }
            if let Some(algorithm) = entry.algorithm {
                jwk["alg"] = json!(algorithm.name());
            }
            jwk
        });
        json!({ "keys": keys.collect::<Value>() })
    }
}

impl Entry {
    fn parse(jwk: &Value) -> Option<Self> {
        let jwk = jwk.as_object()?;
        let signs = jwk.get("use").is_none_or(|purpose| purpose == "sig")
            && (!jwk.contains_key("key_ops") || texts(jwk, "key_ops").any(|op| op == "verify"));
        let algorithm = match text(jwk, "alg") {
            Some(name) => Some(Algorithm::from_name(name)?),
            None => None,
        };
        let key = PublicKey::from_jwk(jwk).filter(|_| signs)?;
        Some(Self { kid: text(jwk, "kid").map(Into::into), algorithm, key })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum PublicKey {
    Rsa {
        n: Vec<u8>,
        e: Vec<u8>,
    },
    /// An uncompressed SEC 1 point.
    P256(Vec<u8>),
    P384(Vec<u8>),
    Ed25519(Vec<u8>),
}

impl PublicKey {
    /// `None` for a key that is malformed, of an unknown kind, too weak, or not public.
    pub fn from_jwk(jwk: &Object) -> Option<Self> {
        if ["d", "p", "q", "k"].iter().any(|private| jwk.contains_key(*private)) {
            return None;
        }
        let bytes = |name| decode(text(jwk, name)?.trim_end_matches('='));
        let sized = |name, len| bytes(name).filter(|bytes| bytes.len() == len);
        let point = |len| Some([vec![4], sized("x", len)?, sized("y", len)?].concat());
        let integer = |name| Some(bytes(name)?.into_iter().skip_while(|b| *b == 0).collect());
        match (text(jwk, "kty")?, text(jwk, "crv")) {
            ("RSA", _) => {
                let (n, e): (Vec<u8>, Vec<u8>) = (integer("n")?, integer("e")?);
                ((256..=1024).contains(&n.len()) && e.len() <= 8).then_some(Self::Rsa { n, e })
            }
            ("EC", Some("P-256")) => point(32).map(Self::P256),
            ("EC", Some("P-384")) => point(48).map(Self::P384),
            ("OKP", Some("Ed25519")) => sized("x", 32).map(Self::Ed25519),
            _ => None,
        }
    }

    /// The required members alone, in the order that RFC 7638 hashes them.
    pub fn to_jwk(&self) -> Value {
        let ec = |crv, point: &[u8]| {
            let coordinates = point.get(1..).unwrap_or_default();
            let (x, y) = coordinates.split_at(coordinates.len() / 2);
            json!({ "crv": crv, "kty": "EC", "x": encode(x), "y": encode(y) })
        };
        match self {
            Self::Rsa { n, e } => json!({ "e": encode(e), "kty": "RSA", "n": encode(n) }),
            Self::P256(point) => ec("P-256", point),
            Self::P384(point) => ec("P-384", point),
            Self::Ed25519(x) => json!({ "crv": "Ed25519", "kty": "OKP", "x": encode(x) }),
        }
    }

    pub fn thumbprint(&self) -> String {
        encode(crypto::sha256(self.to_jwk().to_string().as_bytes()))
    }

    pub(crate) fn verifies(&self, algorithm: Algorithm, message: &[u8], signature: &[u8]) -> bool {
        let raw = |scheme: &'static dyn lc::VerificationAlgorithm, key| {
            UnparsedPublicKey::new(scheme, key).verify(message, signature).is_ok()
        };
        match (self, algorithm) {
            (Self::P256(key), Algorithm::ES256) => raw(&lc::ECDSA_P256_SHA256_FIXED, key),
            (Self::P384(key), Algorithm::ES384) => raw(&lc::ECDSA_P384_SHA384_FIXED, key),
            (Self::Ed25519(key), Algorithm::EdDSA) => raw(&lc::ED25519, key),
            (Self::Rsa { n, e }, _) => algorithm.rsa_scheme().is_some_and(|scheme| {
                RsaPublicKeyComponents { n, e }.verify(scheme, message, signature).is_ok()
            }),
            _ => false,
        }
    }
}

/// The asymmetric algorithms. `none` and the HMAC family cannot be expressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    RS256,
    RS384,
    RS512,
    PS256,
    PS384,
    PS512,
    ES256,
    ES384,
    EdDSA,
}

impl Algorithm {
    pub const SUPPORTED: &str = "RS256/384/512, PS256/384/512, ES256, ES384 or EdDSA";

    pub fn from_name(name: &str) -> Option<Self> {
        Some(match name {
            "RS256" => Self::RS256,
            "RS384" => Self::RS384,
            "RS512" => Self::RS512,
            "PS256" => Self::PS256,
            "PS384" => Self::PS384,
            "PS512" => Self::PS512,
            "ES256" => Self::ES256,
            "ES384" => Self::ES384,
            "EdDSA" | "Ed25519" => Self::EdDSA,
            _ => return None,
        })
    }

    pub fn name(self) -> String {
        format!("{self:?}")
    }

    fn rsa_scheme(self) -> Option<&'static lc::RsaParameters> {
        Some(match self {
            Self::RS256 => &lc::RSA_PKCS1_2048_8192_SHA256,
            Self::RS384 => &lc::RSA_PKCS1_2048_8192_SHA384,
            Self::RS512 => &lc::RSA_PKCS1_2048_8192_SHA512,
            Self::PS256 => &lc::RSA_PSS_2048_8192_SHA256,
            Self::PS384 => &lc::RSA_PSS_2048_8192_SHA384,
            Self::PS512 => &lc::RSA_PSS_2048_8192_SHA512,
            Self::ES256 | Self::ES384 | Self::EdDSA => return None,
        })
    }
}
