//! The planner's statistics, without the values in them.

use pgrx::pg_sys::{self, Oid, SysCacheIdentifier};

/// Fills in a column's statistics with its width, nulls, distinct count and correlation alone.
pub fn without_values(
    relation: Oid,
    column: i16,
    inherited: bool,
    found: &mut pg_sys::VariableStatData,
) {
    unsafe extern "C-unwind" fn free(tuple: pg_sys::HeapTuple) {
        // SAFETY: the tuple is the copy made below.
        unsafe { super::ffi::heap_freetuple(tuple) }
    }
    // SAFETY: only the copy is changed, in its fixed part. A slot of kind 0 is never read.
    unsafe {
        let tuple = pg_sys::SearchSysCache3(
            SysCacheIdentifier::STATRELATTINH as i32,
            relation.into(),
            column.into(),
            inherited.into(),
        );
        if tuple.is_null() {
            return;
        }
        let copy = pg_sys::heap_copytuple(tuple);
        pg_sys::ReleaseSysCache(tuple);
        let row = &mut *pg_sys::GETSTRUCT(copy).cast::<pg_sys::FormData_pg_statistic>();
        for kind in [
            &mut row.stakind1,
            &mut row.stakind2,
            &mut row.stakind3,
            &mut row.stakind4,
            &mut row.stakind5,
        ] {
            if *kind != pg_sys::STATISTIC_KIND_CORRELATION as i16 {
                *kind = 0;
            }
        }
        found.statsTuple = copy;
        found.freefunc = Some(free);
        found.acl_ok = false;
    }
}
