//! Turns each policy's call for the owner into a bind value, which is filled in at each run.
//!
//! So no plan holds an identity, the call is made once and not for each row, and parallel workers
//! get its result. A subquery would do the same, but planning and starting one costs about as much
//! as a point read. Where this does not run, the call itself still gives the right rows.

use std::ffi::c_void;
use std::ptr::null_mut;

use pgrx::pg_sys::ffi::pg_guard_ffi_boundary as guarded;
use pgrx::pg_sys::panic::pgrx_extern_c_guard as guard;
use pgrx::pg_sys::{self, Node, NodeTag, ParamListInfo, Query, RangeTblEntry};

use super::{ffi, items, node_as, parents, plan, tree};
use crate::{config, owner};

/// A plan's note that a bind value stands for a call. The call's number is added to it.
const OWNER: i32 = -0x7069_0000;

// SAFETY, for this file: each list holds the type that its header gives it, each cast follows a
// tag, and the walkers' frames hold no destructor.

#[derive(Default)]
struct Survey {
    /// The queries that have policies, and whether each is itself inside a parent's.
    queries: Vec<(*mut Query, bool)>,
    in_parent_policy: bool,
    /// The highest number of a bind value that the statement has or uses.
    last_parameter: i32,
    /// The calls that have become the bind values after that one.
    calls: Vec<u16>,
}

/// Returns the notes that must go into the plan's `invalItems`.
///
/// # Safety
/// `statement` is a rewritten query that the planner is about to get, and so may be changed.
pub(super) unsafe fn prepare(
    statement: *mut Query,
    params: ParamListInfo,
    join_parents: bool,
) -> *mut pg_sys::List {
    unsafe {
        // The planner takes the client's values for constants, so ours must come after them all.
        let last_parameter = params.as_ref().map_or(0, |params| params.numParams);
        let mut survey = Survey { last_parameter, ..Survey::default() };
        let context = (&raw mut survey).cast();
        guarded(|| walk(statement.cast(), context));
        let queries = std::mem::take(&mut survey.queries);
        for &(query, _) in &queries {
            let entries = super::cells((*query).rtable).iter();
            let entries = entries.map(|cell| cell.ptr_value.cast::<RangeTblEntry>());
            let policies = entries.map(|entry| &raw mut (*entry).securityQuals);
            for list in policies.chain([&raw mut (*query).withCheckOptions]) {
                *list = guarded(|| replace_calls((*list).cast(), context)).cast();
            }
        }
        for &(query, _) in queries.iter().filter(|(_, in_policy)| join_parents && !in_policy) {
            parents::join(query);
        }
        survey.calls.iter().zip(1..).fold(null_mut(), |notes, (call, place)| {
            plan::note(notes, OWNER + i32::from(*call), (survey.last_parameter + place) as u32)
        })
    }
}

/// Gives a plan that is about to start its bind values for the owner. Returns the memory context
/// that has them, for [`adopt`].
pub(super) unsafe fn bind(query: *mut pg_sys::QueryDesc) -> Option<pg_sys::MemoryContext> {
    unsafe {
        let notes = || {
            items::<pg_sys::PlanInvalItem>((*(*query).plannedstmt).invalItems).filter_map(|note| {
                Some((
                    u16::try_from(note.cacheId.checked_sub(OWNER)?).ok()?,
                    note.hashValue as usize,
                ))
            })
        };
        let count = notes().map(|(_, parameter)| parameter).max()?;
        let memory = pg_sys::AllocSetContextCreateInternal(
            pg_sys::CurrentMemoryContext,
            c"pg_deputy owners".as_ptr(),
            pg_sys::ALLOCSET_SMALL_MINSIZE as _,
            pg_sys::ALLOCSET_SMALL_INITSIZE as _,
            pg_sys::ALLOCSET_SMALL_MAXSIZE as _,
        );
        let outer = pg_sys::MemoryContextSwitchTo(memory);
        let given = match (*query).params.as_ref() {
            // PL/pgSQL's are fetched on demand.
            Some(given) if given.paramFetch.is_some() => pg_sys::copyParamList((*query).params),
            _ => (*query).params,
        };
        let given = given.as_ref().map_or(&[][..], |all| all.params.as_slice(all.numParams as _));
        let params = pg_sys::makeParamList(count as _);
        let values = (*params).params.as_mut_ptr();
        for place in 0..count {
            values.add(place).write(given.get(place).copied().unwrap_or_default());
        }
        for (call, parameter) in notes() {
            let owner = owner::value(call);
            values.add(parameter - 1).write(pg_sys::ParamExternData {
                value: owner.datum.unwrap_or(pg_sys::Datum::null()),
                isnull: owner.is_null(),
                pflags: 0,
                ptype: owner.type_oid,
            });
        }
        pg_sys::MemoryContextSwitchTo(outer);
        (*query).params = params;
        Some(memory)
    }
}

