//! A tour of the shop. Each step prints what really happened, and fails if that is not what should.

mod person;
mod sql;

use std::io::IsTerminal;
use std::time::Duration;

use anyhow::{Context, ensure};
use pg_deputy_core::crypto::sha256;
use pg_deputy_core::key::SigningKey;
use pg_deputy_core::proof;
use tokio_postgres::{Client, Config};

use self::person::{Person, Provider};
use self::sql::{connect, expect_refusal, expect_rows, show};
use crate::now;

#[derive(clap::Args)]
pub struct Options {
    /// The development issuer's URL
    #[arg(long)]
    issuer: String,
    /// The OAuth client of the agent
    #[arg(long)]
    client_id: String,
    #[arg(long, env = "TOUR_CLIENT_SECRET", hide_env_values = true)]
    client_secret: String,
    /// The proxy, as postgresql://AGENT@HOST:PORT/DATABASE
    #[arg(long)]
    proxy: String,
    #[arg(long, env = "TOUR_AGENT_SECRET", hide_env_values = true)]
    agent_secret: String,
    /// Postgres itself, as postgresql://ROLE@HOST:PORT/DATABASE
    #[arg(long)]
    database: Config,
    /// The psql to name in the line to paste
    #[arg(long, default_value = "psql")]
    psql: String,
    /// The chat's address
    #[arg(long)]
    chat: Option<String>,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let provider = Provider::new(&options.issuer, &options.client_id, &options.client_secret)?;
    let (alice, bob) = (provider.sign_in("alice").await?, provider.sign_in("bob").await?);
    let agent = connect(&options.login(&options.password(&alice))?).await?;

    own_rows(&agent, &connect(&options.login(&options.password(&bob))?).await?).await?;
    thefts(&options, &provider, &alice).await?;
    refunds(&agent, &alice).await?;

    heading("Try it yourself. This is the agent's login for alice:");
    println!("PGPASSWORD='{}' {} {}", options.password(&alice), options.psql, options.proxy);
    if let Some(chat) = &options.chat {
        println!("\nThe shop's support chat is at {chat}");
    }
    if !std::io::stdin().is_terminal() {
        println!("\nThere is no terminal, so the demo ends here.");
        return Ok(());
    }
    println!("\nA refund from psql asks for approval here. Ctrl-C stops everything.");
    loop {
        alice.answer_next(false).await?;
    }
}

impl Options {
    fn password(&self, user: &Person) -> String {
        format!("{}:{}", self.agent_secret, user.token())
    }

    fn login(&self, password: &str) -> anyhow::Result<Config> {
        let mut config: Config = self.proxy.parse().context("--proxy")?;
        config.password(password);
        Ok(config)
    }
}

async fn own_rows(for_alice: &Client, for_bob: &Client) -> anyhow::Result<()> {
    const ORDERS: &str = "SELECT id, owner_sub, status, total FROM orders ORDER BY id";
    heading("1. The agent works for alice. Its SQL has no filter, and gets only her orders.");
    expect_rows(show(for_alice, ORDERS).await, &["1", "2"])?;
    heading("2. The same agent, role and SQL, for bob.");
    expect_rows(show(for_bob, ORDERS).await, &["3"])?;
    heading("3. Alice's agent is hijacked, and goes for bob's orders.");
    expect_rows(
        show(for_alice, "SELECT id, total FROM orders WHERE owner_sub = 'bob'").await,
        &[],
    )?;
    expect_refusal(show(for_alice, "SET ROLE postgres").await, "_not_allowed")
}

async fn thefts(options: &Options, provider: &Provider, alice: &Person<'_>) -> anyhow::Result<()> {
    heading("4. A thief has alice's token, and logs in to the proxy with it.");
    let stolen = options.login(&format!("a-guess:{}", alice.token()))?;
    expect_refusal(connect(&stolen).await, "agent_login_failed")?;

    let key = SigningKey::generate();
    let token = provider.exchange(alice, &key).await?;
    let target = proof::database_target(options.database.get_dbname().unwrap_or_default());
    let prove = async |database: &Client, key| {
        let nonce: String = database.query_one("SELECT deputy.nonce()", &[]).await?.try_get(0)?;
        let request = proof::Request {
            method: proof::ATTACH,
            target: &target,
            nonce: Some(&nonce),
            token_hash: Some(&sha256(token.as_bytes())),
        };
        anyhow::Ok(request.sign(key, now()))
    };
    let attach = async |database: &Client, proof: &str| {
        database.batch_execute("BEGIN").await?;
        println!("=> SELECT deputy.attach(token, proof)");
        database.execute("SELECT deputy.attach($1, $2)", &[&token, &proof]).await
    };

    heading("5. Postgres itself checks each token. With no proxy, an agent proves its key.");
    let agent = connect(&options.database).await?;
    let recorded = prove(&agent, &key).await?;
    attach(&agent, &recorded).await?;
    expect_rows(show(&agent, "SELECT deputy.owner_sub()").await, &["alice"])?;
    heading("6. A thief recorded that token and proof, and replays them.");
    expect_refusal(attach(&connect(&options.database).await?, &recorded).await, "proof_nonce")?;
    heading("7. The thief signs a fresh proof with a key of their own.");
    let thief = connect(&options.database).await?;
    let fresh = prove(&thief, &SigningKey::generate()).await?;
    expect_refusal(attach(&thief, &fresh).await, "key_mismatch")
}

async fn refunds(agent: &Client, alice: &Person<'_>) -> anyhow::Result<()> {
    let steps = [
        ("8. A refund waits for alice, who sees the database's account of it.", 1, "5.00", true),
        (
            "9. That approval is spent. A refund that she did not ask for asks again.",
            2,
            "120.00",
            false,
        ),
    ];
    let mut refunded = Vec::new();
    for (title, order, amount, is_wanted) in steps {
        heading(title);
        let sql = format!("INSERT INTO refunds (order_id, amount) VALUES ({order}, {amount})");
        let mut statement = std::pin::pin!(show(agent, &sql));
        let answer = tokio::select! {
            answer = alice.answer_next(is_wanted) => answer?,
            early = &mut statement => {
                // Only the wait for a person at the terminal may run out.
                expect_refusal(early, "approval_expired")?;
                ensure!(std::io::stdin().is_terminal(), "alice was never asked");
                continue;
            }
        };
        let outcome = tokio::time::timeout(Duration::from_secs(60), statement).await?;
        if answer {
            outcome?;
            refunded.push(amount);
        } else {
            expect_refusal(outcome, "approval_denied")?;
        }
    }
    heading("10. Only what she approved has happened.");
    expect_rows(show(agent, "SELECT amount, order_id FROM refunds ORDER BY id").await, &refunded)
}

fn heading(text: &str) {
    let (bold, plain) =
        if std::io::stdout().is_terminal() { ("\x1b[1m", "\x1b[0m") } else { ("", "") };
    println!("\n{bold}{text}{plain}\n");
}
