//! One function for each fuzz target. A panic is a find. `fuzz/run` runs them all.

#![allow(clippy::unwrap_used)]

mod formats;
#[allow(dead_code)]
#[path = "../../proxy/tests/proxy/model.rs"]
mod model;
mod protocol;
#[allow(dead_code)]
#[path = "../../proxy/tests/proxy/rig.rs"]
mod rig;

pub use formats::{channel, jwks, token};
pub use protocol::{relay, wire};

/// Writes inputs that get deep into the target, into the folder that `FUZZ_CORPUS` names.
pub fn plant_seeds(target: &str) {
    let Ok(corpus) = std::env::var("FUZZ_CORPUS") else { return };
    let seeds = formats::seeds().into_iter().chain(protocol::seeds());
    for (number, (_, seed)) in seeds.filter(|(name, _)| *name == target).enumerate() {
        std::fs::write(format!("{corpus}/seed-{number}"), seed).unwrap();
    }
}

/// The bytes before the first line break, and the rest.
fn split(data: &[u8]) -> (&[u8], &[u8]) {
    let mut parts = data.splitn(2, |byte| *byte == b'\n');
    (parts.next().unwrap_or_default(), parts.next().unwrap_or_default())
}
