//! Lookups in the system catalogs.

use std::ffi::c_int;

use pgrx::pg_sys::{self, Oid, SysCacheIdentifier};

use super::string;

/// Whether initdb made the object.
pub fn is_built_in(object: Oid) -> bool {
    object.to_u32() < pg_sys::FirstNormalObjectId
}

/// Whether the extension is installed in this database.
pub fn is_installed() -> bool {
    // SAFETY: the name is a C string.
    unsafe { pg_sys::get_extension_oid(c"pg_deputy".as_ptr(), true) != Oid::INVALID }
}

/// Whether `role` is a member of deputy_agent by any chain of grants that gives more than ADMIN.
/// It reads only shared catalogs, so it works before a database is chosen.
pub fn is_agent(role: Oid) -> bool {
    // SAFETY: plain lookups.
    let agent = unsafe { pg_sys::get_role_oid(c"deputy_agent".as_ptr(), true) };
    // SAFETY: as above.
    if agent == Oid::INVALID || unsafe { pg_sys::superuser_arg(role) } {
        return false;
    }
    let mut roles = vec![role];
    let mut next = 0;
    while let Some(&member) = roles.get(next).filter(|member| **member != agent) {
        for granted in granted_roles(member) {
            if !roles.contains(&granted) {
                roles.push(granted);
            }
        }
        next += 1;
    }
    next < roles.len()
}

fn granted_roles(member: Oid) -> Vec<Oid> {
    const CACHE: c_int = SysCacheIdentifier::AUTHMEMMEMROLE as c_int;
    // SAFETY: the list is pinned until it is released, and no column of pg_auth_members is null.
    unsafe {
        let none = pg_sys::Datum::null();
        let list = pg_sys::SearchSysCacheList(CACHE, 1, member.into(), none, none);
        let grants = (*list).members.as_slice((*list).n_members as usize);
        let roles = grants.iter().filter_map(|grant| {
            let column = |number| {
                pg_sys::SysCacheGetAttr(CACHE, &raw mut (**grant).tuple, number, &mut false).value()
                    as u32
            };
            // From 16 on: oid, roleid, member, grantor, admin_option, inherit_option, set_option.
            match cfg!(feature = "pg15") {
                true => Some(column(1)),
                false => (column(6) != 0 || column(7) != 0).then(|| column(2)),
            }
        });
        let roles = roles.map(Oid::from).collect();
        pg_sys::ReleaseCatCacheList(list);
        roles
    }
}

