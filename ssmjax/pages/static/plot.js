// One card with a Plotly chart in the page's colours.

import { element, explained, fill } from "./dom.js";
import { percent, shortNames, whole } from "./format.js";
import { hideTip, showTip } from "./tips.js";
import { moved, zoomButtons } from "./zoom.js";

let loading;

/** Loaded on demand, so that the server reads the log while the browser compiles these megabytes. */
export function loadPlotly() {
  loading ??= new Promise((resolve) => {
    if (window.Plotly) resolve();
    else document.head.append(element("script", { src: "static/plotly.js", onload: resolve, onerror: resolve }));
  });
  return loading;
}

/** Plotly reads tags and entities in any label. */
export const plain = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

const colours = new Map();

export function colour(name) {
  const key = `${document.documentElement.dataset.theme} ${name}`;
  if (!colours.has(key)) colours.set(key, getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim());
  return colours.get(key);
}

export function seriesColour(index) {
  const all = colour("series").split(" ");
  return all[index % all.length];
}

/** Tells apart the lines that have to share a colour. */
export const seriesDash = (index) => [undefined, "7px,4px", "2px,3px", "14px,4px"][Math.floor(index / colour("series").split(" ").length) % 4];

function themed({ xaxis, yaxis, ...layout }) {
  const axis = { gridcolor: colour("grid"), zeroline: false, exponentformat: "SI", minexponent: 4, ticklabelstandoff: 4, minorloglabels: "complete" };
  return {
    paper_bgcolor: colour("card"),
    plot_bgcolor: colour("card"),
    font: { color: colour("muted"), size: 11, family: getComputedStyle(document.body).fontFamily },
    margin: { l: 52, r: 16, t: 12, b: 26 },
    showlegend: false,
    xaxis: { ...axis, spikethickness: -1, spikecolor: colour("muted"), ...xaxis },
    yaxis: { ...axis, ...yaxis },
    ...layout,
  };
}

export const DOUBLE_CLICK_MILLISECONDS = 500; // as in most systems
const CONFIG = { displayModeBar: false, showTips: false, doubleClick: "autosize", doubleClickDelay: DOUBLE_CLICK_MILLISECONDS };
const MILLISECONDS_OUT_OF_SIGHT = 4000;
const MOST_IN_A_TIP = 16;
const NOT_LOADED = { traces: [], absent: "The charts could not be loaded. Reload the page." };

function swatch({ line, marker, opacity = 1 }) {
  const [dash, gap] = line?.dash?.split(",") ?? ["1px", "0px"];
  const style = `color:${(line ?? marker).color};opacity:${Math.max(opacity, 0.4)};--dash:${dash};--gap:${gap}`;
  return element(line?.dash ? "i.swatch.dashed" : "i.swatch", { style });
}

export class Plot {
  #area = element("div.plot");
  #empty = element("p.empty", { hidden: "" });
  #legend = element("div.legend");
  #hidden = new Set();
  #listeners;
  #signal;
  #describe;
  #bounds = {};
  #labels = new Map();
  #overdue = null; // the timer of an update that waits
  #isNear = true;
  #isDrawn = false;

