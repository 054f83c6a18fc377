//! Telling the chat application about a request, and later about its outcome.

use std::time::{Duration, SystemTime};

use pg_deputy_core::crypto;
use pg_deputy_support::{issuer, now, webhook};
use reqwest::header::CONTENT_TYPE;
use serde_json::{Value, json};
use tokio::sync::oneshot;
use tokio_util::task::TaskTracker;
use url::Url;

use crate::config::{self, Config};
use crate::metrics::METRICS;

const TIMEOUT: Duration = Duration::from_secs(5);
/// Seconds before each attempt.
const DELAYS: [u64; 3] = [0, 1, 4];

#[derive(Clone)]
pub struct Webhook {
    url: Url,
    key: webhook::Key,
    http: reqwest::Client,
}

impl Webhook {
    pub fn load(config: &Config, webhook: &config::Webhook) -> Result<Self, String> {
        let ca_file = webhook.ca_file.as_ref().map(|path| config.file(path));
        Ok(Self {
            url: webhook.url.0.clone(),
            key: webhook::Key::new(&webhook.secret.read(config.folder())?)?,
            http: issuer::http_client(ca_file.as_deref(), TIMEOUT)?,
        })
    }

    /// Sends the request now, and after it the outcome that the returned sender is given.
    pub fn announce(&self, tasks: &TaskTracker, mut data: Value) -> oneshot::Sender<&'static str> {
        let (webhook, (sender, outcome)) = (self.clone(), oneshot::channel::<&str>());
        tasks.spawn(async move {
            webhook.deliver("approval.requested", &data).await;
            data["outcome"] = outcome.await.unwrap_or("failed").into();
            webhook.deliver("approval.resolved", &data).await;
        });
        sender
    }

    async fn deliver(&self, kind: &str, data: &Value) {
        let timestamp = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let body = json!({ "type": kind, "timestamp": timestamp, "data": data }).to_string();
        let id = format!("msg_{}", crypto::random_id());
        for delay in DELAYS {
            tokio::time::sleep(Duration::from_secs(delay)).await;
            match self.post(&id, &body).await {
                Ok(()) => return METRICS.webhooks.count("delivered"),
                Err(error) => tracing::warn!(kind, error, "a webhook was not delivered"),
            }
        }
        METRICS.webhooks.count("failed");
    }

    async fn post(&self, id: &str, body: &str) -> Result<(), String> {
        let timestamp = now() as u64;
        let request = (self.http.post(self.url.clone()))
            .header(CONTENT_TYPE, "application/json")
            .header("webhook-id", id)
            .header("webhook-timestamp", timestamp)
            .header("webhook-signature", self.key.sign(id, timestamp, body.as_bytes()))
            .body(body.to_owned());
        // A webhook's URL often holds a secret of its own.
        let response = request.send().await.map_err(|e| issuer::describe(&e.without_url()))?;
        match response.status() {
            status if status.is_success() => Ok(()),
            status => Err(format!("the receiver answered {status}")),
        }
    }
}
