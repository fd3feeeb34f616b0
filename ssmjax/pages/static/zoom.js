// Buttons that zoom and pan, for a keyboard or a finger.

import { element } from "./dom.js";

// Each has a name, a sign, a factor for the width in view, and a shift as a share of that width.
const MOVES = [
  ["Zoom in", "+", 0.5, 0],
  ["Zoom out", "−", 2, 0],
  ["Pan left", "←", 1, -0.25],
  ["Pan right", "→", 1, 0.25],
];
const VERTICAL_MOVES = [
  ["Pan up", "↑", 1, 0, 0.25],
  ["Pan down", "↓", 1, 0, -0.25],
];

/** Calls `move(factor, shift, verticalShift)`. */
export function zoomButtons(name, move, reset, { vertical = false } = {}) {
  const buttons = [...MOVES, ...(vertical ? VERTICAL_MOVES : [])].map(([label, sign, ...amounts]) =>
    element("button", { "aria-label": label, title: label, onclick: () => move(...amounts) }, sign),
  );
  return element("span.zoom", { role: "group", "aria-label": name }, buttons, element("button", { onclick: reset }, "Reset zoom"));
}

/** The range after a move, kept inside `bounds`, or null if it covers them. */
export function moved(range, bounds, factor, shift = 0) {
  const [first, last] = range ?? bounds;
  const width = (last - first) * factor;
  if (!(width < bounds[1] - bounds[0])) return null;
  const wanted = (first + last - width) / 2 + shift * width;
  const start = Math.max(bounds[0], Math.min(wanted, bounds[1] - width));
  return [start, start + width];
}
