//! The answer of `describe_schema`.

use serde_json::{Value, json};

use crate::results::{Bounds, Results};

pub const SQL: &str = include_str!("schema.sql");

/// What is read, before [`describe`] fits it into an answer.
pub const READ: Bounds = Bounds { rows: 10_000, bytes: 16 << 20 };

const NOTE: &str = "This answer was cut. Pass names from more_tables as tables to see those.";

/// Describes the tables that fit in `max_bytes` and names the rest, so that a model can ask for them.
pub fn describe(results: &Results, max_bytes: usize) -> Value {
    let rows = results.statements.iter().flat_map(|statement| &statement.rows);
    let found: Vec<(&Value, Value)> = rows
        .filter_map(|row| Some((row.first()?, serde_json::from_str(row.get(1)?.as_str()?).ok()?)))
        .collect();
    let size = |value: &Value| value.to_string().len() + 1;
    let room = max_bytes.saturating_sub(2 * NOTE.len());
    let for_names = found.iter().map(|(name, _)| size(name)).sum::<usize>().min(room / 2);

    let (mut tables, mut more, mut used, mut named) = (vec![], vec![], 0, 0);
    for (name, table) in &found {
        if used + size(table) <= room - for_names {
            used += size(table);
            tables.push(table);
        } else if named + size(name) <= for_names {
            named += size(name);
            more.push(name);
        }
    }
    if tables.len() == found.len() && !results.statements.iter().any(|read| read.truncated) {
        return json!({ "tables": tables, "truncated": false });
    }
    json!({ "tables": tables, "truncated": true, "more_tables": more, "note": NOTE })
}
