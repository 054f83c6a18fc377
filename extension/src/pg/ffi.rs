//! C functions that pgrx does not bind, and those that we must call without its guard.
//!
//! The guard catches an error and raises it anew without its position, context and constraint
//! name. An error that merely passes through a hook must stay as it is.

use std::ffi::{c_char, c_int, c_void};

use pgrx::pg_sys::*;

pub type Walker = unsafe extern "C-unwind" fn(*mut Node, *mut c_void) -> bool;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct CommMethods {
    comm_reset: *const c_void,
    pub flush: unsafe extern "C-unwind" fn() -> c_int,
    other: [*const c_void; 2],
    pub putmessage: unsafe extern "C-unwind" fn(c_char, *const c_char, usize) -> c_int,
    putmessage_noblock: *const c_void,
}

/// The start of `Port` in libpq-be.h. The one that pgrx has is wrong for PostgreSQL 17.
#[repr(C)]
pub struct Port {
    pub sock: c_int,
    noblock: bool,
    proto: u32,
    addresses: [SockAddr; 2],
    remote_host: *mut c_char,
    remote_hostname: *mut c_char,
    remote_hostname_resolv: c_int,
    remote_hostname_errcode: c_int,
    remote_port: *mut c_char,
    #[cfg(any(feature = "pg15", feature = "pg16"))]
    can_accept_connections: c_int,
    #[cfg(feature = "pg18")]
    local_host: [c_char; 64],
    database_name: *mut c_char,
    pub user_name: *mut c_char,
    pub cmdline_options: *mut c_char,
    pub guc_options: *mut List,
}

#[repr(C)]
struct SockAddr(libc::sockaddr_storage, libc::socklen_t);

/// `USER_TIMEOUT` of timeout.h.
pub const USER_TIMEOUT: c_int = if cfg!(any(feature = "pg15", feature = "pg16")) { 12 } else { 13 };

unsafe extern "C-unwind" {
    pub static mut PqCommMethods: *const CommMethods;

    pub fn standard_planner(
        parse: *mut Query,
        text: *const c_char,
        options: c_int,
        params: ParamListInfo,
    ) -> *mut PlannedStmt;
    pub fn standard_ExecutorStart(query: *mut QueryDesc, flags: c_int);
    pub fn standard_ExecutorRun(
        query: *mut QueryDesc,
        direction: ScanDirection::Type,
        count: u64,
        #[cfg(not(feature = "pg18"))] once: bool,
    );
    pub fn standard_ExecutorFinish(query: *mut QueryDesc);
    pub fn standard_ProcessUtility(
        plan: *mut PlannedStmt,
        text: *const c_char,
        read_only_tree: bool,
        context: ProcessUtilityContext::Type,
        params: ParamListInfo,
        environment: *mut QueryEnvironment,
        dest: *mut DestReceiver,
        completion: *mut QueryCompletion,
    );

    #[cfg_attr(not(feature = "pg15"), link_name = "expression_tree_walker_impl")]
    pub fn expression_tree_walker(node: *mut Node, walker: Walker, context: *mut c_void) -> bool;
    #[cfg_attr(not(feature = "pg15"), link_name = "expression_tree_mutator_impl")]
    pub fn expression_tree_mutator(
        node: *mut Node,
        mutator: unsafe extern "C-unwind" fn(*mut Node, *mut c_void) -> *mut Node,
        context: *mut c_void,
    ) -> *mut Node;
    #[cfg_attr(not(feature = "pg15"), link_name = "query_tree_walker_impl")]
    pub fn query_tree_walker(
        query: *mut Query,
        walker: Walker,
        context: *mut c_void,
        flags: c_int,
    ) -> bool;
    pub fn check_functions_in_node(
        node: *mut Node,
        checker: unsafe extern "C-unwind" fn(Oid, *mut c_void) -> bool,
        context: *mut c_void,
    ) -> bool;

    pub fn RegisterTimeout(id: c_int, handler: unsafe extern "C" fn()) -> c_int;
    pub fn GetCurrentTimestamp() -> TimestampTz;
    pub fn enable_timeout_at(id: c_int, time: TimestampTz);
    pub fn disable_timeout(id: c_int, keep_indicator: bool);
    pub fn SetLatch(latch: *mut Latch);

    pub fn bms_is_member(member: c_int, set: *const Bitmapset) -> bool;
    pub fn makeBoolConst(value: bool, is_null: bool) -> *mut Node;
    pub fn IsTransactionState() -> bool;
    pub fn InNoForceRLSOperation() -> bool;
    pub fn GetCurrentSubTransactionId() -> SubTransactionId;
    pub fn heap_freetuple(tuple: HeapTuple);
    pub fn ResetSequenceCaches();
    pub fn Async_UnlistenAll();
    pub fn datumIsEqual(a: Datum, b: Datum, by_value: bool, length: c_int) -> bool;
    pub fn pg_trigger_depth(call: FunctionCallInfo) -> Datum;

    pub fn initStringInfo(buffer: *mut StringInfoData);
    pub fn pq_startmsgread();
    pub fn pq_endmsgread();
    pub fn pq_peekbyte() -> c_int;
    pub fn pq_getbyte() -> c_int;
    pub fn pq_getmessage(body: *mut StringInfoData, longest: c_int) -> c_int;

    pub fn errstart(level: c_int, domain: *const c_char) -> bool;
    pub fn errfinish(file: *const c_char, line: c_int, function: *const c_char);
    pub fn errmsg_internal(format: *const c_char, ...) -> c_int;
    pub fn errdetail_internal(format: *const c_char, ...) -> c_int;
    pub fn errhidestmt(hide: bool) -> c_int;
    pub fn errhidecontext(hide: bool) -> c_int;
    pub fn geterrcode() -> c_int;
}
