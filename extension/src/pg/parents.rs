//! Better plans for tables that take their owner from a parent.
//!
//! Such a table's policy is an EXISTS. Postgres never turns a policy into a join, since the
//! query's own conditions could then run on other users' rows first. So it probes the parent for
//! each row, and cannot start from the user's parents.
//!
//! A copy of the EXISTS in WHERE gives it that start, and can only narrow the result. The policy
//! itself is taken out only where [`Level::cannot_leak`] shows that running it late reveals nothing.

use std::ffi::c_void;
use std::ptr::from_ref;

use pgrx::pg_sys::ffi::pg_guard_ffi_boundary as guarded;
use pgrx::pg_sys::{self, JoinType, Node, NodeTag, Query, RTEKind, RangeTblEntry};

use super::{bytes, cells, ffi, items, node_as};
use crate::scopes::PARENT_ALIAS;

/// # Safety
/// `statement` is a rewritten query that the planner is about to get, and so may be changed.
pub(super) unsafe fn join_parents(statement: *mut Query) {
    let mut levels: Vec<*mut Query> = Vec::new();
    let context = (&raw mut levels).cast();
    // SAFETY: the caller's promise. The walker's frames hold no destructor.
    unsafe {
        guarded(|| find_children(statement.cast(), context));
        levels.into_iter().for_each(|query| join_parents_of(query, query == statement));
    }
}

/// Lists the queries that read a table with a parent, but not those inside its policy.
unsafe extern "C-unwind" fn find_children(node: *mut Node, found: *mut c_void) -> bool {
    // SAFETY: `found` is the vector of `join_parents`.
    unsafe {
        if node.is_null() || parent_query(node).is_some() {
            return false;
        }
        let Some(query) = node_as::<Query>(node, NodeTag::T_Query) else {
            return ffi::expression_tree_walker(node, find_children, found);
        };
        let mut policies = items::<RangeTblEntry>(query.rtable)
            .flat_map(|entry| items::<Node>(entry.securityQuals));
        if policies.any(|policy| parent_query(policy).is_some()) {
            (*found.cast::<Vec<*mut Query>>()).push(node.cast());
        }
        ffi::query_tree_walker(node.cast(), find_children, found, 0)
    }
}

/// The subquery of a policy's `EXISTS (SELECT FROM parent deputy_parent …)`.
///
/// # Safety
/// `node` is null or a node.
unsafe fn parent_query(node: *const Node) -> Option<*mut Query> {
    // SAFETY: a SubLink's subselect is a Query after analysis.
    unsafe {
        let link = node_as::<pg_sys::SubLink>(node, NodeTag::T_SubLink)?;
        let query = link.subselect.cast::<Query>();
        let parent = items::<RangeTblEntry>((*query).rtable).next()?;
        let is_ours = link.subLinkType == pg_sys::SubLinkType::EXISTS_SUBLINK
            && bytes(parent.eref.as_ref()?.aliasname) == Some(PARENT_ALIAS);
        is_ours.then_some(query)
    }
}

// SAFETY, from here on: each list holds the type that parsenodes.h gives it, each cast follows a
// tag, and no reference to a node is used after that node has been changed.

unsafe fn join_parents_of(query: *mut Query, is_statement: bool) {
    unsafe {
        let Some(level) = Level::new(query) else { return };
        for &child in &level.required {
            let entry = level.entry(child);
            let policies = cells((*entry).securityQuals);
            let Some((policy, parent)) = policies
                .iter()
                .find_map(|cell| Some((cell.ptr_value, parent_query(cell.ptr_value.cast())?)))
            else {
                continue;
            };
            // The other is the permissive policy, which is always true.
            let removable = is_statement && policies.len() == 2 && level.cannot_leak(child);
            if !level.joins(child, &*parent) {
                let copy = pg_sys::copyObjectImpl(policy).cast::<Node>();
                parent_query(copy).inspect(|parent| join_parents_of(*parent, false));
                let from = (*query).jointree;
                (*from).quals = pg_sys::make_and_qual((*from).quals, copy);
            }
            if removable {
                (*entry).securityQuals = pg_sys::list_delete_ptr((*entry).securityQuals, policy);
            }
        }
    }
}

/// The FROM and WHERE of one query, as they were before we added anything.
struct Level {
    query: *mut Query,
    /// The tables of which each result row has a row: those that no outer join can leave out.
    required: Vec<i32>,
    /// The conditions that each result row meets, and those of outer joins and beneath them.
    filters: Vec<*mut Node>,
    other_conditions: Vec<*mut Node>,
}

