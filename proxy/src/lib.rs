//! The pg_deputy proxy. It logs agents in, exchanges their users' tokens, pools backends and
//! relays. Every authorization decision is the database's.
//!
//! `serve` accepts a client, `session` logs it in and moves its bytes, and [`relay`] decides what
//! those bytes are.

mod agent;
mod approval;
mod check;
pub mod cli;
pub mod config;
mod database;
pub mod failure;
mod http;
mod issuer;
mod metrics;
mod proxy;
pub mod relay;
mod serve;
mod session;
mod setup;
mod tls;
pub mod wire;

/// Property tests give the same cases on each run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(5432), failure_persistence: None, ..Config::default() }
}
