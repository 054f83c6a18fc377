//! A lossy index has its conditions checked again on each row that it finds, ahead of the filter
//! that holds the policy. That computes the agent's key anew, and a key that fails the second time
//! would tell that someone's row matches. So there too the policy must come first.

use pgrx::pg_sys::{self, List, Node, NodeTag, Oid, Plan};

use super::scans::{column, is_probe};
use super::{cells, items, list_of, node_as};

// SAFETY, for this file: the planner has just made the plan, so it may be changed. Each list holds
// the type that plannodes.h gives it, and each cast follows a tag.

/// `has_parent` says whether a table's policy is a probe of its parent.
pub unsafe fn put_policies_first(statement: &pg_sys::PlannedStmt, has_parent: fn(Oid) -> bool) {
    unsafe {
        let plans = |list| cells(list).iter().map(|cell| cell.ptr_value.cast::<Plan>());
        let mut waiting: Vec<_> = plans(statement.subplans).chain([statement.planTree]).collect();
        while let Some(plan) = waiting.pop() {
            let Some(Plan { type_, lefttree, righttree, .. }) = plan.as_ref().copied() else {
                continue;
            };
            waiting.extend([lefttree, righttree].into_iter().filter(|child| !child.is_null()));
            let (recheck, index) = match type_ {
                NodeTag::T_BitmapHeapScan => {
                    (&raw mut (*plan.cast::<pg_sys::BitmapHeapScan>()).bitmapqualorig, None)
                }
                NodeTag::T_IndexScan => {
                    let scan = plan.cast::<pg_sys::IndexScan>();
                    (&raw mut (*scan).indexqualorig, Some((*scan).indexid))
                }
                NodeTag::T_IndexOnlyScan => {
                    let scan = plan.cast::<pg_sys::IndexOnlyScan>();
                    (&raw mut (*scan).recheckqual, Some((*scan).indexid))
                }
                _ => {
                    waiting.extend(plans(other_children(plan)));
                    continue;
                }
            };
            if !items::<Node>(*recheck).all(|part| is_inert(part)) && !index.is_some_and(is_btree) {
                let place = (*plan.cast::<pg_sys::Scan>()).scanrelid as usize - 1;
                let table = items::<pg_sys::RangeTblEntry>(statement.rtable).nth(place);
                let probes = table.is_some_and(|table| has_parent(table.relid));
                *recheck = reordered(*recheck, (*plan).qual, probes);
            }
        }
    }
}

unsafe fn other_children(plan: *mut Plan) -> *mut List {
    unsafe {
        match (*plan).type_ {
            NodeTag::T_Append => (*plan.cast::<pg_sys::Append>()).appendplans,
            NodeTag::T_MergeAppend => (*plan.cast::<pg_sys::MergeAppend>()).mergeplans,
            NodeTag::T_CustomScan => (*plan.cast::<pg_sys::CustomScan>()).custom_plans,
            NodeTag::T_SubqueryScan => {
                let only = (*plan.cast::<pg_sys::SubqueryScan>()).subplan;
                pg_sys::lappend(std::ptr::null_mut(), only.cast())
            }
            _ => std::ptr::null_mut(),
        }
    }
}

/// The owner's comparison is inert, and is in the recheck or among the first of the filter. A
/// probe of the parent comes next.
unsafe fn reordered(recheck: *mut List, filter: *mut List, probes: bool) -> *mut List {
    unsafe {
        let (inert, others): (Vec<_>, Vec<_>) =
            items::<Node>(recheck).partition(|part| is_inert(part));
        let policies = items::<Node>(filter).filter(|part| is_plain_comparison(part));
        let probe = items::<Node>(filter).find(|part| probes && is_probe(*part));
        list_of(inert.into_iter().chain(policies).chain(probe).chain(others))
    }
}

/// Whether an index's condition compares only values that are at hand. Its operator is leakproof,
/// or the planner would not have let it go ahead of a policy.
unsafe fn is_inert(condition: &Node) -> bool {
    unsafe {
        let node = std::ptr::from_ref(condition);
        let arguments = match condition.type_ {
            NodeTag::T_OpExpr => (*node.cast::<pg_sys::OpExpr>()).args,
            NodeTag::T_ScalarArrayOpExpr => (*node.cast::<pg_sys::ScalarArrayOpExpr>()).args,
            _ => return false,
        };
        items::<Node>(arguments).all(|argument| {
            let value = node_as::<pg_sys::RelabelType>(argument, NodeTag::T_RelabelType)
                .map_or(argument, |cast| &*cast.arg.cast());
            [NodeTag::T_Var, NodeTag::T_Const, NodeTag::T_Param].contains(&value.type_)
        })
    }
}

/// Whether a filter's condition has the form of the owner's, in which nothing can fail.
unsafe fn is_plain_comparison(condition: &Node) -> bool {
    unsafe {
        node_as::<pg_sys::OpExpr>(condition, NodeTag::T_OpExpr).is_some_and(|comparison| {
            let mut sides = items::<Node>(comparison.args);
            sides.next().and_then(|side| column(side)).is_some()
                && sides.next().and_then(|side| super::tree::parameter(side)).is_some()
                && pg_sys::get_func_leakproof(comparison.opfuncid)
        })
    }
}

/// A scan of one never asks for a recheck.
fn is_btree(index: Oid) -> bool {
    // SAFETY: the planner holds its lock, and it stays open while its row is read.
    unsafe { (*pgrx::PgRelation::open(index).rd_rel).relam == pg_sys::BTREE_AM_OID }
}
