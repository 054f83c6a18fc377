//! What statements returned, as JSON that is bounded in rows and bytes.

use postgres_types::Type;
use serde::Serialize;
use serde_json::{Value, json};

use crate::arguments::MAX_EXACT_INTEGER;

/// Room for the keys, counts and note that surround the rows.
const ENVELOPE: usize = 300;
const STATEMENT_ENVELOPE: usize = 110;

#[derive(Clone, Copy)]
pub struct Bounds {
    pub rows: usize,
    pub bytes: usize,
}

/// Collects one call's replies. What does not fit is counted and dropped.
pub struct Results {
    bounds: Bounds,
    left: Bounds,
    pub statements: Vec<Statement>,
    current: Statement,
    notices: Vec<String>,
    /// How many of `statements` ended with the last COMMIT, or before it.
    committed: usize,
    /// Whether anything has committed, shown or not.
    pub has_committed: bool,
    /// Whether a statement or a notice was left out whole.
    dropped: bool,
    /// Whether the current statement's own keys and counts are paid for.
    has_room: bool,
}

#[derive(Default, Serialize)]
pub struct Statement {
    command: String,
    columns: Vec<Column>,
    pub rows: Vec<Vec<Value>>,
    /// The rows that it returned, shown or not, or else the rows that it changed.
    row_count: u64,
    pub truncated: bool,
}

#[derive(Serialize)]
pub struct Column {
    pub name: String,
    /// `None` for a type that is not built in.
    #[serde(rename = "type", serialize_with = "type_name")]
    pub kind: Option<Type>,
    /// A binary cursor or COPY sends bytes that only look like text.
    #[serde(skip)]
    pub binary: bool,
}

impl Results {
    pub fn new(bounds: Bounds) -> Self {
        Self {
            bounds,
            left: Bounds {
                bytes: bounds.bytes.saturating_sub(ENVELOPE + STATEMENT_ENVELOPE),
                ..bounds
            },
            statements: vec![],
            current: Statement::default(),
            notices: vec![],
            committed: 0,
            has_committed: false,
            dropped: false,
            has_room: true,
        }
    }

    /// A row that is longer than this on the wire need not be read.
    pub fn max_bytes(&self) -> usize {
        self.bounds.bytes
    }

    pub fn columns(&mut self, columns: Vec<Column>) {
        match self.spend(json!(columns).to_string().len()) {
            true => self.current.columns = columns,
            false => self.current.truncated = true,
        }
    }

    pub fn row<'a>(&mut self, fields: impl Iterator<Item = Option<&'a [u8]>>) {
        if self.current.truncated || self.left.rows == 0 {
            return self.skip_row();
        }
        let row: Vec<_> = self.current.columns.iter().zip(fields).map(cell).collect();
        if !self.spend(json!(row).to_string().len() + 1) {
            return self.skip_row();
        }
        self.left.rows -= 1;
        self.current.row_count += 1;
        self.current.rows.push(row);
    }

    /// Later rows are dropped too, so what is shown is always the start of the result.
    pub fn skip_row(&mut self) {
        self.current.row_count += 1;
        self.current.truncated = true;
    }

    /// Ends a statement with its command tag, such as `INSERT 0 3`.
    pub fn complete(&mut self, tag: &str) {
        let mut statement = std::mem::take(&mut self.current);
        statement.command = tag.trim_end_matches(|c: char| c.is_ascii_digit() || c == ' ').into();
        if let Some(count) = tag.rsplit(' ').next().and_then(|count| count.parse().ok()) {
            statement.row_count = count;
        }
        match self.has_room {
            true => self.statements.push(statement),
            false => self.dropped = true,
        }
        self.has_room = self.spend(STATEMENT_ENVELOPE);
        if tag == "COMMIT" {
            self.committed = self.statements.len();
            self.has_committed = true;
        }
    }

    pub fn notice(&mut self, text: String) {
        match self.spend(json!(text).to_string().len() + 1) {
            true => self.notices.push(text),
            false => self.dropped = true,
        }
    }

    /// Forgets the statements that a failure rolled back.
    pub fn keep_committed(&mut self) {
        self.statements.truncate(self.committed);
    }

    pub fn to_json(&self) -> Value {
        let truncated = self.dropped || self.statements.iter().any(|statement| statement.truncated);
        let mut json = json!({ "results": self.statements, "truncated": truncated });
        if truncated {
            let Bounds { rows, bytes } = self.bounds;
            json["note"] = json!(format!(
                "The SQL ran in full, but this answer was cut at {rows} rows or {bytes} bytes. \
                 To see the rest, read fewer rows (WHERE, LIMIT, OFFSET) or shorter values (left)."
            ));
        }
        if !self.notices.is_empty() {
            json["notices"] = json!(self.notices);
        }
        json
    }

    fn spend(&mut self, bytes: usize) -> bool {
        self.left.bytes.checked_sub(bytes).map(|left| self.left.bytes = left).is_some()
    }
}

