//! Text that must never reach a log or an error.

use std::fmt;

/// A token, password or key. It has no `Display`, and its `Debug` hides it.
#[derive(Clone, serde::Deserialize)]
#[serde(transparent)]
pub struct Secret(String);

impl Secret {
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(REDACTED)
    }
}

pub const REDACTED: &str = "[redacted]";

/// `text` with everything shaped like a JWT replaced, or `None` if it holds no such thing.
///
/// A JWT starts with the base64 of `{`, and a log may have cut it anywhere, so each long run of
/// its alphabet that starts that way and decodes to the start of a JSON object goes.
pub fn redact_jwts(text: &[u8]) -> Option<Vec<u8>> {
    const SHORTEST: usize = 24;
    let in_alphabet = |b: &u8| b.is_ascii_alphanumeric() || matches!(b, b'-' | b'_' | b'.');
    let is_jwt = |run: &[u8]| {
        run.len() >= SHORTEST
            && crate::crypto::decode(&run[..8]).is_some_and(|json| {
                json.starts_with(b"{") && json[1..].trim_ascii_start().starts_with(b"\"")
            })
    };
    // Such a run starts with "ey" or "ew", which little else has.
    let may_hold_one = memchr::memchr2_iter(b'y', b'w', text).any(|at| {
        let starts = |before: &[u8]| !before.last().is_some_and(in_alphabet);
        text[..at].strip_suffix(b"e").is_some_and(starts)
    });
    (may_hold_one && text.split(|b| !in_alphabet(b)).any(is_jwt)).then(|| {
        text.chunk_by(|a, b| in_alphabet(a) == in_alphabet(b))
            .flat_map(|run| if is_jwt(run) { REDACTED.as_bytes() } else { run })
            .copied()
            .collect()
    })
}