pub struct Function {
    pub schema: String,
    pub name: String,
    pub language: Language,
    pub volatility: Volatility,
    pub security_definer: bool,
    pub aggregate: bool,
    pub returns_set: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Language {
    /// Part of Postgres under another name, like a range type's constructor.
    Internal,
    C,
    Sql,
    Procedural,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Volatility {
    Immutable,
    Stable,
    Volatile,
}

pub fn function(function: Oid) -> Option<Function> {
    // SAFETY: the tuple is a pg_proc row.
    with_function(function, |tuple| unsafe {
        let row = &*pg_sys::GETSTRUCT(tuple).cast::<pg_sys::FormData_pg_proc>();
        Function {
            schema: string(pg_sys::get_namespace_name(row.pronamespace)),
            name: string(row.proname.data.as_ptr()),
            // The fixed oids of pg_language.dat.
            language: match row.prolang.to_u32() {
                12 => Language::Internal,
                13 => Language::C,
                14 => Language::Sql,
                _ => Language::Procedural,
            },
            volatility: match row.provolatile as u8 {
                b'i' => Volatility::Immutable,
                b's' => Volatility::Stable,
                _ => Volatility::Volatile,
            },
            security_definer: row.prosecdef,
            aggregate: row.prokind as u8 == b'a',
            returns_set: row.proretset,
        }
    })
}

/// The names of a function's input arguments, empty where one has none.
pub fn argument_names(function: Oid) -> Vec<String> {
    // SAFETY: each array that is returned is null or has `count` elements.
    with_function(function, |tuple| unsafe {
        let (mut types, mut names, mut modes) =
            (std::ptr::null_mut(), std::ptr::null_mut(), std::ptr::null_mut());
        let count = pg_sys::get_func_arg_info(tuple, &mut types, &mut names, &mut modes) as usize;
        let procedure = pg_sys::get_func_prokind(function) as u8 == b'p';
        (0..count)
            .filter(|i| procedure || modes.is_null() || !b"ot".contains(&(*modes.add(*i) as u8)))
            .map(|i| if names.is_null() { String::new() } else { string(*names.add(i)) })
            .collect()
    })
    .unwrap_or_default()
}

/// `name(types)`, with a schema where the search path needs one.
pub fn signature(function: Oid) -> String {
    // SAFETY: an unknown oid comes back as a number.
    unsafe { string(pg_sys::format_procedure(function)) }
}

fn with_function<T>(function: Oid, read: impl FnOnce(pg_sys::HeapTuple) -> T) -> Option<T> {
    // SAFETY: the tuple is pinned until it is released, or until the transaction aborts.
    unsafe {
        let tuple = pg_sys::SearchSysCache1(SysCacheIdentifier::PROCOID as c_int, function.into());
        (!tuple.is_null()).then(|| {
            let result = read(tuple);
            pg_sys::ReleaseSysCache(tuple);
            result
        })
    }
}

pub struct Relation {
    pub schema: String,
    pub name: String,
    pub is_view: bool,
}

pub fn relation(relation: Oid) -> Relation {
    // SAFETY: an unknown oid gives null names.
    unsafe {
        Relation {
            schema: string(pg_sys::get_namespace_name(pg_sys::get_rel_namespace(relation))),
            name: string(pg_sys::get_rel_name(relation)),
            is_view: pg_sys::get_rel_relkind(relation) as u8 == pg_sys::RELKIND_VIEW,
        }
    }
}

/// The top of a partition's tree, or else `relation` itself.
pub fn partition_root(relation: Oid) -> Oid {
    // SAFETY: plain lookups.
    unsafe {
        let root =
            || pgrx::direct_function_call(pg_sys::pg_partition_root, &[Some(relation.into())]);
        pg_sys::get_rel_relispartition(relation).then(root).flatten().unwrap_or(relation)
    }
}

pub fn column_number(relation: Oid, name: &str) -> Option<i16> {
    // SAFETY: a plain lookup.
    Some(unsafe { pg_sys::get_attnum(relation, super::c_string(name).as_ptr()) })
        .filter(|number| *number != 0)
}

/// Whether the current role may use any column of `relation` in any way.
pub fn is_granted(relation: Oid) -> bool {
    let any = (pg_sys::ACL_SELECT | pg_sys::ACL_INSERT | pg_sys::ACL_UPDATE) as pg_sys::AclMode;
    // SAFETY: plain lookups.
    unsafe {
        let role = pg_sys::GetUserId();
        pg_sys::pg_class_aclcheck(relation, role, any | pg_sys::ACL_DELETE as pg_sys::AclMode)
            == pg_sys::AclResult::ACLCHECK_OK
            || pg_sys::pg_attribute_aclcheck_all(
                relation,
                role,
                any,
                pg_sys::AclMaskHow::ACLMASK_ANY,
            ) == pg_sys::AclResult::ACLCHECK_OK
    }
}

/// Whether Postgres applies the table's policies to `role`.
pub fn row_security_applies(relation: Oid, role: Oid) -> bool {
    // SAFETY: a plain lookup, which raises no error with its last argument true.
    unsafe {
        pg_sys::check_enable_rls(relation, role, true)
            == pg_sys::CheckEnableRlsResult::RLS_ENABLED as c_int
    }
}

pub(super) fn owner(relation: Oid) -> Oid {
    // SAFETY: the relation stays open while its row is read.
    unsafe {
        (*pgrx::PgRelation::with_lock(relation, pg_sys::AccessShareLock as _).rd_rel).relowner
    }
}

/// The key columns of a primary key or unique constraint.
pub fn constraint_columns(constraint: Oid) -> Vec<i16> {
    // SAFETY: the index stays open while its row is read, and has `indnkeyatts` key columns.
    unsafe {
        let index = pg_sys::get_constraint_index(constraint);
        let index = pgrx::PgRelation::with_lock(index, pg_sys::AccessShareLock as _);
        (*index.rd_index).indkey.values.as_slice((*index.rd_index).indnkeyatts as usize).to_vec()
    }
}