impl Level {
    unsafe fn new(query: *mut Query) -> Option<Self> {
        use pg_sys::CmdType::{CMD_DELETE, CMD_SELECT, CMD_UPDATE};
        unsafe {
            let mut level = Self {
                query,
                required: Vec::new(),
                filters: Vec::new(),
                other_conditions: Vec::new(),
            };
            level.read((*query).jointree.cast(), true);
            let is_plain = [CMD_SELECT, CMD_UPDATE, CMD_DELETE].contains(&(*query).commandType)
                && (*query).rowMarks.is_null()
                && level.filters.iter().all(|filter| (**filter).type_ != NodeTag::T_CurrentOfExpr);
            is_plain.then_some(level)
        }
    }

    unsafe fn read(&mut self, node: *mut Node, required: bool) {
        unsafe {
            pg_sys::check_stack_depth();
            if let Some(table) = node_as::<pg_sys::RangeTblRef>(node, NodeTag::T_RangeTblRef) {
                self.required.extend(required.then_some(table.rtindex));
            } else if let Some(from) = node_as::<pg_sys::FromExpr>(node, NodeTag::T_FromExpr) {
                cells(from.fromlist)
                    .iter()
                    .for_each(|cell| self.read(cell.ptr_value.cast(), required));
                conjuncts(
                    from.quals,
                    if required { &mut self.filters } else { &mut self.other_conditions },
                );
            } else if let Some(join) = node_as::<pg_sys::JoinExpr>(node, NodeTag::T_JoinExpr) {
                let inner = required && join.jointype == JoinType::JOIN_INNER;
                self.read(join.larg, inner || (required && join.jointype == JoinType::JOIN_LEFT));
                self.read(join.rarg, inner || (required && join.jointype == JoinType::JOIN_RIGHT));
                conjuncts(
                    join.quals,
                    if inner { &mut self.filters } else { &mut self.other_conditions },
                );
            }
        }
    }

    unsafe fn entry(&self, index: i32) -> *mut RangeTblEntry {
        unsafe { cells((*self.query).rtable)[index as usize - 1].ptr_value.cast() }
    }

    /// Whether the query itself joins `child` to its parent just as the policy does. The parent's
    /// own policy then does the work.
    unsafe fn joins(&self, child: i32, policy: &Query) -> bool {
        unsafe {
            let Some(wanted) = items::<RangeTblEntry>(policy.rtable).next() else { return false };
            let mut key = Vec::new();
            conjuncts((*policy.jointree).quals, &mut key);
            self.required.iter().any(|&parent| {
                let entry = &*self.entry(parent);
                let same_rows = entry.rtekind == RTEKind::RTE_RELATION
                    && entry.relid == wanted.relid
                    && (entry.inh == wanted.inh || !guarded(|| ffi::has_subclass(entry.relid)))
                    // A rule's action reads with its owner's rights, and so without the policy.
                    && !entry.securityQuals.is_null();
                let is_filter = |pair: &*mut Node| {
                    comparison(*pair).is_some_and(
                        |(operator, collation, referenced, referencing)| {
                            let columns = [
                                (parent, referenced.varattno, 0),
                                (child, referencing.varattno, 0),
                            ];
                            self.filters.iter().filter_map(|filter| comparison(*filter)).any(
                                |(used, used_collation, a, b)| {
                                    let [a, b] = [a, b].map(|column| {
                                        (column.varno, column.varattno, column.varlevelsup)
                                    });
                                    used_collation == collation
                                        && ((used == operator && [a, b] == columns)
                                            || (used == pg_sys::get_commutator(operator)
                                                && [b, a] == columns))
                                },
                            )
                        },
                    )
                };
                same_rows && !key.is_empty() && key.iter().all(is_filter)
            })
        }
    }

