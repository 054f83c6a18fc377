// The side panel. It shows what the MCP server reports, and the claims that the database verified.

import { appendTo, el } from "./dom.js";

/**
 * @typedef {object} Statement
 * @property {string} command
 * @property {number} row_count
 * @property {{ name: string }[]} columns
 * @property {unknown[][]} rows
 *
 * @typedef {object} Step One tool call.
 * @property {string} tool
 * @property {string[]} waited The progress messages of its approvals.
 * @property {{ sql?: string, params?: unknown[], scope?: string, token?: Token } | null} trace
 * @property {{ results?: Statement[], tables?: unknown[], error?: { message: string } }} answer
 *
 * @typedef {{ sub: string, aud: string, scope: string, cnf?: { jkt: string } }} Token
 */

/** @param {Step} step */
export function showStep({ tool, waited, trace, answer }) {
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
  if (trace?.sql && !answer.tables) {
    const values = (trace.params ?? []).map((value, i) => `$${i + 1} = ${JSON.stringify(value)}`);
    add("SQL", el("pre", "", trace.sql + (values.length ? `\n-- ${values.join(", ")}` : "")));
  }
  for (const message of waited) add("Held", message.split(/: |\n/)[1] ?? message);
  if (answer.error) {
    add("Decision", el("strong", "refused", "Refused"), " ", answer.error.message);
  } else {
    const counts = answer.results?.map(({ command, row_count }) => `${command} ${row_count}`);
    const text = counts?.join(", ") ?? `${answer.tables?.length} tables described`;
    add("Decision", el("strong", "allowed", "Allowed"), " ", text);
  }
  appendTo("steps", list);
}
