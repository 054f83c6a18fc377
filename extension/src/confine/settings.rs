//! The settings that an agent may change, for itself alone. Those in [`limits::CAPPED`] come too.

use pg_deputy_core::reason::{Reason, Refusal, require};
use pg_deputy_core::settings::{self, Settings};

use crate::limits;
use crate::pg::client::Startup;

/// Each with the values that it may take, or none for any.
const PERMITTED: &[(&str, &[&str])] = &[
    ("application_name", &[]),
    ("bytea_output", &[]),
    ("client_encoding", &[]),
    // At lower levels other extensions' log lines, with plans and estimates, reach the client.
    ("client_min_messages", &["notice", "warning", "error"]),
    ("datestyle", &[]),
    ("default_text_search_config", &[]),
    ("default_transaction_deferrable", &[]),
    ("default_transaction_isolation", &[]),
    ("default_transaction_read_only", &[]),
    ("extra_float_digits", &[]),
    ("intervalstyle", &[]),
    ("jit", &[]),
    ("search_path", &[]),
    // Off, it would change what the owner's functions mean.
    ("standard_conforming_strings", &["on", "true"]),
    ("timezone", &[]),
    ("xmlbinary", &[]),
    ("xmloption", &[]),
    // Of the extensions that agents use.
    ("hnsw.ef_search", &[]),
    ("hnsw.iterative_scan", &[]),
    ("ivfflat.iterative_scan", &[]),
    ("ivfflat.probes", &[]),
    ("pg_trgm.similarity_threshold", &[]),
    ("pg_trgm.strict_word_similarity_threshold", &[]),
    ("pg_trgm.word_similarity_threshold", &[]),
];

/// Stands for a value that is not known yet, and so is none of the listed ones.
pub const UNKNOWN: &str = "";

pub fn names() -> impl Iterator<Item = &'static str> {
    PERMITTED.iter().map(|(name, _)| *name).chain(limits::CAPPED)
}

/// `value` is `None` for RESET.
pub fn check(name: &str, value: Option<&str>) -> Result<(), Refusal> {
    let is = |listed: &str| listed.eq_ignore_ascii_case(name);
    let name = &name[..name.floor_char_boundary(100)];
    let message = match PERMITTED.iter().find(|(listed, _)| is(listed)) {
        Some((_, values)) => match value {
            Some(value)
                if !values.is_empty()
                    && !values.iter().any(|listed| listed.eq_ignore_ascii_case(value)) =>
            {
                format!("agents can set {name} only to {}", values.join(" or "))
            }
            _ => return Ok(()),
        },
        None if limits::CAPPED.into_iter().any(is) => return Ok(()),
        None if is("role") || is("session_authorization") => {
            "an agent cannot become another role or user: it acts for the user of its token".into()
        }
        None => format!("agents cannot change {name}: go on without it"),
    };
    Err(Reason::SettingNotAllowed.because(message))
}

/// Applications keep secrets in settings of their own, such as `app.jwt_secret`.
pub fn check_read(name: &str) -> Result<(), Refusal> {
    require(
        !name.contains('.') || names().any(|listed| listed.eq_ignore_ascii_case(name)),
        Reason::SettingNotAllowed,
        "agents cannot read an application's or an extension's settings: deputy.owner_sub() and deputy.claims() describe the user",
    )
}

/// All the settings of a startup packet, if all are permitted.
pub fn of_startup(startup: &Startup) -> Result<Settings, Refusal> {
    let mut all = settings::parse_options(startup.options())
        .map_err(|why| Reason::SettingNotAllowed.because(why))?;
    all.extend(startup.parameters());
    for (name, value) in &all {
        check(name, Some(&String::from_utf8_lossy(value)))?;
    }
    Ok(all)
}
