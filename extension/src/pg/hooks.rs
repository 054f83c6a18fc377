//! Postgres's hooks. Each one dispatches and chains. Our side runs inside `guard`; the chained
//! call runs outside it, from a frame that an error may jump over.

use std::ffi::{c_char, c_int, c_void};
use std::sync::OnceLock;

use pgrx::pg_sys::panic::pgrx_extern_c_guard as guard;
use pgrx::pg_sys::{self, libpq, *};

use super::client::Startup;
use super::plan::{Call, Plan};
use super::{
    client, ffi, log, policies, rechecks, scans, server, shared, shortcuts, signatures, sql,
    statistics, tree, utility,
};
use crate::session::is_confined;
use crate::{config, confine, frames, scrub, session, statement};

struct Previous {
    authentication: libpq::ClientAuthentication_hook_type,
    analyze: post_parse_analyze_hook_type,
    planner: planner_hook_type,
    relation_info: get_relation_info_hook_type,
    relation_stats: get_relation_stats_hook_type,
    index_stats: get_index_stats_hook_type,
    paths: set_rel_pathlist_hook_type,
    start: ExecutorStart_hook_type,
    run: ExecutorRun_hook_type,
    finish: ExecutorFinish_hook_type,
    utility: ProcessUtility_hook_type,
    access: object_access_hook_type,
    needs_fmgr: needs_fmgr_hook_type,
    fmgr: fmgr_hook_type,
    log: emit_log_hook_type,
    shmem_request: shmem_request_hook_type,
    shmem_startup: shmem_startup_hook_type,
}

static PREVIOUS: OnceLock<Previous> = OnceLock::new();

/// The hook that was there before ours.
macro_rules! previous {
    ($hook:ident) => {
        PREVIOUS.get().and_then(|previous| previous.$hook)
    };
}

/// Runs in the postmaster, once.
pub fn install() {
    macro_rules! replace {
        ($hook:path, $ours:ident) => {
            // SAFETY: the postmaster has one thread.
            unsafe { (&raw mut $hook).replace(Some($ours)) }
        };
    }
    PREVIOUS.get_or_init(|| Previous {
        authentication: replace!(libpq::ClientAuthentication_hook, authenticated),
        analyze: replace!(post_parse_analyze_hook, analyzed),
        planner: replace!(planner_hook, plan),
        relation_info: replace!(get_relation_info_hook, relation_info),
        relation_stats: replace!(get_relation_stats_hook, relation_stats),
        index_stats: replace!(get_index_stats_hook, index_stats),
        paths: replace!(set_rel_pathlist_hook, paths),
        start: replace!(ExecutorStart_hook, start),
        run: replace!(ExecutorRun_hook, run),
        finish: replace!(ExecutorFinish_hook, finish),
        utility: replace!(ProcessUtility_hook, process_utility),
        access: replace!(object_access_hook, access),
        needs_fmgr: replace!(needs_fmgr_hook, needs_fmgr),
        fmgr: replace!(fmgr_hook, fmgr),
        log: replace!(emit_log_hook, emit_log),
        shmem_request: replace!(shmem_request_hook, shmem_request),
        shmem_startup: replace!(shmem_startup_hook, shmem_startup),
    });
}

/// Adds the callbacks that only a confined session needs.
pub fn watch_session() {
    use SysCacheIdentifier::{AUTHMEMROLEMEM, AUTHOID, NAMESPACEOID, PROCOID};
    // SAFETY: the callbacks are static and take no argument.
    unsafe {
        RegisterXactCallback(Some(transaction), std::ptr::null_mut());
        before_shmem_exit(Some(exiting), Datum::null());
        RegisterSubXactCallback(Some(subtransaction), std::ptr::null_mut());
        CacheRegisterRelcacheCallback(Some(relation_changed), Datum::null());
        for cache in [AUTHMEMROLEMEM, AUTHOID, NAMESPACEOID, PROCOID] {
            CacheRegisterSyscacheCallback(cache as c_int, Some(catalog_changed), Datum::null());
        }
    }
    client::watch_ready();
}

/// Whether the agent or the owner's code is at work, and not our own SQL.
fn watching() -> bool {
    is_confined() && !sql::is_running()
}

// SAFETY, for each hook below: Postgres passes valid pointers, and the previous hook gets them
// unchanged.

unsafe extern "C-unwind" fn authenticated(port: *mut libpq::be::Port, status: c_int) {
    unsafe {
        if let Some(previous) = previous!(authentication) {
            previous(port, status);
        }
        if status == STATUS_OK as c_int {
            guard(|| session::log_in(Startup::new(&mut *port.cast())));
        }
    }
}

unsafe extern "C-unwind" fn analyzed(
    state: *mut ParseState,
    query: *mut Query,
    jumble: *mut JumbleState,
) {
    unsafe {
        if watching() {
            guard(|| confine::analyzed(tree::Query::new(&*query)));
        }
        if let Some(previous) = previous!(analyze) {
            previous(state, query, jumble);
        }
    }
}

