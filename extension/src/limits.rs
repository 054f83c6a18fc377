//! What one agent may use. The administrator's values at login are ceilings, which it can only lower.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use pg_deputy_core::channel::report;
use pg_deputy_core::reason::{Reason, Refusal};
use pg_deputy_core::settings::Settings;
use pgrx::{GucContext, GucFlags, GucRegistry, GucSetting};

use crate::pg::guc::{self, As};
use crate::pg::limits::Ending;
use crate::pg::{self, catalog, server};
use crate::{attach, frames};

static STATEMENT_TIMEOUT: GucSetting<i32> = GucSetting::<i32>::new(30_000);
static TRANSACTION_TIMEOUT: GucSetting<i32> = GucSetting::<i32>::new(60_000);
static MAX_ROWS_CHANGED: GucSetting<i32> = GucSetting::<i32>::new(10_000);
static MAX_TEMP_FILES: GucSetting<i32> = GucSetting::<i32>::new(1024 * 1024);
static MAX_MEMORY: GucSetting<i32> = GucSetting::<i32>::new(512 * 1024);

/// With less, a backend could not even report the error. In kB.
const LEAST_MEMORY: i32 = 32 * 1024;

/// The settings that have a ceiling. Postgres 17 added transaction_timeout.
pub const CAPPED: [&str; guc::CEILINGS] = [
    "statement_timeout",
    "lock_timeout",
    "idle_in_transaction_session_timeout",
    "transaction_timeout",
    "work_mem",
    "deputy.transaction_timeout",
    "deputy.max_rows_changed",
    "deputy.max_temp_files",
    "deputy.max_memory",
];

thread_local! {
    /// The client's startup values, until the ceilings are in place.
    static HELD_BACK: RefCell<Option<Settings>> = const { RefCell::new(None) };
    static MEMORY_CEILING: Cell<u64> = const { Cell::new(0) };
    static ROUNDS: Cell<u32> = const { Cell::new(1) };
    /// The administrator's temp_file_limit, and our limit as it was last put in force.
    static TEMP_FILES: Cell<(i32, i32)> = const { Cell::new((-1, 0)) };
}

pub fn define_settings() {
    use GucContext::{Suset, Userset};
    let (time, size, count) = (GucFlags::UNIT_MS, GucFlags::UNIT_KB, GucFlags::default());
    for (name, purpose, setting, context, unit) in [
        (
            c"deputy.statement_timeout",
            c"The highest statement_timeout of an agent.",
            &STATEMENT_TIMEOUT,
            Suset,
            time,
        ),
        (
            c"deputy.transaction_timeout",
            c"How long an agent's session may stay busy or in a transaction.",
            &TRANSACTION_TIMEOUT,
            Userset,
            time,
        ),
        (
            c"deputy.max_rows_changed",
            c"How many protected rows an agent's transaction may change.",
            &MAX_ROWS_CHANGED,
            Userset,
            count,
        ),
        (
            c"deputy.max_temp_files",
            c"How much each of an agent's processes may hold in temporary files.",
            &MAX_TEMP_FILES,
            Userset,
            size,
        ),
        (
            c"deputy.max_memory",
            c"How much memory each of an agent's processes may allocate.",
            &MAX_MEMORY,
            Userset,
            size,
        ),
    ] {
        GucRegistry::define_int_guc(
            name,
            purpose,
            c"0 means no limit.",
            setting,
            0,
            i32::MAX,
            context,
            unit,
        );
    }
}

/// Postgres applies a client's settings before the administrator's, which they would then hide.
pub fn hold_back(startup: &mut Settings) {
    HELD_BACK.set(Some(CAPPED.iter().filter_map(|name| startup.remove_entry(*name)).collect()));
}