  /** `zooms` names the axes that the chart has buttons of its own for. */
  constructor({ title, tip, kind = "", listeners = {}, zooms }, signal) {
    const heading = element("h3", explained(tip), title);
    this.node = element(`div.card.chart${kind}`, { "data-chart": title }, heading, this.#area, this.#empty, this.#legend);
    if (zooms) {
      const move = (factor, ...shifts) => this.#move(zooms, factor, shifts);
      heading.after(zoomButtons(title, move, () => move(Infinity), { vertical: zooms.length > 1 }));
    }
    // Plotly would take a swipe for a zoom. Kept from it, a swipe scrolls the page, and a tap arrives as a click.
    this.#area.addEventListener("touchstart", (event) => event.stopPropagation(), { capture: true, passive: true });
    this.#listeners = { ...listeners, plotly_hover: (hover) => this.#showValues(hover), plotly_unhover: hideTip };
    this.#signal = signal;
    const catchUp = () => this.#overdue && this.#render();
    const onSight = (entries) => {
      this.#isNear = entries.at(-1).isIntersecting;
      if (this.#isNear) catchUp();
    };
    const sight = new IntersectionObserver(onSight, { rootMargin: "200px" });
    addEventListener("beforeprint", catchUp, { signal });
    let width;
    const size = new ResizeObserver(([{ contentRect }]) => {
      if (this.#isDrawn && width && contentRect.width && width !== contentRect.width) this.#render();
      width = contentRect.width;
    });
    sight.observe(this.node);
    size.observe(this.node);
    addEventListener("theme", () => this.#describe && this.#render(), { signal });
    signal.addEventListener("abort", () => {
      sight.disconnect();
      size.disconnect();
      if (this.#isDrawn) Plotly.purge(this.#area);
    });
  }

  /** `describe` gives {traces, layout, absent}. Out of sight it is drawn less often, which leaves the cores to training. */
  async draw(describe) {
    this.#describe = describe;
    if (this.#isNear || !this.#isDrawn) await this.#render();
    else this.#overdue ??= setTimeout(() => this.#render(), MILLISECONDS_OUT_OF_SIGHT);
  }

  range(axis) {
    return [...this.#area.layout[axis].range];
  }

  /** Plotly's own labels cannot wrap, and are cut off at the chart's edge. */
  #showValues({ points, event }) {
    if (!event) return;
    const isShare = this.#area.layout.yaxis.tickformat?.endsWith("%");
    const rows = points.toSorted((left, right) => right.y - left.y).map(({ data, hovertext, y }) => {
      const value = hovertext == null && element("b", isShare ? percent(y) : String(Number(y.toPrecision(5))));
      return element("div.value", element("span", swatch(data), hovertext ?? this.#labels.get(data.name)), value);
    });
    const heading = this.#area.layout.hovermode === "x" && element("b", whole(points[0].x));
    const more = rows.length > MOST_IN_A_TIP && `and ${rows.length - MOST_IN_A_TIP} more`;
    showTip([heading, rows.slice(0, MOST_IN_A_TIP), more], { left: event.clientX + 12, top: event.clientY - 8, bottom: event.clientY + 8 });
  }

  #move(axes, factor, shifts) {
    if (!this.#isDrawn) return;
    const changes = axes.map((axis, index) => {
      const { range, autorange } = this.#area.layout[axis];
      const next = moved(autorange ? null : range, this.#bounds[axis], factor, shifts[index]);
      return next ? [`${axis}.range`, next] : [`${axis}.autorange`, true];
    });
    Plotly.relayout(this.#area, Object.fromEntries(changes));
  }

  async #render() {
    await loadPlotly();
    if (this.#signal.aborted) return;
    clearTimeout(this.#overdue);
    this.#overdue = null;
    const { traces, layout = {}, absent } = window.Plotly ? this.#describe() : NOT_LOADED;
    this.#area.hidden = traces.length === 0;
    this.#empty.hidden = traces.length > 0;
    this.#empty.textContent = absent ?? "Not measured.";
    const named = new Map(traces.map((trace) => [trace.name, trace]));
    this.#labels = shortNames(named.keys(), 56);
    const rows = [...Map.groupBy(named.values(), (trace) => trace.meta?.row)].map(([row, members]) =>
      element("div", { role: "group", "aria-label": row, "data-key": row }, members.map((trace) => this.#key(trace))),
    );
    fill(this.#legend, named.size > 1 && rows);
    if (traces.length === 0) return;
    const shown = traces.map((trace) => ({
      ...trace,
      hoverinfo: trace.hoverinfo ?? "none",
      visible: named.size === 1 || !this.#hidden.has(trace.name), // a lone curve has no legend to bring it back with
    }));
    const size = { width: this.#area.clientWidth || undefined, height: this.#area.clientHeight || undefined };
    const drawing = Plotly.react(this.#area, shown, themed({ ...size, ...layout }), CONFIG);
    if (!this.#isDrawn) for (const [name, listener] of Object.entries(this.#listeners)) this.#area.on(name, listener);
    this.#isDrawn = true;
    await drawing;
    for (const axis of ["xaxis", "yaxis"]) {
      const { range, autorange } = this.#area.layout?.[axis] ?? {};
      if (autorange && range) this.#bounds[axis] = [...range];
    }
  }

  /** A trace's `meta` may give its `row` of the legend, and a `label` there. */
  #key(trace) {
    const { name, meta } = trace;
    const onclick = () => {
      if (!this.#hidden.delete(name)) this.#hidden.add(name);
      this.#render();
    };
    return element("button.quiet", { onclick, "aria-pressed": !this.#hidden.has(name), "data-key": name, title: name }, swatch(trace), meta?.label ?? this.#labels.get(name));
  }
}
