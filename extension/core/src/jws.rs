//! The compact serialization of RFC 7515.

use serde_json::{Map, Value};

use crate::crypto;
use crate::jwk::{Algorithm, PublicKey};

pub type Object = Map<String, Value>;

/// The longest token or proof, in bytes.
pub const MAX_LEN: usize = 64 * 1024;

/// A signed message whose signature nobody has checked.
pub struct Jws<'a> {
    pub header: Object,
    pub payload: Vec<u8>,
    /// Header and payload as they were signed. Unlike an ECDSA signature, it cannot be altered.
    pub signed_part: &'a str,
    signature: Vec<u8>,
}

impl<'a> Jws<'a> {
    /// The error completes a sentence that starts with "the token" or "the proof".
    pub fn parse(text: &'a str) -> Result<Self, &'static str> {
        const SHAPE: &str = "is not a JWT: expected three base64url parts joined by dots";
        if text.len() > MAX_LEN {
            return Err("is longer than 64 KiB: have it carry fewer claims");
        }
        let (signed_part, signature) = text.rsplit_once('.').ok_or(SHAPE)?;
        let (header, payload) = signed_part.split_once('.').ok_or(SHAPE)?;
        let header: Object = serde_json::from_slice(&crypto::decode(header).ok_or(SHAPE)?)
            .map_err(|_| "has a header that is not a JSON object")?;
        if header.contains_key("crit") {
            return Err("has a crit header, and no JWS extension is supported");
        }
        Ok(Self {
            header,
            payload: crypto::decode(payload).ok_or(SHAPE)?,
            signed_part,
            signature: crypto::decode(signature).ok_or(SHAPE)?,
        })
    }

    pub fn claims(&self) -> Result<Object, &'static str> {
        serde_json::from_slice(&self.payload)
            .map_err(|_| "has claims that are not a JSON object nested at most 128 deep")
    }

    pub fn algorithm(&self) -> Option<Algorithm> {
        Algorithm::from_name(text(&self.header, "alg")?)
    }

    pub fn is_signed_by(&self, key: &PublicKey) -> bool {
        self.algorithm()
            .is_some_and(|alg| key.verifies(alg, self.signed_part.as_bytes(), &self.signature))
    }
}

/// The member `name`, if it is a string.
pub fn text<'a>(object: &'a Object, name: &str) -> Option<&'a str> {
    object.get(name)?.as_str()
}

/// The strings of a member that may be one string or an array of them.
pub fn texts<'a>(object: &'a Object, name: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    let values = match object.get(name) {
        Some(Value::Array(values)) => values.as_slice(),
        Some(value) => std::slice::from_ref(value),
        None => &[],
    };
    values.iter().filter_map(Value::as_str)
}
