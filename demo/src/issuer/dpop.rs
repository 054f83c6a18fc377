//! DPoP proofs on requests to the issuer (RFC 9449).

use std::collections::{HashSet, VecDeque};

use axum::http::HeaderMap;
use pg_deputy_core::reason::Reason;
use pg_deputy_core::{Time, proof};

use super::Issuer;
use super::protocol::{Error, error, require};
use crate::now;

impl Issuer {
    /// The thumbprint of the key that the request proves, if it has a proof.
    pub fn proven_key(&mut self, path: &str, headers: &HeaderMap) -> Result<Option<String>, Error> {
        const INVALID: &str = "invalid_dpop_proof";
        let mut proofs = headers.get_all("dpop").iter();
        let Some(proof) = proofs.next() else { return Ok(None) };
        require(proofs.next().is_none(), INVALID, "send one DPoP header")?;
        let request = proof::Request {
            method: "POST",
            target: &format!("{}{path}", self.url),
            nonce: self.behaviour.require_nonce.then_some(&self.nonce),
            token_hash: None,
        };
        let key = match request.verify(proof.to_str().unwrap_or_default(), now()) {
            Ok(key) => key,
            Err(refusal) if refusal.reason == Reason::ProofNonce => {
                self.count("nonce_challenges");
                return Err(error("use_dpop_nonce", "sign the DPoP-Nonce header's value"));
            }
            Err(refusal) => return Err(error(INVALID, refusal.message)),
        };
        // An `iat` may be as far ahead as behind.
        let is_new = self.used_ids.is_first_use(key.id(), now() + 2.0 * proof::MAX_AGE);
        require(is_new, INVALID, "the proof was used before")?;
        Ok(Some(key.thumbprint().into()))
    }
}

/// The `jti` of each proof and client assertion that has not yet expired.
#[derive(Default)]
pub struct UsedIds {
    ids: HashSet<String>,
    by_arrival: VecDeque<(Time, String)>,
}

impl UsedIds {
    pub fn is_first_use(&mut self, id: &str, expires_at: Time) -> bool {
        while let Some((_, old)) = self.by_arrival.pop_front_if(|(expiry, _)| *expiry < now()) {
            self.ids.remove(&old);
        }
        let is_new = self.ids.insert(id.into());
        if is_new {
            self.by_arrival.push_back((expires_at, id.into()));
        }
        is_new
    }
}
