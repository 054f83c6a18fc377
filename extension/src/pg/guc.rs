//! Postgres's settings.

use std::cell::Cell;
use std::ffi::{c_int, c_void};

use pgrx::pg_sys::{self, GucAction, GucContext, GucSource};

use super::{bytes, c_string};

/// How a value is set.
#[derive(Clone, Copy)]
pub enum As {
    /// As in a startup packet: RESET returns to it.
    Startup,
    /// As by SET.
    Session,
    /// Beyond the session's reach.
    Forced,
}

// SAFETY, for this file: names and values are C strings that Postgres copies, and what it returns
// is copied before the next call.

pub fn value(name: &str) -> Option<Vec<u8>> {
    unsafe { bytes(pg_sys::GetConfigOption(c_string(name).as_ptr(), true, false)) }
        .map(<[u8]>::to_vec)
}

/// What RESET would give.
pub fn reset_value(name: &str) -> Option<Vec<u8>> {
    value(name)?;
    Some(
        unsafe { bytes(pg_sys::GetConfigOptionResetString(c_string(name).as_ptr())) }
            .unwrap_or_default()
            .to_vec(),
    )
}

pub fn integer(name: &str) -> Option<i32> {
    String::from_utf8(value(name)?).ok()?.parse().ok()
}

/// `None` resets it. A bad value raises Postgres's own error.
pub fn set(name: &str, value: Option<&[u8]>, how: As) {
    let (context, source) = match how {
        As::Startup => (GucContext::PGC_BACKEND, GucSource::PGC_S_CLIENT),
        As::Session => (GucContext::PGC_USERSET, GucSource::PGC_S_SESSION),
        As::Forced => (GucContext::PGC_SUSET, GucSource::PGC_S_OVERRIDE),
    };
    set_with(name, value, context, source, GucAction::GUC_ACTION_SET);
}

/// RESET ALL, and the role too, which the owner's code may have set.
pub fn reset_all() {
    unsafe {
        pg_sys::ResetAllOptions();
        if pg_sys::GetOuterUserId() != pg_sys::GetSessionUserId() {
            set("role", Some(b"none"), As::Session);
        }
    }
}

/// Sends ParameterStatus for what has changed since Postgres last did.
pub fn report_changes() {
    unsafe { pg_sys::ReportChangedGUCOptions() }
}

/// Runs `work` under `settings`, as a function's SET clause would.
pub fn with<T>(settings: &[(&str, &str)], work: impl FnOnce() -> T) -> T {
    let level = unsafe { pg_sys::NewGUCNestLevel() };
    for (name, value) in settings {
        set_with(
            name,
            Some(value.as_bytes()),
            GucContext::PGC_SUSET,
            GucSource::PGC_S_SESSION,
            GucAction::GUC_ACTION_SAVE,
        );
    }
    let result = work();
    unsafe { pg_sys::AtEOXact_GUC(true, level) };
    result
}

pub fn reserve_prefix(prefix: &str) {
    unsafe { pg_sys::MarkGUCPrefixReserved(c_string(prefix).as_ptr()) }
}

fn set_with(
    name: &str,
    value: Option<&[u8]>,
    context: GucContext::Type,
    source: GucSource::Type,
    action: GucAction::Type,
) {
    let value = value.map(c_string);
    let value = value.as_ref().map_or(std::ptr::null(), |value| value.as_ptr());
    unsafe {
        pg_sys::set_config_option(
            c_string(name).as_ptr(),
            value,
            context,
            source,
            action,
            true,
            pgrx::PgLogLevel::ERROR as c_int,
            false,
        )
    };
}

/// How many settings can have a ceiling.
pub const CEILINGS: usize = 9;

thread_local! {
    static CEILING: [Cell<i32>; CEILINGS] = const { [const { Cell::new(0) }; CEILINGS] };
}

/// From now on a value above `ceiling`, or 0 for "no limit", becomes `ceiling`, however it is
/// set. Only a check hook sees them all, so the integer setting `name` is given one.
pub fn put_ceiling(slot: usize, name: &str, ceiling: i32) {
    const HOOKS: [pg_sys::GucIntCheckHook; CEILINGS] = [
        Some(cap::<0>),
        Some(cap::<1>),
        Some(cap::<2>),
        Some(cap::<3>),
        Some(cap::<4>),
        Some(cap::<5>),
        Some(cap::<6>),
        Some(cap::<7>),
        Some(cap::<8>),
    ];
    CEILING.with(|ceilings| ceilings[slot].set(ceiling));
    // SAFETY: the record is this process's own, and is of the type that it says.
    unsafe {
        let setting = find(name);
        assert!(
            !setting.is_null() && (*setting).vartype == pg_sys::config_type::PGC_INT,
            "{name} is not an integer setting"
        );
        let hook = &mut (*setting.cast::<pg_sys::config_int>()).check_hook;
        assert!(hook.is_none(), "{name} already has a check hook");
        *hook = HOOKS[slot];
    }
}

unsafe extern "C-unwind" fn cap<const SLOT: usize>(
    value: *mut c_int,
    _: *mut *mut c_void,
    _: GucSource::Type,
) -> bool {
    let ceiling = CEILING.with(|ceilings| ceilings[SLOT].get());
    // SAFETY: a check hook may change the proposed value.
    unsafe {
        if ceiling > 0 && !(1..=ceiling).contains(&*value) {
            *value = ceiling;
        }
    }
    true
}

fn find(name: &str) -> *mut pg_sys::config_generic {
    #[cfg(feature = "pg15")]
    return unsafe {
        std::slice::from_raw_parts(
            pg_sys::get_guc_variables(),
            pg_sys::GetNumConfigOptions() as usize,
        )
        .iter()
        .copied()
        .find(|setting| bytes((**setting).name) == Some(name.as_bytes()))
        .unwrap_or(std::ptr::null_mut())
    };
    #[cfg(not(feature = "pg15"))]
    return unsafe {
        pg_sys::find_option(c_string(name).as_ptr(), false, true, pgrx::PgLogLevel::ERROR as c_int)
    };
}
