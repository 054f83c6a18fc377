//! What an analysed query uses.

use std::ffi::c_void;

use pgrx::pg_sys::ffi::pg_guard_ffi_boundary as guarded;
use pgrx::pg_sys::{self, Node, NodeTag, Oid};

use super::utility::{self, Utility};
use super::{bytes, cells, ffi, items, node_as};

#[derive(Clone, Copy)]
pub struct Query<'a>(&'a pg_sys::Query);

pub enum Use<'a> {
    Relation(Access<'a>),
    Function(Oid),
    SetConfig {
        name: Argument,
        value: Argument,
    },
    CurrentSetting(Argument),
    /// `ON CONFLICT … DO UPDATE … WHERE`, with the columns of its conflict key.
    ConditionalUpsert {
        relation: Oid,
        key: Vec<i16>,
        constraint: Oid,
    },
}

/// A text argument, as far as it is known before the statement runs.
pub enum Argument {
    Text(String),
    Parameter(u32),
    Computed,
}

/// A range table entry for a relation, and the privileges that it needs.
#[derive(Clone, Copy)]
pub struct Access<'a> {
    pub relation: Oid,
    pub alias: &'a [u8],
    /// The owner of the view or rule whose rights apply, if it is not the current role.
    pub checked_as: Option<Oid>,
    privileges: u64,
    pub selected: Columns<'a>,
    pub inserted: Columns<'a>,
    pub updated: Columns<'a>,
}

/// A set of column numbers. 0 is the whole row.
#[derive(Clone, Copy)]
pub struct Columns<'a>(Option<&'a pg_sys::Bitmapset>);

/// The bind values of a statement.
#[derive(Clone, Copy)]
pub struct Params<'a>(Option<&'a pg_sys::ParamListInfoData>);

impl<'a> Query<'a> {
    pub(super) fn new(query: &'a pg_sys::Query) -> Self {
        Self(query)
    }

    pub fn utility(self) -> Option<Utility<'a>> {
        // SAFETY: utilityStmt is null or a statement that lives as long as the query.
        (!self.0.utilityStmt.is_null()).then(|| unsafe { utility::read(self.0.utilityStmt) })
    }

    /// All that the query and its subqueries use. Views are not entered.
    pub fn uses(self) -> Vec<Use<'a>> {
        // SAFETY: a query is a node.
        unsafe { uses(std::ptr::from_ref(self.0).cast_mut().cast()) }
    }

    /// Makes `INSERT … VALUES (DEFAULT)` count as leaving the column out, which it means.
    pub fn leave_out_defaults(self) {
        if self.0.commandType != pg_sys::CmdType::CMD_INSERT {
            return;
        }
        // SAFETY: the analyser has just built this tree for one statement, and a bit is cleared
        // in place only in a set that keeps another.
        unsafe {
            let Some(entry) = items::<pg_sys::RangeTblEntry>(self.0.rtable)
                .nth(self.0.resultRelation as usize - 1)
            else {
                return;
            };
            let Some(Columns(Some(inserted))) =
                Access::new(entry, permissions(self.0)).map(|access| access.inserted)
            else {
                return;
            };
            let inserted = std::ptr::from_ref(inserted).cast_mut();
            let values = items::<pg_sys::RangeTblEntry>(self.0.rtable)
                .find(|entry| entry.rtekind == pg_sys::RTEKind::RTE_VALUES);
            let is_default = |node: *const Node| (*node).type_ == NodeTag::T_SetToDefault;
            for target in items::<pg_sys::TargetEntry>(self.0.targetList) {
                let default =
                    match (node_as::<pg_sys::Var>(target.expr.cast(), NodeTag::T_Var), values) {
                        (Some(column), Some(values)) => items::<pg_sys::List>(values.values_lists)
                            .all(|row| {
                                items::<Node>(row)
                                    .nth((column.varattno as usize).wrapping_sub(1))
                                    .is_some_and(|value| is_default(value))
                            }),
                        _ => is_default(target.expr.cast()),
                    };
                if default && pg_sys::bms_num_members(inserted) > 1 {
                    pg_sys::bms_del_member(
                        inserted,
                        i32::from(target.resno) - pg_sys::FirstLowInvalidHeapAttributeNumber,
                    );
                }
            }
        }
    }
}

