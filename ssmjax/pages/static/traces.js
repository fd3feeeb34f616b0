// Curves as Plotly traces. Each gives a list, which is empty for a curve that was not measured.

import { smoothed } from "./curves.js";

export function line(name, curve, color, { width = 1.8, dash, ...more } = {}) {
  if (!curve?.y.some(Number.isFinite)) return [];
  const mode = curve.x.length > 1 ? "lines" : "markers";
  return [{ name, x: curve.x, y: curve.y, mode, line: { color, width, dash }, marker: { color, size: 6 }, ...more }];
}

export const dots = (name, curve, color, mode = "lines+markers") =>
  line(name, curve, color, { mode, width: 1.5, marker: { color, size: curve?.x.length > 40 ? 2.5 : 6 } });

export const faint = (name, curve, color) => line(name, curve, color, { width: 1, opacity: 0.3, hoverinfo: "skip" });

export const errorBars = (spread, color) => ({ error_y: { type: "data", array: spread, color, thickness: 1.5, width: 5 } });

/** The area within `spread` of a curve. One point has no area around it, so it gets a bar. */
export function band(name, curve, spread, color) {
  if (curve.x.length === 1) return line(name, curve, color, { hoverinfo: "skip", ...errorBars(spread, color) });
  const edge = (sign, more) =>
    line(name, { x: curve.x, y: curve.y.map((y, index) => y + sign * spread[index]) }, color, { mode: "lines", width: 0, hoverinfo: "skip", ...more });
  return [...edge(-1), ...edge(1, { fill: "tonexty", fillcolor: `${color}30` })];
}

/** Every step's extremes, faintly, under their trend. */
export const noisy = (name, series, color, smoothing) => [
  ...faint(name, series, color),
  ...line(name, smoothed(series?.mean, smoothing), color),
];
