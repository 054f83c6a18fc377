//! Runs SQL, prints its result, and holds it to what the tour said would happen.

use anyhow::{bail, ensure};
use tokio_postgres::{Client, Config, Error, NoTls, SimpleQueryMessage};

type Rows = Vec<Vec<String>>;

pub async fn connect(config: &Config) -> Result<Client, Error> {
    let (client, connection) = config.connect(NoTls).await?;
    tokio::spawn(connection);
    Ok(client)
}

pub async fn show(client: &Client, sql: &str) -> Result<Rows, Error> {
    println!("=> {sql}");
    let (mut names, mut rows) = (Vec::new(), Rows::new());
    for message in client.simple_query(sql).await? {
        match message {
            SimpleQueryMessage::RowDescription(columns) => {
                names = columns.iter().map(|column| column.name().to_owned()).collect();
            }
            SimpleQueryMessage::Row(row) => {
                rows.push((0..row.len()).map(|i| row.get(i).unwrap_or_default().into()).collect());
            }
            SimpleQueryMessage::CommandComplete(count) => {
                print_table(&names, &rows);
                println!("   ({count} {})", if count == 1 { "row" } else { "rows" });
            }
            _ => {}
        }
    }
    Ok(rows)
}

/// `expected` is the first column.
pub fn expect_rows(outcome: Result<Rows, Error>, expected: &[&str]) -> anyhow::Result<()> {
    let found: Vec<_> = outcome?.into_iter().filter_map(|row| row.into_iter().next()).collect();
    ensure!(found == expected, "this step should give {expected:?}, and gave {found:?}");
    Ok(())
}

/// `reason` is the error's reason, or the end of it.
pub fn expect_refusal<T>(outcome: Result<T, Error>, reason: &str) -> anyhow::Result<()> {
    let Err(error) = outcome else { bail!("this step should be refused, and was not") };
    let Some(refusal) = error.as_db_error() else { return Err(error.into()) };
    println!("   {}: {}", refusal.severity(), refusal.message());
    let found = refusal.message().split(':').next().unwrap_or_default();
    ensure!(found.ends_with(reason), "this step should be refused with {reason}");
    Ok(())
}

fn print_table(names: &Vec<String>, rows: &Rows) {
    let lines = || std::iter::once(names).chain(rows).filter(|line| !line.is_empty());
    let width = |column: usize| lines().map(|line| line[column].len()).max().unwrap_or_default();
    for line in lines() {
        let cells = line.iter().enumerate().map(|(i, cell)| format!("{cell:0$}", width(i)));
        println!("   {}", cells.collect::<Vec<_>>().join(" | ").trim_end());
    }
}
