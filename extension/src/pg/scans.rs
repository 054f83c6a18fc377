//! The ways in which the planner may scan a table that has policies.

use pgrx::pg_sys::{
    self, Node, NodeTag, Oid, PlannerInfo, RangeTblEntry, RelOptInfo, RestrictInfo,
};

use super::{cells, items, node_as};

/// A foreign key to the parent: its table, and for each column its number in the child and in the
/// parent, and its operator.
pub struct ParentKey {
    pub parent: Oid,
    pub columns: Vec<(i16, i16, Oid)>,
}

// SAFETY, for this file: the planner has just built the relation's paths, which a hook may change.
// Each list holds the type that pathnodes.h gives it, and each cast follows a tag.

/// Lets nothing that can fail depend on a row before the policies have passed it.
///
/// Postgres runs a cheap condition ahead of a policy if no leaky function in it takes a column. But
/// `total < 50 OR (SELECT 1 / 0 = 1)` is such a condition, and its error tells what `total` is.
pub unsafe fn put_policies_first(planner: &PlannerInfo, relation: &RelOptInfo) {
    unsafe {
        for cell in cells(relation.baserestrictinfo) {
            let condition = &mut *cell.ptr_value.cast::<RestrictInfo>();
            if condition.security_level < planner.qual_security_level {
                // Conditions are sorted by their level and then by this cached cost.
                let rank = match has_our_shape(condition.clause.cast()) {
                    true => 1000.0,
                    false => f64::from(planner.qual_security_level - condition.security_level),
                };
                condition.eval_cost = pg_sys::QualCost { startup: 0.0, per_tuple: -1e-9 * rank };
                condition.security_level = 0;
            }
        }
        for path in cells(relation.pathlist).iter().chain(cells(relation.partial_pathlist)) {
            if (*path.ptr_value.cast::<Node>()).type_ == NodeTag::T_BitmapHeapPath {
                let bitmap = &mut (*path.ptr_value.cast::<pg_sys::BitmapHeapPath>()).bitmapqual;
                *bitmap = without_intersections(bitmap.cast()).cast();
            }
        }
    }
}

/// Whether a condition is a parent's probe, or compares a bare column with a constant. An agent's
/// expression that it has made equal to the owner gets a policy's level too, but not this shape.
unsafe fn has_our_shape(condition: *const Node) -> bool {
    unsafe {
        is_probe(condition)
            || node_as::<pg_sys::OpExpr>(condition, NodeTag::T_OpExpr).is_some_and(|comparison| {
                items::<Node>(comparison.args).all(|side| {
                    column(side).is_some()
                        || !pg_sys::contain_var_clause(std::ptr::from_ref(side).cast_mut())
                })
            })
    }
}

unsafe fn is_probe(condition: *const Node) -> bool {
    unsafe { matches!((*condition).type_, NodeTag::T_SubPlan | NodeTag::T_AlternativeSubPlan) }
}

unsafe fn column<'a>(node: *const Node) -> Option<&'a pg_sys::Var> {
    unsafe {
        let node = node_as::<pg_sys::RelabelType>(node, NodeTag::T_RelabelType)
            .map_or(node, |cast| cast.arg.cast());
        node_as(node, NodeTag::T_Var)
    }
}

/// An intersection of indexes stops at an empty one, and only otherwise evaluates the next one's
/// keys, which can fail. What the other indexes enforced becomes a filter.
unsafe fn without_intersections(bitmap: *mut Node) -> *mut Node {
    unsafe {
        if let Some(all) = node_as::<pg_sys::BitmapAndPath>(bitmap, NodeTag::T_BitmapAndPath) {
            return without_intersections(cells(all.bitmapquals)[0].ptr_value.cast());
        }
        if let Some(any) = node_as::<pg_sys::BitmapOrPath>(bitmap, NodeTag::T_BitmapOrPath) {
            for index in 0..cells(any.bitmapquals).len() {
                let member = &raw mut (*(*any.bitmapquals).elements.add(index)).ptr_value;
                *member = without_intersections((*member).cast()).cast();
            }
        }
        bitmap
    }
}

/// Spares an index scan the probe of the parent for each row, if the scan looks its rows up by the
/// key of a parent row that has passed the parent's own policy. It can find no other user's row.
pub unsafe fn trust_parents_key(
    planner: &PlannerInfo,
    relation: &RelOptInfo,
    entry: &RangeTblEntry,
    key: impl FnOnce() -> Option<ParentKey>,
) {
    unsafe {
        let is_lookup = |path: &&pg_sys::ListCell| {
            node_as::<pg_sys::IndexPath>(path.ptr_value.cast(), NodeTag::T_IndexPath)
                .is_some_and(|path| !path.path.param_info.is_null())
        };
        let mut lookups = cells(relation.pathlist).iter().filter(is_lookup).peekable();
        // Ours and the permissive one, and so ours is level 0.
        if cells(entry.securityQuals).len() != 2 || lookups.peek().is_none() {
            return;
        }
        let Some(key) = key() else { return };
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
            key.columns.iter().all(|&(referencing, referenced, operator)| {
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
