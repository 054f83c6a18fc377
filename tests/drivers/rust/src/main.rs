//! Usage: pg-deputy-drivers URL CASE, with the tokens in `TOKEN_alice`, `TOKEN_bob`, `TOKEN_short`.

mod connect;

use std::collections::HashSet;
use std::env;
use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::TryStreamExt;
use futures_util::future::try_join_all;
use tokio_postgres::error::SqlState;
use tokio_postgres::{Client, Row};

use self::connect::{connect, renew};

/// The enum makes the driver prepare its own statements about types.
const ORDERS: &str = "SELECT id, pg_backend_pid(), status FROM orders WHERE id > $1 ORDER BY id";

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let [_, url, case] = &env::args().collect::<Vec<_>>()[..] else { bail!("give URL and CASE") };
    match case.as_str() {
        "statements" => statements(url).await,
        "transactions" => transactions(url).await,
        "expiry" => expiry(url).await,
        _ => bail!("no such case"),
    }
}

async fn statements(url: &str) -> Result<()> {
    let mut users = Vec::new();
    for (user, orders) in [("alice", vec![1, 2]), ("bob", vec![3])] {
        let client = log_in(url, user).await?;
        users.push((client.prepare(ORDERS).await?, client, orders));
    }
    let mut backends = HashSet::new();
    for _ in 0..200 {
        for (statement, client, orders) in &users {
            let pipelined = (0..10).map(|_| client.query(statement, &[&0_i64]));
            for rows in try_join_all(pipelined).await? {
                assert_eq!(&ids(&rows), orders);
                backends.insert((orders, rows[0].get::<_, i32>(1)));
            }
            assert_eq!(&ids(&client.query(ORDERS, &[&0_i64]).await?), orders);
        }
        if backends.len() == 4 {
            return Ok(());
        }
    }
    bail!("a user never changed backend")
}

async fn transactions(url: &str) -> Result<()> {
    const INSERT: &str = "INSERT INTO notes (body) VALUES ($1)";
    let mut alice = log_in(url, "alice").await?;
    let mut transaction = alice.transaction().await?;
    let portal = transaction.bind(ORDERS, &[&0_i64]).await?;
    assert_eq!(ids(&transaction.query_portal(&portal, 1).await?), [1]);
    transaction.execute(INSERT, &[&"kept"]).await?;
    let savepoint = transaction.transaction().await?;
    assert_eq!(code(savepoint.execute(INSERT, &[&""]).await), Some(SqlState::CHECK_VIOLATION));
    savepoint.rollback().await?;
    assert_eq!(ids(&transaction.query_portal(&portal, 1).await?), [2]);
    transaction.commit().await?;

    let copy = alice.copy_out("COPY (SELECT owner_sub, body FROM notes) TO STDOUT").await?;
    assert_eq!(copy.try_collect::<Vec<_>>().await?.concat(), b"alice\tkept\n");
    Ok(())
}

async fn expiry(url: &str) -> Result<()> {
    let (renewed, neglected) = (log_in(url, "short").await?, log_in(url, "short").await?);
    renew(&renewed, &env::var("TOKEN_alice")?).await?;
    while neglected.batch_execute("SELECT 1").await.is_ok() {
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    assert_eq!(ids(&renewed.query(ORDERS, &[&0_i64]).await?), [1, 2]);
    Ok(())
}

async fn log_in(url: &str, token: &str) -> Result<Client> {
    connect(url, &env::var(format!("TOKEN_{token}"))?).await
}

fn ids(rows: &[Row]) -> Vec<i64> {
    rows.iter().map(|row| row.get(0)).collect()
}

fn code<T>(result: Result<T, tokio_postgres::Error>) -> Option<SqlState> {
    result.err()?.code().cloned()
}
