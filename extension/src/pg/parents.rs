//! Lets a query on a table that takes its owner from a parent start from the user's parents.
//!
//! Such a table's policy is an EXISTS, and Postgres never turns a policy into a join: it would read
//! everyone's rows. A copy of the EXISTS in WHERE does become one, and can only narrow the result.

use pgrx::pg_sys::{self, JoinType, Node, NodeTag, Query, RangeTblEntry};

use super::{bytes, cells, items, node_as};
use crate::scopes::PARENT_ALIAS;

// SAFETY, for this file: each list holds the type that parsenodes.h gives it, and each cast follows
// a tag.

/// Whether `node` is such an EXISTS.
pub(super) unsafe fn is_policy(node: *const Node) -> bool {
    unsafe { parent_query(node).is_some() }
}

/// # Safety
/// `query` is part of a rewritten statement that the planner is about to get, and so may be changed.
pub(super) unsafe fn join(query: *mut Query) {
    use pg_sys::CmdType::{CMD_DELETE, CMD_SELECT, CMD_UPDATE};
    unsafe {
        let entries = || items::<RangeTblEntry>((*query).rtable);
        let from = (*query).jointree;
        let is_plain = entries().any(|entry| policy(entry).is_some())
            && [CMD_SELECT, CMD_UPDATE, CMD_DELETE].contains(&(*query).commandType)
            && (*query).rowMarks.is_null()
            && !has_current_of((*from).quals);
        let mut required = Vec::new();
        if is_plain {
            required_tables(from.cast(), &mut required);
        }
        // A write that has waited for a row checks it again against the parent that it had joined,
        // and would pass over one that has moved to another of the user's parents.
        required.retain(|table| *table != (*query).resultRelation as usize);
        for (policy, parent) in
            required.into_iter().filter_map(|child| policy(entries().nth(child - 1)?))
        {
            // A query that names the parent most likely joins it already.
            if entries().all(|entry| entry.relid != parent) {
                let copy = pg_sys::copyObjectImpl(std::ptr::from_ref(policy).cast()).cast();
                parent_query(copy).inspect(|parents_query| join(*parents_query));
                (*from).quals = pg_sys::make_and_qual((*from).quals, copy);
            }
        }
    }
}

/// The tables of which each result row has a row: those that no outer join can leave out.
unsafe fn required_tables(node: *const Node, found: &mut Vec<usize>) {
    unsafe {
        pg_sys::check_stack_depth();
        if let Some(table) = node_as::<pg_sys::RangeTblRef>(node, NodeTag::T_RangeTblRef) {
            found.push(table.rtindex as usize);
        } else if let Some(from) = node_as::<pg_sys::FromExpr>(node, NodeTag::T_FromExpr) {
            items::<Node>(from.fromlist).for_each(|item| required_tables(item, found));
        } else if let Some(join) = node_as::<pg_sys::JoinExpr>(node, NodeTag::T_JoinExpr) {
            for (side, keeps_it) in
                [(join.larg, JoinType::JOIN_LEFT), (join.rarg, JoinType::JOIN_RIGHT)]
            {
                if [JoinType::JOIN_INNER, keeps_it].contains(&join.jointype) {
                    required_tables(side, found);
                }
            }
        }
    }
}

unsafe fn has_current_of(condition: *const Node) -> bool {
    unsafe {
        let parts = node_as::<pg_sys::BoolExpr>(condition, NodeTag::T_BoolExpr)
            .map_or(&[][..], |all| cells(all.args));
        let mut all =
            parts.iter().map(|part| part.ptr_value.cast_const().cast()).chain([condition]);
        all.any(|part| node_as::<Node>(part, NodeTag::T_CurrentOfExpr).is_some())
    }
}

/// A table's `EXISTS (SELECT FROM parent deputy_parent …)`, and that parent.
unsafe fn policy(entry: &RangeTblEntry) -> Option<(&Node, pg_sys::Oid)> {
    unsafe {
        items::<Node>(entry.securityQuals).find_map(|policy| {
            Some((policy, items::<RangeTblEntry>((*parent_query(policy)?).rtable).next()?.relid))
        })
    }
}

/// The subquery of such an EXISTS.
unsafe fn parent_query(node: *const Node) -> Option<*mut Query> {
    unsafe {
        let link = node_as::<pg_sys::SubLink>(node, NodeTag::T_SubLink)?;
        let query = link.subselect.cast::<Query>();
        let parent = items::<RangeTblEntry>((*query).rtable).next()?;
        let is_ours = link.subLinkType == pg_sys::SubLinkType::EXISTS_SUBLINK
            && bytes(parent.eref.as_ref()?.aliasname) == Some(PARENT_ALIAS);
        is_ours.then_some(query)
    }
}