unsafe extern "C-unwind" fn plan(
    query: *mut Query,
    text: *const c_char,
    mut options: c_int,
    params: ParamListInfo,
) -> *mut PlannedStmt {
    unsafe {
        let planner = previous!(planner).unwrap_or(ffi::standard_planner);
        if !watching() {
            return planner(query, text, options, params);
        }
        let (marks, parallel) = guard(|| {
            let outlook = confine::planning(tree::Query::new(&*query), tree::Params::new(params));
            // A cursor over one table must stay a plain scan, for WHERE CURRENT OF.
            let is_cursor = options & CURSOR_OPT_FAST_PLAN as c_int != 0;
            let notes = policies::prepare(query, params, !is_cursor);
            (super::plan::encode(&outlook.marks, notes), outlook.parallel)
        });
        if !parallel {
            options &= !(CURSOR_OPT_PARALLEL_OK as c_int);
        }
        let planned = planner(query, text, options, params);
        guard(|| {
            (*planned).invalItems = list_concat((*planned).invalItems, marks);
            rechecks::put_policies_first(&*planned, |table| config::parent_key(table).is_some());
        });
        planned
    }
}

unsafe extern "C-unwind" fn relation_info(
    root: *mut PlannerInfo,
    relation: Oid,
    inherited: bool,
    info: *mut RelOptInfo,
) {
    unsafe {
        if let Some(previous) = previous!(relation_info) {
            previous(root, relation, inherited, info);
        }
        if watching() {
            guard(|| {
                if !(*info).statlist.is_null() && confine::hides_statistics(relation) {
                    (*info).statlist = std::ptr::null_mut();
                }
                shortcuts::skip_other_indexes(&*root, &mut *info);
            });
        }
    }
}

unsafe extern "C-unwind" fn relation_stats(
    root: *mut PlannerInfo,
    entry: *mut RangeTblEntry,
    column: AttrNumber,
    found: *mut VariableStatData,
) -> bool {
    unsafe {
        if watching()
            && (*entry).rtekind == RTEKind::RTE_RELATION
            && guard(|| confine::hides_statistics((*entry).relid))
        {
            guard(|| statistics::without_values((*entry).relid, column, (*entry).inh, &mut *found));
            return true;
        }
        previous!(relation_stats).is_some_and(|previous| previous(root, entry, column, found))
    }
}

unsafe extern "C-unwind" fn index_stats(
    root: *mut PlannerInfo,
    index: Oid,
    column: AttrNumber,
    found: *mut VariableStatData,
) -> bool {
    unsafe {
        if watching() && guard(|| confine::hides_statistics(IndexGetRelation(index, false))) {
            guard(|| statistics::without_values(index, column, false, &mut *found));
            return true;
        }
        previous!(index_stats).is_some_and(|previous| previous(root, index, column, found))
    }
}

unsafe extern "C-unwind" fn paths(
    root: *mut PlannerInfo,
    relation: *mut RelOptInfo,
    index: Index,
    entry: *mut RangeTblEntry,
) {
    unsafe {
        if let Some(previous) = previous!(paths) {
            previous(root, relation, index, entry);
        }
        if watching()
            && (*root).qual_security_level > 0
            && (*entry).rtekind == RTEKind::RTE_RELATION
        {
            guard(|| {
                scans::put_policies_first(root, &mut *relation);
                shortcuts::trust_parents_key(&*root, &*relation, &*entry, config::parent_key);
            });
        }
    }
}

unsafe extern "C-unwind" fn start(query: *mut QueryDesc, flags: c_int) {
    unsafe {
        let mut owners = None;
        if watching() {
            owners = guard(|| {
                statement::starting(&Plan::new(&*query));
                policies::bind(query)
            });
        } else if server::is_parallel_worker() {
            guard(crate::limits::start_worker);
        }
        previous!(start).unwrap_or(ffi::standard_ExecutorStart)(query, flags);
        if let Some(memory) = owners {
            guard(|| policies::adopt(query, memory));
        }
    }
}

unsafe extern "C-unwind" fn run(
    query: *mut QueryDesc,
    direction: ScanDirection::Type,
    count: u64,
    #[cfg(not(feature = "pg18"))] once: bool,
) {
    unsafe {
        let run = || {
            previous!(run).unwrap_or(ffi::standard_ExecutorRun)(
                query,
                direction,
                count,
                #[cfg(not(feature = "pg18"))]
                once,
            )
        };
        if !watching() {
            return run();
        }
        let role = guard(|| statement::running(&Plan::new(&*query)));
        if role == statement::Role::Cascade {
            log::without_row_values(run);
        } else {
            run();
        }
        guard(|| statement::ran(&Plan::new(&*query), role));
    }
}

