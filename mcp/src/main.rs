//! An MCP server in front of the pg_deputy proxy. It finds out who is calling and runs their SQL
//! under their token. What the SQL may do is for the database to decide.

mod arguments;
mod calls;
mod config;
mod failure;
mod http;
mod postgres;
mod results;
mod schema;
mod server;
mod tools;

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use clap::{Args, CommandFactory, Parser};
use pg_deputy_core::token::UnverifiedToken;
use pg_deputy_support::config::SecretSource;
use rmcp::ServiceExt;
use rmcp::transport::async_rw::AsyncRwTransport;
use tokio_util::sync::CancellationToken;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::config::Config;
use crate::server::{Caller, MAX_REQUEST, Server, Toolbox};

/// An MCP server whose SQL tools run as the signed-in user, through the pg-deputy proxy
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Serve Streamable HTTP, where each request brings its user's token
    Serve(ConfigFile),
    /// Serve one user on stdin and stdout, with their access token in PG_DEPUTY_TOKEN
    Stdio(ConfigFile),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
struct ConfigFile {
    /// The TOML config file
    #[arg(long, short, value_name = "FILE", env = "PG_DEPUTY_MCP_CONFIG")]
    config: PathBuf,
}

fn main() -> ExitCode {
    // At lower levels the libraries log whole requests, so the level is not a setting.
    let levels = Targets::new().with_default(Level::WARN).with_target(module_path!(), Level::INFO);
    let log = tracing_subscriber::fmt::layer().with_writer(io::stderr).with_target(false);
    tracing_subscriber::registry()
        .with(log.with_ansi(io::stderr().is_terminal()))
        .with(levels)
        .init();

    let outcome =
        tokio::runtime::Runtime::new().map_err(|error| error.to_string()).and_then(|runtime| {
            let outcome = runtime.block_on(run(Command::parse()));
            // A read of stdin cannot be interrupted, and must not hold up the exit.
            runtime.shutdown_background();
            outcome
        });
    outcome.map_or_else(
        |error| {
            eprintln!("pg-deputy-mcp: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

async fn run(command: Command) -> Result<(), String> {
    match command {
        Command::Serve(file) => {
            let config = Config::load(&file.config)?;
            http::serve(config.http()?, Arc::new(config.toolbox()?)).await
        }
        Command::Stdio(file) => serve_stdio(Config::load(&file.config)?.toolbox()?).await,
        Command::Completions { shell } => {
            let mut script = vec![];
            clap_complete::generate(
                shell,
                &mut Command::command(),
                env!("CARGO_PKG_NAME"),
                &mut script,
            );
            io::stdout().write_all(&script).map_err(|error| error.to_string())
        }
    }
}

async fn serve_stdio(toolbox: Toolbox) -> Result<(), String> {
    let token = SecretSource::Env { env: "PG_DEPUTY_TOKEN".into() }.read(Path::new(""));
    let token = token.map_err(|why| format!("{why}: put the user's access token in it"))?;
    // Unverified, which is safe because they can only narrow what the proxy is asked for.
    let scopes = UnverifiedToken::parse(token.expose()).ok().map(|token| token.scopes());
    let scopes = scopes.filter(|scopes| !scopes.is_empty());
    let left = CancellationToken::new();
    let caller = Caller { token, user: "stdio".into(), scopes, session: None, left: left.clone() };
    let server = Server { toolbox: Arc::new(toolbox), caller: Some(caller) };

    // rmcp does not tell running calls that the input has ended, so it reads through a pipe of ours.
    let (mut stdin, output) = rmcp::transport::stdio();
    let (mut pipe, input) = tokio::io::duplex(64 * 1024);
    tokio::spawn(async move {
        let _ = tokio::io::copy(&mut stdin, &mut pipe).await;
        left.cancel();
    });
    let transport = AsyncRwTransport::new_server(input, output).with_max_line_length(MAX_REQUEST);
    let service = server.serve(transport).await.map_err(|error| error.to_string())?;
    service.waiting().await.map(drop).map_err(|error| error.to_string())
}
