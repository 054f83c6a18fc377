//! The templates for `login_hint` and `binding_message`.

/// Replaces each `{name}`. In a template that is a JSON object, values are escaped for its strings.
/// The error is a name that has no value.
pub fn fill(template: &str, value_of: impl Fn(&str) -> Option<String>) -> Result<String, &str> {
    let is_json = template.strip_prefix('{').is_some_and(|rest| rest.trim_start().starts_with('"'));
    let is_name = |name: &str| {
        !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.:/".contains(c))
    };
    let mut pieces = template.split('{');
    let mut filled = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let Some((name, rest)) = piece.split_once('}').filter(|(name, _)| is_name(name)) else {
            filled.extend(["{", piece]);
            continue;
        };
        let value = value_of(name).ok_or(name)?;
        let quoted = serde_json::Value::from(value.as_str()).to_string();
        filled.extend([if is_json { &quoted[1..quoted.len() - 1] } else { &value }, rest]);
    }
    Ok(filled)
}

#[cfg(test)]
mod tests {
    use super::fill;

    #[test]
    fn a_value_is_never_read_as_a_template() {
        assert_eq!(fill("{a}-{a}", |_| Some("{a}".into())).unwrap(), "{a}-{a}");
    }

    #[test]
    fn a_value_stays_inside_its_json_string() {
        let subject = r#"x","sub":"bob\"#;
        let hint = fill(r#"{"format":"iss_sub","sub":"{sub}"}"#, |_| Some(subject.into())).unwrap();
        let hint: serde_json::Value = serde_json::from_str(&hint).unwrap();
        assert_eq!(hint, serde_json::json!({ "format": "iss_sub", "sub": subject }));
    }

    #[test]
    fn a_missing_value_is_named() {
        assert_eq!(fill("to {email}", |_| None), Err("email"));
    }
}
