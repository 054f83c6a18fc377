//! What is known about a protected or shared table: `deputy.table_facts`.

use pg_deputy_core::reason::{Reason, Refusal};
use pg_deputy_core::summary::Operation;
use serde::Deserialize;

use crate::pg::Oid;
use crate::pg::shortcuts::ParentKey;

#[derive(Deserialize)]
pub struct Table {
    /// The table that has the rule. The columns and keys below are those of the table asked about.
    pub root: Oid,
    parts: Vec<Oid>,
    pub name: String,
    pub shared: bool,
    pub issuer: String,
    pub claim: Option<String>,
    /// To read, insert, update and delete.
    scopes: [Option<String>; 4],
    pub damage: Option<String>,
    /// The owner column, or the foreign key to the parent.
    pub owner_columns: Vec<String>,
    pub key: Option<Vec<String>>,
    pub columns: Vec<Column>,
    pub foreign_keys: Vec<ForeignKey>,
}

#[derive(Deserialize)]
pub struct Column {
    pub name: String,
    pub number: i16,
    pub readable: bool,
    pub updatable: bool,
    pub volatile_default: bool,
}

#[derive(Deserialize)]
pub struct ForeignKey {
    pub name: String,
    pub columns: Vec<String>,
    pub referenced_columns: Vec<String>,
    /// For each column, its number here and in the target, and its operator.
    numbers: Vec<(i16, i16, Oid)>,
    pub target: Oid,
    pub target_name: String,
    pub to_parent: bool,
    /// Whether it is checked at commit.
    pub deferred: bool,
    pub shared: bool,
    /// For a protected target.
    pub owner: Option<OwnerLookup>,
}

#[derive(Deserialize)]
pub struct OwnerLookup {
    pub issuer: String,
    pub claim: Option<String>,
    /// Takes the key's values, and returns the owner of that row as text.
    pub sql: String,
    tables: Vec<Oid>,
}

impl Table {
    pub fn scope(&self, operation: Operation) -> Option<&str> {
        let [read, insert, update, delete] = &self.scopes;
        match operation {
            Operation::Read => read.as_deref(),
            Operation::Insert => insert.as_deref(),
            Operation::Update => update.as_deref(),
            Operation::Delete => delete.as_deref(),
            Operation::Call => None,
        }
    }

    pub fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }

    pub fn key_to_parent(&self) -> Option<&ForeignKey> {
        self.foreign_keys.iter().find(|key| key.to_parent)
    }

    pub fn parent_key(&self) -> Option<ParentKey> {
        let key = self.key_to_parent()?;
        Some(ParentKey { parent: key.target, columns: key.numbers.clone() })
    }

    pub fn check_intact(&self) -> Result<(), Refusal> {
        self.damage.as_ref().map_or(Ok(()), |damage| {
            Err(Reason::RuleBroken.because(format!(
                "the rule for {} cannot be enforced, because {damage}: an administrator can find the remedy with deputy.check()",
                self.name
            )))
        })
    }

    /// The other tables whose definitions these facts were drawn from.
    pub fn depends_on(&self) -> impl Iterator<Item = &Oid> {
        let lookups = self.foreign_keys.iter().filter_map(|key| key.owner.as_ref());
        lookups.flat_map(|lookup| &lookup.tables).chain(&self.parts).chain([&self.root])
    }
}
