//! The last look at what a session logs: secrets are taken out, and Postgres's own refusals gain a reason.

use std::borrow::Cow;

use pg_deputy_core::reason::{Reason, Refusal};
use pg_deputy_core::secret::redact_jwts;

use crate::pg::client;
use crate::pg::limits::{self, Ending};
use crate::pg::log::Entry;
use crate::{audit, session};

pub fn text(text: &[u8]) -> Cow<'_, [u8]> {
    redact_jwts(text).map_or(Cow::Borrowed(text), Cow::Owned)
}

pub fn log_entry(entry: &mut Entry) {
    if entry.is_error() {
        // An error while Postgres reports an error can end in a PANIC, so this must not run out.
        limits::limit_memory(0);
    }
    // Another role can send a token too, and be refused.
    let names_us = |text: &[u8]| text.windows(6).any(|word| word.eq_ignore_ascii_case(b"deputy"));
    if !session::is_confined() && !client::with_statement_text(names_us) {
        return;
    }
    entry.edit(redact_jwts);
    if entry.is_audit_record() {
        return;
    }
    entry.edit(break_marker);
    if client::with_statement_text(|text| {
        redact_jwts(text).or_else(|| break_marker(text)).is_some()
    }) {
        entry.hide_statement();
    }
    if !session::is_confined() || !entry.is_error() {
        return;
    }
    // On a partition, Postgres prints the conflicting key without asking the parent's policies.
    if entry.has_sqlstate("23P01") {
        entry.replace_detail("Key conflicts with an existing key.");
    }
    audit::end_read(None);
    if let Some(refusal) = explain(entry) {
        entry.replace(&refusal);
        audit::refusal(&refusal);
    }
}

/// Keeps a token that was written into the statement, and not bound, out of pg_stat_activity.
pub fn activity() {
    if let Some(redacted) = client::with_statement_text(redact_jwts) {
        client::show_as_running(&redacted);
    }
}

fn explain(entry: &Entry) -> Option<Refusal> {
    if entry.has_sqlstate("57P01") {
        return limits::ending().map(|ending| match ending {
            Ending::Deadline => Reason::TransactionTimeout.because("the transaction ran past deputy.transaction_timeout, and was rolled back: reconnect, and do less in one transaction"),
            Ending::Worn => Reason::SessionRetired.because("this session keeps more than half of deputy.max_memory while idle: reconnect"),
        });
    }
    let message = entry.message();
    (entry.has_sqlstate("42501") && Reason::of_message(&message).is_none()).then(|| {
        Reason::PermissionDenied.because(format!(
            "{message}: use only this user's rows, and what deputy.permissions() lists"
        ))
    })
}

/// An error that quotes the agent's text must not pass for an audit record.
fn break_marker(text: &[u8]) -> Option<Vec<u8>> {
    let marker = audit::MARKER.trim_end();
    let holds_it = text.windows(marker.len()).any(|window| window == marker.as_bytes());
    holds_it
        .then(|| String::from_utf8_lossy(text).replace(marker, "pg_deputy [quoted] audit").into())
}
