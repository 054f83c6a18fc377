use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    pg_deputy_proxy::cli::Command::parse().run().unwrap_or_else(|error| {
        eprintln!("pg-deputy: {error}");
        ExitCode::FAILURE
    })
}
