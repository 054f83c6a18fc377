//! Passing a backend from one user to the next with nothing left on it.

use std::cell::{Cell, RefCell};

use pg_deputy_core::channel::report;
use pg_deputy_core::reason::{Reason, Refusal};
use pg_deputy_core::settings::{self, Settings};

use crate::audit::OrRefuse;
use crate::confine::settings::{check, names};
use crate::pg::guc::{self, As};
use crate::pg::{client, server};
use crate::{attach, limits};

/// How far the settings may have strayed from [`Applied`].
#[derive(Clone, Copy, PartialEq)]
enum Drift {
    None,
    /// The owner's code ran, which can also leave temporary tables, or we reset some ourselves.
    Unknown,
    ByAgent,
}

/// What was last put in force, in the encoding of [`settings::encode`].
#[derive(Default)]
struct Applied {
    startup: Vec<u8>,
    session: Vec<u8>,
    /// Whether they hold something that could fail or stall the next user's attach.
    hazardous: bool,
    /// What RESET gave before a client's startup settings replaced it.
    originals: Settings,
}

thread_local! {
    static APPLIED: RefCell<Applied> = RefCell::default();
    static DRIFT: Cell<Drift> = const { Cell::new(Drift::None) };
    /// Whether anything but the settings may have been left: sequence state, locks, cursors.
    static STATE: Cell<bool> = const { Cell::new(false) };
    /// Whether a user has ever been attached without a channel.
    static DIRECT_USER: Cell<bool> = const { Cell::new(false) };
    /// Whether one has been since the session was last idle.
    static BUSY_FOR_USER: Cell<bool> = const { Cell::new(false) };
    /// The values of [`LITERAL_SETTINGS`] under which a plan that others share was analysed.
    static ANALYSED_UNDER: RefCell<Vec<Vec<Option<Vec<u8>>>>> = const { RefCell::new(Vec::new()) };
}

/// Settings that decide what a literal means, and that Postgres does not track in a cached plan.
const LITERAL_SETTINGS: [&str; 4] = ["datestyle", "intervalstyle", "timezone", "xmloption"];

pub fn note_state() {
    STATE.set(true);
}

pub fn note_unknown_settings() {
    STATE.set(true);
    if DRIFT.get() == Drift::None {
        DRIFT.set(Drift::Unknown);
    }
}

pub fn note_agents_settings() {
    STATE.set(true);
    DRIFT.set(Drift::ByAgent);
}

/// A statement has been analysed. Clients share a prepared one only if they have the same
/// settings, so it matters if the agent has changed them, or if it is the owner's, which all share.
pub fn note_analysis(by_agent: bool) {
    if !by_agent || DRIFT.get() == Drift::ByAgent {
        let values = literal_settings();
        ANALYSED_UNDER.with_borrow_mut(|seen| {
            // Two that differ are enough to differ from any.
            if seen.len() < 2 && !seen.contains(&values) {
                seen.push(values);
            }
        });
    }
}

/// Gives the backend the settings of a client of the channel.
pub fn to_client(startup: &[u8], session: &[u8]) -> Result<(), Refusal> {
    if DRIFT.get() == Drift::None
        && APPLIED.with_borrow(|applied| applied.startup == startup && applied.session == session)
    {
        return Ok(());
    }
    // An error rolls the settings back to nobody's.
    DRIFT.set(Drift::Unknown);
    server::in_own_transaction(|| replace_settings(startup, session))?;
    DRIFT.set(Drift::None);
    // The client may have a shorter one.
    limits::start_deadline();
    Ok(())
}

fn replace_settings(startup: &[u8], session: &[u8]) -> Result<(), Refusal> {
    server::drop_session_objects();
    let (wanted_startup, wanted_session) = (decode(startup)?, decode(session)?);
    for (name, value) in &wanted_startup {
        check(name, Some(&String::from_utf8_lossy(value)))?;
    }
    for name in wanted_session.keys() {
        check(name, None)?;
    }
    guc::reset_all();
    restore_originals(|_| true);
    let hazardous = wanted_startup.keys().chain(wanted_session.keys()).any(|name| is_hazard(name));
    APPLIED.with_borrow_mut(|applied| {
        (applied.startup, applied.session, applied.hazardous) =
            (startup.into(), session.into(), hazardous)
    });
    for (name, value) in &wanted_startup {
        // Another extension's setting has no original until that extension is loaded.
        match guc::reset_value(name).filter(|_| !name.contains('.') || is_hazard(name)) {
            Some(original) => {
                APPLIED.with_borrow_mut(|applied| applied.originals.insert(name.clone(), original));
                guc::set(name, Some(value), As::Startup);
            }
            None => guc::set(name, Some(value), As::Session),
        }
    }
    set_all(&wanted_session);
    forget_foreign_plans();
    Ok(())
}