unsafe extern "C-unwind" fn finish(query: *mut QueryDesc) {
    unsafe {
        let top = watching() && Plan::new(&*query).writes() && guard(statement::enter);
        previous!(finish).unwrap_or(ffi::standard_ExecutorFinish)(query);
        if top {
            guard(statement::end);
        }
    }
}

unsafe extern "C-unwind" fn process_utility(
    plan: *mut PlannedStmt,
    text: *const c_char,
    read_only_tree: bool,
    context: ProcessUtilityContext::Type,
    params: ParamListInfo,
    environment: *mut QueryEnvironment,
    dest: *mut DestReceiver,
    completion: *mut QueryCompletion,
) {
    use confine::Handling;
    unsafe {
        let handling = match watching() {
            true => guard(|| {
                confine::utility(utility::read((*plan).utilityStmt), tree::Params::new(params))
            }),
            false => Handling::Run,
        };
        if handling != Handling::Done {
            previous!(utility).unwrap_or(ffi::standard_ProcessUtility)(
                plan,
                text,
                read_only_tree,
                context,
                params,
                environment,
                dest,
                completion,
            );
        }
        if handling == Handling::RunAsStatement {
            guard(statement::end);
        }
    }
}

unsafe extern "C-unwind" fn access(
    access: ObjectAccessType::Type,
    class: Oid,
    object: Oid,
    part: c_int,
    argument: *mut c_void,
) {
    unsafe {
        if access == ObjectAccessType::OAT_FUNCTION_EXECUTE
            && watching()
            && server::is_outside_statement()
        {
            guard(confine::called_outside_statement);
        }
        if let Some(previous) = previous!(access) {
            previous(access, class, object, part, argument);
        }
    }
}

unsafe extern "C-unwind" fn needs_fmgr(function: Oid) -> bool {
    unsafe {
        (watching() && guard(|| frames::is_tracked(function)))
            || previous!(needs_fmgr).is_some_and(|previous| previous(function))
    }
}

unsafe extern "C-unwind" fn fmgr(
    event: FmgrHookEventType::Type,
    function: *mut FmgrInfo,
    private: *mut pg_sys::Datum,
) {
    unsafe {
        // An error at the start is followed by no other event, so a frame is pushed last.
        let starting = event == FmgrHookEventType::FHET_START;
        if watching() && !starting {
            guard(frames::leave);
        }
        if let Some(previous) = previous!(fmgr) {
            previous(event, function, private);
        }
        if watching() && starting {
            guard(|| frames::enter(&Call::new(&*function)));
        }
    }
}

unsafe extern "C-unwind" fn emit_log(error: *mut ErrorData) {
    unsafe {
        // Only a client can have sent a token.
        if !MyProcPort.is_null() {
            guard(|| scrub::log_entry(&mut log::Entry::new(&mut *error)));
        }
        if let Some(previous) = previous!(log) {
            previous(error);
        }
    }
}

unsafe extern "C-unwind" fn shmem_request() {
    unsafe {
        if let Some(previous) = previous!(shmem_request) {
            previous();
        }
        guard(shared::request);
        guard(signatures::request);
    }
}

unsafe extern "C-unwind" fn shmem_startup() {
    unsafe {
        if let Some(previous) = previous!(shmem_startup) {
            previous();
        }
        guard(shared::attach);
        guard(signatures::attach);
    }
}

unsafe extern "C-unwind" fn transaction(event: XactEvent::Type, _: *mut c_void) {
    unsafe {
        guard(|| match event {
            XactEvent::XACT_EVENT_PRE_COMMIT => statement::before_commit(),
            XactEvent::XACT_EVENT_PRE_PREPARE => confine::preparing_transaction(),
            XactEvent::XACT_EVENT_COMMIT => session::transaction_ended(true),
            XactEvent::XACT_EVENT_ABORT => session::transaction_ended(false),
            _ => {}
        });
    }
}

unsafe extern "C-unwind" fn subtransaction(
    event: SubXactEvent::Type,
    id: SubTransactionId,
    _: SubTransactionId,
    _: *mut c_void,
) {
    if event == SubXactEvent::SUBXACT_EVENT_ABORT_SUB {
        unsafe { guard(|| statement::subtransaction_aborted(id)) }
    }
}

unsafe extern "C-unwind" fn relation_changed(_: pg_sys::Datum, relation: Oid) {
    unsafe { guard(|| config::relation_changed(Some(relation).filter(|oid| *oid != InvalidOid))) }
}

unsafe extern "C-unwind" fn catalog_changed(_: pg_sys::Datum, _: c_int, _: u32) {
    unsafe { guard(config::forget) }
}

unsafe extern "C-unwind" fn exiting(_: c_int, _: pg_sys::Datum) {
    unsafe { guard(session::detach) }
}
