//! The last look at what a session logs: tokens are taken out, and Postgres's own refusals gain a reason.

use std::borrow::Cow;

use pg_deputy_core::reason::Reason;
use pg_deputy_core::secret::redact_jwts;

use crate::pg::log::Entry;
use crate::pg::{self, client};
use crate::{audit, session};

pub fn text(text: &[u8]) -> Cow<'_, [u8]> {
    redact_jwts(text).map_or(Cow::Borrowed(text), Cow::Owned)
}

pub fn log_entry(entry: &mut Entry) {
    // Another role can send a token too, and be refused.
    let names_us = |text: &[u8]| text.windows(6).any(|word| word.eq_ignore_ascii_case(b"deputy"));
    if !session::is_confined() && !client::with_statement_text(names_us) {
        return;
    }
    entry.edit(redact_jwts);
    if client::with_statement_text(|text| redact_jwts(text).is_some()) {
        entry.hide_statement();
    }
    let refusal = if entry.is_error("57P01") && pg::limits::deadline_has_passed() {
        Reason::TransactionTimeout.because("the transaction ran past deputy.transaction_timeout, and was rolled back: reconnect, and do less in one transaction")
    } else if session::is_confined()
        && entry.is_error("42501")
        && Reason::of_message(&entry.message()).is_none()
    {
        Reason::PermissionDenied.because(format!(
            "{}: use only this user's rows, and what deputy.permissions() lists",
            entry.message()
        ))
    } else {
        return;
    };
    entry.replace(&refusal);
    audit::refusal(&refusal);
}

/// Keeps a token that was written into the statement, and not bound, out of pg_stat_activity.
pub fn activity() {
    if let Some(redacted) = client::with_statement_text(redact_jwts) {
        client::show_as_running(&redacted);
    }
}