/// Prepares for `deputy.attach`, which a pipeline can reach with no idle moment since the last user.
pub fn to_direct_user() {
    server::drop_session_objects();
    if BUSY_FOR_USER.replace(true) && STATE.get() {
        server::drop_session_state();
    }
    if DIRECT_USER.replace(true) && DRIFT.get() != Drift::None {
        undo_direct_user();
    }
    forget_foreign_plans();
}

/// Tells the holder of the channel the client's settings, if the agent has changed them.
pub fn report_settings() {
    if DRIFT.get() == Drift::ByAgent && attach::has_channel() {
        report_if_changed().or_refuse();
    }
}

/// The backend is about to send ReadyForQuery. `served` is false after an attach that failed,
/// when the settings are not the client's.
pub fn ready(idle: bool, served: bool) {
    let (drifted, has_channel) = (DRIFT.get() != Drift::None, attach::has_channel());
    if drifted && has_channel && served {
        // It is too late to fail a statement. A value that is too long is lost at the next attach.
        _ = report_if_changed();
    }
    if !idle {
        return;
    }
    let had_user = BUSY_FOR_USER.take();
    if STATE.take() {
        server::drop_session_state();
    }
    if has_channel {
        disarm();
    } else if drifted && DIRECT_USER.get() {
        // An agent can COMMIT and go on, so what is set with no user attached may be its doing too.
        let changed = session_settings();
        undo_direct_user();
        if !had_user && changed != session_settings() {
            pgrx::warning!(
                "this connection serves several users, so the change of settings has ended with the statement: make it after deputy.attach in the same transaction, or before the first one"
            );
        }
        guc::report_changes();
        DRIFT.set(Drift::None);
    } else if drifted {
        // Set before the first attach, as drivers do, these belong to the connection.
        let session = settings::encode(&session_settings());
        APPLIED.with_borrow_mut(|applied| applied.session = session);
        DRIFT.set(Drift::None);
    }
}

/// DISCARD ALL for one client of the channel. The prepared statements are not its own.
pub fn discard_all() {
    server::require_own_transaction(c"DISCARD ALL");
    note_agents_settings();
    server::drop_session_state();
    server::drop_session_objects();
    guc::reset_all();
    client::report(report::DEALLOCATE, b"");
    report_settings();
}

fn report_if_changed() -> Result<(), Refusal> {
    let current = session_settings();
    let encoded = settings::encode(&current);
    if encoded.len() > settings::MAX_LEN {
        return Err(Reason::SettingNotAllowed
            .because("a client's settings may take 16 KiB together: set a shorter value"));
    }
    if APPLIED.with_borrow(|applied| applied.session != encoded) {
        client::report(report::SETTINGS, &encoded);
        APPLIED.with_borrow_mut(|applied| {
            applied.session = encoded;
            applied.hazardous |= current.keys().any(|name| is_hazard(name));
        });
    }
    Ok(())
}

/// The next attach starts under this client's settings, and a timeout of 1 ms would fail it.
fn disarm() {
    if APPLIED.with_borrow_mut(|applied| std::mem::take(&mut applied.hazardous)) {
        restore_originals(is_hazard);
        for name in names().filter(|name| is_hazard(name) && guc::value(name).is_some()) {
            guc::set(name, None, As::Session);
        }
        DRIFT.set(Drift::Unknown);
    }
}

fn is_hazard(name: &str) -> bool {
    limits::CAPPED.contains(&name) || name.starts_with("default_transaction_")
}

fn restore_originals(which: fn(&str) -> bool) {
    let originals = APPLIED.with_borrow(|applied| applied.originals.clone());
    for (name, original) in originals.iter().filter(|(name, _)| which(name)) {
        guc::set(name, Some(original), As::Startup);
        APPLIED.with_borrow_mut(|applied| applied.originals.remove(name));
    }
}

fn undo_direct_user() {
    guc::reset_all();
    set_all(&APPLIED.with_borrow(|applied| settings::decode(&applied.session)).unwrap_or_default());
}

fn forget_foreign_plans() {
    if ANALYSED_UNDER.with_borrow(|seen| !seen.is_empty()) {
        let values = literal_settings();
        if ANALYSED_UNDER.with_borrow(|seen| seen.iter().any(|seen| *seen != values)) {
            server::forget_plans();
            ANALYSED_UNDER.take();
        }
    }
}

fn literal_settings() -> Vec<Option<Vec<u8>>> {
    LITERAL_SETTINGS.map(guc::value).into()
}

/// The permitted settings that differ from what RESET would give.
fn session_settings() -> Settings {
    names()
        .filter_map(|name| Some((name.to_owned(), guc::value(name)?)))
        .filter(|(name, value)| guc::reset_value(name).as_ref() != Some(value))
        .collect()
}

fn set_all(settings: &Settings) {
    for (name, value) in settings {
        guc::set(name, Some(value), As::Session);
    }
}

fn decode(encoded: &[u8]) -> Result<Settings, Refusal> {
    settings::decode(encoded).ok_or_else(|| {
        Reason::ChannelMessage
            .because("the settings must be pairs of a name and a value, each ending in NUL")
    })
}