/// Fixes the ceilings, the first time that the session is idle.
pub fn start() {
    let Some(held_back) = HELD_BACK.take() else { return };
    for (slot, name) in CAPPED.into_iter().enumerate() {
        let Some(value) = guc::integer(name) else { continue };
        let ceiling =
            if name == "statement_timeout" { lower(value, STATEMENT_TIMEOUT.get()) } else { value };
        guc::put_ceiling(slot, name, ceiling);
        guc::set(name, Some(ceiling.to_string().as_bytes()), As::Startup);
    }
    MEMORY_CEILING.set(memory_allowance());
    TEMP_FILES.set((guc::integer("temp_file_limit").unwrap_or(-1), 0));
    // These print a statement's constants, a token among them, in a form that cannot be redacted.
    for name in ["debug_print_parse", "debug_print_rewritten", "debug_print_plan"] {
        guc::set(name, Some(b"off"), As::Forced);
    }
    // LLVM heeds neither the deadline nor a failed allocation.
    guc::set("jit_above_cost", Some(b"-1"), As::Forced);
    // It copies a scan's conditions, and the copies would lose the order that we gave them.
    guc::set("enable_partitionwise_join", Some(b"off"), As::Forced);
    for (name, value) in held_back {
        guc::set(&name, Some(&value), As::Startup);
    }
}

/// The session is about to analyse or run something.
pub fn begin_work() {
    if !pg::limits::has_deadline() {
        start_deadline();
    }
    apply();
}

/// Puts in force what the current settings of memory, temporary files and the log call for.
pub fn apply() {
    limit_memory();
    // Errors must pass the log hook, which takes secrets out of them, and audit records be written.
    // A reload can change this setting at any time.
    if pg::log::drops_errors() {
        guc::set("log_min_messages", Some(b"error"), As::Forced);
    }
    let ((stock, in_force), wanted) = (TEMP_FILES.get(), MAX_TEMP_FILES.get());
    if in_force != wanted {
        // For Postgres, no limit is -1, and 0 allows no file at all.
        let limit = [stock, if wanted == 0 { -1 } else { wanted }]
            .into_iter()
            .filter(|limit| *limit >= 0)
            .min();
        guc::set("temp_file_limit", Some(limit.unwrap_or(-1).to_string().as_bytes()), As::Forced);
        TEMP_FILES.set((stock, wanted));
    }
}

/// A parallel worker gets its leader's settings, but not its limit on memory.
pub fn start_worker() {
    if catalog::is_agent(server::login_role()) {
        limit_memory();
    }
}

/// A transaction or a subtransaction is being aborted.
pub fn after_error() {
    ROUNDS.set(0);
    // Cleaning up must not run out of memory.
    if frames::is_empty() {
        lift_memory();
    }
}

pub fn lift_memory() {
    pg::limits::limit_memory(0);
}

pub fn start_deadline() {
    pg::limits::set_deadline(TRANSACTION_TIMEOUT.get());
}

/// Caches that Postgres never empties, such as that of time zones, can be filled on purpose. Such
/// a backend would have no memory left for the next user, so it ends once it is idle.
pub fn retire_if_worn(busy_for: Duration) {
    let rounds = ROUNDS.replace(ROUNDS.get().wrapping_add(1));
    // Filling takes time, so a quick transaction with no error need seldom pay for the measuring.
    if busy_for < Duration::from_millis(5) && !rounds.is_multiple_of(256) {
        return;
    }
    let ceiling = MEMORY_CEILING.get();
    if ceiling > 0 && pg::limits::keeps_more_than(ceiling / 2) {
        if attach::has_channel() {
            pg::client::report(report::RETIRE, b"");
        }
        pg::limits::end_session(Ending::Worn);
    }
}

pub fn check_rows(changed: u64) -> Result<(), Refusal> {
    match MAX_ROWS_CHANGED.get() as u64 {
        most if most > 0 && changed > most => Err(Reason::TooManyRows.because(format!(
            "a transaction may change {most} rows (deputy.max_rows_changed): narrow the statement, or work in batches"
        ))),
        _ => Ok(()),
    }
}

pub fn limit_memory() {
    pg::limits::limit_memory(memory_allowance());
}

/// In bytes.
fn memory_allowance() -> u64 {
    Some(MAX_MEMORY.get())
        .filter(|limit| *limit > 0)
        .map_or(0, |limit| limit.max(LEAST_MEMORY) as u64 * 1024)
}

/// The lower of two limits, of which 0 is none.
fn lower(a: i32, b: i32) -> i32 {
    [a, b].into_iter().filter(|limit| *limit > 0).min().unwrap_or(0)
}
