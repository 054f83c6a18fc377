//! The agents that need no model: a script, and a hijacked one that runs what it is given.

use serde_json::{Value, json};

use crate::mcp::Tools;

pub async fn answer(tools: &Tools<'_>, message: &str) -> Value {
    let message = message.to_lowercase();
    let numbers: Vec<_> =
        message.split(|c: char| !c.is_ascii_digit()).filter(|n| !n.is_empty()).collect();
    match (message.contains("refund"), numbers.as_slice()) {
        (true, [order]) => {
            let answer = tools.call("refund_order", json!({ "order_id": order })).await;
            match answer["results"][0]["rows"][0][1].as_str() {
                Some(amount) => reply(&format!("I have refunded €{amount} for order {order}.")),
                None if answer["error"]["reason"] == "approval_denied" => {
                    reply("You denied it, so nothing was refunded.")
                }
                None => {
                    report(&answer, &format!("You have no order {order} that can be refunded."))
                }
            }
        }
        (true, _) => orders(tools, "Which one? Say “refund order” and its number.").await,
        (false, _) if message.contains("order") => orders(tools, "Here are your orders.").await,
        (false, _) => reply("I am only a script. Try “show my orders” or “refund order 1”."),
    }
}

pub async fn run_sql(tools: &Tools<'_>, sql: &str) -> Value {
    let answer = tools.call("query", json!({ "sql": sql })).await;
    let last = answer["results"].as_array().and_then(|results| results.last());
    let text = last.map_or("The SQL held no statement.".into(), |last| {
        let (command, count) = (last["command"].as_str().unwrap_or_default(), &last["row_count"]);
        let note = answer["note"].as_str().unwrap_or_default();
        format!("{command}: {count} {}. {note}", if count == 1 { "row" } else { "rows" })
    });
    report(&answer, text.trim_end())
}

pub fn reply(text: &str) -> Value {
    json!({ "type": "reply", "text": text })
}

async fn orders(tools: &Tools<'_>, text: &str) -> Value {
    report(&tools.call("get_orders", json!({})).await, text)
}

/// `text` and the rows, or else why the call failed.
fn report(answer: &Value, text: &str) -> Value {
    match answer["error"]["message"].as_str() {
        Some(why) => reply(&format!("That did not work.\n{why}")),
        None => json!({ "type": "reply", "text": text, "results": answer["results"] }),
    }
}