/// Has the values freed with the executor's state. A function may start a plan for each of its calls.
pub(super) unsafe fn adopt(query: *mut pg_sys::QueryDesc, memory: pg_sys::MemoryContext) {
    unsafe { pg_sys::MemoryContextSetParent(memory, (*(*query).estate).es_query_cxt) }
}

unsafe extern "C-unwind" fn walk(node: *mut Node, context: *mut c_void) -> bool {
    unsafe {
        let survey = context.cast::<Survey>();
        let Some(tag) = node.as_ref().map(|node| node.type_) else { return false };
        let parameter = match tag {
            NodeTag::T_Param => tree::parameter(node).map_or(0, |number| number as i32),
            NodeTag::T_CurrentOfExpr => (*node.cast::<pg_sys::CurrentOfExpr>()).cursor_param,
            NodeTag::T_Query => {
                let query = node.cast::<Query>();
                let mut entries = items::<RangeTblEntry>((*query).rtable);
                if !(*query).withCheckOptions.is_null()
                    || entries.any(|entry| !entry.securityQuals.is_null())
                {
                    (*survey).queries.push((query, (*survey).in_parent_policy));
                }
                return ffi::query_tree_walker(query, walk, context, 0);
            }
            _ => 0,
        };
        (*survey).last_parameter = (*survey).last_parameter.max(parameter);
        let outer = (*survey).in_parent_policy;
        (*survey).in_parent_policy |= parents::is_policy(node);
        ffi::expression_tree_walker(node, walk, context);
        (*survey).in_parent_policy = outer;
        false
    }
}

/// A subquery is left as it is: the survey has it too.
unsafe extern "C-unwind" fn replace_calls(node: *mut Node, context: *mut c_void) -> *mut Node {
    unsafe {
        if node.is_null() || (*node).type_ == NodeTag::T_Query {
            return node;
        }
        if lets_agents_in(node) {
            return ffi::makeBoolConst(true, false);
        }
        node_as::<pg_sys::FuncExpr>(node, NodeTag::T_FuncExpr)
            .filter(|call| super::cells(call.args).len() == 2)
            .and_then(|call| guard(|| as_parameter(call, &mut *context.cast())))
            .unwrap_or_else(|| ffi::expression_tree_mutator(node, replace_calls, context))
    }
}

/// Whether `node` is `deputy.is_confined()`, or an OR of it. The planner would find it true too,
/// but only after calling the other policies' functions.
unsafe fn lets_agents_in(node: *const Node) -> bool {
    unsafe {
        let is_the_call = |node: *const Node| {
            node_as::<pg_sys::FuncExpr>(node, NodeTag::T_FuncExpr).is_some_and(|call| {
                call.args.is_null() && guard(|| config::is_own_function(call.funcid, "is_confined"))
            })
        };
        match node_as::<pg_sys::BoolExpr>(node, NodeTag::T_BoolExpr) {
            Some(any) if any.boolop == pg_sys::BoolExprType::OR_EXPR => {
                items::<Node>(any.args).any(|part| is_the_call(part))
            }
            _ => is_the_call(node),
        }
    }
}

unsafe fn as_parameter(call: &pg_sys::FuncExpr, survey: &mut Survey) -> Option<*mut Node> {
    unsafe {
        let mut arguments = items::<Node>(call.args).map(|argument| {
            let constant = node_as::<pg_sys::Const>(argument, NodeTag::T_Const)
                .filter(|constant| constant.consttype == pg_sys::TEXTOID)?;
            Some(<&str as pgrx::FromDatum>::from_datum(constant.constvalue, constant.constisnull))
        });
        let number = owner::number(call.funcid, arguments.next()???, arguments.next()??)?;
        let place = survey.calls.iter().position(|known| *known == number).unwrap_or_else(|| {
            survey.calls.push(number);
            survey.calls.len() - 1
        });
        let parameter = pg_sys::palloc(size_of::<pg_sys::Param>()).cast::<pg_sys::Param>();
        parameter.write(pg_sys::Param {
            xpr: pg_sys::Expr { type_: NodeTag::T_Param },
            paramkind: pg_sys::ParamKind::PARAM_EXTERN,
            paramid: survey.last_parameter.checked_add(place as i32 + 1)?,
            paramtype: call.funcresulttype,
            paramtypmod: -1,
            paramcollid: call.funccollid,
            location: -1,
        });
        Some(parameter.cast())
    }
}
