// The approval card. The proxy's webhook fills it; the answer goes straight to the issuer.

import { appendTo, button, el } from "./dom.js";

/**
 * @typedef {object} Approval
 * @property {string} id
 * @property {string} code
 * @property {string} auth_req_id
 * @property {string} summary Written by the database, never by the agent.
 * @property {number} expires_at
 * @property {string | null} outcome
 */

/** @type {Record<string, string>} */
const OUTCOMES = {
  approved: "Approved",
  denied: "Denied",
  expired: "Expired with no answer",
  cancelled: "Withdrawn by the agent",
  failed: "The issuer could not finish the request",
};

/**
 * A webhook may come twice or out of order, so a card is made once and only moves forward.
 * @param {Approval} approval
 * @param {string} issuer
 */
export function showApproval(approval, issuer) {
  const card = document.getElementById(`approval-${approval.id}`) ?? addCard(approval, issuer);
  if (approval.outcome) {
    card.dataset.outcome = approval.outcome;
    const text = OUTCOMES[approval.outcome] ?? approval.outcome;
    card.querySelector("h3")?.replaceChildren("Approval request");
    card.querySelector(".answer")?.replaceChildren(el("strong", "outcome", text));
  }
}

/**
 * @param {Approval} approval
 * @param {string} issuer
 */
function addCard(approval, issuer) {
  const problem = el("span", "problem");
  const countdown = el("span", "muted");
  countdown.role = "timer";

  /** @param {"approve" | "deny"} action */
  async function answer(action) {
    // Only this browser holds the user's cookie at the issuer, so the agent cannot answer.
    const response = await fetch(
      `${issuer}/approvals/${encodeURIComponent(approval.auth_req_id)}`,
      {
        method: "POST",
        credentials: "include",
        body: new URLSearchParams({ action }),
      },
    ).catch(() => null);
    if (!response?.ok) {
      problem.textContent = response
        ? "The issuer has no such request for you. It has ended, or you must sign in again."
        : "The issuer cannot be reached. Try again.";
      return;
    }
    document.getElementById("text")?.focus({ preventScroll: true });
    if (!card.dataset.outcome) actions.replaceChildren(el("span", "muted", "Answer sent…"));
  }

  const actions = el(
    "div",
    "answer",
    button("Approve", "primary", () => answer("approve")),
    button("Deny", "", () => answer("deny")),
    countdown,
    problem,
  );
  const card = el(
    "article",
    "card",
    el("div", "card-head", el("h3", "", "Approve this change?"), el("code", "", approval.code)),
    el("ul", "summary", ...approval.summary.split("\n").map((line) => el("li", "", line))),
    el("p", "muted", "The database wrote this summary. Only this change can commit, once."),
    actions,
  );
  card.id = `approval-${approval.id}`;
  appendTo("messages", card);

  (function tick() {
    const left = Math.max(0, Math.ceil(approval.expires_at - Date.now() / 1000));
    countdown.textContent = `${Math.floor(left / 60)}:${String(left % 60).padStart(2, "0")} left`;
    if (left > 0 && countdown.isConnected) setTimeout(tick, 250);
  })();
  return card;
}
