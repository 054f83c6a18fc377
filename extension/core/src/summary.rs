//! Changes, and the lines that describe them to a person.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Change {
    /// A table, a function or a scope.
    pub object: String,
    pub operation: Operation,
    /// What names the row. Empty for a new one.
    pub key: Vec<Field>,
    /// The changed columns, or a call's arguments.
    pub fields: Vec<Field>,
    /// The owner's code changed a row that is not the user's. It is bound, but shown to nobody.
    pub anothers: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    Read,
    Insert,
    Update,
    Delete,
    Call,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Field {
    pub name: String,
    /// The value before an update.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub old: Option<Value>,
    pub value: Value,
    /// Whether the agent may see it.
    pub readable: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Value {
    Null,
    Text(String),
    /// The transaction's own timestamp, which differs on each run, plus this many seconds: a
    /// column without a time zone holds the session's local time.
    Now(i64),
    /// The key that a default drew for another row of the same change, by that row's number.
    NewRow(usize),
    Hidden,
}

impl Change {
    pub fn new(object: impl Into<String>, operation: Operation) -> Self {
        Self {
            object: object.into(),
            operation,
            key: Vec::new(),
            fields: Vec::new(),
            anothers: false,
        }
    }

    /// The change with only what the user may see.
    pub fn for_user(self) -> Self {
        match self.anothers {
            true => Self { anothers: true, ..Self::new(self.object, self.operation) },
            false => self,
        }
    }

    /// The change with only what the agent may read.
    pub fn for_agent(&self) -> Self {
        let hide = |field: &Field| match field.readable {
            true => field.clone(),
            false => Field { old: None, value: Value::Hidden, ..field.clone() },
        };
        Self {
            object: self.object.clone(),
            operation: self.operation,
            anothers: self.anothers,
            key: self.key.iter().map(hide).collect(),
            fields: self.fields.iter().filter(|field| field.readable).cloned().collect(),
        }
    }
}

/// One line for each change: `orders 123: status paid → refunded`.
pub fn describe(changes: &[Change]) -> String {
    changes.iter().map(line).collect::<Vec<_>>().join("\n")
}

fn line(change: &Change) -> String {
    let object = quote(&change.object);
    let key = change.key.iter().map(|field| value(&field.value)).collect::<Vec<_>>().join(", ");
    let row = if change.key.len() == 1 { key } else { format!("({key})") };
    let fields = change.fields.iter().map(field).collect::<Vec<_>>().join(", ");
    match change.operation {
        Operation::Insert if change.anothers => format!("new {object} row that is not yours"),
        Operation::Update if change.anothers => {
            format!("update a row of {object} that is not yours")
        }
        Operation::Delete if change.anothers => {
            format!("delete a row of {object} that is not yours")
        }
        Operation::Read => format!("read with the scope {object} for 120 s"),
        Operation::Insert => format!("new {object} row: {fields}"),
        Operation::Update if fields.is_empty() => format!("update {object} {row}"),
        Operation::Update => format!("{object} {row}: {fields}"),
        Operation::Delete => format!("delete {object} {row}: {fields}"),
        Operation::Call => format!("call {object}({fields})"),
    }
}

fn field(field: &Field) -> String {
    let name = quote(&field.name);
    match &field.old {
        Some(old) => format!("{name} {} → {}", value(old), value(&field.value)),
        None => format!("{name} {}", value(&field.value)),
    }
}

fn value(value: &Value) -> String {
    match value {
        Value::Null => "null".into(),
        Value::Text(text) => quote(text),
        Value::Now(0) => "now".into(),
        Value::Now(offset) => format!("<now {:+} hours>", (*offset as f64 / 36.0).round() / 100.0),
        Value::NewRow(number) => format!("<new row {number}>"),
        Value::Hidden => "<hidden>".into(),
    }
}

/// `text` as one visible word: bare if it is plain, and otherwise quoted, with an escape for each
/// character that could end the quotation, start a line, reorder the text or go unseen.
pub fn quote(text: &str) -> String {
    let plain = |c: char| c.is_ascii_alphanumeric() || "_-.:@/+".contains(c);
    let reserved = ["", "null", "now"].iter().any(|word| text.eq_ignore_ascii_case(word));
    if text.chars().all(plain) && !reserved {
        return text.into();
    }
    // Between two words that run right to left, an arrow would be read backwards. A label in
    // Latin letters keeps each in its place, with no invisible character.
    let right_to_left = |c| matches!(c, '\u{590}'..='\u{8ff}' | '\u{fb1d}'..='\u{fefc}' | '\u{10800}'..='\u{10fff}' | '\u{1e800}'..='\u{1efff}');
    let mut quoted = String::from(if text.contains(right_to_left) { "text:\"" } else { "\"" });
    for c in text.chars() {
        match c {
            '\'' => quoted.push(c),
            // A run of spaces could push the rest onto what looks like a line of its own.
            ' ' if quoted.ends_with(' ') => quoted.extend(c.escape_unicode()),
            // Letters that show as nothing, and marks that show as our quotation mark.
            '\u{115f}'
            | '\u{1160}'
            | '\u{3164}'
            | '\u{ffa0}'
            | '\u{2800}'
            | '\u{201c}'..='\u{201f}'
            | '\u{2033}'
            | '\u{2ba}'
            | '\u{ff02}' => quoted.extend(c.escape_unicode()),
            _ => quoted.extend(c.escape_debug()),
        }
    }
    quoted + "\""
}
