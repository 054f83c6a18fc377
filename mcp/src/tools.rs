//! The tools: what each one tells a model, and the SQL that a call of it runs.

use std::sync::Arc;

use pg_deputy_core::scope::Scopes;
use rmcp::model::{self, JsonObject, ToolAnnotations};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::arguments::{check_exact, number_text};
use crate::failure::Failure;
use crate::schema;

/// Postgres's own limit is a little higher.
const MAX_PARAMETERS: usize = 10_000;

pub struct Tool {
    pub name: String,
    pub kind: Kind,
    /// The caller's token must have these.
    pub scopes: Scopes,
    /// The user is asked for these each time.
    pub may_request: Scopes,
}

pub enum Kind {
    Query,
    DescribeSchema,
    Named { description: String, sql: String, parameters: Vec<Parameter>, read_only: bool },
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Parameter {
    pub name: String,
    #[serde(rename = "type")]
    kind: ParameterType,
    description: Option<String>,
    /// Left out, it is NULL.
    #[serde(default)]
    optional: bool,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum ParameterType {
    String,
    Integer,
    Number,
    Boolean,
}

pub struct Statement {
    pub sql: String,
    pub parameters: Vec<Value>,
}

impl Tool {
    /// The scopes to ask the proxy for, or `None` if the caller's token has too few. A named tool
    /// needs all of its scopes. The general ones do what they can with those that the token has.
    pub fn narrow(&self, granted: Option<&Scopes>) -> Option<Scopes> {
        let held = |scope: &&str| granted.is_none_or(|granted| granted.contains(scope));
        let standing: Scopes = self.scopes.iter().filter(held).collect();
        let enough = match self.kind {
            Kind::Named { .. } => standing == self.scopes,
            Kind::Query | Kind::DescribeSchema => !standing.is_empty(),
        };
        enough.then(|| standing.iter().chain(self.may_request.iter()).collect())
    }

    pub fn lacks_scope(&self) -> Failure {
        let Self { name, scopes, .. } = self;
        Failure::new(
            "insufficient_scope",
            format!("{name} needs a token with {scopes}: sign in again for it"),
        )
    }

    pub fn definition(&self) -> model::Tool {
        let (description, read_only) = match &self.kind {
            Kind::Query => (QUERY, false),
            Kind::DescribeSchema => (DESCRIBE_SCHEMA, true),
            Kind::Named { description, read_only, .. } => (description.as_str(), *read_only),
        };
        let output = match self.kind {
            Kind::DescribeSchema => json!({ "tables": { "type": "array" } }),
            _ => json!({ "results": { "type": "array", "items": { "type": "object", "properties": {
                "command": { "type": "string" },
                "columns": { "type": "array" },
                "rows": { "type": "array", "items": { "type": "array" } },
                "row_count": { "type": "integer" },
                "truncated": { "type": "boolean" },
            }}}}),
        };
        let mut output = json!({ "type": "object", "properties": output });
        output["properties"]["truncated"] = json!({ "type": "boolean" });
        let (properties, required) = self.inputs();
        let input = json!({
            "type": "object", "properties": properties, "required": required,
            "additionalProperties": false,
        });
        model::Tool::new(self.name.clone(), description.to_owned(), object(input))
            .with_raw_output_schema(object(output))
            .with_annotations(ToolAnnotations::new().read_only(read_only).open_world(false))
    }

    pub fn statement(&self, mut arguments: JsonObject) -> Result<Statement, Failure> {
        let (properties, _) = self.inputs();
        if let Some(unknown) = arguments.keys().find(|name| properties.get(name).is_none()) {
            let known: Vec<_> = object(properties).keys().cloned().collect();
            return Err(Failure::arguments(format!("{unknown:?} is not one of {known:?}")));
        }
        arguments.values().try_for_each(check_exact)?;
        let mut take = |name: &str| arguments.remove(name).unwrap_or_default();
        let (sql, parameters) = match &self.kind {
            Kind::Query => match (take("sql"), take("params")) {
                (Value::String(sql), Value::Null) => (sql, vec![]),
                (Value::String(sql), Value::Array(params)) if params.len() <= MAX_PARAMETERS => {
                    (sql, params)
                }
                (Value::String(_), _) => {
                    let message =
                        format!("params must be an array of at most {MAX_PARAMETERS} values");
                    return Err(Failure::arguments(message));
                }
                _ => return Err(Failure::arguments("sql must be a string of SQL")),
            },
            Kind::DescribeSchema => {
                let tables: Option<Vec<String>> = serde_json::from_value(take("tables"))
                    .map_err(|_| Failure::arguments("tables must be an array of names"))?;
                (schema::SQL.into(), vec![json!(tables.filter(|names| !names.is_empty()))])
            }
            Kind::Named { sql, parameters, .. } => {
                let values = parameters.iter().map(|wanted| wanted.check(take(&wanted.name)));
                (sql.clone(), values.collect::<Result<_, _>>()?)
            }
        };
        Ok(Statement { sql, parameters })
    }

    /// JSON Schema's `properties` and `required`.
    fn inputs(&self) -> (Value, Vec<&str>) {
        match &self.kind {
            Kind::Query => {
                let params = "Values for $1, $2 and so on. Send a long number as a string.";
                let properties = json!({
                    "sql": { "type": "string", "description": "PostgreSQL. With params, one statement." },
                    "params": { "type": "array", "items": {}, "description": params },
                });
                (properties, vec!["sql"])
            }
            Kind::DescribeSchema => {
                let tables = json!({
                    "type": "array", "items": { "type": "string" }, "description": "Only these tables.",
                });
                (json!({ "tables": tables }), vec![])
            }
            Kind::Named { parameters, .. } => (
                parameters.iter().map(|each| (each.name.as_str(), each.schema())).collect(),
                parameters
                    .iter()
                    .filter(|each| !each.optional)
                    .map(|each| each.name.as_str())
                    .collect(),
            ),
        }
    }
}

const QUERY: &str = "Runs SQL on PostgreSQL as the signed-in user. The database shows and changes \
    only that user's rows, so no filter on the user is needed. Each call has its own connection, \
    and commits if it succeeds. Some writes wait until the user has approved them elsewhere. \
    Decimals and very large integers come back as strings. Call describe_schema first.";

const DESCRIBE_SCHEMA: &str = "Lists the tables that the signed-in user may use, with their \
    columns, comments, enum values and keys, the operations allowed, and which need approval.";

impl Parameter {
    fn schema(&self) -> Value {
        let mut schema = json!({ "type": match self.kind {
            ParameterType::String => json!("string"),
            ParameterType::Integer => json!("integer"),
            ParameterType::Number => json!(["number", "string"]),
            ParameterType::Boolean => json!("boolean"),
        }});
        if let Some(description) = &self.description {
            schema["description"] = json!(description);
        }
        schema
    }

    /// A number may come as a string of its digits, which is how results give the long ones.
    fn check(&self, value: Value) -> Result<Value, Failure> {
        let digits = |text: &str| !text.is_empty() && text.bytes().all(|b| b.is_ascii_digit());
        let text = value.as_number().map(number_text);
        let text = text.as_deref().or(value.as_str()).unwrap_or_default();
        let unsigned = text.strip_prefix('-').unwrap_or(text);
        let (fits, wanted) = match self.kind {
            ParameterType::String => (value.is_string(), "a string"),
            ParameterType::Integer => (digits(unsigned), "an integer"),
            ParameterType::Number => {
                (unsigned.splitn(2, '.').all(digits), "a number such as 12.50")
            }
            ParameterType::Boolean => (value.is_boolean(), "true or false"),
        };
        match fits || (self.optional && value.is_null()) {
            true => Ok(value),
            false => Err(Failure::arguments(format!("{} must be {wanted}", self.name))),
        }
    }
}

fn object(value: Value) -> Arc<JsonObject> {
    Arc::new(model::object(value))
}
