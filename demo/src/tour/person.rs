//! What a user's browser and an application would do at the issuer.

use std::io::{IsTerminal, Write};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, bail};
use pg_deputy_core::crypto::{encode, random_id, sha256};
use pg_deputy_core::key::SigningKey;
use pg_deputy_core::proof;
use pg_deputy_core::secret::Secret;
use reqwest::{RequestBuilder, StatusCode, header};
use serde_json::Value;
use url::Url;

use crate::issuer::{ACCESS_TOKEN, EXCHANGE};
use crate::now;

const POLL: Duration = Duration::from_millis(100);

/// The issuer, as one of its clients sees it.
pub struct Provider {
    http: reqwest::Client,
    url: String,
    client_id: String,
    client_secret: Secret,
}

/// A signed-in user.
pub struct Person<'a> {
    provider: &'a Provider,
    name: &'a str,
    token: Secret,
    cookie: Secret,
}

impl Provider {
    pub fn new(url: &str, client_id: &str, client_secret: &str) -> reqwest::Result<Self> {
        Ok(Self {
            http: crate::loopback_client()?,
            url: url.into(),
            client_id: client_id.into(),
            client_secret: Secret::new(client_secret),
        })
    }

    pub async fn sign_in<'a>(&'a self, name: &'a str) -> anyhow::Result<Person<'a>> {
        // The redirect is read, not followed.
        let redirect = ("redirect_uri", &*self.url);
        let verifier = random_id();
        let request = self.http.post(format!("{}/authorize", self.url)).form(&[
            ("response_type", "code"),
            ("client_id", &self.client_id),
            ("code_challenge", &encode(sha256(verifier.as_bytes()))),
            ("code_challenge_method", "S256"),
            ("username", name),
            redirect,
        ]);
        let response = request.send().await?.error_for_status()?;
        let field = |name| response.headers().get(name)?.to_str().ok();
        let location = Url::parse(field(header::LOCATION).context("the issuer did not redirect")?)?;
        let (_, code) = location.query_pairs().find(|(key, _)| key == "code").context("no code")?;
        let cookie = field(header::SET_COOKIE).and_then(|cookie| cookie.split(';').next());
        let cookie = Secret::new(cookie.context("the issuer set no cookie")?);

        let grant = ("grant_type", "authorization_code");
        let form = [grant, ("code", &code), ("code_verifier", &verifier), redirect];
        let token = access_token(self.token_request(&form).send().await?).await?;
        Ok(Person { provider: self, name, token: Secret::new(token), cookie })
    }

    /// A token for the database, bound to `key`.
    pub async fn exchange(&self, user: &Person<'_>, key: &SigningKey) -> anyhow::Result<String> {
        let form = [
            ("grant_type", EXCHANGE),
            ("subject_token", user.token()),
            ("subject_token_type", ACCESS_TOKEN),
            ("scope", "orders:read"),
        ];
        let target = format!("{}/token", self.url);
        let send = |nonce: Option<&str>| {
            let proof = proof::Request { method: "POST", target: &target, nonce, token_hash: None };
            self.token_request(&form).header("dpop", proof.sign(key, now())).send()
        };
        let challenge = send(None).await?;
        let nonce = challenge.headers().get("dpop-nonce").and_then(|nonce| nonce.to_str().ok());
        access_token(send(nonce).await?).await
    }

    fn token_request(&self, form: &[(&str, &str)]) -> RequestBuilder {
        let request = self.http.post(format!("{}/token", self.url));
        request.basic_auth(&self.client_id, Some(self.client_secret.expose())).form(form)
    }
}

impl Person<'_> {
    pub fn token(&self) -> &str {
        self.token.expose()
    }

    /// Waits for a request from our client, and returns whether it was approved. The person at the
    /// terminal decides, and where there is none, `default` does.
    pub async fn answer_next(&self, default: bool) -> anyhow::Result<bool> {
        loop {
            let request = self.next_request().await?;
            let summary = request["authorization_details"][0]["summary"].as_str();
            println!("\n   The issuer asks {} to approve:", self.name);
            for line in summary.unwrap_or_default().lines() {
                println!("      {}", line.replace(char::is_control, "\u{fffd}"));
            }
            let is_approved = ask(default).await?;
            let id = request["auth_req_id"].as_str().unwrap_or_default();
            let response = self
                .provider
                .http
                .post(format!("{}/approvals/{id}", self.provider.url))
                .header(header::COOKIE, self.cookie.expose())
                .form(&[("action", if is_approved { "approve" } else { "deny" })])
                .send()
                .await?;
            if response.status() != StatusCode::NOT_FOUND {
                response.error_for_status()?;
                return Ok(is_approved);
            }
            println!("   That request has expired.");
        }
    }

    async fn next_request(&self) -> anyhow::Result<Value> {
        let Provider { http, url, client_id, .. } = self.provider;
        loop {
            let list = http.get(format!("{url}/approvals"));
            let response = list.header(header::COOKIE, self.cookie.expose()).send().await?;
            let pending: Vec<Value> = response.error_for_status()?.json().await?;
            if let Some(request) = pending.into_iter().find(|r| r["client_id"] == *client_id) {
                return Ok(request);
            }
            tokio::time::sleep(POLL).await;
        }
    }
}

async fn access_token(response: reqwest::Response) -> anyhow::Result<String> {
    let body: Value = response.json().await?;
    let token = body["access_token"].as_str().map(Into::into);
    token.with_context(|| format!("the issuer refused: {}", body["error_description"]))
}

async fn ask(default: bool) -> anyhow::Result<bool> {
    if !std::io::stdin().is_terminal() {
        println!("   Approve? {}", if default { "yes" } else { "no" });
        return Ok(default);
    }
    // What was typed before the question is no answer to it.
    while typed_line().is_ok() {}
    print!("   Approve? [{}] ", if default { "Y/n" } else { "y/N" });
    std::io::stdout().flush()?;
    loop {
        match typed_line() {
            Ok(line) if line.trim().is_empty() => return Ok(default),
            Ok(line) => return Ok(matches!(&*line.trim().to_lowercase(), "y" | "yes")),
            Err(mpsc::TryRecvError::Empty) => tokio::time::sleep(POLL).await,
            Err(mpsc::TryRecvError::Disconnected) => bail!("the terminal has closed"),
        }
    }
}

/// A thread does the reading, so that a question can be given up.
fn typed_line() -> Result<String, mpsc::TryRecvError> {
    thread_local! {
        static LINES: mpsc::Receiver<String> = {
            let (sender, lines) = mpsc::channel();
            std::thread::spawn(move || {
                std::io::stdin().lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
            });
            lines
        };
    }
    LINES.with(mpsc::Receiver::try_recv)
}
