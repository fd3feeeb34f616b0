// The DLM's tokens, where its manifold has put them.

import { element } from "./dom.js";
import { percent, whole } from "./format.js";
import { Plot, plain, seriesColour } from "./plot.js";

const KINDS = [
  ["lower case", /^\s*\p{Ll}/u],
  ["capitals", /^\s*\p{Lu}/u],
  ["digits", /^\s*\p{N}/u],
  ["punctuation", /^\s*\p{P}|^\s*(?!\ufffd)\p{S}/u],
  ["spaces", /^\s+$/u],
  ["other", /^/],
];
const MOST_LABELS = 200;

// A token that is only part of a character has no text of its own.
const visible = (text) => (text.includes("\ufffd") ? "" : spelt(text));
const spelt = (text) => JSON.stringify(text).slice(1, -1).replace(/\\(["\\])/g, "$1").replaceAll(" ", "␣");

function describe({ ids, labels, x, y }) {
  const groups = Map.groupBy(ids.keys(), (index) => KINDS.findIndex(([, pattern]) => pattern.test(labels[index])));
  const traces = [...groups].sort().map(([kind, places]) => ({
    name: KINDS[kind][0],
    x: places.map((index) => x[index]),
    y: places.map((index) => y[index]),
    text: places.map((index) => (index < MOST_LABELS ? plain(visible(labels[index])) : "")),
    hovertext: places.map((index) => `${visible(labels[index])} (token ${ids[index]})`),
    mode: "markers+text",
    textposition: "top center",
    textfont: { color: seriesColour(kind), size: 12 },
    marker: { color: seriesColour(kind), size: 4, opacity: 0.7 },
  }));
  const axis = { showticklabels: false };
  const margin = { l: 8, r: 8, t: 8, b: 8 };
  return { traces, layout: { hovermode: "closest", uirevision: "kept", margin, xaxis: axis, yaxis: axis } };
}

export class TokenMapPanel {
  #caption = element("p.muted.caption");
  #plot;

  constructor(signal) {
    const tip = "The unit embeddings of the commonest tokens, along their two principal components. Tokens that are close on the manifold are close here; the reverse need not hold.";
    this.#plot = new Plot({ title: "Two principal components", kind: ".tall", tip, zooms: ["xaxis", "yaxis"] }, signal);
    this.#plot.node.append(this.#caption);
    this.node = element("section", { hidden: "" }, element("h2", "Token manifold"), this.#plot.node);
  }

  show(map) {
    this.node.hidden = !map;
    if (!map) return;
    const tokens = `${whole(map.ids.length)} of ${whole(map.vocabulary)} tokens`;
    this.#caption.textContent = `${tokens} at ${map.snapshot}. The plane holds ${percent(map.explained)} of their variance.`;
    this.#plot.draw(() => describe(map));
  }
}
