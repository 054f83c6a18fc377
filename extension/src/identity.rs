//! The user on whose behalf the session acts.

use std::cell::{OnceCell, RefCell};
use std::rc::Rc;

use pg_deputy_core::channel::MAX_APPROVALS;
use pg_deputy_core::crypto::Hash;
use pg_deputy_core::jws::Object;
use pg_deputy_core::reason::{Reason, Refusal, require};
use pg_deputy_core::secret::Secret;
use pg_deputy_core::token::{UnverifiedToken, claim_text};

use crate::approvals::Presented;
use crate::attach::Holder;
use crate::pg::server;
use crate::session;
use crate::tokens::{self, Entry};

pub struct Identity {
    token: Secret,
    hash: Hash,
    entry: RefCell<Rc<Entry>>,
    /// Parsed on first use: most transactions need only the subject and the scopes.
    claims: OnceCell<Object>,
    may_request: String,
    approvals: RefCell<Vec<Rc<Presented>>>,
}

impl Identity {
    /// `entry` is the verdict on `token`, whose SHA-256 is `hash`.
    pub fn new(
        token: &str,
        hash: Hash,
        entry: Rc<Entry>,
        holder: &Holder,
        may_request: &str,
    ) -> Result<Self, Refusal> {
        entry.token.check_binding(holder.thumbprint())?;
        Ok(Self {
            token: Secret::new(token),
            hash,
            entry: RefCell::new(entry),
            claims: OnceCell::new(),
            may_request: may_request.into(),
            approvals: RefCell::default(),
        })
    }

    /// The session's identity. `doing` starts the sentence that says it has none.
    pub fn required(doing: impl std::fmt::Display) -> Result<Rc<Self>, Refusal> {
        session::identity().ok_or_else(|| {
            Reason::TokenRequired.because(format!(
                "{doing} needs a user's token: connect through the proxy, or call deputy.attach in this transaction"
            ))
        })
    }

    /// Refuses if the token has expired, or been revoked, or lost its key or its issuer's trust.
    pub fn check(&self) -> Result<(), Refusal> {
        server::catch_up();
        if !self.entry().still_holds()? {
            self.entry.replace(tokens::verify(self.token.expose(), &self.hash)?);
        }
        Ok(())
    }

    pub fn entry(&self) -> Rc<Entry> {
        self.entry.borrow().clone()
    }

    pub fn claims(&self) -> &Object {
        // These very bytes were verified.
        self.claims.get_or_init(|| {
            UnverifiedToken::parse(self.token.expose())
                .map(|token| token.claims)
                .unwrap_or_default()
        })
    }

    /// What an owner column holds in this user's rows, under a rule for `issuer`.
    pub fn owner(&self, issuer: &str, claim: Option<&str>) -> Option<String> {
        let entry = self.entry();
        match claim {
            _ if entry.token.issuer() != issuer => None,
            Some(claim) => claim_text(self.claims(), claim),
            None => Some(entry.token.subject().into()),
        }
    }

    pub fn may_request(&self, scope: &str) -> bool {
        self.may_request.split(' ').any(|listed| listed == scope)
    }

    pub fn may_request_anything(&self) -> bool {
        !self.may_request.is_empty()
    }

    pub fn approvals(&self) -> Vec<Rc<Presented>> {
        self.approvals.borrow().clone()
    }

    pub fn present(&self, approval: Presented) -> Result<(), Refusal> {
        let mut approvals = self.approvals.borrow_mut();
        require(
            approvals.len() < MAX_APPROVALS,
            Reason::ApprovalInvalid,
            "a transaction can present 16 approvals at most: split it, or join its changes in one statement",
        )?;
        approvals.push(Rc::new(approval));
        Ok(())
    }
}
