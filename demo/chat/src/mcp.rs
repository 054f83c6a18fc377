//! The agent's side of MCP. Since protocol 2026-07-28 a request is one POST, and dropping it cancels it.

use futures_util::StreamExt;
use pg_deputy_core::crypto;
use serde_json::{Value, json};
use sse_stream::SseStream;

use crate::App;
use crate::session::Session;

const PROTOCOL: &str = "2026-07-28";

/// The MCP server's tools, for one signed-in user.
pub struct Tools<'a> {
    pub app: &'a App,
    pub session: &'a Session,
}

impl Tools<'_> {
    pub async fn list(&self) -> Result<Vec<Value>, String> {
        let result = self.request("tools/list", json!({}), |_| {}).await?;
        Ok(result["tools"].as_array().cloned().unwrap_or_default())
    }

    /// Returns the tool's answer, which has `error` if it failed, and shows the call in the side panel.
    pub async fn call(&self, tool: &str, arguments: Value) -> Value {
        let mut step = json!({ "type": "step", "id": crypto::random_id(), "tool": tool });
        self.session.show(step.clone());
        let on_progress = |message: &Value| {
            if step["held"] != *message {
                step["held"] = message.clone();
                self.session.show(step.clone());
            }
        };
        let params = json!({ "name": tool, "arguments": arguments });
        let answer = match self.request("tools/call", params, on_progress).await {
            Ok(result) => {
                step["trace"] = result["_meta"]["pg-deputy/trace"].clone();
                result["structuredContent"].clone()
            }
            Err(why) => json!({ "error": { "message": why } }),
        };
        step["answer"] = answer.clone();
        self.session.show(step);
        answer
    }

    async fn request(
        &self,
        method: &str,
        mut params: Value,
        mut on_progress: impl FnMut(&Value),
    ) -> Result<Value, String> {
        params["_meta"] = json!({
            "io.modelcontextprotocol/protocolVersion": PROTOCOL,
            "io.modelcontextprotocol/clientCapabilities": {},
            "progressToken": 1,
        });
        let body = json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params });
        let response =
            self.app.prover.post(&self.app.options.mcp, Some(&self.session.token), |request| {
                let request = request
                    .header("Accept", "application/json, text/event-stream")
                    .header("MCP-Protocol-Version", PROTOCOL)
                    .header("Mcp-Method", method)
                    .json(&body);
                match params["name"].as_str() {
                    Some(tool) => request.header("Mcp-Name", tool),
                    None => request,
                }
            });
        let response =
            response.await.map_err(|error| format!("no answer from the MCP server: {error}"))?;

        let content_type = response.headers().get("Content-Type");
        if !content_type.is_some_and(|value| value.as_bytes().starts_with(b"text/event-stream")) {
            let status = response.status();
            let message: Value = response.json().await.unwrap_or_default();
            let why = message["error_description"].as_str().unwrap_or(status.as_str());
            return outcome(&message)
                .unwrap_or_else(|| Err(format!("the MCP server refused: {why}")));
        }
        let mut events = SseStream::from_bytes_stream(response.bytes_stream());
        while let Some(Ok(event)) = events.next().await {
            let message: Value =
                serde_json::from_str(&event.data.unwrap_or_default()).unwrap_or_default();
            if let Some(outcome) = outcome(&message) {
                return outcome;
            }
            message["params"].get("message").into_iter().for_each(&mut on_progress);
        }
        Err("the MCP server hung up, and the call may or may not have run".into())
    }
}

/// `None` for a message that is no JSON-RPC response.
fn outcome(message: &Value) -> Option<Result<Value, String>> {
    let error = message["error"]["message"].as_str().map(|why| Err(why.into()));
    message.get("result").cloned().map(Ok).or(error)
}
