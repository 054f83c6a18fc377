//! Values that the config file spells as text.

use std::time::Duration;

use serde::Deserialize;

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Span(pub Duration);

impl Span {
    const LONGEST: Duration = Duration::from_secs(366 * 86_400);

    pub const fn seconds<const N: u64>() -> Self {
        Self(Duration::from_secs(N))
    }
}

impl TryFrom<toml::Value> for Span {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        let span = value.as_str().and_then(|text| humantime::parse_duration(text).ok());
        span.filter(|span| !span.is_zero() && *span <= Self::LONGEST).map(Self).ok_or(
            r#"expected a time above zero and up to a year, with its unit: "500ms", "5s", "2m" or "1h""#,
        )
    }
}

/// Bytes.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Size(pub usize);

impl TryFrom<toml::Value> for Size {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        let with_unit = |text: &str| {
            let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit())?);
            let shift = match unit.trim().to_ascii_uppercase().as_str() {
                "B" => 0,
                "KB" | "KIB" => 10,
                "MB" | "MIB" => 20,
                "GB" | "GIB" => 30,
                _ => return None,
            };
            number.parse::<usize>().ok()?.checked_mul(1 << shift)
        };
        let bytes = match value {
            toml::Value::Integer(bytes) => bytes.try_into().ok(),
            other => other.as_str().and_then(with_unit),
        };
        let in_range = bytes.filter(|bytes| (1..=1 << 30).contains(bytes));
        in_range.map(Self).ok_or(r#"expected a size from 1 byte to "1GB", such as 4096 or "16MB""#)
    }
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Level(pub tracing::Level);

impl Default for Level {
    fn default() -> Self {
        Self(tracing::Level::INFO)
    }
}

impl TryFrom<String> for Level {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse().map(Self).map_err(|_| "expected error, warn, info, debug or trace")
    }
}
