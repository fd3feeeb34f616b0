// Elements are built from nodes and text, never from markup, so nothing in a run can become HTML.

/** `element("p.muted", {title}, ...children)`. The attributes are optional, and those named on... are listeners. */
export function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value != null) node.setAttribute(name, value);
  }
  node.append(...present(children));
  return node;
}

const present = (children) => children.flat(Infinity).filter((child) => child != null && child !== false);

/** Leaves an unchanged panel alone, with its focus and its selected text. */
export function fill(node, ...children) {
  const fresh = node.cloneNode(false);
  fresh.append(...present(children));
  if (!fresh.isEqualNode(node)) node.replaceChildren(...fresh.childNodes);
}

export const explained = (text) => ({ "data-tip": text, "aria-description": text, tabindex: 0 });

export function bar(fraction) {
  const percent = Math.min(100, 100 * fraction || 0);
  const attributes = { role: "progressbar", "aria-valuenow": Math.floor(percent) };
  return element("span.bar", attributes, element("i", { style: `width:${percent}%` }));
}

/** Columns from `firstNumber` on are aligned as numbers. */
export function table(headings, rows, firstNumber = Infinity) {
  const cells = (tag, values) => values.map((it, index) => element(index < firstNumber ? tag : `${tag}.number`, [it]));
  const body = rows.map((row) => element("tr", cells("td", row)));
  return element("table", element("thead", element("tr", cells("th", headings))), element("tbody", body));
}

export function showTips() {
  const tip = document.body.appendChild(element("div", { id: "tip", role: "tooltip", hidden: "" }));
  const show = ({ target }) => {
    const owner = target.closest?.("[data-tip]");
    tip.hidden = !owner;
    if (!owner) return;
    tip.textContent = owner.dataset.tip;
    tip.style.left = "0";
    const { left, top, bottom } = owner.getBoundingClientRect();
    const fitsBelow = bottom + tip.offsetHeight + 12 < innerHeight;
    tip.style.left = `${Math.max(8, Math.min(left, innerWidth - tip.offsetWidth - 20))}px`;
    tip.style.top = `${fitsBelow ? bottom + 6 : top - tip.offsetHeight - 6}px`;
  };
  addEventListener("mouseover", show);
  addEventListener("focusin", show);
  addEventListener("wheel", () => (tip.hidden = true), { passive: true });
}
