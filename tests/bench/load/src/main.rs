//! The benchmark's workloads that pgbench cannot make. Each checks every result.
//!
//! It connects and prints `ready`. Then each line of input is a number of seconds to run, and is
//! answered with the operations a second.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Parser;
use futures_util::TryStreamExt;
use futures_util::future::try_join_all;
use pg_deputy_core::crypto::sha256;
use pg_deputy_core::key::SigningKey;
use pg_deputy_core::proof;
use serde_json::json;
use tokio_postgres::{Client, Config, NoTls, Row, SimpleQueryMessage, Statement};

const CLIENTS: usize = 8;
const READ: &str = "SELECT owner_sub FROM items WHERE id = $1";

#[derive(Parser)]
struct Options {
    url: Config,
    #[command(subcommand)]
    work: Work,
}

#[derive(clap::Subcommand)]
enum Work {
    /// Point reads over a connection for each line of LOGINS: a row's id, its owner, a password
    Users { logins: PathBuf },
    /// Alice's point reads with no proxy, each with a signed proof
    Attach { key: PathBuf, token: String },
    /// One query that returns ROWS rows
    Stream { query: String, rows: u64 },
    /// Logins as users who were never seen before. Here a line of input is how many
    Strangers { issuer: String, issuer_key: PathBuf, agent_secret: String },
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let Options { url, work } = Options::parse();
    match work {
        Work::Users { logins } => users(&url, &std::fs::read_to_string(logins)?).await,
        Work::Attach { key, token } => attach(&url, &read_key(&key)?, &token).await,
        Work::Stream { query, rows } => stream(&url, &query, rows).await,
        Work::Strangers { issuer, issuer_key, agent_secret } => {
            strangers(&url, &issuer, &read_key(&issuer_key)?, &agent_secret).await
        }
    }
}

async fn users(url: &Config, logins: &str) -> Result<()> {
    let mut connections = Vec::new();
    for login in logins.lines() {
        let [id, owner, password] = login.split(' ').collect::<Vec<_>>()[..] else {
            return Err(anyhow!("a login has an id, an owner and a password"));
        };
        let client = connect(url.clone().password(password)).await?;
        connections.push((client.prepare(READ).await?, client, id.parse::<i32>()?, owner));
    }
    let turn = Cell::new(0);
    timed_rounds(CLIENTS, async |_| {
        let (read, client, id, owner) = &connections[next(&turn) % connections.len()];
        check_owner(&client.query_one(read, &[id]).await?, owner)
    })
    .await
}

async fn attach(url: &Config, key: &SigningKey, token: &str) -> Result<()> {
    struct Session {
        client: Client,
        attach: Statement,
        read: Statement,
        nonce: Cell<String>,
    }
    let mut sessions = Vec::new();
    for _ in 0..CLIENTS {
        let client = connect(url).await?;
        sessions.push(Session {
            attach: client.prepare("SELECT deputy.attach($1, $2)").await?,
            read: client.prepare(READ).await?,
            nonce: Cell::new(client.query_one("SELECT deputy.nonce()", &[]).await?.try_get(0)?),
            client,
        });
    }
    let target = proof::database_target(url.get_dbname().context("the URL names no database")?);
    let (token_hash, turn) = (sha256(token.as_bytes()), Cell::new(0));
    timed_rounds(CLIENTS, async |worker| {
        let Session { client, attach, read, nonce } = &sessions[worker];
        let request = proof::Request {
            method: proof::ATTACH,
            target: &target,
            nonce: Some(&nonce.take()),
            token_hash: Some(&token_hash),
        };
        let (proof, id) = (request.sign(key, now()), (next(&turn) % 10_000 + 1) as i32);
        // Polled in order, these go out as one pipeline.
        let (_, attached, row, _) = tokio::try_join!(
            biased;
            client.batch_execute("BEGIN"),
            async { client.query_one(attach, &[&token, &proof]).await },
            async { client.query_one(read, &[&id]).await },
            client.batch_execute("COMMIT"),
        )?;
        nonce.set(attached.try_get(0)?);
        check_owner(&row, "alice")
    })
    .await
}

async fn stream(url: &Config, query: &str, expected: u64) -> Result<()> {
    let client = connect(url).await?;
    timed_rounds(1, async |_| {
        let count = async |n, m| Ok(n + u64::from(matches!(m, SimpleQueryMessage::Row(_))));
        let rows = client.simple_query_raw(query).await?.try_fold(0, count).await?;
        ensure!(rows == expected, "{rows} rows came, not {expected}");
        Ok(())
    })
    .await
}

async fn strangers(url: &Config, issuer: &str, key: &SigningKey, secret: &str) -> Result<()> {
    let turn = Cell::new(0);
    let log_in = async |_| {
        let subject = format!("stranger-{}", next(&turn));
        let claims = json!({
            "iss": issuer, "sub": subject, "aud": "app", "client_id": "app", "exp": now() + 3600.0,
        });
        let token = key.sign(json!({ "typ": "at+jwt" }), &claims);
        let client = connect(url.clone().password(format!("{secret}:{token}"))).await?;
        check_owner(&client.query_typed_one("SELECT deputy.owner_sub()", &[]).await?, &subject)
    };
    rounds(CLIENTS, log_in, |count, _, begun| begun < count as u64).await
}

async fn timed_rounds(workers: usize, work: impl AsyncFn(usize) -> Result<()>) -> Result<()> {
    rounds(workers, work, |seconds, elapsed, _| elapsed.as_secs_f64() < seconds).await
}

/// `goes_on` gets the line of input, the time so far, and the number of operations begun.
async fn rounds(
    workers: usize,
    work: impl AsyncFn(usize) -> Result<()>,
    goes_on: impl Fn(f64, Duration, u64) -> bool,
) -> Result<()> {
    println!("ready");
    for line in std::io::stdin().lines() {
        let (limit, start, begun) = (line?.parse()?, Instant::now(), Cell::new(0));
        let repeat = async |worker| {
            while goes_on(limit, start.elapsed(), begun.get()) {
                begun.update(|n| n + 1);
                work(worker).await?;
            }
            anyhow::Ok(())
        };
        try_join_all((0..workers).map(&repeat)).await?;
        println!("{}", begun.get() as f64 / start.elapsed().as_secs_f64());
    }
    Ok(())
}

async fn connect(url: &Config) -> Result<Client> {
    let (client, connection) = url.connect(NoTls).await?;
    tokio::spawn(connection);
    Ok(client)
}

fn check_owner(row: &Row, expected: &str) -> Result<()> {
    let owner: &str = row.try_get(0)?;
    ensure!(owner == expected, "{expected} got a row of {owner}");
    Ok(())
}

fn next(turn: &Cell<usize>) -> usize {
    turn.replace(turn.get() + 1)
}

fn read_key(path: &Path) -> Result<SigningKey> {
    SigningKey::from_pem(&std::fs::read_to_string(path)?).map_err(anyhow::Error::msg)
}

fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}
