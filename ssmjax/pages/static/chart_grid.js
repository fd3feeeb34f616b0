// Charts over steps that share their zoom, smoothing, scale and markers. The address keeps the first three.

import { address, parseRange, remember, spellRange } from "./address.js";
import { within } from "./curves.js";
import { element } from "./dom.js";
import { DOUBLE_CLICK_MILLISECONDS, Plot, colour, plain } from "./plot.js";
import { moved, zoomButtons } from "./zoom.js";

const USUAL_SMOOTHING = "0.5";

export class ChartGrid {
  /** The steps in view, or null for all. */
  range = parseRange(address().get("steps"));
  /** For each chart, the range that was dragged on its other axis, or null. */
  #heights;
  #charts;
  #data;
  #markers = [];
  #resets = 0;
  #onZoom;
  #smoothing = element("input", { type: "range", min: 0, max: 1, step: 0.05, oninput: () => this.#draw(), onchange: () => this.#remember() });
  #logarithmic = element("input", { type: "checkbox", onchange: () => this.#rescale() });

  constructor(charts, { onZoom, onClick, onDoubleClick, kind = "" }, signal) {
    let click;
    let doubleClickedAt = -Infinity;
    const listeners = {
      // A click counts only once it can no longer become a double click. Plotly reports both halves of one as clicks.
      plotly_click: ({ event, points, xvals }) => {
        const isSecond = event.detail > 1 || performance.now() - doubleClickedAt < DOUBLE_CLICK_MILLISECONDS;
        const step = xvals?.[0] ?? points[0].x;
        if (!isSecond) click = setTimeout(() => signal.aborted || onClick?.(step, event), DOUBLE_CLICK_MILLISECONDS);
      },
      plotly_doubleclick: () => {
        doubleClickedAt = performance.now();
        clearTimeout(click);
        onDoubleClick?.();
        this.reset();
      },
    };
    addEventListener("pointerdown", () => clearTimeout(click), { signal, capture: true });
    this.#onZoom = onZoom;
    this.#smoothing.value = address().get("smoothing") ?? USUAL_SMOOTHING;
    this.#logarithmic.checked = address().get("scale") === "log";
    this.#heights = new Map(charts.map(({ title }) => [title, parseRange(address().get(title))]));
    this.#charts = charts.map((chart) => {
      const own = { ...listeners, plotly_relayout: (change) => this.#dragged(chart.title, change) };
      return { ...chart, plot: new Plot({ ...chart, listeners: own }, signal) };
    });
    this.node = element(`div.charts${kind}`, this.#charts.map((chart) => chart.plot.node));
    this.controls = [
      element("label", "Smoothing", this.#smoothing),
      element("label", this.#logarithmic, "Log scale"),
      zoomButtons("Steps in view", (factor, shift) => this.#move(factor, shift), () => this.reset()),
    ];
  }

  reset() {
    this.#forgetDrags();
    this.#zoom(null);
  }

  /** `data.span` is the steps that it holds, and `data.extent` all that there are. */
  async show(data, markers = []) {
    const isSame = JSON.stringify([data, markers]) === JSON.stringify([this.#data, this.#markers]);
    [this.#data, this.#markers] = [data, markers];
    if (!isSame) await this.#draw();
  }

  #move(factor, shift) {
    if (!this.#data) return;
    const range = moved(this.range, this.#data.extent, factor, shift);
    if (range && factor < 1 && range[1] - range[0] < 2) return; // there is nothing between two steps
    this.#forgetDrags();
    this.#zoom(range);
  }

  #dragged(title, change) {
    const [steps, heights] = ["xaxis", "yaxis"].map((axis) => {
      const ends = [0, 1].map((end) => change[`${axis}.range[${end}]`]);
      return ends.some(Number.isFinite) && this.#charts.find((chart) => chart.title === title).plot.range(axis);
    });
    if (heights) this.#heights.set(title, heights);
    if (steps || heights) this.#zoom(steps || this.range);
  }

  #forgetDrags() {
    this.#resets += 1; // or Plotly would keep a range that was dragged
    for (const title of this.#heights.keys()) this.#heights.set(title, null);
  }

  #rescale() {
    this.#forgetDrags();
    this.#remember();
    this.#draw();
  }

  #remember() {
    remember({
      steps: spellRange(this.range),
      smoothing: this.#smoothing.value === USUAL_SMOOTHING ? null : this.#smoothing.value,
      scale: this.#logarithmic.checked ? "log" : null,
      ...Object.fromEntries([...this.#heights].map(([title, range]) => [title, spellRange(range)])),
    });
  }

  #zoom(range) {
    this.range = range;
    this.#remember();
    this.#draw();
    this.#onZoom();
  }

  async #draw() {
    if (!this.#data) return;
    for (const [index, chart] of this.#charts.entries()) {
      chart.plot.node.hidden = chart.applies?.(this.#data) === false;
      await chart.plot.draw(() => this.#describe(chart));
      // The first chart is painted without waiting for the rest.
      if (index === 0 && !document.hidden) await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
    }
    this.node.dataset.drawn = "";
  }

  #describe(chart) {
    const whole = chart.traces(this.#data, Number(this.#smoothing.value));
    const traces = whole.map((trace) => within(trace, this.range));
    const type = chart.followsScale && this.#logarithmic.checked ? "log" : "linear";
    const [first, last] = this.range ?? this.#data.span ?? [];
    const markers = this.#markers.filter(({ step }) => step >= first && step <= last);
    const range = first < last ? [first, last + (this.range ? 0 : (last - first) / 60)] : undefined;
    const heights = this.#heights.get(chart.title);
    const layout = {
      uirevision: `${this.#resets}`,
      hovermode: "x",
      hoverdistance: -1,
      xaxis: { showspikes: true, spikemode: "across", spikedash: "dot", minexponent: 3, range, autorange: !range },
      yaxis: { type, ...chart.yaxis?.(traces), ...(heights && { range: [...heights], autorange: false }) },
      shapes: markers.map(markerLine),
      annotations: chart.kind === ".wide" ? markers.map((it, index) => markerLabel(it, index, (first + last) / 2)) : [],
    };
    return { traces, layout, absent: chart.absent };
  }
}

function markerLine({ step }) {
  const line = { color: colour("warn"), width: 1, dash: "dash" };
  return { type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, line };
}

function markerLabel({ step, label }, index, middle) {
  const text = plain(label.length > 32 ? `${label.slice(0, 31)}…` : label);
  const place = { x: step, y: 1 - 0.08 * (index % 3), yref: "paper", xanchor: step > middle ? "right" : "left", yanchor: "top" };
  return { ...place, text, showarrow: false, font: { color: colour("warn") }, bgcolor: colour("card") };
}
