// Everything reaches the page through these, as text nodes. Nothing is parsed as HTML.

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string} className
 * @param {...(Node | string)} children
 */
export function el(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

/**
 * @param {string} label
 * @param {string} className
 * @param {() => void} onClick
 */
export function button(label, className, onClick) {
  const element = el("button", className, label);
  element.type = "button";
  element.addEventListener("click", onClick);
  return element;
}

/** @param {string} id */
export function byId(id) {
  // One type for all, since only the two text fields use `value`.
  return /** @type {HTMLInputElement} */ (document.getElementById(id));
}

/**
 * @param {string} id
 * @param {HTMLElement} child
 */
export function appendTo(id, child) {
  const list = byId(id);
  list.append(child);
  list.scrollTop = list.scrollHeight;
}

/** @param {{ columns: { name: string }[], rows: unknown[][] }} result */
export function table({ columns, rows }) {
  const head = el("tr", "", ...columns.map(({ name }) => el("th", "", name)));
  const body = rows.map((row) => el("tr", "", ...row.map((cell) => el("td", "", `${cell}`))));
  return el("div", "table", el("table", "", el("thead", "", head), el("tbody", "", ...body)));
}
