//! Holding changes, calls and reads until the user has approved them, and spending the approval.

use std::cell::Cell;

use pg_deputy_core::approval::{Approved, Challenge, Kind, StepUp};
use pg_deputy_core::channel::report;
use pg_deputy_core::crypto;
use pg_deputy_core::reason::{Reason, Refusal, require};
use pg_deputy_core::secret::Secret;
use pg_deputy_core::summary::{Change, Field, Operation};
use pg_deputy_core::token::{UnverifiedToken, claim_text};
use serde_json::json;

use crate::identity::Identity;
use crate::pg::catalog::{self, Function, Language, Volatility};
use crate::pg::plan::Call;
use crate::pg::sql::{self, View, argument};
use crate::pg::{client, guc, server};
use crate::scopes::{self, Grant};
use crate::statement::Journal;
use crate::{attach, audit, changes, config, frames, session, tokens};

/// A step-up token that the holder of the connection's key has presented for one digest.
pub struct Presented {
    token: Secret,
    digest: String,
    used: Cell<bool>,
}

/// The invariant: no transaction commits with a gated change that has not passed through here.
pub fn for_changes(journal: &Journal) -> Result<(), Refusal> {
    let scopes: Vec<_> = journal.rows.iter().flat_map(|row| row.gates.clone()).collect();
    if scopes.is_empty() {
        return Ok(());
    }
    let config = config::required()?;
    let gates = config.gates.iter().filter(|(scope, _)| scopes.contains(scope));
    let ignored: Vec<_> = gates.flat_map(|(_, gate)| &gate.ignore_columns).collect();
    let changes = changes::describe(journal, &ignored)?;
    demand(Kind::Changes, scopes, changes)
}

pub fn for_read(scope: &str) -> Result<(), Refusal> {
    demand(Kind::Read, vec![scope.into()], vec![reading(scope)])
}

/// Returns whether the function needed approval, which it then had.
pub fn for_call(call: &Call, function: &Function) -> Result<bool, Refusal> {
    let Some(config) = config::get() else { return Ok(false) };
    let scope = config.functions.get(&call.function()).and_then(|opened| opened.scope.as_ref());
    let Some(scope) = scope.filter(|scope| config.gates.contains_key(*scope)) else {
        return Ok(false);
    };
    let name = &function.name;
    if scopes::require(scope, format_args!("calling {name}"))? == Grant::Standing {
        return Ok(false);
    }
    let refuse = |why: &str| {
        Reason::FunctionNotAllowed.because(format!("{name} needs the user's approval, so {why}"))
    };
    // The planner calls other functions when it likes, and an SQL function once for each row.
    if function.volatility != Volatility::Volatile
        || (function.returns_set && function.language == Language::Sql)
    {
        return Err(refuse(
            "an administrator must make it VOLATILE and, if it returns a set, PL/pgSQL",
        ));
    }
    let arguments = frames::is_agents_sql().then(|| call.arguments()).flatten();
    let arguments = arguments.ok_or_else(|| {
        refuse("call it directly, with constants or bind values as its arguments")
    })?;
    let names = catalog::argument_names(call.function());
    let fields = arguments.into_iter().enumerate().map(|(index, value)| {
        let name = names
            .get(index)
            .filter(|name| !name.is_empty())
            .cloned()
            .unwrap_or_else(|| format!("arg{}", index + 1));
        Ok(Field { name, old: None, value: changes::render(value)?, readable: true })
    });
    let fields = fields.collect::<Result<_, Refusal>>()?;
    // The signature is in the digest, so that an approval does not fit an overload.
    let signature =
        guc::with(&[("search_path", "pg_catalog")], || catalog::signature(call.function()));
    let key = vec![Field {
        name: "signature".into(),
        old: None,
        value: pg_deputy_core::summary::Value::Text(signature),
        readable: true,
    }];
    let object = if function.schema == "public" {
        name.clone()
    } else {
        format!("{}.{name}", function.schema)
    };
    demand(
        Kind::Call,
        vec![scope.clone()],
        vec![Change { key, fields, ..Change::new(object, Operation::Call) }],
    )?;
    Ok(true)
}

/// Whether a read approval for `scope` holds now.
pub fn covers_reading(identity: &Identity, scope: &str) -> bool {
    challenge(identity, Kind::Read, vec![scope.into()], vec![reading(scope)]).is_ok_and(
        |challenge| {
            identity.approvals().iter().any(|approval| {
                approval.digest == challenge.digest && approval.verify(identity, &challenge).is_ok()
            })
        },
    )
}

impl Presented {
    pub fn new(token: &str, digest: &str) -> Self {
        Self { token: Secret::new(token), digest: digest.into(), used: Cell::new(false) }
    }

    pub fn check_holder(&self, identity: &Identity) -> Result<(), Refusal> {
        self.with_step_up(|step_up| step_up.check_holder(&identity.entry().token, server::now()))
    }

    fn verify(
        &self,
        identity: &Identity,
        challenge: &Challenge,
    ) -> Result<(Approved, Option<f64>), Refusal> {
        let config = config::required()?;
        let must_bind = challenge
            .scopes
            .iter()
            .any(|scope| config.gates.get(scope).is_some_and(|gate| gate.issuer_must_bind));
        self.with_step_up(|step_up| {
            Ok((
                step_up.approves(challenge, &identity.entry().token, must_bind, server::now())?,
                step_up.token.issued_at(),
            ))
        })
    }

