//! A plan that is being run, and a function that is being called.

use std::ffi::c_void;

use pgrx::pg_sys::ffi::pg_guard_ffi_boundary as guarded;
use pgrx::pg_sys::{self, Node, NodeTag, Oid};

use super::row::Value;
use super::tree::{self, Access, Params};
use super::{cells, ffi, items, node_as};

pub struct Plan<'a>(&'a pg_sys::QueryDesc, &'a pg_sys::PlannedStmt);

/// What planning learned, and each run of the plan must check. A folded or inlined call is gone
/// from the plan itself.
#[derive(Clone, Copy)]
pub enum Mark {
    /// It calls a function that `allow_function` opened.
    Function(Oid),
    /// It calls set_config, with the name in this bind value or else in a checked constant.
    SetConfig(Option<u32>),
    /// It calls current_setting with the name in this bind value.
    CurrentSetting(u32),
}

// Marks travel in the plan's invalItems, which is copied with it into caches. The plan cache
// ignores an item whose cache id it does not know, and real ids are not negative.
const FUNCTION: i32 = -0x7067_6401;
const SET_CONFIG: i32 = -0x7067_6402;
const CURRENT_SETTING: i32 = -0x7067_6403;

pub(super) fn encode(marks: &[Mark], notes: *mut pg_sys::List) -> *mut pg_sys::List {
    marks.iter().fold(notes, |notes, mark| match *mark {
        Mark::Function(function) => note(notes, FUNCTION, function.to_u32()),
        Mark::SetConfig(parameter) => note(notes, SET_CONFIG, parameter.unwrap_or(0)),
        Mark::CurrentSetting(parameter) => note(notes, CURRENT_SETTING, parameter),
    })
}

/// Appends an item for `invalItems`.
pub(super) fn note(notes: *mut pg_sys::List, kind: i32, value: u32) -> *mut pg_sys::List {
    // SAFETY: the item is allocated in the planner's context, and filled before it is listed.
    unsafe {
        let item =
            pg_sys::palloc(size_of::<pg_sys::PlanInvalItem>()).cast::<pg_sys::PlanInvalItem>();
        item.write(pg_sys::PlanInvalItem {
            type_: NodeTag::T_PlanInvalItem,
            cacheId: kind,
            hashValue: value,
        });
        pg_sys::lappend(notes, item.cast())
    }
}

// SAFETY, for the methods below: each list holds the type that plannodes.h gives it.
impl<'a> Plan<'a> {
    pub(super) fn new(query: &'a pg_sys::QueryDesc) -> Self {
        // SAFETY: a QueryDesc always has a plan.
        Self(query, unsafe { &*query.plannedstmt })
    }

    pub fn accesses(&self) -> impl Iterator<Item = Access<'a>> {
        #[cfg(feature = "pg15")]
        let permissions = std::ptr::null_mut();
        #[cfg(not(feature = "pg15"))]
        let permissions = self.1.permInfos;
        unsafe { items(self.1.rtable).filter_map(move |entry| Access::new(entry, permissions)) }
    }

    pub fn writes(&self) -> bool {
        self.1.commandType != pg_sys::CmdType::CMD_SELECT || self.1.hasModifyingCTE
    }

    /// The tables that it writes, with their partitions and inheritance children.
    pub fn targets(&self) -> impl Iterator<Item = Oid> {
        unsafe {
            let entries = cells(self.1.rtable);
            cells(self.1.resultRelations)
                .iter()
                .filter_map(|index| entries.get(index.int_value as usize - 1))
                .map(|entry| (*entry.ptr_value.cast::<pg_sys::RangeTblEntry>()).relid)
        }
    }

    pub fn marks(&self) -> impl Iterator<Item = Mark> {
        unsafe { items::<pg_sys::PlanInvalItem>(self.1.invalItems) }.filter_map(|item| {
            match item.cacheId {
                FUNCTION => Some(Mark::Function(item.hashValue.into())),
                SET_CONFIG => {
                    Some(Mark::SetConfig(Some(item.hashValue).filter(|number| *number != 0)))
                }
                CURRENT_SETTING => Some(Mark::CurrentSetting(item.hashValue)),
                _ => None,
            }
        })
    }

    pub fn params(&self) -> Params<'a> {
        unsafe { Params::new(self.0.params) }
    }

    /// The rows that the last run returned or wrote.
    pub fn rows(&self) -> u64 {
        unsafe { self.0.estate.as_ref() }.map_or(0, |state| state.es_processed)
    }
}

pub struct Call<'a>(&'a pg_sys::FmgrInfo);

impl<'a> Call<'a> {
    pub(super) fn new(function: &'a pg_sys::FmgrInfo) -> Self {
        Self(function)
    }

    pub fn function(&self) -> Oid {
        self.0.fn_oid
    }

    /// The arguments of a call in the client's own statement. The hook is not shown them, so they
    /// are computed again, and `None` says that they might then come out differently.
    pub fn arguments(&self) -> Option<Vec<Value<'a>>> {
        // SAFETY: the expressions need no row and no plan, only the portal's bind values. The
        // results live in the current memory context, which outlasts the hook.
        unsafe {
            let call = node_as::<pg_sys::FuncExpr>(self.0.fn_expr, NodeTag::T_FuncExpr)?;
            let arguments = call.args.cast::<Node>();
            if guarded(|| varies(arguments, std::ptr::null_mut()))
                || pg_sys::contain_mutable_functions(arguments)
            {
                return None;
            }
            let context = pg_sys::CreateStandaloneExprContext();
            (*context).ecxt_param_list_info = pg_sys::ActivePortal.as_ref()?.portalParams;
            items::<Node>(call.args)
                .map(|argument| {
                    let argument = std::ptr::from_ref(argument).cast_mut();
                    let state = pg_sys::ExecInitExpr(argument.cast(), std::ptr::null_mut());
                    let (evaluate, mut is_null) = ((*state).evalfunc?, false);
                    let datum = guarded(|| evaluate(state, context, &mut is_null));
                    Some(Value::new(pg_sys::exprType(argument), -1, (!is_null).then_some(datum)))
                })
                .collect()
        }
    }
}

/// Whether an expression holds anything but constants, bind values, and calls and casts on them.
unsafe extern "C-unwind" fn varies(node: *mut Node, context: *mut c_void) -> bool {
    use NodeTag::*;
    // SAFETY: the walker passes nodes.
    unsafe {
        match node.as_ref().map(|node| node.type_) {
            None => false,
            Some(T_Param) => tree::parameter(node).is_none(),
            Some(
                T_List | T_Const | T_FuncExpr | T_OpExpr | T_RelabelType | T_CoerceViaIO
                | T_CoerceToDomain | T_ArrayExpr | T_ArrayCoerceExpr | T_RowExpr,
            ) => ffi::expression_tree_walker(node, varies, context),
            Some(_) => true,
        }
    }
}
