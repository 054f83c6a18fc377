//! Turning changed rows into a description that comes out the same on a second run.

use pg_deputy_core::approval::{MAX_SUMMARY, TOO_LARGE};
use pg_deputy_core::reason::{Reason, Refusal, require};
use pg_deputy_core::summary::{Change, Field, Operation, Value};

use crate::pg::row::{self, Row, SavedRow};
use crate::pg::{Oid, guc};
use crate::scopes;
use crate::statement::{Journal, Writer};
use crate::table::{Column, Table};

/// The agent's settings must not bend what the user reads.
const PLAIN_OUTPUT: &[(&str, &str)] = &[
    ("DateStyle", "ISO, YMD"),
    ("IntervalStyle", "postgres"),
    ("TimeZone", "UTC"),
    ("extra_float_digits", "1"),
    ("bytea_output", "hex"),
    ("search_path", "pg_catalog, public"),
];

/// Every row in the journal, gated or not: the user approves all that the statement does.
pub fn describe(journal: &Journal, ignored: &[&String]) -> Result<Vec<Change>, Refusal> {
    let mut describer = Describer { journal, ignored, drawn: Vec::new(), size: 0, may_read: false };
    let mut changes = Vec::new();
    for row in &journal.rows {
        let (old, new) =
            row.images.as_ref().ok_or_else(|| Reason::ChangeTooLarge.because(TOO_LARGE))?;
        let change = read(old, |old| {
            read(new, |new| describer.change(&row.table, old, new, changes.len()))
        })?;
        changes.push(Change { anothers: row.anothers, ..change });
    }
    link_new_rows(journal, &describer.drawn, &mut changes);
    Ok(changes)
}

pub fn render(value: row::Value) -> Result<Value, Refusal> {
    require(value.size() <= MAX_SUMMARY, Reason::ChangeTooLarge, TOO_LARGE)?;
    Ok(match value.offset_from_now() {
        Some(offset) => Value::Now(offset),
        None => guc::with(PLAIN_OUTPUT, || value.text()).map_or(Value::Null, Value::Text),
    })
}

struct Describer<'a> {
    journal: &'a Journal,
    ignored: &'a [&'a String],
    drawn: Vec<Drawn>,
    size: usize,
    /// Whether the agent may read the table at hand.
    may_read: bool,
}

/// A value that a volatile default filled in, and that the next run will draw anew.
struct Drawn {
    change: usize,
    table: Oid,
    field: Field,
}

impl Describer<'_> {
    fn change(
        &mut self,
        table: &Table,
        old: Option<Row>,
        new: Option<Row>,
        index: usize,
    ) -> Result<Change, Refusal> {
        let operation = match (old, new) {
            (None, _) => Operation::Insert,
            (_, None) => Operation::Delete,
            _ => Operation::Update,
        };
        let mut change = Change::new(&table.name, operation);
        self.may_read = table.scope(Operation::Read).is_some_and(scopes::holds);
        for column in &table.columns {
            let value =
                |row: Option<Row<'_>>| row.map(|row| render(row.value(column.number))).transpose();
            let ignored = self.is_ignored(table, column);
            // Without a primary key, only all of its values name a row.
            let names_row = old.is_some()
                && table.key.as_ref().map_or(!ignored, |key| key.contains(&column.name));
            if names_row {
                change.key.extend(value(old)?.map(|value| self.field(column, None, value)));
            }
            let unchanged = old.zip(new).is_some_and(|(old, new)| {
                old.value(column.number).is_identical(new.value(column.number))
            });
            // Left out, a hidden column that the agent set would tell it that it had guessed right.
            let guessed = !(column.readable && self.may_read)
                && self.journal.wrote(table, &column.name, Writer::AgentsRights);
            if ignored || (unchanged && !guessed) || (names_row && new.is_none()) {
                continue;
            }
            match (value(old)?, value(new)?) {
                (None, Some(new))
                    if column.volatile_default
                        && !self.journal.wrote(table, &column.name, Writer::OwnersRights) =>
                {
                    let field = self.field(column, None, new);
                    self.drawn.push(Drawn { change: index, table: table.root, field });
                }
                (old, Some(new)) if guessed || old.as_ref() != Some(&new) => {
                    change.fields.push(self.field(column, old, new))
                }
                (Some(old), None) => change.fields.push(self.field(column, None, old)),
                _ => {}
            }
            require(self.size <= 4 * MAX_SUMMARY, Reason::ChangeTooLarge, TOO_LARGE)?;
        }
        Ok(change)
    }

    /// `ignore_columns` is for what the owner's triggers stamp. What the agent writes is shown.
    fn is_ignored(&self, table: &Table, column: &Column) -> bool {
        let names_it = |named: &&String| {
            **named == column.name || **named == format!("{}.{}", table.name, column.name)
        };
        self.ignored.iter().any(names_it) && !self.journal.wrote(table, &column.name, Writer::Agent)
    }

    fn field(&mut self, column: &Column, old: Option<Value>, value: Value) -> Field {
        if let Value::Text(text) = &value {
            self.size += text.len();
        }
        Field { name: column.name.clone(), old, value, readable: column.readable && self.may_read }
    }
}

/// Where a change refers to a key that was drawn for a new row, both say `<new row N>`.
fn link_new_rows(journal: &Journal, drawn: &[Drawn], changes: &mut [Change]) {
    let mut number = 0;
    for drawn in drawn {
        let mut linked = false;
        for (change, row) in changes.iter_mut().zip(&journal.rows) {
            let refers = |field: &Field, is_key: bool| {
                let same_row =
                    is_key && row.table.root == drawn.table && field.name == drawn.field.name;
                let by_foreign_key =
                    row.table.foreign_keys.iter().filter(|key| key.target == drawn.table).any(
                        |key| {
                            key.columns
                                .iter()
                                .zip(&key.referenced_columns)
                                .any(|pair| pair == (&field.name, &drawn.field.name))
                        },
                    );
                field.value == drawn.field.value && (same_row || by_foreign_key)
            };
            let fields = change
                .key
                .iter_mut()
                .map(|field| (field, true))
                .chain(change.fields.iter_mut().map(|field| (field, false)));
            for (field, _) in fields.filter(|(field, is_key)| refers(field, *is_key)) {
                field.value = Value::NewRow(number + 1);
                linked = true;
            }
        }
        if linked {
            number += 1;
            changes[drawn.change]
                .fields
                .insert(0, Field { value: Value::NewRow(number), ..drawn.field.clone() });
        }
    }
}

fn read<T>(saved: &Option<SavedRow>, then: impl FnOnce(Option<Row>) -> T) -> T {
    match saved {
        Some(saved) => saved.read(|row| then(Some(row))),
        None => then(None),
    }
}