    /// Whether all that the planner may evaluate on `child`'s rows before the last join is
    /// leakproof. That is conditions, lateral references, and the keys of sorts, which can be
    /// pushed down to a scan. The select list is evaluated after it.
    unsafe fn cannot_leak(&self, child: i32) -> bool {
        unsafe {
            let query = &*self.query;
            let is_harmless =
                |node: *mut Node| !self.mentions(node, child) || !pg_sys::contain_leaked_vars(node);
            let keys = items::<pg_sys::TargetEntry>(query.targetList)
                .filter(|target| target.ressortgroupref != 0);
            #[cfg(feature = "pg18")]
            let is_direct = !has_virtual_columns((*self.entry(child)).relid)
                && items::<RangeTblEntry>(query.rtable).all(|entry| {
                    items::<Node>(entry.groupexprs).all(|key| is_harmless(from_ref(key).cast_mut()))
                });
            #[cfg(not(feature = "pg18"))]
            let is_direct = true;
            query.commandType == pg_sys::CmdType::CMD_SELECT
                && is_direct
                && items::<RangeTblEntry>(query.rtable).all(|entry| !entry.lateral)
                && self.filters.iter().chain(&self.other_conditions).all(|condition| is_harmless(*condition))
                && keys.map(|key| from_ref(&*key.expr).cast_mut().cast()).all(is_harmless)
                // What HAVING has outside aggregates can be moved to WHERE.
                && !self.mentions(query.havingQual, child)
                && !sorts_in_aggregate(query.targetList.cast()) && !sorts_in_aggregate(query.havingQual)
        }
    }

    /// Whether an expression may use `child` outside an aggregate.
    unsafe fn mentions(&self, node: *mut Node, child: i32) -> bool {
        unsafe {
            search(node, &|node| match (*node).type_ {
                NodeTag::T_Aggref => Some(false),
                NodeTag::T_SubLink => Some(true),
                NodeTag::T_Var => {
                    // The columns of a join or a grouping stand for those beneath them.
                    let table = (*node.cast::<pg_sys::Var>()).varno;
                    let kinds = [RTEKind::RTE_RELATION, RTEKind::RTE_SUBQUERY, RTEKind::RTE_CTE];
                    Some(table == child || !kinds.contains(&(*self.entry(table)).rtekind))
                }
                _ => None,
            })
        }
    }
}

/// An aggregate with ORDER BY or DISTINCT has sort keys of its own. One in a subquery may be ours.
unsafe fn sorts_in_aggregate(node: *mut Node) -> bool {
    unsafe {
        search(node, &|node| match node_as::<pg_sys::Aggref>(node, NodeTag::T_Aggref) {
            Some(aggregate) => {
                Some(!aggregate.aggorder.is_null() || !aggregate.aggdistinct.is_null())
            }
            None => ((*node).type_ == NodeTag::T_SubLink).then_some(true),
        })
    }
}

#[cfg(feature = "pg18")]
unsafe fn has_virtual_columns(relation: pg_sys::Oid) -> bool {
    unsafe {
        (*pgrx::PgRelation::open(relation).rd_att)
            .constr
            .as_ref()
            .is_some_and(|constraints| constraints.has_generated_virtual)
    }
}

/// Whether `judge` says yes to a node. Where it says nothing, that node's children are asked.
unsafe fn search(node: *mut Node, judge: &dyn Fn(*mut Node) -> Option<bool>) -> bool {
    unsafe extern "C-unwind" fn walk(node: *mut Node, judge: *mut c_void) -> bool {
        unsafe {
            !node.is_null()
                && (*judge.cast::<&dyn Fn(*mut Node) -> Option<bool>>())(node)
                    .unwrap_or_else(|| ffi::expression_tree_walker(node, walk, judge))
        }
    }
    unsafe { guarded(|| walk(node, from_ref(&judge).cast_mut().cast())) }
}

unsafe fn conjuncts(node: *mut Node, found: &mut Vec<*mut Node>) {
    unsafe {
        pg_sys::check_stack_depth();
        match node_as::<pg_sys::BoolExpr>(node, NodeTag::T_BoolExpr)
            .filter(|all| all.boolop == pg_sys::BoolExprType::AND_EXPR)
        {
            Some(all) => {
                cells(all.args).iter().for_each(|cell| conjuncts(cell.ptr_value.cast(), found))
            }
            None => found.extend((!node.is_null()).then_some(node)),
        }
    }
}

/// The operator, the collation and the two sides of `column op column`.
unsafe fn comparison<'a>(
    node: *mut Node,
) -> Option<(pg_sys::Oid, pg_sys::Oid, &'a pg_sys::Var, &'a pg_sys::Var)> {
    unsafe {
        let comparison = node_as::<pg_sys::OpExpr>(node, NodeTag::T_OpExpr)?;
        let mut columns = items::<Node>(comparison.args).map(|side| {
            let side = node_as::<pg_sys::RelabelType>(side, NodeTag::T_RelabelType)
                .map_or(from_ref(side), |cast| cast.arg.cast());
            node_as::<pg_sys::Var>(side, NodeTag::T_Var)
        });
        Some((comparison.opno, comparison.inputcollid, columns.next()??, columns.next()??))
    }
}