/// Calls `read` with a view's query and whether it is `security_invoker`.
pub fn with_view<T>(view: Oid, read: impl FnOnce(Query, bool) -> T) -> T {
    // SAFETY: the query is copied out of the relcache, which `read` may cause to be rebuilt.
    unsafe {
        pg_sys::check_stack_depth();
        let view = pgrx::PgRelation::with_lock(view, pg_sys::AccessShareLock as _);
        let invoker = view
            .rd_options
            .cast::<pg_sys::ViewOptions>()
            .as_ref()
            .is_some_and(|options| options.security_invoker);
        let query = pg_sys::copyObjectImpl(pg_sys::get_view_query(view.as_ptr()).cast());
        // The lock must outlast the verdict, so that the view cannot be replaced in between.
        pg_sys::LockRelationOid(view.oid(), pg_sys::AccessShareLock as _);
        read(Query(&*query.cast()), invoker)
    }
}

/// # Safety
/// `node` is an expression or a query that outlives `'a`.
pub(super) unsafe fn uses<'a>(node: *mut Node) -> Vec<Use<'a>> {
    let mut found: Vec<Use> = Vec::new();
    let context = (&raw mut found).cast();
    // SAFETY: the walker's frames hold no destructor when they call back into C, which raises an
    // error for a tree that is too deep.
    unsafe { guarded(|| walk(node, context)) };
    found
}

unsafe extern "C-unwind" fn walk(node: *mut Node, context: *mut c_void) -> bool {
    unsafe extern "C-unwind" fn function(function: Oid, context: *mut c_void) -> bool {
        // SAFETY: the context is the vector of `uses`.
        unsafe { (*context.cast::<Vec<Use>>()).push(Use::Function(function)) };
        false
    }
    // SAFETY: as above, and each cast follows the node's tag.
    unsafe {
        let found = context.cast::<Vec<Use>>();
        match node.as_ref().map(|node| node.type_) {
            None => return false,
            Some(NodeTag::T_Query) => {
                note_relations(&*node.cast(), &mut *found);
                return ffi::query_tree_walker(node.cast(), walk, context, 0);
            }
            Some(NodeTag::T_TableSampleClause) => {
                function((*node.cast::<pg_sys::TableSampleClause>()).tsmhandler, context);
            }
            // A type's own input and output run for any literal or result, and need no leave.
            Some(NodeTag::T_CoerceViaIO) => {}
            Some(_) => match node_as::<pg_sys::FuncExpr>(node, NodeTag::T_FuncExpr) {
                Some(call) if call.funcid.to_u32() == pg_sys::F_SET_CONFIG => {
                    let mut arguments = items::<Node>(call.args).map(|node| argument(node));
                    let mut next = || arguments.next().unwrap_or(Argument::Computed);
                    (*found).push(Use::SetConfig { name: next(), value: next() });
                }
                Some(call)
                    if [pg_sys::F_CURRENT_SETTING_TEXT, pg_sys::F_CURRENT_SETTING_TEXT_BOOL]
                        .contains(&call.funcid.to_u32()) =>
                {
                    let name = items::<Node>(call.args).next();
                    (*found).push(Use::CurrentSetting(
                        name.map_or(Argument::Computed, |node| argument(node)),
                    ));
                }
                _ => _ = ffi::check_functions_in_node(node, function, context),
            },
        }
        ffi::expression_tree_walker(node, walk, context)
    }
}

unsafe fn note_relations<'a>(query: &'a pg_sys::Query, found: &mut Vec<Use<'a>>) {
    // SAFETY: the lists hold the types that parsenodes.h gives them.
    unsafe {
        let entries = || items::<pg_sys::RangeTblEntry>(query.rtable);
        found.extend(
            entries().filter_map(|entry| Access::new(entry, permissions(query))).map(Use::Relation),
        );
        if let Some(conflict) =
            query.onConflict.as_ref().filter(|conflict| !conflict.onConflictWhere.is_null())
            && let Some(target) = entries().nth(query.resultRelation as usize - 1)
        {
            let key = items::<pg_sys::InferenceElem>(conflict.arbiterElems)
                .filter_map(|element| node_as::<pg_sys::Var>(element.expr, NodeTag::T_Var))
                .map(|column| column.varattno)
                .collect();
            found.push(Use::ConditionalUpsert {
                relation: target.relid,
                key,
                constraint: conflict.constraint,
            });
        }
    }
}

