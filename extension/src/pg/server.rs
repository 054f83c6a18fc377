//! The state of this backend and its transaction.

use std::time::{Duration, SystemTime};

use pg_deputy_core::Time;
use pgrx::pg_sys::ffi::pg_guard_ffi_boundary as guarded;
use pgrx::pg_sys::{self, Oid};

use super::{ffi, string};

// SAFETY, for this file: each call takes no pointer of ours, and each global is a plain value.

pub fn now() -> Time {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0.0, |since| since.as_secs_f64())
}

pub fn is_preloading() -> bool {
    unsafe { pg_sys::process_shared_preload_libraries_in_progress }
}

pub fn is_parallel_worker() -> bool {
    unsafe { pg_sys::ParallelWorkerNumber >= 0 }
}

pub fn login_role() -> Oid {
    unsafe { pg_sys::GetSessionUserId() }
}

pub fn current_role() -> Oid {
    unsafe { pg_sys::GetUserId() }
}

pub fn database_name() -> String {
    unsafe { string(pg_sys::get_database_name(pg_sys::MyDatabaseId)) }
}

pub fn random_bytes() -> [u8; 32] {
    let mut bytes = [0; 32];
    // SAFETY: it fills in that many bytes.
    if !unsafe { pg_sys::pg_strong_random(bytes.as_mut_ptr().cast(), bytes.len()) } {
        pgrx::error!("could not generate random bytes");
    }
    bytes
}

/// The same on a primary and its standbys, and different in any other cluster.
pub fn cluster_id() -> u64 {
    unsafe { pg_sys::GetSystemIdentifier() }
}

/// Whether Postgres is checking or cascading a foreign key, as the table's owner.
pub fn in_foreign_key_action() -> bool {
    unsafe { ffi::InNoForceRLSOperation() }
}

/// True in a FunctionCall message. All else that runs functions has a statement or a trigger.
pub(super) fn is_outside_statement() -> bool {
    // pg_trigger_depth reads no argument.
    unsafe {
        pg_sys::debug_query_string.is_null()
            && ffi::pg_trigger_depth(std::ptr::null_mut()).value() == 0
    }
}

pub fn subtransaction() -> u32 {
    unsafe { ffi::GetCurrentSubTransactionId() }
}

pub fn savepoint_depth() -> i32 {
    unsafe { pg_sys::GetCurrentTransactionNestLevel() - 1 }
}

/// The transaction's id, once it has written.
pub fn transaction_id() -> Option<u32> {
    Some(unsafe { pg_sys::GetTopTransactionIdIfAny() }.into_inner()).filter(|id| *id != 0)
}

pub fn is_read_only() -> bool {
    unsafe { pg_sys::XactReadOnly }
}

pub fn is_standby() -> bool {
    unsafe { pg_sys::RecoveryInProgress() }
}

/// Raises Postgres's error inside a transaction block, and otherwise commits when the statement
/// ends, even in a pipeline.
pub fn require_own_transaction(statement: &std::ffi::CStr) {
    unsafe {
        pg_sys::PreventInTransactionBlock(true, statement.as_ptr());
        pg_sys::MyXactFlags |= pg_sys::XACT_FLAGS_NEEDIMMEDIATECOMMIT as i32;
    }
}

/// An aborted one counts.
pub fn is_in_transaction() -> bool {
    unsafe { pg_sys::IsTransactionOrTransactionBlock() }
}

/// Runs `work` in a transaction, where none is open. If it fails, the caller must raise an error.
pub fn in_own_transaction<T, E>(work: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    unsafe {
        let outer = pg_sys::CurrentMemoryContext;
        pg_sys::SetCurrentStatementStartTimestamp();
        pg_sys::StartTransactionCommand();
        pg_sys::MemoryContextSwitchTo(outer);
    }
    work().inspect(|_| finish_transaction())
}

/// After Execute, Query and Sync, PostgreSQL 18 reports idle with the implicit transaction still
/// open. Its writes would be lost, and its locks outlive the deadline.
pub fn finish_transaction() {
    unsafe {
        if ffi::IsTransactionState() {
            let outer = pg_sys::CurrentMemoryContext;
            pg_sys::CommitTransactionCommand();
            pg_sys::MemoryContextSwitchTo(outer);
        }
    }
}

/// Learns of what other sessions have committed, which an open transaction otherwise may not.
pub fn catch_up() {
    unsafe { pg_sys::AcceptInvalidationMessages() }
}

/// Has each cached plan analysed again before its next use.
pub fn forget_plans() {
    unsafe { pg_sys::ResetPlanCache() }
}

/// Drops cursors, advisory locks and sequence state. It needs no transaction.
pub fn drop_session_state() {
    unsafe {
        pg_sys::PortalHashTableDeleteAll();
        pg_sys::LockReleaseAll(pg_sys::USER_LOCKMETHOD as _, true);
        guarded(|| ffi::ResetSequenceCaches());
    }
}

/// Drops temporary tables and stops listening, when the transaction commits.
pub fn drop_session_objects() {
    unsafe {
        // A table's row in pg_class can have toasted parts.
        pg_sys::PushActiveSnapshot(pg_sys::GetCatalogSnapshot(pg_sys::RelationRelationId));
        pg_sys::ResetTempTableNamespace();
        pg_sys::PopActiveSnapshot();
        guarded(|| ffi::Async_UnlistenAll());
    }
}

/// Sleeps until the latch is set, for `time` at most, and honours a cancel or a shutdown.
pub fn wait(time: Duration) {
    let events = pg_sys::WL_LATCH_SET | pg_sys::WL_TIMEOUT | pg_sys::WL_EXIT_ON_PM_DEATH;
    unsafe {
        pg_sys::WaitLatch(
            pg_sys::MyLatch,
            events as i32,
            time.as_millis() as _,
            pg_sys::PG_WAIT_EXTENSION,
        );
        pg_sys::ResetLatch(pg_sys::MyLatch);
    }
    pg_sys::check_for_interrupts!();
}

/// Starts a thread on which no signal lands, since Postgres's handlers belong to the main one.
/// `work` must not call Postgres.
pub fn spawn<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> std::io::Result<std::thread::JoinHandle<T>> {
    // SAFETY: the sets are initialized by the calls that fill them.
    unsafe {
        let (mut all, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let thread = std::thread::Builder::new().spawn(work);
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        thread
    }
}

pub fn reload_config_file() {
    unsafe { pg_sys::ProcessConfigFile(pg_sys::GucContext::PGC_SIGHUP) }
}

/// Has SIGTERM end a background worker at its next [`wait`], with the status that restarts it
/// unless the server is stopping.
pub fn exit_on_sigterm() {
    unsafe extern "C-unwind" {
        fn die(signal: std::ffi::c_int);
        #[cfg_attr(feature = "pg18", link_name = "pqsignal_be")]
        fn pqsignal(signal: std::ffi::c_int, handler: unsafe extern "C-unwind" fn(std::ffi::c_int));
    }
    unsafe { pqsignal(libc::SIGTERM, die) }
}
