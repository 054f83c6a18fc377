//! Work that a policy would cause, and that the planner or a scan can safely be spared.

use pgrx::pg_sys::{
    self, Node, NodeTag, Oid, PlannerInfo, RangeTblEntry, RelOptInfo, RestrictInfo,
};

use super::scans::{column, is_probe};
use super::{cells, items, list_of, node_as, server};

/// A foreign key to the parent: its table, and for each column its number in the child and in the
/// parent, and its operator.
pub struct ParentKey {
    pub parent: Oid,
    pub columns: Vec<(i16, i16, Oid)>,
}

// SAFETY, for this file: the planner has just built the relation or its paths, which a hook may
// change. Each list holds the type that pathnodes.h gives it, and each cast follows a tag.

/// Spares a query that names its one row by a unique key the costing of the other indexes. The
/// policy makes the owner's index a candidate in every query, and here it cannot win.
pub unsafe fn skip_other_indexes(planner: &PlannerInfo, relation: &mut RelOptInfo) {
    unsafe {
        let query = &*planner.parse;
        let indexes = cells(relation.indexlist);
        let conditions = node_as::<pg_sys::List>((*query.jointree).quals, NodeTag::T_List);
        let (true, [_, _, ..], [_], Some(conditions)) =
            (planner.qual_security_level > 0, indexes, cells(query.rtable), conditions)
        else {
            return;
        };
        let is_named = |index: &&pg_sys::IndexOptInfo| {
            index.unique
                && index.indpred.is_null()
                && index.amhasgettuple
                && (0..index.nkeycolumns as usize).all(|key| {
                    items::<Node>(conditions).any(|condition| fixes_key(condition, index, key))
                })
        };
        if items(relation.indexlist).any(|index| is_named(&index)) {
            // Unique ones also prove things about the result.
            let kept = items::<pg_sys::IndexOptInfo>(relation.indexlist).filter(|it| it.unique);
            relation.indexlist = list_of(kept);
        }
    }
}

/// Whether `condition` is `column = value` in a form that the index can use ahead of the policy.
unsafe fn fixes_key(condition: &Node, index: &pg_sys::IndexOptInfo, key: usize) -> bool {
    unsafe {
        let Some(comparison) = node_as::<pg_sys::OpExpr>(condition, NodeTag::T_OpExpr) else {
            return false;
        };
        let mut sides = items::<Node>(comparison.args);
        let is_key = |column: &pg_sys::Var| {
            column.varattno > 0 && i32::from(column.varattno) == *index.indexkeys.add(key)
        };
        sides.next().and_then(|side| column(side)).is_some_and(is_key)
            && sides
                .next()
                .is_some_and(|side| [NodeTag::T_Const, NodeTag::T_Param].contains(&side.type_))
            && comparison.inputcollid == *index.indexcollations.add(key)
            && pg_sys::get_op_opfamily_strategy(comparison.opno, *index.opfamily.add(key))
                == pg_sys::BTEqualStrategyNumber as i32
            && pg_sys::get_func_leakproof(comparison.opfuncid)
    }
}

/// Spares an index scan the probe of the parent for each row, if the scan looks its rows up by the
/// key of a parent row that has passed the parent's own policy. It can find no other user's row.
pub unsafe fn trust_parents_key(
    planner: &PlannerInfo,
    relation: &RelOptInfo,
    entry: &RangeTblEntry,
    key_of: fn(Oid) -> Option<ParentKey>,
) {
    unsafe {
        let is_lookup = |path: &&pg_sys::ListCell| {
            node_as::<pg_sys::IndexPath>(path.ptr_value.cast(), NodeTag::T_IndexPath)
                .is_some_and(|path| !path.path.param_info.is_null())
        };
        let mut lookups = cells(relation.pathlist).iter().filter(is_lookup).peekable();
        // For the agent's own role, two are ours and the permissive one, which is simply true.
        if cells(entry.securityQuals).len() != 2
            || lookups.peek().is_none()
            || !is_read_as_agent(relation)
        {
            return;
        }
        let Some(key) = key_of(entry.relid) else { return };
        for path in lookups {
            let path = &mut *path.ptr_value.cast::<pg_sys::IndexPath>();
            if !is_keyed_by_parent(planner, path, relation.relid as i32, &key) {
                continue;
            }
            // The scan's filter is made from this list, which the index's other paths share.
            let index =
                pg_sys::palloc(size_of::<pg_sys::IndexOptInfo>()).cast::<pg_sys::IndexOptInfo>();
            index.copy_from(path.indexinfo, 1);
            (*index).indrestrictinfo = std::ptr::null_mut();
            for condition in cells((*path.indexinfo).indrestrictinfo)
                .iter()
                .map(|cell| cell.ptr_value.cast::<RestrictInfo>())
            {
                if (*condition).security_level == 0 && is_probe((*condition).clause.cast()) {
                    let saved = (*condition).eval_cost.per_tuple * path.path.rows;
                    path.path.total_cost = (path.path.total_cost - saved).max(path.indextotalcost);
                } else {
                    (*index).indrestrictinfo =
                        pg_sys::lappend((*index).indrestrictinfo, condition.cast());
                }
            }
            path.indexinfo = index;
        }
    }
}

/// A SECURITY DEFINER function, or a view in the owner's code, has another role's policies.
fn is_read_as_agent(relation: &RelOptInfo) -> bool {
    relation.userid == Oid::INVALID && server::current_role() == server::login_role()
}

unsafe fn is_keyed_by_parent(
    planner: &PlannerInfo,
    path: &pg_sys::IndexPath,
    child: i32,
    key: &ParentKey,
) -> bool {
    unsafe {
        let entries = items::<RangeTblEntry>((*planner.parse).rtable).zip(1..);
        let mut parents = entries.filter(|(entry, _)| {
            entry.rtekind == pg_sys::RTEKind::RTE_RELATION
                && entry.relid == key.parent
                // An inheritance child could repeat another user's key, and a rule has no policy.
                && (!entry.inh || entry.relkind as u8 == pg_sys::RELKIND_PARTITIONED_TABLE)
                && !entry.securityQuals.is_null()
        });
        parents.any(|(_, parent)| {
            let scanned = (*planner.simple_rel_array.add(parent as usize)).as_ref();
            scanned.is_some_and(is_read_as_agent)
                && key.columns.iter().all(|&(referencing, referenced, operator)| {
                    let columns = [(parent, referenced), (child, referencing)];
                    items::<pg_sys::IndexClause>(path.indexclauses)
                        .filter(|clause| !clause.lossy)
                        .filter_map(|clause| comparison((*clause.rinfo).clause.cast()))
                        .any(|(used, [a, b])| {
                            (used == operator && [a, b] == columns)
                                || (used == pg_sys::get_commutator(operator) && [b, a] == columns)
                        })
                })
        })
    }
}

/// The operator and the two sides, as table and column, of `column op column` under their own collation.
unsafe fn comparison(node: *const Node) -> Option<(Oid, [(i32, i16); 2])> {
    unsafe {
        let comparison = node_as::<pg_sys::OpExpr>(node, NodeTag::T_OpExpr)?;
        let mut columns = items::<Node>(comparison.args).map(|side| {
            let column = column(side)?;
            (column.varlevelsup == 0 && column.varcollid == comparison.inputcollid)
                .then_some((column.varno, column.varattno))
        });
        Some((comparison.opno, [columns.next()??, columns.next()??]))
    }
}
