// Elements are built from nodes and text, never from markup, so nothing in a run can become HTML.

const listeners = new WeakMap();

/** `element("p.muted", {title}, ...children)`. The attributes are optional, and those named on... are listeners. */
export function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  listeners.set(node, Object.keys(attributes).filter((name) => name.startsWith("on")));
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else if (value != null) node.setAttribute(name, value);
  }
  node.append(...present(children));
  return node;
}

const present = (children) => children.flat(Infinity).filter((child) => child != null && child !== false);

/**
 * Makes a node's children look like these, by changing them in place, so that focus, selected text and a click in
 * progress all outlast an update. Children that come, go or change places need a `data-key`.
 */
export function fill(node, ...children) {
  const focused = document.activeElement;
  const fresh = new DocumentFragment();
  fresh.append(...present(children));
  updateChildren(node, fresh);
  if (focused !== document.activeElement) focused?.focus({ preventScroll: true }); // it was moved
}

const keyOf = (node) => `${node.nodeName} ${node.dataset?.key}`;

function updateChildren(node, fresh) {
  const unused = Map.groupBy(node.childNodes, keyOf);
  const wanted = [...fresh.childNodes].map((child) => {
    const old = unused.get(keyOf(child))?.shift();
    if (old) update(old, child);
    return old ?? child;
  });
  for (const child of [...unused.values()].flat()) child.remove();
  let next = node.firstChild;
  for (const child of wanted) {
    if (child === next) next = child.nextSibling;
    else node.insertBefore(child, next);
  }
}

function update(node, fresh) {
  if (node.nodeValue !== fresh.nodeValue) node.nodeValue = fresh.nodeValue;
  if (node instanceof Text) return;
  for (const name of node.getAttributeNames()) if (!fresh.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  for (const name of [node, fresh].flatMap((it) => listeners.get(it) ?? [])) node[name] = fresh[name];
  listeners.set(node, listeners.get(fresh));
  if (node.type === "checkbox") node.checked = fresh.checked;
  updateChildren(node, fresh);
}

export const scrollToEnd = (node) => (node.scrollTop = node.scrollHeight);

/** Follows what `change` adds to a scrolling node, unless the reader has scrolled back. */
export function keepingEnd(node, change) {
  const wasAtEnd = node.scrollHeight - node.scrollTop - node.clientHeight < 4; // a zoomed page stops short by a fraction
  change();
  if (wasAtEnd) scrollToEnd(node);
}

export const explained = (text) => ({ "data-tip": text, "aria-description": text, tabindex: 0 });

export function bar(fraction) {
  const percent = Math.min(100, 100 * fraction || 0);
  const attributes = { role: "progressbar", "aria-valuenow": Math.floor(percent) };
  return element("span.bar", attributes, element("i", { style: `width:${percent}%` }));
}

/**
 * Columns from `firstNumber` on are aligned as numbers. Rows that change places need `keys`.
 * On a narrow screen, a table of many columns is stacked: each cell stands under its own heading.
 */
export function table(headings, rows, firstNumber = Infinity, { keys = [], stacks = headings.length > 4 } = {}) {
  const kind = (index) => (index < firstNumber ? "" : ".number");
  const labels = headings.map((it) => it.dataset?.label ?? it);
  const cell = (value, index) => element(`td${kind(index)}`, { "data-label": labels[index] }, [value]);
  const head = element("tr", headings.map((it, index) => element(`th${kind(index)}`, [it])));
  const body = rows.map((row, index) => element("tr", { "data-key": keys[index] }, row.map(cell)));
  return element(stacks ? "table.stacks" : "table", element("thead", head), element("tbody", body));
}
