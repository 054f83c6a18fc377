//! Entry points whose calling conventions `#[pg_extern]` does not cover.

use pgrx::pg_sys::{self, Datum, FunctionCallInfo, NodeTag};
use pgrx::{Spi, pg_guard};

use super::row::RowChange;
use super::{bytes, items, node_as};

/// Declares a function with the version-1 calling convention.
macro_rules! v1 {
    ($(#[$doc:meta])* $info:ident, fn $name:ident($call:ident) $body:block) => {
        #[unsafe(no_mangle)]
        extern "C" fn $info() -> &'static pg_sys::Pg_finfo_record {
            &pg_sys::Pg_finfo_record { api_version: 1 }
        }

        $(#[$doc])*
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($call: FunctionCallInfo) -> Datum {
            // SAFETY: Postgres passes a valid call, with the arguments that the script declares.
            unsafe { pg_sys::panic::pgrx_extern_c_guard(|| $body) }
        }
    };
}

v1!(pg_finfo_row_changed, fn row_changed(call) {
    let change = node_as((*call).context, NodeTag::T_TriggerData).and_then(RowChange::new);
    crate::rows::changed(&change.unwrap_or_else(|| pgrx::error!("deputy.row_changed must be an AFTER ROW trigger")));
    Datum::null()
});

v1!(
    /// Tells every backend, on standbys too, that one of our tables changed when this commits.
    pg_finfo_announce_change, fn announce_change(call) {
    if let Some(trigger) = node_as::<pg_sys::TriggerData>((*call).context, NodeTag::T_TriggerData) {
        pg_sys::CacheInvalidateRelcache(trigger.tg_relation);
    }
    Datum::null()
});

v1!(pg_finfo_before_drop, fn before_drop(call) {
    let drop = node_as::<pg_sys::EventTriggerData>((*call).context, NodeTag::T_EventTriggerData)
        .and_then(|event| node_as::<pg_sys::DropStmt>(event.parsetree, NodeTag::T_DropStmt));
    // If the drop is then refused, this is rolled back with it.
    if let Some(drop) = drop
        && drop.behavior == pg_sys::DropBehavior::DROP_CASCADE
        && items::<pg_sys::String>(drop.objects).any(|name| bytes(name.sval) == Some(b"pg_deputy"))
    {
        Spi::run("SELECT deputy.close_tables()").unwrap_or_else(|error| pgrx::error!("{error}"));
    }
    Datum::null()
});

v1!(
    /// A planner support function that replaces a call without arguments by its result.
    pg_finfo_fold_now, fn fold_now(call) {
    let request = pgrx::fcinfo::pg_getarg_datum_raw(call, 0).cast_mut_ptr();
    node_as::<pg_sys::SupportRequestSimplify>(request, NodeTag::T_SupportRequestSimplify).map_or(Datum::null(), |request| {
        let value = pg_sys::OidFunctionCall0Coll((*request.fcall).funcid, pg_sys::InvalidOid);
        pg_sys::makeBoolConst(value.value() != 0, false).into()
    })
});

#[pg_guard]
#[unsafe(no_mangle)]
extern "C-unwind" fn pg_deputy_keys_main(_argument: Datum) {
    crate::keys::worker::run();
}