unsafe fn argument(node: *const Node) -> Argument {
    // SAFETY: the argument is of type text. The parser makes constants that are not toasted.
    unsafe {
        if let Some(cast) = node_as::<pg_sys::RelabelType>(node, NodeTag::T_RelabelType) {
            argument(cast.arg.cast())
        } else if let Some(constant) = node_as::<pg_sys::Const>(node, NodeTag::T_Const)
            .filter(|constant| !constant.constisnull)
        {
            Argument::Text(
                String::from_utf8_lossy(pgrx::varlena_to_byte_slice(
                    constant.constvalue.cast_mut_ptr(),
                ))
                .into(),
            )
        } else {
            parameter(node).map_or(Argument::Computed, Argument::Parameter)
        }
    }
}

/// The number of the bind value that `node` stands for.
pub(super) unsafe fn parameter(node: *const Node) -> Option<u32> {
    // SAFETY: the tag is checked.
    let parameter = unsafe { node_as::<pg_sys::Param>(node, NodeTag::T_Param) }?;
    (parameter.paramkind == pg_sys::ParamKind::PARAM_EXTERN).then_some(parameter.paramid as u32)
}

fn permissions(_query: &pg_sys::Query) -> *mut pg_sys::List {
    #[cfg(feature = "pg15")]
    return std::ptr::null_mut();
    #[cfg(not(feature = "pg15"))]
    return _query.rteperminfos;
}

impl<'a> Access<'a> {
    /// # Safety
    /// `permissions` is the list of RTEPermissionInfo that goes with the entry's range table.
    pub(super) unsafe fn new(
        entry: &'a pg_sys::RangeTblEntry,
        permissions: *mut pg_sys::List,
    ) -> Option<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            let permissions = cells(permissions);
            #[cfg(feature = "pg15")]
            let (info, _) = (entry, permissions);
            #[cfg(not(feature = "pg15"))]
            let info = &*permissions
                .get((entry.perminfoindex as usize).checked_sub(1)?)?
                .ptr_value
                .cast::<pg_sys::RTEPermissionInfo>();
            (entry.relid != Oid::INVALID && info.requiredPerms != 0).then(|| Self {
                relation: entry.relid,
                alias: entry
                    .eref
                    .as_ref()
                    .and_then(|alias| bytes(alias.aliasname))
                    .unwrap_or_default(),
                checked_as: Some(info.checkAsUser).filter(|role| *role != Oid::INVALID),
                privileges: info.requiredPerms as _,
                selected: Columns(info.selectedCols.as_ref()),
                inserted: Columns(info.insertedCols.as_ref()),
                updated: Columns(info.updatedCols.as_ref()),
            })
        }
    }

    /// `SELECT … FOR UPDATE` counts as an update.
    pub fn needs(&self, operation: pg_deputy_core::summary::Operation) -> bool {
        use pg_deputy_core::summary::Operation::*;
        let privilege = match operation {
            Read => pg_sys::ACL_SELECT,
            Insert => pg_sys::ACL_INSERT,
            Update => pg_sys::ACL_UPDATE,
            Delete => pg_sys::ACL_DELETE,
            Call => pg_sys::ACL_EXECUTE,
        };
        self.privileges & u64::from(privilege) != 0
    }

    pub fn only_reads(&self) -> bool {
        self.privileges == u64::from(pg_sys::ACL_SELECT)
    }
}

impl Columns<'_> {
    pub fn contains(self, column: i16) -> bool {
        let member = i32::from(column) - pg_sys::FirstLowInvalidHeapAttributeNumber;
        // SAFETY: the set is valid, and no column number makes `member` negative.
        self.0.is_some_and(|set| unsafe { ffi::bms_is_member(member, set) })
    }
}

impl<'a> Params<'a> {
    /// # Safety
    /// `params` is null or outlives `'a`.
    pub(super) unsafe fn new(params: pg_sys::ParamListInfo) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { params.as_ref() })
    }

    /// The bytes of a bind value whose type has a variable length.
    pub fn bytes(self, number: u32) -> Option<&'a [u8]> {
        let params = self.0.filter(|params| params.paramFetch.is_none())?;
        // SAFETY: without a fetch hook the values are inline, and the type's length is checked.
        unsafe {
            let value = params
                .params
                .as_slice(params.numParams as usize)
                .get((number as usize).checked_sub(1)?)?;
            (!value.isnull && pg_sys::get_typlen(value.ptype) == -1).then(|| {
                pgrx::varlena_to_byte_slice(pg_sys::pg_detoast_datum_packed(
                    value.value.cast_mut_ptr(),
                ))
            })
        }
    }
}
