//! Our own SQL. It runs as a table's owner, like a foreign-key check, and our hooks let it pass.

use std::cell::{Cell, RefCell};
use std::ffi::c_int;

use foldhash::HashMap;
use pgrx::IntoDatum;
use pgrx::pg_sys::{self, Oid};

use super::row::Value;
use super::{c_string, catalog, string};

/// Which rows a statement sees.
#[derive(Clone, Copy, PartialEq)]
pub enum View {
    /// All that is committed, whatever the isolation level. For reading our own tables.
    Latest,
    /// What a new statement of this transaction would see. It may write.
    Transaction,
}

thread_local! {
    static RUNNING: Cell<bool> = const { Cell::new(false) };
    static PLANS: RefCell<HashMap<(String, Vec<Oid>), pg_sys::SPIPlanPtr>> = RefCell::default();
}

pub(super) fn is_running() -> bool {
    RUNNING.get()
}

/// One of the extension's tables, if it is installed.
pub fn own_table(name: &str) -> Option<Oid> {
    // SAFETY: a plain getter.
    assert!(unsafe { super::ffi::IsTransactionState() }, "the catalogs need a transaction");
    // SAFETY: plain lookups. Only the install script can have made a schema that the extension
    // was installed beside.
    catalog::is_installed().then(|| unsafe {
        pg_sys::get_relname_relid(
            c_string(name).as_ptr(),
            pg_sys::get_namespace_oid(c"deputy".as_ptr(), false),
        )
    })
}

pub fn argument<'a, T: IntoDatum>(value: T) -> Value<'a> {
    Value::new(T::type_oid(), -1, value.into_datum())
}

/// Runs `sql` as the owner of `table`. Returns the first column of the first row, as text.
/// Every name in `sql` must have its schema, since the search path is the agent's.
pub fn first_value(
    table: Oid,
    view: View,
    sql: &str,
    arguments: &[Value],
) -> Option<Option<String>> {
    let mut datums: Vec<_> =
        arguments.iter().map(|a| a.datum.unwrap_or(pg_sys::Datum::null())).collect();
    let nulls: Vec<u8> = arguments.iter().map(|a| if a.is_null() { b'n' } else { b' ' }).collect();
    let _running = Running::start();
    // SAFETY: the arrays match the plan's types. After an error, the abort that follows restores
    // the role, SPI and the snapshots.
    unsafe {
        let (mut role, mut flags) = (Oid::INVALID, 0);
        pg_sys::GetUserIdAndSecContext(&mut role, &mut flags);
        let as_owner =
            (pg_sys::SECURITY_LOCAL_USERID_CHANGE | pg_sys::SECURITY_NOFORCE_RLS) as c_int;
        pg_sys::SetUserIdAndSecContext(catalog::owner(table), flags | as_owner);
        // A catalog snapshot, unlike others, can be taken in parallel mode and fixes no isolation
        // level. For a table that is no catalog, it is always a fresh one.
        pg_sys::PushActiveSnapshot(match view {
            View::Latest => pg_sys::GetCatalogSnapshot(table),
            View::Transaction => pg_sys::GetTransactionSnapshot(),
        });
        pg_sys::SPI_connect();
        let plan = plan(sql, arguments.iter().map(|a| a.type_oid).collect());
        let status = pg_sys::SPI_execute_plan(
            plan,
            datums.as_mut_ptr(),
            nulls.as_ptr().cast(),
            view == View::Latest,
            0,
        );
        assert!(status > 0, "SPI failed with status {status}");
        let value = pg_sys::SPI_tuptable.as_ref().filter(|rows| rows.numvals > 0).map(|rows| {
            let text = pg_sys::SPI_getvalue(*rows.vals, rows.tupdesc, 1);
            (!text.is_null()).then(|| string(text))
        });
        pg_sys::SPI_finish();
        pg_sys::PopActiveSnapshot();
        pg_sys::SetUserIdAndSecContext(role, flags);
        value
    }
}

/// # Safety
/// SPI is connected.
unsafe fn plan(sql: &str, types: Vec<Oid>) -> pg_sys::SPIPlanPtr {
    let mut key = (sql.to_owned(), types);
    PLANS.with_borrow(|plans| plans.get(&key).copied()).unwrap_or_else(|| {
        // SAFETY: the caller's promise. A kept plan lives as long as the process.
        let plan = unsafe {
            let plan = pg_sys::SPI_prepare(
                c_string(sql).as_ptr(),
                key.1.len() as c_int,
                key.1.as_mut_ptr(),
            );
            pg_sys::SPI_keepplan(plan);
            plan
        };
        PLANS.with_borrow_mut(|plans| plans.insert(key, plan));
        plan
    })
}

struct Running(bool);

impl Running {
    fn start() -> Self {
        Self(RUNNING.replace(true))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        RUNNING.set(self.0);
    }
}
