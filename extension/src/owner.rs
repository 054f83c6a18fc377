//! The user, as a value of an owner column: what `deputy.owner_text` and its kin return.

use std::cell::RefCell;

use pgrx::Uuid;

use crate::pg::Oid;
use crate::pg::row::Value;
use crate::pg::sql::argument;
use crate::{config, session};

/// One such call in a policy.
struct Call {
    kind: Kind,
    issuer: String,
    claim: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Text,
    Uuid,
    Bigint,
}

thread_local! {
    /// Only ever added to, since cached plans refer to them by their places.
    static CALLS: RefCell<Vec<Call>> = const { RefCell::new(Vec::new()) };
}

pub fn text(issuer: &str, claim: Option<&str>) -> Option<String> {
    session::identity()?.owner(issuer, claim)
}

pub fn uuid(issuer: &str, claim: Option<&str>) -> Option<Uuid> {
    let text = text(issuer, claim)?;
    let uuid =
        Uuid::from_bytes(u128::from_str_radix(&text.replace('-', ""), 16).ok()?.to_be_bytes());
    (uuid.to_string() == text).then_some(uuid)
}

pub fn bigint(issuer: &str, claim: Option<&str>) -> Option<i64> {
    let text = text(issuer, claim)?;
    text.parse().ok().filter(|number: &i64| number.to_string() == text)
}

/// The number under which [`value`] knows this call, if `function` is one of the three.
pub fn number(function: Oid, issuer: &str, claim: Option<&str>) -> Option<u16> {
    let kinds =
        [("owner_text", Kind::Text), ("owner_uuid", Kind::Uuid), ("owner_bigint", Kind::Bigint)];
    let (_, kind) = kinds.into_iter().find(|(name, _)| config::is_own_function(function, name))?;
    CALLS.with_borrow_mut(|calls| {
        let is_same = |call: &Call| {
            (call.kind, &*call.issuer, call.claim.as_deref()) == (kind, issuer, claim)
        };
        let Ok(number) = u16::try_from(calls.iter().position(is_same).unwrap_or(calls.len()))
        else {
            pgrx::error!("policies have named over 65,536 issuers and claims: connect again")
        };
        if usize::from(number) == calls.len() {
            calls.push(Call { kind, issuer: issuer.into(), claim: claim.map(Into::into) });
        }
        Some(number)
    })
}

/// What that call returns now.
pub fn value<'a>(number: u16) -> Value<'a> {
    // Making a datum allocates, and calls nothing of ours.
    CALLS.with_borrow(|calls| {
        let Call { kind, issuer, claim } = &calls[usize::from(number)];
        match kind {
            Kind::Text => argument(text(issuer, claim.as_deref())),
            Kind::Uuid => argument(uuid(issuer, claim.as_deref())),
            Kind::Bigint => argument(bigint(issuer, claim.as_deref())),
        }
    })
}
