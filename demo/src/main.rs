//! The development issuer, and the tour that `make demo` gives.

mod issuer;
mod tour;

use std::time::{Duration, SystemTime};

use clap::Parser;
use pg_deputy_core::Time;

#[derive(Parser)]
#[command(version, about)]
enum Command {
    /// Run an OAuth server for development, on loopback
    Issuer(issuer::Options),
    /// Show what an agent can and cannot do in the shop
    Tour(Box<tour::Options>),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    match Command::parse() {
        Command::Issuer(options) => issuer::serve(options).await,
        Command::Tour(options) => tour::run(*options).await,
    }
}

fn now() -> Time {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

/// For servers on this machine: it takes no proxy from the environment, and follows no redirect.
fn loopback_client() -> reqwest::Result<reqwest::Client> {
    reqwest::Client::builder()
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        .tls_certs_only([])
        .timeout(Duration::from_secs(30))
        .build()
}
