//! The ways in which the planner may scan a table that has policies.

use pgrx::pg_sys::{self, Node, NodeTag, PlannerInfo, RangeTblEntry, RelOptInfo, RestrictInfo};

use super::{cells, items, node_as};

// SAFETY, for this file: the planner has just built the relation's paths, which a hook may change.
// Each list holds the type that pathnodes.h gives it, and each cast follows a tag.

/// Has each scan check the policies, and lets nothing that can fail depend on a row before that.
///
/// Postgres runs a cheap condition ahead of a policy if no leaky function in it takes a column. But
/// `total < 50 OR (SELECT 1 / 0 = 1)` is such a condition, and its error tells what `total` is.
pub unsafe fn put_policies_first(root: *mut PlannerInfo, relation: &mut RelOptInfo) {
    unsafe {
        let comparisons = policies_comparisons(root, relation.relid);
        for &comparison in &comparisons {
            let is_there = |relation: &RelOptInfo| {
                items::<RestrictInfo>(relation.baserestrictinfo)
                    .any(|condition| is_same(condition.clause.cast(), comparison))
            };
            if !is_there(relation) {
                take_back_value(&*root, relation, comparison, &comparisons);
            }
            if !is_there(relation) {
                restore(root, relation, comparison);
            }
        }
        let agents_level = (*root).qual_security_level;
        for cell in cells(relation.baserestrictinfo) {
            let condition = &mut *cell.ptr_value.cast::<RestrictInfo>();
            if condition.security_level < agents_level {
                // What the agent has made equal to the owner gets a policy's level too.
                let clause = condition.clause.cast();
                let is_ours = is_probe(clause)
                    || (comparisons.iter().any(|comparison| is_same(clause, *comparison))
                        && has_our_shape(clause));
                let rank = if is_ours { 1000 } else { agents_level - condition.security_level };
                // Conditions are sorted by their level and then by this cached cost.
                let per_tuple = -1e-9 * f64::from(rank);
                condition.eval_cost = pg_sys::QualCost { startup: 0.0, per_tuple };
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

/// The comparisons of columns that the policies demand, as written. A partition has its parent's.
unsafe fn policies_comparisons(root: *mut PlannerInfo, relation: pg_sys::Index) -> Vec<*mut Node> {
    unsafe {
        let entry: &RangeTblEntry = &**(*root).simple_rte_array.add(relation as usize);
        let parts = items::<pg_sys::List>(entry.securityQuals).flat_map(|policy| cells(policy));
        let mut comparisons: Vec<*mut Node> = parts.map(|part| part.ptr_value.cast()).collect();
        comparisons.retain(|part| {
            (**part).type_ == NodeTag::T_OpExpr && pg_sys::contain_var_clause(*part)
        });
        let links = (*root).append_rel_array;
        if !links.is_null()
            && let link = links.add(relation as usize)
            && let Some(to_parent) = (*link).as_ref()
        {
            let inherited = policies_comparisons(root, to_parent.parent_relid).into_iter();
            comparisons
                .extend(inherited.map(|it| pg_sys::adjust_appendrel_attrs(root, it, 1, link)));
        }
        comparisons
    }
}

/// From `owner = ours` and the agent's `owner = x` the planner makes `owner = x` for each row, and
/// `ours = x` for once. But the agent can have `x` change in mid-scan, as `current_setting` does.
/// This puts `ours` in its place, and so also in the keys of index scans, which share the condition.
unsafe fn take_back_value(
    planner: &PlannerInfo,
    relation: &RelOptInfo,
    comparison: *mut Node,
    policies: &[*mut Node],
) {
    unsafe {
        let Some((policy, column, ours)) = column_and_value(comparison) else { return };
        let families = |equality: &pg_sys::OpExpr| {
            pg_sys::get_mergejoin_opfamilies(equality.opno).cast::<Node>()
        };
        for cell in cells(relation.baserestrictinfo) {
            let condition = &mut *cell.ptr_value.cast::<RestrictInfo>();
            let Some((derived, same, theirs)) = column_and_value(condition.clause.cast()) else {
                continue;
            };
            // One column, under one notion of equality, is in only one class of equal things.
            if condition.security_level < planner.qual_security_level
                && is_same(column, same)
                && derived.inputcollid == policy.inputcollid
                && !families(policy).is_null()
                && is_same(families(derived), families(policy))
                && !policies.iter().any(|other| is_same(*other, condition.clause.cast()))
            {
                // The operator stays, since an index may know no other.
                let value = pg_sys::coerce_to_target_type(
                    std::ptr::null_mut(),
                    ours,
                    pg_sys::exprType(ours),
                    pg_sys::exprType(theirs),
                    -1,
                    pg_sys::CoercionContext::COERCION_ASSIGNMENT,
                    pg_sys::CoercionForm::COERCE_IMPLICIT_CAST,
                    -1,
                );
                if !value.is_null() {
                    let copy =
                        pg_sys::copyObjectImpl(condition.clause.cast()).cast::<pg_sys::OpExpr>();
                    (*(*(*copy).args).elements.add(1)).ptr_value = value.cast();
                    condition.clause = copy.cast();
                }
            }
        }
    }
}

/// The parts of `expression op constant`.
unsafe fn column_and_value<'a>(
    node: *mut Node,
) -> Option<(&'a pg_sys::OpExpr, *mut Node, *mut Node)> {
    unsafe {
        let comparison = node_as::<pg_sys::OpExpr>(node, NodeTag::T_OpExpr)?;
        let [left, right] = cells(comparison.args) else { return None };
        let (left, right) = (left.ptr_value.cast(), right.ptr_value.cast());
        (!pg_sys::contain_var_clause(right)).then_some((comparison, left, right))
    }
}

/// Adds a comparison that the planner has taken out to the filter of every scan of the relation.
unsafe fn restore(root: *mut PlannerInfo, relation: &mut RelOptInfo, comparison: *mut Node) {
    unsafe {
        let (clause, none) = (comparison.cast(), std::ptr::null_mut());
        #[cfg(feature = "pg15")]
        let condition =
            pg_sys::make_restrictinfo(root, clause, true, false, false, 0, none, none, none);
        #[cfg(not(feature = "pg15"))]
        let condition =
            pg_sys::make_restrictinfo(root, clause, true, false, false, false, 0, none, none, none);
        // The relation and its indexes may share one list.
        let with_it = |list| pg_sys::lappend(pg_sys::list_copy(list), condition.cast());
        relation.baserestrictinfo = with_it(relation.baserestrictinfo);
        for index in cells(relation.indexlist) {
            let index = &mut *index.ptr_value.cast::<pg_sys::IndexOptInfo>();
            index.indrestrictinfo = with_it(index.indrestrictinfo);
        }
        for path in cells(relation.pathlist).iter().chain(cells(relation.partial_pathlist)) {
            let path = path.ptr_value.cast::<pg_sys::Path>();
            // A partial index may lack the column.
            if (*path).pathtype == NodeTag::T_IndexOnlyScan
                && !(*(*path.cast::<pg_sys::IndexPath>()).indexinfo).indpred.is_null()
            {
                (*path).pathtype = NodeTag::T_IndexScan;
            }
        }
    }
}

unsafe fn is_same(a: *mut Node, b: *mut Node) -> bool {
    a == b || unsafe { pg_sys::equal(a.cast(), b.cast()) }
}

/// Whether a comparison is of a bare column with a constant, and so cannot fail on a row.
unsafe fn has_our_shape(condition: *const Node) -> bool {
    unsafe {
        node_as::<pg_sys::OpExpr>(condition, NodeTag::T_OpExpr).is_some_and(|comparison| {
            items::<Node>(comparison.args).all(|side| {
                column(side).is_some()
                    || !pg_sys::contain_var_clause(std::ptr::from_ref(side).cast_mut())
            })
        })
    }
}

pub(super) unsafe fn is_probe(condition: *const Node) -> bool {
    unsafe { matches!((*condition).type_, NodeTag::T_SubPlan | NodeTag::T_AlternativeSubPlan) }
}

pub(super) unsafe fn column<'a>(node: *const Node) -> Option<&'a pg_sys::Var> {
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
