//! The database's rules, cached until Postgres's invalidation messages say that they changed.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use foldhash::HashMap;
use pg_deputy_core::reason::{Reason, Refusal};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::keys::{Issuer, IssuerRule};
use crate::pg::catalog::{self, Function};
use crate::pg::shortcuts::ParentKey;
use crate::pg::sql::{self, View, argument};
use crate::pg::{Oid, server};
use crate::table::Table;

/// `deputy.database_facts`.
#[derive(Deserialize)]
pub struct Config {
    pub salt: String,
    role_problem: Option<String>,
    #[serde(deserialize_with = "issuers")]
    pub issuers: Vec<Rc<Issuer>>,
    /// By the scope that needs approval.
    pub gates: HashMap<String, Gate>,
    #[serde(deserialize_with = "functions")]
    pub functions: HashMap<Oid, Opened>,
    pub revocations: Oid,
    pub approvals: Oid,
    stored_in: Vec<Oid>,
}

#[derive(Deserialize)]
pub struct Gate {
    pub ignore_columns: Vec<String>,
    pub issuer_must_bind: bool,
}

/// A function that an administrator has opened.
#[derive(Deserialize)]
pub struct Opened {
    oid: Oid,
    pub scope: Option<String>,
    pub needs_token: bool,
}

#[derive(Default)]
struct Cache {
    /// The last that was read, which says what to watch even when it is no longer current.
    config: Option<Rc<Config>>,
    current: bool,
    tables: HashMap<Oid, Option<Rc<Table>>>,
    functions: HashMap<Oid, Option<Rc<Function>>>,
}

thread_local! {
    static CACHE: RefCell<Cache> = RefCell::default();
    /// Counts all messages. What was read while one arrived is used once and not kept.
    static MESSAGES: Cell<u64> = const { Cell::new(0) };
    static REVOCATIONS: Cell<u64> = const { Cell::new(0) };
}

/// `None` in a database without the extension, where everything but the catalogs is closed.
pub fn get() -> Option<Rc<Config>> {
    if let Some(config) = CACHE.with_borrow(|cache| cache.current.then(|| cache.config.clone())) {
        return config;
    }
    let messages = MESSAGES.get();
    let config = read("SELECT deputy.database_facts($1)", server::login_role()).map(Rc::new);
    CACHE.with_borrow_mut(|cache| {
        cache.config = config.clone();
        cache.current = messages == MESSAGES.get();
    });
    config
}

/// Whether [`get`] would read nothing.
pub fn is_cached() -> bool {
    CACHE.with_borrow(|cache| cache.current)
}

pub fn required() -> Result<Rc<Config>, Refusal> {
    get().ok_or_else(|| {
        Reason::RuleBroken.because("pg_deputy is not installed in this database: an administrator can run CREATE EXTENSION pg_deputy")
    })
}

/// The rule for a table, or for the table of which it is a partition or child.
pub fn table(relation: Oid) -> Option<Rc<Table>> {
    if catalog::is_built_in(relation) {
        return None;
    }
    cached(
        relation,
        |cache| &mut cache.tables,
        || {
            get()?;
            let mut table: Table = read("SELECT deputy.table_facts($1)", relation)?;
            if !catalog::row_security_applies(table.root, server::login_role()) {
                table.damage.get_or_insert("row-level security does not apply to this role".into());
            }
            Some(table)
        },
    )
}

/// The same, if it has been read.
pub fn known_table(relation: Oid) -> Option<Rc<Table>> {
    CACHE.with_borrow(|cache| cache.tables.get(&relation)?.clone())
}

pub fn parent_key(relation: Oid) -> Option<ParentKey> {
    table(relation)?.parent_key()
}

pub fn function(function: Oid) -> Option<Rc<Function>> {
    cached(function, |cache| &mut cache.functions, || catalog::function(function))
}

pub fn is_own_function(oid: Oid, name: &str) -> bool {
    function(oid).is_some_and(|function| function.schema == "deputy" && function.name == name)
}

/// Changes whenever the revocations may have.
pub fn revocations_version() -> u64 {
    REVOCATIONS.get()
}

/// `None` stands for every relation.
pub fn relation_changed(relation: Option<Oid>) {
    MESSAGES.set(MESSAGES.get() + 1);
    let config = CACHE.with_borrow(|cache| cache.config.clone());
    let is = |watched: &Oid| relation.is_none_or(|relation| relation == *watched);
    if config.as_ref().is_none_or(|config| is(&config.revocations)) {
        REVOCATIONS.set(REVOCATIONS.get() + 1);
    }
    if config.is_some_and(|config| config.stored_in.iter().any(is)) {
        forget();
        // The allow-lists judge a statement when it is analysed.
        server::forget_plans();
    } else {
        CACHE.with_borrow_mut(|cache| {
            cache.tables.retain(|own, table| {
                !is(own) && !table.as_ref().is_some_and(|table| table.depends_on().any(is))
            });
        });
    }
}

pub fn forget() {
    MESSAGES.set(MESSAGES.get() + 1);
    CACHE.with_borrow_mut(|cache| {
        *cache = Cache { config: cache.config.take(), ..Cache::default() }
    });
}

impl Config {
    pub fn check_role(&self) -> Result<(), Refusal> {
        self.role_problem
            .as_ref()
            .map_or(Ok(()), |problem| Err(Reason::RoleNotConfined.because(problem)))
    }
}

fn cached<T>(
    key: Oid,
    map: fn(&mut Cache) -> &mut HashMap<Oid, Option<Rc<T>>>,
    load: impl FnOnce() -> Option<T>,
) -> Option<Rc<T>> {
    CACHE.with_borrow_mut(|cache| map(cache).get(&key).cloned()).unwrap_or_else(|| {
        let messages = MESSAGES.get();
        let value = load().map(Rc::new);
        if messages == MESSAGES.get() {
            CACHE.with_borrow_mut(|cache| map(cache).insert(key, value.clone()));
        }
        value
    })
}

fn read<T: DeserializeOwned>(sql: &str, about: Oid) -> Option<T> {
    let json =
        sql::first_value(sql::own_table("table_rules")?, View::Latest, sql, &[argument(about)])??;
    Some(serde_json::from_str(&json).unwrap_or_else(|error| {
        pgrx::error!("pg_deputy's library does not match its tables ({error}): run ALTER EXTENSION pg_deputy UPDATE")
    }))
}

/// An issuer whose rule is unchanged stays the same object, and its tokens stay verified.
fn issuers<'de, D: serde::Deserializer<'de>>(json: D) -> Result<Vec<Rc<Issuer>>, D::Error> {
    let known = CACHE
        .with_borrow(|cache| cache.config.as_ref().map(|config| config.issuers.clone()))
        .unwrap_or_default();
    let issuer = |rule: IssuerRule| {
        known
            .iter()
            .find(|known| known.rule == rule)
            .cloned()
            .unwrap_or_else(|| Rc::new(Issuer::new(rule)))
    };
    Ok(Vec::deserialize(json)?.into_iter().map(issuer).collect())
}

fn functions<'de, D: serde::Deserializer<'de>>(json: D) -> Result<HashMap<Oid, Opened>, D::Error> {
    Ok(Vec::<Opened>::deserialize(json)?.into_iter().map(|opened| (opened.oid, opened)).collect())
}