    fn with_step_up<T>(
        &self,
        check: impl FnOnce(&StepUp) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let token = self.token.expose();
        // The session's own token is fine, so these must not look like a failed login.
        let entry =
            tokens::verify(token, &crypto::sha256(token.as_bytes())).map_err(|refusal| {
                match refusal.reason {
                    Reason::TokenExpired => Reason::ApprovalExpired
                        .because("the step-up token has expired: ask the user again"),
                    _ => Reason::ApprovalInvalid
                        .because(format!("the step-up token was refused ({refusal})")),
                }
            })?;
        check(&StepUp {
            token: &entry.token,
            claims: &UnverifiedToken::parse(token)?.claims,
            digest: &self.digest,
        })
    }

    /// Whether this was asked for a change or a call under the same scopes.
    fn was_meant_for(&self, identity: &Identity, wanted: &Challenge) -> bool {
        let scopes = UnverifiedToken::parse(self.token.expose())
            .map(|token| token.scopes())
            .unwrap_or_default();
        let is_for_reading = |scope| {
            challenge(identity, Kind::Read, vec![String::from(scope)], vec![reading(scope)])
                .is_ok_and(|read| read.digest == self.digest)
        };
        wanted.kind != Kind::Read
            && wanted.scopes.iter().any(|scope| scopes.contains(scope))
            && !scopes.iter().any(is_for_reading)
    }
}

fn reading(scope: &str) -> Change {
    Change::new(scope, Operation::Read)
}

fn challenge(
    identity: &Identity,
    kind: Kind,
    scopes: Vec<String>,
    changes: Vec<Change>,
) -> Result<Challenge, Refusal> {
    let database = format!(
        "{}/{}/{}",
        config::required()?.salt,
        server::cluster_id(),
        server::database_name()
    );
    Challenge::new(&database, &identity.entry().token, kind, scopes, changes)
}

fn demand(kind: Kind, scopes: Vec<String>, changes: Vec<Change>) -> Result<(), Refusal> {
    let identity = Identity::required("a change that needs approval")?;
    require(
        kind == Kind::Read || !(server::is_read_only() || server::is_standby()),
        Reason::ReadOnlyServer,
        "an approval cannot be spent on a standby or in a read-only transaction: run this on the primary",
    )?;
    let mut challenge = challenge(&identity, kind, scopes, changes)?;
    challenge.committed = session::has_committed();

    let mut approvals = identity.approvals();
    approvals.retain(|approval| kind == Kind::Read || !approval.used.get());
    let mut refusal = match approvals.iter().any(|approval| approval.was_meant_for(&identity, &challenge)) {
        true => Reason::ChangedSinceApproval.because("this is not what the user approved, or the rows have changed since. It needs a new approval"),
        false => Reason::ApprovalRequired.because("the user must approve this first"),
    };
    for approval in approvals.iter().filter(|approval| approval.digest == challenge.digest) {
        match spend(approval, &identity, &challenge) {
            Ok(()) => return Ok(()),
            Err(why) => refusal = why,
        }
    }
    use Reason::{ApprovalExpired, ApprovalRequired, ApprovalSpent, ChangedSinceApproval};
    match refusal.reason {
        ApprovalRequired | ChangedSinceApproval | ApprovalExpired | ApprovalSpent => {
            ask(refusal, &challenge)
        }
        _ => Err(refusal),
    }
}

/// Fails the statement with all that is needed to ask the user.
fn ask(mut refusal: Refusal, challenge: &Challenge) -> ! {
    if attach::has_channel() {
        client::report(report::CHALLENGE, json!(challenge).to_string().as_bytes());
    }
    refusal.message = format!("{}: {}", refusal.message, challenge.agent_summary);
    let changes: Vec<_> = challenge.changes.iter().map(Change::for_agent).collect();
    // Two digests tell whether a hidden value has changed. Only a client with no channel needs one here.
    let digest = Some(&challenge.digest).filter(|_| !attach::has_channel());
    let detail = json!({ "kind": challenge.kind, "scopes": challenge.scopes, "digest": digest, "summary": challenge.agent_summary, "changes": changes });
    audit::refuse_with(refusal, detail)
}

/// The record is the spending: it commits with the change, or neither does.
fn spend(approval: &Presented, identity: &Identity, challenge: &Challenge) -> Result<(), Refusal> {
    let (approved, approved_at) = approval.verify(identity, challenge)?;
    let is_read = challenge.kind == Kind::Read;
    if is_read && approval.used.get() {
        return Ok(());
    }
    let entry = identity.entry();
    let token = &entry.token;
    let record = json!({
        "id": approved.id(), "kind": challenge.kind, "issuer": token.issuer(), "subject": token.subject(),
        "client_id": claim_text(identity.claims(), "client_id").or_else(|| claim_text(identity.claims(), "azp")),
        "actors": token.actors(), "key_thumbprint": token.key_thumbprint(), "scopes": challenge.scopes,
        "digest": challenge.digest, "summary": challenge.summary, "bound_by_issuer": approved.bound_by_issuer(),
    });
    // A read approval is not spent, and where nothing can be written only the log records it.
    if !server::is_read_only() {
        let arguments = [argument(record.to_string()), argument(approved_at)];
        let recorded = sql::first_value(
            config::required()?.approvals,
            View::Transaction,
            "SELECT deputy.record_approval($1, $2)",
            &arguments,
        );
        require(
            is_read || recorded.flatten().is_some(),
            Reason::ApprovalSpent,
            "the approval has been used, and is good once. This needs a new approval",
        )?;
    }
    approval.used.set(true);
    audit::approval(approved.id(), challenge);
    Ok(())
}