/// A JSON number only where every JSON reader gets the same value. All else is Postgres's text.
fn cell((column, field): (&Column, Option<&[u8]>)) -> Value {
    let Some(bytes) = field else { return Value::Null };
    let Some(text) = str::from_utf8(bytes).ok().filter(|_| !column.binary) else {
        let hex: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        return format!("\\x{hex}").into();
    };
    let exact = match column.kind {
        Some(Type::BOOL) => ["f", "t"].contains(&text).then(|| json!(text == "t")),
        Some(Type::INT2 | Type::INT4 | Type::INT8) => text
            .parse::<i64>()
            .ok()
            .filter(|n| n.unsigned_abs() <= MAX_EXACT_INTEGER)
            .map(Value::from),
        Some(Type::FLOAT4 | Type::FLOAT8) => {
            text.parse::<f64>().ok().filter(|n| n.is_finite()).map(Value::from)
        }
        _ => None,
    };
    exact.unwrap_or_else(|| text.into())
}

fn type_name<S: serde::Serializer>(kind: &Option<Type>, serializer: S) -> Result<S::Ok, S::Error> {
    let name = |kind: &Type| match kind.name().strip_prefix('_') {
        Some(element) => format!("{element}[]"),
        None => kind.name().into(),
    };
    kind.as_ref().map(name).serialize(serializer)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn collect(bounds: Bounds, statements: &[Vec<String>]) -> Value {
        let mut results = Results::new(bounds);
        for rows in statements {
            results.columns(vec![Column {
                name: "c".into(),
                kind: Some(Type::TEXT),
                binary: false,
            }]);
            rows.iter().for_each(|row| results.row([Some(row.as_bytes())].into_iter()));
            results.complete(&format!("SELECT {}", rows.len()));
        }
        results.to_json()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(8), ..Default::default() })]

        #[test]
        fn an_answer_is_a_bounded_prefix_that_says_when_it_was_cut(
            statements in prop::collection::vec(prop::collection::vec(".{0,40}", 0..12), 1..12),
            rows in 1..60usize,
            bytes in 1024..6000usize,
        ) {
            let answer = collect(Bounds { rows, bytes }, &statements);
            prop_assert!(answer.to_string().len() <= bytes);
            let shown = answer["results"].as_array().unwrap();
            let mut total = 0;
            for (shown, all) in shown.iter().zip(&statements) {
                let shown_rows = shown["rows"].as_array().unwrap();
                prop_assert!(shown_rows.iter().zip(all).all(|(row, text)| row[0] == **text));
                prop_assert_eq!(&shown["row_count"], all.len());
                total += shown_rows.len();
            }
            prop_assert!(total <= rows);
            let whole = shown.len() == statements.len() && total == statements.concat().len();
            prop_assert!(whole || answer["truncated"] == true);
        }
    }
}
