// A probe's accuracy by length, as a chart and a table.

import { element, fill, table } from "./dom.js";
import { fixed, whole, withSpread } from "./format.js";
import { Plot, colour, seriesColour, seriesDash } from "./plot.js";
import { verdictBadge } from "./standings.js";
import { errorBars, line } from "./traces.js";

const TIP = "The share of right answers on rows that were not trained on. Bars reach one standard deviation over the seeds, and a vertical line marks the trained length.";

const lengthsOf = (rows) => [...new Set(rows.map((row) => row.length))].sort((left, right) => left - right);
const groupsOf = (rows) => [...Map.groupBy(rows, (row) => row.group)];

function describe(rows, shadeOf) {
  const lengths = lengthsOf(rows);
  const traces = groupsOf(rows).flatMap(([name, own]) => {
    const color = seriesColour(shadeOf(name));
    const curve = { x: own.map((row) => row.length), y: own.map((row) => row.accuracy) };
    const bars = errorBars(own.map((row) => row.spread), color);
    return line(name, curve, color, { mode: "lines+markers", dash: seriesDash(shadeOf(name)), ...bars });
  });
  const chances = [...new Set(rows.map((row) => row.chance))];
  if (chances.length === 1) traces.push(...line("chance", { x: lengths, y: lengths.map(() => chances[0]) }, colour("muted"), { dash: "2px,3px", width: 1.2 }));
  const upright = { type: "line", yref: "paper", y0: 0, y1: 1, line: { color: colour("muted"), width: 1, dash: "dash" } };
  const layout = {
    hovermode: "x",
    hoverdistance: -1,
    dragmode: false,
    margin: { l: 52, r: 16, t: 12, b: 44 },
    xaxis: { type: "log", showspikes: false, tickvals: lengths, ticktext: lengths.map(whole), title: { text: "Length (tokens)" } },
    yaxis: { range: [-0.03, 1.03] },
    shapes: [...new Set(rows.map((row) => row.trained_length))].map((length) => ({ ...upright, x0: length, x1: length })),
  };
  return { traces, layout };
}

function accuracies(rows) {
  const lengths = lengthsOf(rows);
  const cell = (row) => (row ? element("span", withSpread(row.accuracy, row.spread, 3), " ", verdictBadge(row.verdict)) : "–");
  const lines = groupsOf(rows).map(([name, own]) => [
    name,
    whole(own[0].seeds),
    whole(own[0].trained_length),
    ...lengths.map((length) => cell(own.find((row) => row.length === length))),
    fixed(own[0].chance, 3),
  ]);
  return table(["Group", "Seeds", "Trained at", ...lengths.map((length) => `At ${whole(length)}`), "Chance"], lines, 1);
}

export class ProbePanel {
  node = element("section.stack.probes", { hidden: "" });
  #tasks = new Map();
  #shown;
  #signal;

  constructor(signal) {
    this.#signal = signal;
  }

  /** A row for each group and length. `names` has every group on the page, in the order of their colours. */
  show(rows, names = [rows[0]?.group]) {
    const text = JSON.stringify([rows, names]);
    if (text === this.#shown) return;
    this.#shown = text;
    this.node.hidden = rows.length === 0;
    const byTask = Map.groupBy(rows, (row) => row.task);
    for (const [task, { node }] of this.#tasks) node.hidden = !byTask.has(task);
    for (const [task, own] of byTask) {
      const { plot, numbers } = this.#tasks.get(task) ?? this.#add(task);
      fill(numbers, accuracies(own));
      plot.draw(() => describe(own, (name) => names.indexOf(name)));
    }
  }

  #add(task) {
    const plot = new Plot({ title: `Accuracy on ${task} by length`, kind: ".wide", tip: TIP }, this.#signal);
    const numbers = element("div.card.scroll.phases");
    const node = this.node.appendChild(element("div.stack", element("div", plot.node), numbers));
    return this.#tasks.set(task, { plot, numbers, node }).get(task);
  }
}
