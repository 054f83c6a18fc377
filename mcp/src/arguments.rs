//! JSON arguments as the text of bind values. They never become part of the SQL.

use postgres_types::Type;
use serde_json::{Number, Value};

use crate::failure::Failure;

/// Up to here a double holds every integer.
pub const MAX_EXACT_INTEGER: u64 = (1 << 53) - 1;

/// `None` is NULL. `target` is the parameter's type, which only an array needs.
pub fn bind_text(value: &Value, target: Option<&Type>) -> Option<String> {
    match value {
        Value::Null => None,
        Value::String(text) => Some(text.clone()),
        Value::Array(items) if !matches!(target, Some(&Type::JSON | &Type::JSONB)) => Some(
            array_literal(items, matches!(target, Some(&Type::JSON_ARRAY | &Type::JSONB_ARRAY))),
        ),
        Value::Number(number) => Some(number_text(number)),
        other => Some(other.to_string()),
    }
}

/// Refuses what would reach the database as something other than what the caller wrote.
pub fn check_exact(value: &Value) -> Result<(), Failure> {
    match value {
        Value::Number(number) if may_be_rounded(number) => Err(Failure::arguments(format!(
            "a JSON number near {number} has too many digits to arrive exactly: send it as a string"
        ))),
        Value::String(text) if text.contains('\0') => {
            Err(Failure::arguments("Postgres text cannot hold a NUL character: remove it"))
        }
        Value::Array(items) => items.iter().try_for_each(check_exact),
        Value::Object(members) => members.values().try_for_each(check_exact),
        _ => Ok(()),
    }
}

/// Plain digits, so that `2.0` is an integer to Postgres as it is to JSON Schema.
pub fn number_text(number: &Number) -> String {
    match number.as_f64().filter(|_| number.is_f64()) {
        Some(double) => double.to_string(),
        None => number.to_string(),
    }
}

/// A double keeps 15 significant digits of any decimal.
fn may_be_rounded(number: &Number) -> bool {
    number.as_f64().filter(|_| number.is_f64()).is_some_and(|double| {
        let digits = double.abs().to_string().replace('.', "");
        double.abs() > MAX_EXACT_INTEGER as f64 || digits.trim_matches('0').len() > 15
    })
}

fn array_literal(items: &[Value], of_json: bool) -> String {
    let element = |item: &Value| {
        let text = match item {
            Value::Null => None,
            _ if of_json => Some(item.to_string()),
            Value::Array(inner) => return array_literal(inner, false),
            _ => bind_text(item, None),
        };
        text.map_or("NULL".into(), |text| {
            format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))
        })
    };
    format!("{{{}}}", items.iter().map(element).collect::<Vec<_>>().join(","))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    #[test]
    fn an_array_follows_its_parameters_type() {
        let value = json!([["a\"b", null], ["NULL", "c\\"]]);
        assert_eq!(bind_text(&value, None).unwrap(), r#"{{"a\"b",NULL},{"NULL","c\\"}}"#);
        assert_eq!(bind_text(&json!([]), Some(&Type::JSONB)).unwrap(), "[]");
        assert_eq!(bind_text(&json!(["a"]), Some(&Type::JSONB_ARRAY)).unwrap(), r#"{"\"a\""}"#);
    }

    #[test]
    fn a_number_that_json_rounded_is_refused_at_any_depth() {
        for text in
            ["1234567890.123456789", "100000000000000000001", r#"{"a":[0.12345678901234567]}"#]
        {
            assert!(check_exact(&serde_json::from_str(text).unwrap()).is_err(), "{text}");
        }
        assert_eq!(check_exact(&json!([u64::MAX, i64::MIN, 49.9, 1e-30])), Ok(()));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(8), ..Default::default() })]

        #[test]
        fn a_decimal_of_up_to_15_digits_arrives_as_written(text in "-?[1-9][0-9]{0,8}\\.[0-9]{0,5}[1-9]") {
            let value: Value = serde_json::from_str(&text).unwrap();
            prop_assert_eq!(check_exact(&value), Ok(()));
            prop_assert_eq!(bind_text(&value, None), Some(text));
        }
    }
}
