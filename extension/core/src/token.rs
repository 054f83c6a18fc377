//! JWT access tokens, in the shapes that real issuers give them.

use serde_json::Value;

use crate::Time;
use crate::crypto::{self, Hash};
use crate::endpoint::issuer_name;
use crate::jwk::{Algorithm, KeySet, PublicKey};
use crate::jws::{Jws, Object, text, texts};
use crate::reason::{Reason, Refusal, require};
use crate::scope::Scopes;

/// How far the issuer's clock may run ahead of ours, in seconds. Expiry has no such grace.
pub const CLOCK_SKEW: Time = 30.0;

/// What a verifier expects of one issuer's tokens.
pub struct Trust<'a> {
    pub issuer: &'a str,
    pub audience: &'a str,
    pub subject_claim: &'a str,
    pub keys: &'a KeySet,
}

/// A token as it claims to be. Good for choosing the issuer, never for a decision.
pub struct UnverifiedToken<'a> {
    jws: Jws<'a>,
    pub claims: Object,
}

/// A token whose signature, issuer and audience have been checked.
#[derive(Debug)]
pub struct VerifiedToken {
    issuer: String,
    subject: String,
    scopes: Scopes,
    actors: Vec<String>,
    key_thumbprint: Option<String>,
    id: String,
    signed_hash: Hash,
    issued_at: Option<Time>,
    not_before: Option<Time>,
    expires_at: Time,
}

impl<'a> UnverifiedToken<'a> {
    pub fn parse(token: &'a str) -> Result<Self, Refusal> {
        let malformed = |what| Reason::TokenMalformed.because(format!("the token {what}"));
        let jws = Jws::parse(token).map_err(malformed)?;
        Ok(Self { claims: jws.claims().map_err(malformed)?, jws })
    }

    pub fn issuer(&self) -> Option<&str> {
        text(&self.claims, "iss").map(issuer_name)
    }

    pub fn has_audience(&self, audience: &str) -> bool {
        texts(&self.claims, "aud").any(|named| named == audience)
    }

    pub fn scopes(&self) -> Scopes {
        let name = if self.claims.contains_key("scope") { "scope" } else { "scp" };
        match self.claims.get(name) {
            Some(Value::String(list)) => Scopes::parse(list),
            _ => texts(&self.claims, name).collect(),
        }
    }

    /// `cnf.jkt`: the key that the token is bound to.
    pub fn key_thumbprint(&self) -> Option<&str> {
        self.claims.get("cnf")?.get("jkt")?.as_str()
    }

    /// A claim that is a number of seconds.
    pub fn time(&self, name: &str) -> Result<Option<Time>, Refusal> {
        let malformed =
            || Reason::TokenMalformed.because(format!("the token's {name} is not a number"));
        self.claims.get(name).map(|time| time.as_f64().ok_or_else(malformed)).transpose()
    }

    pub fn verify(&self, trust: &Trust, now: Time) -> Result<VerifiedToken, Refusal> {
        self.verify_with(trust, now, |_, check| check())
    }

    /// For a verifier that remembers signatures. `is_signed_by` gets a key and the check for that
    /// key, which it may skip if it has seen this very token pass it.
    pub fn verify_with(
        &self,
        trust: &Trust,
        now: Time,
        is_signed_by: impl Fn(&PublicKey, &dyn Fn() -> bool) -> bool,
    ) -> Result<VerifiedToken, Refusal> {
        require(
            self.issuer() == Some(issuer_name(trust.issuer)),
            Reason::UntrustedIssuer,
            "the token is from an issuer that is not trusted",
        )?;
        self.check_signature(trust.keys, |key| is_signed_by(key, &|| self.jws.is_signed_by(key)))?;
        if !self.has_audience(trust.audience) {
            return Err(Reason::WrongAudience.because(format!(
                "the token is not for this service: ask the issuer for the audience {}",
                trust.audience
            )));
        }
        let subject = claim_text(&self.claims, trust.subject_claim).ok_or_else(|| {
            let claim = trust.subject_claim;
            Reason::SubjectMissing.because(format!("the token names no user in its {claim} claim"))
        })?;
        let signed_hash = crypto::sha256(self.jws.signed_part.as_bytes());
        let token = VerifiedToken {
            issuer: issuer_name(trust.issuer).into(),
            subject,
            scopes: self.scopes(),
            actors: self.actors()?,
            key_thumbprint: self.key_thumbprint().map(Into::into),
            id: claim_text(&self.claims, "jti").unwrap_or_else(|| crypto::encode(signed_hash)),
            signed_hash,
            issued_at: self.time("iat")?,
            not_before: self.time("nbf")?,
            expires_at: self.time("exp")?.ok_or_else(|| {
                Reason::TokenMalformed.because("the token has no exp, and tokens must expire")
            })?,
        };
        token.check_time(now)?;
        Ok(token)
    }

