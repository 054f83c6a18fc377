//! Hashes, randomness and the base64 alphabet of JOSE.

use aws_lc_rs::{constant_time, digest, rand};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

pub type Hash = [u8; 32];

pub fn sha256(bytes: &[u8]) -> Hash {
    let mut hash = [0; 32];
    hash.copy_from_slice(digest::digest(&digest::SHA256, bytes).as_ref());
    hash
}

/// Compares two secrets in a time that depends on neither their bytes nor where they differ.
pub fn secrets_match(a: &[u8], b: &[u8]) -> bool {
    constant_time::verify_slices_are_equal(&sha256(a), &sha256(b)).is_ok()
}

/// 256 random bits as base64url.
pub fn random_id() -> String {
    let mut bytes = [0; 32];
    // AWS-LC aborts rather than return weak bytes, so there is no failure to report.
    rand::fill(&mut bytes).expect("the system's random generator works");
    encode(bytes)
}

pub fn encode(bytes: impl AsRef<[u8]>) -> String {
    URL_SAFE_NO_PAD.encode(bytes)
}

pub fn decode(text: impl AsRef<[u8]>) -> Option<Vec<u8>> {
    URL_SAFE_NO_PAD.decode(text).ok()
}
