// The side panel. It shows what the MCP server reports, and the claims that the database verified.

import { appendTo, el } from "./dom.js";

/**
 * @typedef {object} Statement
 * @property {string} command
 * @property {number} row_count
 * @property {{ name: string }[]} columns
 * @property {unknown[][]} rows
 *
 * @typedef {object} Step One tool call, sent again whenever more is known.
 * @property {string} id
 * @property {string} tool
 * @property {string} [held] The progress message of its approval.
 * @property {{ sql?: string, params?: unknown[], token?: Token } | null} [trace]
 * @property {{ results?: Statement[], tables?: unknown[], error?: Failure }} [answer]
 *
 * @typedef {{ sub: string, aud: string, scope: string, cnf?: { jkt: string } }} Token
 * @typedef {{ message: string, sqlstate?: string }} Failure
 */

/** @param {Step} step */
export function showStep({ id, tool, held, trace, answer }) {
  const list = el("dl", "step");
  /** @type {(term: string, ...details: (Node | string)[]) => void} */
  const add = (term, ...details) => list.append(el("dt", "", term), el("dd", "", ...details));
  /** @type {(text: string) => HTMLElement} */
  const code = (text) => el("code", "", text);

  add("Tool", code(tool));
  if (trace?.token) {
    const { sub, aud, scope, cnf } = trace.token;
    const key = code(`${cnf?.jkt.slice(0, 8)}…`);
    add("Exchange", code(sub), " at ", code(aud), " with ", code(scope), ", bound to key ", key);
  }
  if (trace?.sql && !answer?.tables) {
    const values = (trace.params ?? []).map((value, i) => `$${i + 1} = ${JSON.stringify(value)}`);
    add("SQL", el("pre", "", trace.sql + (values.length ? `\n-- ${values.join(", ")}` : "")));
  }
  if (held)
    add("Held", "For the user's answer to ", code(/request (\S+):/.exec(held)?.[1] ?? held));
  add("Decision", ...decision(answer));

  document.getElementById(`step-${id}`)?.remove();
  list.id = `step-${id}`;
  appendTo("steps", list);
}

/** A call that has no answer when its turn ends was stopped. */
export function endSteps() {
  for (const pending of document.querySelectorAll(".pending")) {
    pending.replaceWith("Stopped before the answer came");
  }
}

/** @param {Step["answer"]} answer */
function decision(answer) {
  if (!answer) return [el("span", "pending", "Waiting…")];
  const { error, results, tables } = answer;
  if (error) {
    const refused = ["42501", "28000"].includes(error.sqlstate ?? "");
    return [el("strong", "refused", refused ? "Refused" : "Failed"), " ", error.message];
  }
  const counts = results?.map(
    ({ command, row_count: n }) => `${command}, ${n} row${n === 1 ? "" : "s"}`,
  );
  const text = counts?.join("; ") ?? `${tables?.length} tables described`;
  return [el("strong", "allowed", "Ran as the user"), " ", text];
}
