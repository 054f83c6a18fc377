//! The proxy's parsers and its state machine, without sockets. One binary, since linking is slow.

#![allow(clippy::unwrap_used)]

mod config;
mod manual;
mod model;
mod parsers;
mod relay;
mod rig;

use proptest::test_runner::{Config, RngSeed};

/// The same cases on each run. `PROPTEST_CASES` asks for more.
fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(5432), failure_persistence: None, ..Config::default() }
}
