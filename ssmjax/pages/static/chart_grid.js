// Charts over steps that share their zoom, smoothing, scale and markers.

import { within } from "./curves.js";
import { element } from "./dom.js";
import { DOUBLE_CLICK_MILLISECONDS, Plot, colour, plain } from "./plot.js";
import { moved, zoomButtons } from "./zoom.js";

export class ChartGrid {
  /** The steps in view, or null for all. */
  range = null;
  #charts;
  #data;
  #markers = [];
  #resets = 0;
  #onZoom;
  #smoothing = element("input", { type: "range", min: 0, max: 1, step: 0.05, value: 0.5, oninput: () => this.#draw() });
  #logarithmic = element("input", { type: "checkbox", onchange: () => this.#draw() });

  constructor(charts, { onZoom, onClick, onDoubleClick, kind = "" }, signal) {
    let click;
    let doubleClickedAt = -Infinity;
    const listeners = {
      plotly_relayout: (change) => {
        if ("xaxis.range[0]" in change) this.#zoom([change["xaxis.range[0]"], change["xaxis.range[1]"]]);
      },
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
    this.#charts = charts.map((chart) => ({ ...chart, plot: new Plot({ ...chart, listeners }, signal) }));
    this.node = element(`div.charts${kind}`, this.#charts.map((chart) => chart.plot.node));
    this.controls = [
      element("label", "Smoothing", this.#smoothing),
      element("label", this.#logarithmic, "Log scale"),
      zoomButtons("Steps in view", (factor, shift) => this.#move(factor, shift), () => this.reset()),
    ];
  }

  reset() {
    this.#resets += 1;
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
    this.#resets += 1; // or Plotly would keep a range that was dragged
    this.#zoom(range);
  }

  #zoom(range) {
    this.range = range;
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
    const layout = {
      uirevision: `${this.#resets} ${type}`,
      hovermode: "x unified",
      hoverdistance: -1,
      xaxis: { hoverformat: ",d", minexponent: 3, range, autorange: !range },
      yaxis: { type, hoverformat: ".5~g", ...chart.yaxis?.(traces) },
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
