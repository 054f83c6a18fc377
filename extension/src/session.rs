//! A confined session, from login on: how long its identity lasts, and what is done in between.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pg_deputy_core::reason::Reason;

use crate::audit::OrRefuse;
use crate::identity::Identity;
use crate::pg::client::Startup;
use crate::pg::shared::Seat;
use crate::pg::{self, catalog, server};
use crate::tokens::Entry;
use crate::{confine, handover, limits, statement};

static CONFINED: AtomicBool = AtomicBool::new(false);

/// How the identity came, which decides when it ends.
#[derive(Clone, Copy, PartialEq)]
pub enum Tenure {
    Transaction,
    /// Over the channel.
    UntilIdle {
        committed: bool,
    },
}

thread_local! {
    // No borrow of any state in this crate is held across a call into Postgres, which may call back.
    static IDENTITY: RefCell<Option<Rc<Identity>>> = const { RefCell::new(None) };
    /// The token that the text of this backend's seat describes.
    static DESCRIBED: RefCell<Option<Rc<Entry>>> = const { RefCell::new(None) };
    static TENURE: Cell<Tenure> = const { Cell::new(Tenure::Transaction) };
}

/// Decided once, at login. Nothing that the session does later changes it.
#[inline]
pub fn is_confined() -> bool {
    CONFINED.load(Relaxed)
}

pub fn identity() -> Option<Rc<Identity>> {
    IDENTITY.with_borrow(Clone::clone)
}

/// Whether a write has committed since the identity was attached.
pub fn has_committed() -> bool {
    TENURE.get() == Tenure::UntilIdle { committed: true }
}

pub fn log_in(mut startup: Startup) {
    if !catalog::is_agent(startup.role()) {
        return;
    }
    CONFINED.store(true, Relaxed);
    if startup.is_replication() {
        Err(Reason::StatementNotAllowed
            .because("an agent cannot replicate: connect without the replication option"))
        .or_refuse()
    }
    let mut settings = confine::settings::of_startup(&startup).or_refuse();
    limits::hold_back(&mut settings);
    startup.replace(&settings);
    pg::hooks::watch_session();
}

pub fn install(identity: Identity, tenure: Tenure) {
    TENURE.set(tenure);
    if let Some(seat) = Seat::mine() {
        let entry = identity.entry();
        if DESCRIBED.replace(Some(entry.clone())).is_none_or(|last| !Rc::ptr_eq(&last, &entry)) {
            let token = &entry.token;
            let key = token.key_thumbprint().unwrap_or_default();
            let fixed = [key, token.issuer(), token.id(), token.subject()];
            let parts = fixed.into_iter().chain(token.actors().iter().map(String::as_str));
            seat.describe(parts.flat_map(|part| [part, "\0"]));
        }
        seat.take();
    }
    IDENTITY.set(Some(Rc::new(identity)));
}

/// Each backend of the server that has an identity attached, for `deputy.sessions`.
pub fn all() -> serde_json::Value {
    let describe = |(pid, text): (i32, Vec<u8>)| {
        let text = String::from_utf8_lossy(&text);
        let mut parts = text.split_terminator('\0');
        serde_json::json!({
            "pid": pid, "key_thumbprint": parts.next(), "issuer": parts.next(), "token_id": parts.next(),
            "subject": parts.next(), "actors": parts.collect::<Vec<_>>(),
        })
    };
    Seat::taken().into_iter().map(describe).collect()
}

pub fn transaction_ended(committed: bool) {
    let wrote = server::transaction_id().is_some();
    statement::transaction_ended();
    if wrote {
        handover::note_state();
    }
    if !committed {
        limits::after_error();
    }
    match (TENURE.get(), committed) {
        (Tenure::Transaction, _) => detach(),
        (Tenure::UntilIdle { .. }, true) if wrote => {
            TENURE.set(Tenure::UntilIdle { committed: true })
        }
        (Tenure::UntilIdle { .. }, _) => {}
    }
}

/// The backend is about to send ReadyForQuery.
pub fn ready(idle: bool) {
    if idle {
        server::finish_transaction();
    }
    // The identity goes first: whatever fails below, the next client must not find it.
    let served = identity().is_some();
    if idle {
        detach();
        limits::start();
    }
    handover::ready(idle, served);
    if idle {
        limits::retire_if_worn(pg::limits::clear_deadline());
        limits::apply();
    }
}

pub fn detach() {
    TENURE.set(Tenure::Transaction);
    if IDENTITY.take().is_some()
        && let Some(seat) = Seat::mine()
    {
        seat.leave();
    }
}
