//! A model behind an OpenAI-compatible endpoint drives the tools. It sees no token and no key.

use std::time::Duration;

use pg_deputy_core::secret::Secret;
use pg_deputy_support::lock;
use serde_json::{Value, json};
use url::Url;

use crate::mcp::Tools;

const INSTRUCTIONS: &str = "You are the support agent of a small shop. Use the tools to answer the \
    customer, in brief plain text with no Markdown. The customer is asked to approve each refund \
    while its tool call waits, so do not ask for confirmation yourself.";

const MAX_CALLS: usize = 12;
const REMEMBERED_TURNS: usize = 20;
const TIMEOUT: Duration = Duration::from_secs(120);

pub struct Model {
    pub base_url: Url,
    pub name: String,
    pub api_key: Option<Secret>,
}

impl Model {
    pub async fn answer(&self, tools: &Tools<'_>, text: &str) -> Result<String, String> {
        let functions: Value = tools.list().await?.iter().map(function).collect();
        let history = &tools.session.history;
        {
            let mut turns = lock(history);
            if turns.len() == REMEMBERED_TURNS {
                turns.pop_front();
            }
            turns.push_back(vec![json!({ "role": "user", "content": text })]);
        }
        let mut calls_made = 0;
        loop {
            let mut messages = vec![json!({ "role": "system", "content": INSTRUCTIONS })];
            messages.extend(lock(history).iter().flatten().cloned());
            let request = json!({ "model": self.name, "messages": messages, "tools": functions });
            let message = self.complete(&tools.app.prover.http, &request).await?;
            let calls = message["tool_calls"].as_array().cloned().unwrap_or_default();
            calls_made += calls.len();
            if calls_made > MAX_CALLS {
                return Err(format!(
                    "the model wanted more than {MAX_CALLS} tool calls for one message"
                ));
            }
            // A round is remembered whole, since an endpoint refuses a call that has no answer.
            let mut round = vec![message.clone()];
            for call in &calls {
                let content = run(tools, &call["function"]).await.to_string();
                round.push(
                    json!({ "role": "tool", "tool_call_id": call["id"], "content": content }),
                );
            }
            if let Some(turn) = lock(history).back_mut() {
                turn.extend(round);
            }
            if calls.is_empty() {
                return Ok(message["content"].as_str().unwrap_or("The model said nothing.").into());
            }
        }
    }

    async fn complete(&self, http: &reqwest::Client, body: &Value) -> Result<Value, String> {
        let url = format!("{}/chat/completions", self.base_url.as_str().trim_end_matches('/'));
        let mut request = http.post(url).json(body).timeout(TIMEOUT);
        if let Some(key) = &self.api_key {
            request = request.bearer_auth(key.expose());
        }
        let answer = async { request.send().await?.error_for_status()?.json::<Value>().await };
        // Its own error text is left out, since some endpoints quote the API key in it.
        let answer = answer.await.map_err(|error| {
            format!("the model's endpoint failed ({error}): check the OPENAI_ settings")
        })?;
        let message = Some(&answer["choices"][0]["message"]).filter(|message| message.is_object());
        message.cloned().ok_or("the model's endpoint sent no chat completion".into())
    }
}

fn function(tool: &Value) -> Value {
    json!({ "type": "function", "function": {
        "name": tool["name"], "description": tool["description"], "parameters": tool["inputSchema"],
    }})
}

async fn run(tools: &Tools<'_>, function: &Value) -> Value {
    let arguments = function["arguments"].as_str().filter(|text| !text.is_empty()).unwrap_or("{}");
    match serde_json::from_str(arguments) {
        Ok(Value::Object(arguments)) => {
            tools.call(function["name"].as_str().unwrap_or_default(), arguments.into()).await
        }
        _ => json!({ "error": { "message": "the arguments must be a JSON object" } }),
    }
}
