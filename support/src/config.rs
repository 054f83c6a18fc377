//! TOML config files, and the secrets that they point to.

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use pg_deputy_core::secret::Secret;
use serde::Deserialize;
use serde::de::DeserializeOwned;

const MAX_FILE: u64 = 4 << 20;

/// An error names the line and its key, but does not quote the line, which may hold a secret.
pub fn load<T: DeserializeOwned>(path: &Path) -> Result<T, String> {
    let text = read_file(path)?;
    toml::from_str(&text).map_err(|error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        let (number, line) = before.split('\n').enumerate().last().unwrap_or_default();
        let key = line.split_once('=').map(|(key, _)| format!("{}: ", key.trim()));
        let (path, why) = (path.display(), error.message());
        format!("{path}, line {}: {}{why}", number + 1, key.unwrap_or_default())
    })
}

/// An error in the form of [`load`]'s, about a value that parsed but cannot be used. For a key
/// that is missing, the line is its table's.
pub fn error_at(path: &Path, keys: &[&str], why: impl Display) -> String {
    let text = read_file(path).unwrap_or_default();
    let document = toml::de::DeTable::parse_recoverable(&text).0;
    let (mut table, mut start) = (Some(document.get_ref()), 0);
    for key in keys {
        let Some(value) = table.and_then(|table| table.get(*key)) else { break };
        (table, start) = (value.get_ref().as_table(), value.span().start);
    }
    let line = text.bytes().take(start).filter(|byte| *byte == b'\n').count() + 1;
    format!("{}, line {line}: {}: {why}", path.display(), keys.join("."))
}

/// UTF-8 text, without a byte order mark.
pub fn read_file(path: &Path) -> Result<String, String> {
    let mut text = String::new();
    let length = File::open(path)
        .and_then(|file| file.take(MAX_FILE + 1).read_to_string(&mut text))
        .map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    if length as u64 > MAX_FILE {
        return Err(format!("{} is larger than 4 MiB: is it the right file?", path.display()));
    }
    Ok(text.trim_start_matches('\u{feff}').into())
}

#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, deny_unknown_fields)]
#[serde(expecting = r#"a secret is a string, { env = "NAME" } or { file = "path" }"#)]
pub enum SecretSource {
    Text(Secret),
    Env { env: String },
    File { file: PathBuf },
}

impl SecretSource {
    /// A file's path is relative to `folder`. A newline at the end is no part of a secret.
    pub fn read(&self, folder: &Path) -> Result<Secret, String> {
        let (text, place) = match self {
            Self::Text(text) => (text.expose().into(), "the secret".into()),
            Self::Env { env } => {
                let place = format!("the environment variable {env}");
                (std::env::var(env).map_err(|_| format!("{place} is not set"))?, place)
            }
            Self::File { file } => (read_file(&folder.join(file))?, file.display().to_string()),
        };
        match text.trim_end_matches(['\r', '\n']) {
            "" => Err(format!("{place} is empty")),
            secret => Ok(Secret::new(secret)),
        }
    }
}
