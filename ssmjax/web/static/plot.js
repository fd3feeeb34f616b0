// One card with a Plotly chart in the page's colours.

import { element, explained, fill } from "./dom.js";
import { showTrouble } from "./source.js";

let loading;

/** Loaded on demand, so that the server reads the log while the browser compiles these megabytes. */
export function loadPlotly() {
  loading ??= new Promise((resolve) => {
    const onerror = () => showTrouble(new Error("The charts could not be loaded. Reload the page."));
    if (window.Plotly) resolve();
    else document.head.append(element("script", { src: "static/plotly.js", onload: resolve, onerror }));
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

function themed({ xaxis, yaxis, ...layout }) {
  const axis = { gridcolor: colour("grid"), zeroline: false, exponentformat: "SI", minexponent: 4, ticklabelstandoff: 4, minorloglabels: "complete" };
  return {
    paper_bgcolor: colour("card"),
    plot_bgcolor: colour("card"),
    font: { color: colour("muted"), size: 11, family: getComputedStyle(document.body).fontFamily },
    hoverlabel: { bgcolor: colour("card"), bordercolor: colour("line"), font: { color: colour("text") }, namelength: -1 },
    margin: { l: 52, r: 16, t: 12, b: 26 },
    showlegend: false,
    xaxis: { ...axis, spikethickness: -1, spikecolor: colour("muted"), ...xaxis },
    yaxis: { ...axis, ...yaxis },
    ...layout,
  };
}

const CONFIG = { displayModeBar: false, showTips: false, doubleClick: "autosize" };

export class Plot {
  #area = element("div.plot");
  #empty = element("p.empty", { hidden: "" });
  #legend = element("div.legend");
  #hidden = new Set();
  #listeners;
  #signal;
  #describe;
  #isStale = false;
  #isNear = true;
  #isDrawn = false;

  constructor({ title, tip, kind = "", listeners = {} }, signal) {
    const heading = element("h3", explained(tip), title);
    this.node = element(`div.card.chart${kind}`, { "data-chart": title }, heading, this.#area, this.#empty, this.#legend);
    this.#listeners = listeners;
    this.#signal = signal;
    const sight = new IntersectionObserver((entries) => {
      this.#isNear = entries.at(-1).isIntersecting;
      if (this.#isNear && this.#isStale) this.#render();
    });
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

  /** `describe` gives {traces, layout, absent}. Out of sight an update waits, which leaves the cores to training. */
  async draw(describe) {
    this.#describe = describe;
    this.#isStale = true;
    if (this.#isNear || !this.#isDrawn) await this.#render();
  }

  async #render() {
    await loadPlotly();
    if (this.#signal.aborted) return;
    this.#isStale = false;
    const { traces, layout = {}, absent } = this.#describe();
    this.#area.hidden = traces.length === 0;
    this.#empty.hidden = traces.length > 0;
    this.#empty.textContent = absent ?? "Not measured.";
    const named = new Map(traces.map((trace) => [trace.name, trace]));
    fill(this.#legend, named.size > 1 && [...named.values()].map((trace) => this.#key(trace)));
    if (traces.length === 0) return;
    // A lone curve has no legend to bring it back with.
    const shown = traces.map((it) => ({ ...it, name: plain(it.name), visible: named.size === 1 || !this.#hidden.has(it.name) }));
    const size = { width: this.#area.clientWidth || undefined, height: this.#area.clientHeight || undefined };
    const drawing = Plotly.react(this.#area, shown, themed({ ...size, ...layout }), CONFIG);
    if (!this.#isDrawn) for (const [name, listener] of Object.entries(this.#listeners)) this.#area.on(name, listener);
    this.#isDrawn = true;
    await drawing;
  }

  #key({ name, line, marker, opacity = 1 }) {
    const style = `color:${(line ?? marker).color};opacity:${Math.max(opacity, 0.4)}`;
    const onclick = () => {
      if (!this.#hidden.delete(name)) this.#hidden.add(name);
      this.#render();
    };
    const swatch = element(line?.dash ? "i.swatch.dotted" : "i.swatch", { style });
    return element("button.quiet", { onclick, "aria-pressed": !this.#hidden.has(name) }, swatch, name);
  }
}
