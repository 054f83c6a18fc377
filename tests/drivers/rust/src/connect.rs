use tokio_postgres::{Client, Config, NoTls};

pub async fn connect(url: &str, user_token: &str) -> anyhow::Result<Client> {
    let mut config: Config = url.parse()?;
    config.password(format!("{}:{user_token}", std::env::var("AGENT_SECRET")?));
    let (client, connection) = config.connect(NoTls).await?;
    tokio::spawn(connection);
    Ok(client)
}

pub async fn renew(client: &Client, user_token: &str) -> Result<(), tokio_postgres::Error> {
    let literal = user_token.replace('\'', "''");
    client.batch_execute(&format!("SET deputy.token = '{literal}'")).await
}
