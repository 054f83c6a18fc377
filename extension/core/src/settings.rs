//! A client's Postgres settings, as they travel between the proxy and the extension.

use std::collections::BTreeMap;

/// Values by lower-case name, in the bytes that the client sent.
pub type Settings = BTreeMap<String, Vec<u8>>;

/// The most bytes of encoded settings for one client.
pub const MAX_LEN: usize = 16 * 1024;

/// `name NUL value NUL …`, as in a startup packet. Equal settings give equal bytes.
pub fn encode(settings: &Settings) -> Vec<u8> {
    settings
        .iter()
        .flat_map(|(name, value)| [name.as_bytes(), b"\0", value, b"\0"].concat())
        .collect()
}

pub fn decode(bytes: &[u8]) -> Option<Settings> {
    let mut fields = bytes.split_inclusive(|b| *b == 0).map(|field| field.strip_suffix(b"\0"));
    let mut settings = Settings::new();
    while let Some(name) = fields.next() {
        settings.insert(str::from_utf8(name?).ok()?.into(), fields.next()??.into());
    }
    Some(settings)
}

/// Reads the startup parameter `options`: `-c name=value` or `--name=value`, split at white
/// space, where a backslash escapes the next byte.
pub fn parse_options(options: &[u8]) -> Result<Settings, &'static str> {
    const SHAPE: &str = "options may hold only settings, each as -c name=value";
    let mut words = split_words(options).into_iter();
    let mut settings = Settings::new();
    while let Some(word) = words.next() {
        let setting = match word.as_slice() {
            b"-c" => words.next().ok_or(SHAPE)?,
            [b'-', b'c' | b'-', setting @ ..] => setting.to_vec(),
            _ => return Err(SHAPE),
        };
        let equals = setting.iter().position(|b| *b == b'=').ok_or(SHAPE)?;
        let name = str::from_utf8(&setting[..equals]).map_err(|_| SHAPE)?;
        settings
            .insert(name.replace('-', "_").to_ascii_lowercase(), setting[equals + 1..].to_vec());
    }
    Ok(settings)
}

fn split_words(options: &[u8]) -> Vec<Vec<u8>> {
    let (mut words, mut word) = (Vec::new(), Vec::new());
    let mut bytes = options.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => word.extend(bytes.next()),
            _ if byte.is_ascii_whitespace() => words.push(std::mem::take(&mut word)),
            _ => word.push(*byte),
        }
    }
    words.push(word);
    words.retain(|word| !word.is_empty());
    words
}
