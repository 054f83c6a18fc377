//! What a user is asked to approve, and what makes a step-up token an approval of it.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::Time;
use crate::crypto;
use crate::jws::Object;
use crate::reason::{Reason, Refusal, require};
use crate::summary::{self, Change};
use crate::token::VerifiedToken;

/// How long an approval is good after the step-up token's `iat`, in seconds.
pub const MAX_AGE: Time = 120.0;

/// The longest summary, in bytes.
pub const MAX_SUMMARY: usize = 8000;

/// `type` of our entry in `authorization_details` (RFC 9396).
pub const DETAILS_TYPE: &str = "pg_deputy_approval";

/// The database's description of something that needs approval.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Challenge {
    pub kind: Kind,
    /// The scopes that the step-up token must have.
    pub scopes: Vec<String>,
    pub digest: String,
    /// For the user, a line for each change.
    pub summary: String,
    /// The summary without the columns that the agent may not read.
    pub agent_summary: String,
    pub changes: Vec<Change>,
    /// Whether anything has committed since the token was attached.
    pub committed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// Row changes, known from a trial run. Good once.
    Changes,
    /// One call of a function, before it runs. Good once.
    Call,
    /// A read scope. Good for any number of reads until it is too old.
    Read,
}

impl Challenge {
    /// `database` tells this database from every other one. It holds a secret, so that the digest
    /// confirms no guess at a value that the summary hides.
    pub fn new(
        database: &str,
        user: &VerifiedToken,
        kind: Kind,
        mut scopes: Vec<String>,
        mut changes: Vec<Change>,
    ) -> Result<Self, Refusal> {
        scopes.sort();
        scopes.dedup();
        // Rows arrive in the order of a scan, which a second run need not repeat.
        changes.sort();
        let bound = json!([database, user.issuer(), user.subject(), kind, scopes, changes]);
        let mut changes: Vec<_> = changes.into_iter().map(Change::for_user).collect();
        changes.sort();
        let summary = summary::describe(&changes);
        require(summary.len() <= MAX_SUMMARY, Reason::ChangeTooLarge, TOO_LARGE)?;
        Ok(Self {
            kind,
            scopes,
            digest: crypto::encode(crypto::sha256(bound.to_string().as_bytes())),
            agent_summary: summary::describe(
                &changes.iter().map(Change::for_agent).collect::<Vec<_>>(),
            ),
            summary,
            changes,
            committed: false,
        })
    }

    /// The `authorization_details` of a request to approve this. `id` is random, and is what gets spent.
    pub fn authorization_details(&self, id: &str) -> Value {
        json!([{ "type": DETAILS_TYPE, "id": id, "digest": self.digest, "summary": self.summary }])
    }
}

pub const TOO_LARGE: &str =
    "the change is too large for a person to review: split it into statements that change less";

/// A step-up token, with the digest that the agent's key vouches it was granted for.
pub struct StepUp<'a> {
    pub token: &'a VerifiedToken,
    pub claims: &'a Object,
    pub digest: &'a str,
}

/// Proof that a step-up token approves a challenge. It remains to be spent.
pub struct Approved {
    id: String,
    bound_by_issuer: bool,
}

impl Approved {
    /// What may be spent only once.
    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn bound_by_issuer(&self) -> bool {
        self.bound_by_issuer
    }
}

impl StepUp<'_> {
    /// The checks that need no challenge: the same user and key as `standing`, and recent.
    pub fn check_holder(&self, standing: &VerifiedToken, now: Time) -> Result<(), Refusal> {
        let token = self.token;
        require(
            (token.issuer(), token.subject()) == (standing.issuer(), standing.subject()),
            Reason::ApprovalInvalid,
            "the approval is from another user: ask this one",
        )?;
        require(
            token.key_thumbprint().is_some() && token.key_thumbprint() == standing.key_thumbprint(),
            Reason::ApprovalInvalid,
            "the step-up token is not bound to the agent's key: ask for it with a DPoP proof",
        )?;
        require(
            token.signed_hash() != standing.signed_hash(),
            Reason::ApprovalInvalid,
            "the attached token is no approval: ask the user for a step-up token",
        )?;
        require(
            token.issued_at().is_some_and(|issued_at| now - issued_at <= MAX_AGE),
            Reason::ApprovalExpired,
            "the approval has no iat or is more than 120 s old: ask the user again",
        )
    }

    pub fn approves(
        &self,
        challenge: &Challenge,
        standing: &VerifiedToken,
        issuer_must_bind: bool,
        now: Time,
    ) -> Result<Approved, Refusal> {
        const OTHER_CHANGE: &str = "the user approved something else: ask again";
        self.check_holder(standing, now)?;
        require(self.digest == challenge.digest, Reason::ChangedSinceApproval, OTHER_CHANGE)?;
        require(
            challenge.scopes.iter().all(|scope| self.token.scopes().contains(scope)),
            Reason::ApprovalInvalid,
            "the step-up token lacks a scope that the change needs: have the issuer grant it",
        )?;
        let Some(details) = bound_details(self.claims) else {
            require(
                !issuer_must_bind,
                Reason::ApprovalInvalid,
                "this scope needs a token that carries the change in authorization_details (RFC 9396)",
            )?;
            return Ok(Approved {
                id: crypto::encode(self.token.signed_hash()),
                bound_by_issuer: false,
            });
        };
        // The summary is what the user saw, so a right digest beside another text is no approval.
        require(
            details["digest"] == challenge.digest && details["summary"] == challenge.summary,
            Reason::ChangedSinceApproval,
            OTHER_CHANGE,
        )?;
        let id = details["id"]
            .as_str()
            .filter(|id| (16..=128).contains(&id.len()) && !id.contains('\0'));
        let id = id.ok_or_else(|| {
            Reason::ApprovalInvalid
                .because("authorization_details needs a random id of 16 to 128 bytes")
        })?;
        Ok(Approved { id: id.into(), bound_by_issuer: true })
    }
}

/// Our entry in a token's `authorization_details`.
pub fn bound_details(claims: &Object) -> Option<&Value> {
    claims
        .get("authorization_details")?
        .as_array()?
        .iter()
        .find(|entry| entry["type"] == DETAILS_TYPE)
}
