// The page's one tooltip, for explanations and for the values under the pointer in a chart.

import { element, fill } from "./dom.js";

const EDGE = 8;
const tip = element("div", { id: "tip", role: "tooltip", hidden: "" });

export const hideTip = () => (tip.hidden = true);

/** Below a box or else above it, and always wholly on the screen. */
export function showTip(content, { left, top, bottom }) {
  fill(tip, content);
  tip.hidden = false;
  tip.style.left = "0";
  const { clientWidth, clientHeight } = document.documentElement;
  const fitsBelow = bottom + tip.offsetHeight + 2 * EDGE < clientHeight;
  const inside = (wanted, room) => `${Math.max(EDGE, Math.min(wanted, room - EDGE))}px`;
  tip.style.left = inside(left, clientWidth - tip.offsetWidth);
  tip.style.top = inside(fitsBelow ? bottom + EDGE : top - tip.offsetHeight - EDGE, clientHeight - tip.offsetHeight);
}

export function showExplanations() {
  document.body.append(tip);
  const explain = ({ target }) => {
    const owner = target.closest?.("[data-tip]");
    if (owner) showTip(owner.dataset.tip, owner.getBoundingClientRect());
    else hideTip();
  };
  addEventListener("mouseover", explain);
  addEventListener("focusin", explain);
  for (const name of ["wheel", "touchmove", "hashchange"]) addEventListener(name, hideTip, { passive: true });
}
