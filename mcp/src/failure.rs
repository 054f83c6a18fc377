//! Why a tool call failed, in words that a model can act on.

use serde::Serialize;

/// The longest text that is passed on from the database, in bytes. An approval's summary fits.
const MAX_TEXT: usize = 10_000;

#[derive(Debug, PartialEq, Serialize)]
pub struct Failure {
    pub reason: String,
    /// The cause and the remedy.
    pub message: String,
    #[serde(flatten)]
    pub source: Box<Source>,
}

/// The further fields of a report from the proxy or the database.
#[derive(Debug, Default, PartialEq, Serialize)]
pub struct Source {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sqlstate: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hint: Option<String>,
}

impl Failure {
    pub fn new(reason: &str, message: impl std::fmt::Display) -> Self {
        let message = clip(&format!("{reason}: {message}"));
        Self { reason: reason.into(), message, source: Box::default() }
    }

    pub fn arguments(message: impl std::fmt::Display) -> Self {
        Self::new("invalid_arguments", message)
    }

    /// Reads the body of an ErrorResponse or a NoticeResponse, which may have been cut anywhere.
    pub fn from_report(body: &[u8]) -> Self {
        let field = |code: u8| {
            let text = body.split(|b| *b == 0).find_map(|field| field.strip_prefix(&[code]))?;
            Some(clip(&String::from_utf8_lossy(text)))
        };
        let message = field(b'M').unwrap_or_default();
        let is_reason = |word: &&str| {
            word.contains('_') && word.bytes().all(|b| b.is_ascii_lowercase() || b == b'_')
        };
        let reason = message.split_once(": ").map(|(word, _)| word).filter(is_reason);
        let source = Source { sqlstate: field(b'C'), detail: field(b'D'), hint: field(b'H') };
        Self { reason: reason.unwrap_or("sql_error").into(), message, source: Box::new(source) }
    }
}

fn clip(text: &str) -> String {
    match text.len() > MAX_TEXT {
        true => format!("{}… (cut)", &text[..text.floor_char_boundary(MAX_TEXT)]),
        false => text.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_keeps_its_reason_and_remedy() {
        let failure = Failure::from_report(b"SERROR\0C42501\0Minsufficient_scope: ask for x\0\0");
        assert_eq!(failure.reason, "insufficient_scope");
        assert_eq!(failure.message, "insufficient_scope: ask for x");
        assert_eq!(failure.source.sqlstate.as_deref(), Some("42501"));
    }

    #[test]
    fn an_ordinary_error_has_no_reason_of_its_own() {
        let failure = Failure::from_report(b"Minvalid input syntax for type integer: \"a_b\"\0");
        assert_eq!(failure.reason, "sql_error");
    }

    #[test]
    fn a_long_message_is_cut_between_characters_and_says_so() {
        let failure = Failure::from_report(format!("Mx{}", "é".repeat(MAX_TEXT)).as_bytes());
        assert!(failure.message.ends_with("é… (cut)") && failure.message.len() < MAX_TEXT + 20);
    }
}
