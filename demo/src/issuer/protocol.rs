//! OAuth's request parameters and error responses.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

/// A form or a query string. `audience` and `resource` may repeat, so it is not a map.
#[derive(serde::Deserialize)]
#[serde(transparent)]
pub struct Params(pub Vec<(String, String)>);

impl Params {
    /// RFC 6749 section 3.1 counts an empty value as none.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(key, value)| key == name && !value.is_empty()).map(|(_, v)| v.as_str())
    }

    pub fn required(&self, name: &str) -> Result<&str, Error> {
        self.get(name).ok_or_else(|| error("invalid_request", format!("{name} is missing")))
    }

    /// The `aud` claim that `audience` and `resource` ask for.
    pub fn audience(&self) -> Option<Value> {
        let named = self.0.iter().filter(|(key, _)| key == "audience" || key == "resource");
        match named.map(|(_, value)| value).collect::<Vec<_>>().as_slice() {
            [] => None,
            [one] => Some(json!(one)),
            many => Some(json!(many)),
        }
    }
}

#[derive(Debug)]
pub struct Error {
    pub code: &'static str,
    pub description: String,
}

pub fn error(code: &'static str, description: impl Into<String>) -> Error {
    Error { code, description: description.into() }
}

pub fn require(holds: bool, code: &'static str, description: &str) -> Result<(), Error> {
    if holds { Ok(()) } else { Err(error(code, description)) }
}

impl Error {
    pub fn to_json(&self) -> Value {
        json!({ "error": self.code, "error_description": self.description })
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let status = match self.code {
            "invalid_client" | "login_required" => StatusCode::UNAUTHORIZED,
            "origin_not_allowed" => StatusCode::FORBIDDEN,
            "not_found" => StatusCode::NOT_FOUND,
            _ => StatusCode::BAD_REQUEST,
        };
        (status, Json(self.to_json())).into_response()
    }
}