    fn check_signature(
        &self,
        keys: &KeySet,
        is_signed_by: impl Fn(&PublicKey) -> bool,
    ) -> Result<(), Refusal> {
        let is_access_token = self.jws.header.get("typ").is_none_or(|typ| {
            let typ = typ.as_str().unwrap_or_default().to_ascii_lowercase();
            matches!(typ.strip_prefix("application/").unwrap_or(&typ), "at+jwt" | "jwt")
        });
        require(
            is_access_token,
            Reason::TokenType,
            "the token's typ must be at+jwt, JWT or absent",
        )?;
        let algorithm = self.jws.algorithm().ok_or_else(|| {
            Reason::TokenAlgorithm
                .because(format!("the token must be signed with {}", Algorithm::SUPPORTED))
        })?;
        let kid = text(&self.jws.header, "kid");
        let mut candidates = keys.candidates(kid, algorithm).peekable();
        require(
            candidates.peek().is_some(),
            Reason::UnknownKey,
            "the issuer does not publish the key that signed the token: get a new token",
        )?;
        require(
            candidates.any(is_signed_by),
            Reason::TokenSignature,
            "the token's signature is not the issuer's: get a new token",
        )
    }

    /// The nested `act` claims of RFC 8693, current actor first.
    fn actors(&self) -> Result<Vec<String>, Refusal> {
        std::iter::successors(self.claims.get("act"), |actor| actor.get("act"))
            .map(|actor| {
                actor
                    .as_object()
                    .and_then(|actor| claim_text(actor, "sub").or(claim_text(actor, "client_id")))
                    .ok_or_else(|| {
                        Reason::TokenMalformed.because("an act claim of the token has no sub")
                    })
            })
            .collect()
    }
}

impl VerifiedToken {
    pub fn check_time(&self, now: Time) -> Result<(), Refusal> {
        require(
            now < self.expires_at,
            Reason::TokenExpired,
            "the token has expired: get a new one",
        )?;
        require(
            [self.not_before, self.issued_at].iter().flatten().all(|t| *t <= now + CLOCK_SKEW),
            Reason::TokenNotYetValid,
            "the token's nbf or iat is in the future: check the clocks of the issuer and this server",
        )
    }

    /// Refuses a bearer token, and one that is bound to another key than `thumbprint`.
    pub fn check_binding(&self, thumbprint: &str) -> Result<(), Refusal> {
        require(
            self.key_thumbprint.is_some(),
            Reason::BearerToken,
            "the token has no cnf.jkt: ask the issuer for a DPoP-bound token",
        )?;
        require(
            self.key_thumbprint() == Some(thumbprint),
            Reason::KeyMismatch,
            "the token is bound to another key than the one that was proved",
        )
    }

    pub fn issuer(&self) -> &str {
        &self.issuer
    }

    pub fn subject(&self) -> &str {
        &self.subject
    }

    pub fn scopes(&self) -> &Scopes {
        &self.scopes
    }

    pub fn actors(&self) -> &[String] {
        &self.actors
    }

    pub fn key_thumbprint(&self) -> Option<&str> {
        self.key_thumbprint.as_deref()
    }

    /// `jti`, or for a token without one, [`Self::signed_hash`] as base64url.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Names the token in a way that survives a malleable signature.
    pub fn signed_hash(&self) -> &Hash {
        &self.signed_hash
    }

    pub fn issued_at(&self) -> Option<Time> {
        self.issued_at
    }

    pub fn expires_at(&self) -> Time {
        self.expires_at
    }
}

/// A claim that can name someone: an integer, or a string that is not empty and has no NUL.
pub fn claim_text(claims: &Object, name: &str) -> Option<String> {
    match claims.get(name)? {
        Value::String(text) if !text.is_empty() && !text.contains('\0') => Some(text.clone()),
        Value::Number(number) if !number.is_f64() => Some(number.to_string()),
        _ => None,
    }
}
