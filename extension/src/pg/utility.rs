//! Utility statements, told apart by their node type: command tags can mislead.

use std::ffi::CStr;

use pgrx::pg_sys::{self, Node, NodeTag, Oid};

use super::tree::{self, Query, Use};
use super::{bytes, items, node_as, palloc_string, string};

pub enum Utility<'a> {
    /// BEGIN, COMMIT, ROLLBACK and RELEASE.
    Transaction,
    Savepoint,
    /// `value` is `None` for RESET and DEFAULT.
    Set {
        name: String,
        value: Option<String>,
    },
    /// SET TRANSACTION and SET SESSION CHARACTERISTICS.
    SetTransaction,
    ResetAll,
    Show(String),
    Declare {
        with_hold: bool,
        query: Query<'a>,
    },
    Fetch,
    Close,
    /// COPY TO STDOUT. A query in it is analysed later, like any other.
    CopyOut(Option<Oid>),
    Explain(Explain<'a>),
    Call(Call<'a>),
    /// `None` stands for ALL.
    Deallocate(Option<&'a [u8]>),
    DiscardAll,
    /// DISCARD of plans, sequences or temporary tables, and UNLISTEN.
    Discard,
    /// Anything else, by its name.
    Other(String),
}

pub struct Explain<'a>(*mut pg_sys::ExplainStmt, pub Query<'a>);

pub struct Call<'a>(&'a pg_sys::FuncExpr);

/// # Safety
/// `node` is an analysed utility statement that outlives `'a`.
pub(super) unsafe fn read<'a>(node: *mut Node) -> Utility<'a> {
    use pg_sys::TransactionStmtKind::*;
    use pg_sys::VariableSetKind::*;
    // SAFETY: each cast follows the node's tag.
    unsafe {
        let other =
            || Utility::Other(string(pg_sys::GetCommandTagName(pg_sys::CreateCommandTag(node))));
        let query = |node: *mut Node| node_as(node, NodeTag::T_Query).map(Query::new);
        match (*node).type_ {
            NodeTag::T_TransactionStmt => match (*node.cast::<pg_sys::TransactionStmt>()).kind {
                TRANS_STMT_PREPARE | TRANS_STMT_COMMIT_PREPARED | TRANS_STMT_ROLLBACK_PREPARED => {
                    other()
                }
                TRANS_STMT_SAVEPOINT => Utility::Savepoint,
                _ => Utility::Transaction,
            },
            NodeTag::T_VariableSetStmt => {
                let set = &*node.cast::<pg_sys::VariableSetStmt>();
                let name = string(set.name).to_ascii_lowercase();
                match set.kind {
                    VAR_RESET_ALL => Utility::ResetAll,
                    VAR_SET_MULTI if name == "transaction" || name == "session characteristics" => {
                        Utility::SetTransaction
                    }
                    VAR_SET_MULTI => Utility::Other(format!("SET {}", name.to_ascii_uppercase())),
                    // Only the first word: no setting with a list of values has restricted ones.
                    VAR_SET_VALUE => {
                        let word = items::<Node>(set.args)
                            .next()
                            .and_then(|node| node_as::<pg_sys::A_Const>(node, NodeTag::T_A_Const));
                        let word = word.filter(|word| word.val.node.type_ == NodeTag::T_String);
                        Utility::Set {
                            name,
                            value: Some(
                                word.map(|word| string(word.val.sval.sval)).unwrap_or_default(),
                            ),
                        }
                    }
                    _ => Utility::Set { name, value: None },
                }
            }
            NodeTag::T_VariableShowStmt => {
                Utility::Show(string((*node.cast::<pg_sys::VariableShowStmt>()).name))
            }
            NodeTag::T_DeclareCursorStmt => {
                let declare = &*node.cast::<pg_sys::DeclareCursorStmt>();
                let with_hold = declare.options & pg_sys::CURSOR_OPT_HOLD as i32 != 0;
                query(declare.query)
                    .map_or_else(other, |query| Utility::Declare { with_hold, query })
            }
            NodeTag::T_FetchStmt => Utility::Fetch,
            NodeTag::T_ClosePortalStmt => Utility::Close,
            NodeTag::T_CopyStmt => {
                let copy = &*node.cast::<pg_sys::CopyStmt>();
                if copy.is_from || !copy.filename.is_null() {
                    return Utility::Other("COPY, other than TO STDOUT,".into());
                }
                Utility::CopyOut((!copy.relation.is_null()).then(|| {
                    pg_sys::RangeVarGetRelidExtended(
                        copy.relation,
                        pg_sys::AccessShareLock as _,
                        0,
                        None,
                        std::ptr::null_mut(),
                    )
                }))
            }
            NodeTag::T_ExplainStmt => {
                let explain = node.cast::<pg_sys::ExplainStmt>();
                query((*explain).query)
                    .map_or_else(other, |query| Utility::Explain(Explain(explain, query)))
            }
            NodeTag::T_CallStmt => (*node.cast::<pg_sys::CallStmt>())
                .funcexpr
                .as_ref()
                .map_or_else(other, |call| Utility::Call(Call(call))),
            NodeTag::T_DeallocateStmt => {
                Utility::Deallocate(bytes((*node.cast::<pg_sys::DeallocateStmt>()).name))
            }
            NodeTag::T_DiscardStmt
                if (*node.cast::<pg_sys::DiscardStmt>()).target
                    == pg_sys::DiscardMode::DISCARD_ALL =>
            {
                Utility::DiscardAll
            }
            NodeTag::T_DiscardStmt | NodeTag::T_UnlistenStmt => Utility::Discard,
            _ => other(),
        }
    }
}

impl Explain<'_> {
    /// Each option's name, and whether it is on.
    pub fn options(&self) -> Vec<(String, bool)> {
        // SAFETY: the options are DefElems. defGetBoolean raises Postgres's own error for a bad value.
        unsafe {
            items::<pg_sys::DefElem>((*self.0).options)
                .map(|option| {
                    let takes_a_word =
                        [c"format", c"serialize"].contains(&CStr::from_ptr(option.defname));
                    (
                        string(option.defname),
                        takes_a_word
                            || pg_sys::defGetBoolean(std::ptr::from_ref(option).cast_mut()),
                    )
                })
                .collect()
        }
    }

    /// Adds `COSTS OFF`. For use right after analysis, when nothing else refers to the statement.
    pub fn hide_costs(&self) {
        // SAFETY: as the comment says.
        unsafe {
            let off =
                pg_sys::makeDefElem(palloc_string("costs"), pg_sys::makeInteger(0).cast(), -1);
            (*self.0).options = pg_sys::lappend((*self.0).options, off.cast());
        }
    }
}

impl<'a> Call<'a> {
    /// The procedure, and all that its arguments use.
    pub fn uses(&self) -> Vec<Use<'a>> {
        // SAFETY: a FuncExpr is an expression.
        unsafe { tree::uses(std::ptr::from_ref(self.0).cast_mut().cast()) }
    }
}
