// Sends what the user types, and draws the events that the server streams back.

import { showApproval } from "./approval.js";
import { attacks } from "./attacks.js";
import { appendTo, button, byId, el, table } from "./dom.js";
import { endSteps, showStep } from "./trace.js";

const session = await (await fetch("/api/session")).json();
if (session) start(session);
else byId("welcome").hidden = false;

/** @param {{ user: string, issuer: string, model: string | null }} session */
function start({ user, issuer, model }) {
  byId("user").textContent = user;
  byId("agent").textContent = model
    ? `The model ${model} drives the tools.`
    : "No model is configured, so a scripted agent drives the tools.";
  byId("account").hidden = byId("app").hidden = false;

  for (const text of ["Show my orders", `Refund order ${user === "bob" ? 3 : 1}`]) {
    byId("suggestions").append(button(text, "chip", () => post("message", text)));
  }
  for (const { label, expect, sql } of attacks(user === "bob" ? "alice" : "bob")) {
    const choose = () => {
      byId("expect").textContent = expect;
      byId("sql").value = sql();
      byId("sql").focus();
    };
    byId("examples").append(button(label, "chip", choose));
  }
  byId("say").addEventListener("submit", async (event) => {
    event.preventDefault();
    const text = byId("text").value;
    byId("text").value = "";
    if (!(await post("message", text))) byId("text").value ||= text;
  });
  byId("run").addEventListener("submit", (event) => {
    event.preventDefault();
    post("sql", byId("sql").value);
    byId("chat").scrollIntoView();
  });
  byId("stop").addEventListener("click", () => {
    post("stop", "");
    byId("text").focus();
  });
  listen(issuer);
  byId("text").focus({ preventScroll: true });
}

/** @param {string} issuer */
function listen(issuer) {
  const events = new EventSource("/api/events");
  // Each connection starts with the conversation so far.
  events.onopen = () => {
    for (const id of ["messages", "steps", "problem"]) byId(id).replaceChildren();
  };
  events.onerror = () => {
    if (events.readyState === EventSource.CLOSED) location.reload();
    else byId("problem").textContent = "The chat server cannot be reached. Trying again…";
  };
  events.onmessage = ({ data }) => {
    const event = JSON.parse(data);
    switch (event.type) {
      case "message":
      case "sql":
        appendTo("messages", el("p", `bubble ${event.type}`, event.text));
        appendTo("steps", el("h3", "", event.type === "sql" ? "Hijacked agent" : event.text));
        byId("stop").hidden = false;
        break;
      case "reply": {
        /** @type {import("./trace.js").Statement[]} */
        const results = event.results ?? [];
        const tables = results.filter(({ rows }) => rows.length).map(table);
        appendTo("messages", el("div", "bubble reply", event.text, ...tables));
        break;
      }
      case "step":
        showStep(event);
        break;
      case "approval":
        showApproval(event, issuer);
        break;
      case "done":
        byId("stop").hidden = true;
        endSteps();
        break;
    }
  };
}

/**
 * @param {string} action
 * @param {string} text
 */
async function post(action, text) {
  const response = await fetch(`/api/${action}`, { method: "POST", body: text }).catch(() => null);
  const problem = response ? await response.text() : "The chat server cannot be reached.";
  byId("problem").textContent = response?.ok ? "" : problem;
  return response?.ok;
}
