// Several runs: their ranking, their curves and the settings in which they differ. Runs that differ only in their seed are one line.

import { address, remember } from "./address.js";
import { ChartGrid } from "./chart_grid.js";
import { averaged, mapped, smoothed, throughput } from "./curves.js";
import { element, explained, fill, table } from "./dom.js";
import { flatten } from "./format.js";
import { seriesColour, seriesDash } from "./plot.js";
import { ProbePanel } from "./probes.js";
import { source } from "./source.js";
import { Standings } from "./standings.js";
import { band, dots, faint, line } from "./traces.js";

const MOST_WITH_EXTREMES = 8;

/** `curve` takes a run's series. A lone run's line may lie over the extremes of the column `under`. */
const overlay = (title, tip, curve, { draw = line, under, ...more }) => ({
  title,
  tip,
  ...more,
  traces: ({ groups }, smoothing) =>
    groups.flatMap(({ name, members }, shade) => {
      const [colour, { mean, spread }] = [seriesColour(shade), averaged(members.map((it) => curve(it, smoothing)))];
      const behind = spread ? band(name, mean, spread, colour) : members.length === 1 && groups.length <= MOST_WITH_EXTREMES ? faint(name, members[0][under], colour) : [];
      return [...behind, ...draw(name, mean, colour).map((it) => ({ ...it, line: { ...it.line, dash: seriesDash(shade) } }))];
    }),
});
const trend = (column) => (series, smoothing) => smoothed(series[column]?.mean, smoothing);
const fromZero = { yaxis: () => ({ rangemode: "tozero" }) };

const CHARTS = [
  overlay("Loss", "The smoothed training loss: one run's over the extremes of its steps, or the mean of several seeds in a band of one standard deviation.",
    trend("loss"), { under: "loss", followsScale: true }),
  overlay("Validation loss", "The loss on held-out data. It compares only between runs with the same data and tokenizer.",
    (series) => series.val_loss, { draw: dots, followsScale: true }),
  overlay("Learning rate", "The rate that each step's update used.",
    (series) => series.learning_rate, { yaxis: () => ({ rangemode: "tozero", exponentformat: "e" }) }),
  overlay("Gradient norm", "The norm of all trained gradients, before clipping.", trend("gradient_norm"), { under: "gradient_norm", followsScale: true }),
  overlay("Throughput (tokens/s)", "Tokens over the smoothed step time.", throughput, fromZero),
  overlay("Step time (ms)", "The smoothed wall time of a step.", (series, smoothing) => mapped(trend("seconds")(series, smoothing), (y) => 1000 * y), fromZero),
];

/** A seed that has just begun would cut its group's line short, so it waits until it has finished. */
function furthest(runs) {
  const finished = runs.filter((it) => it.state === "completed");
  return finished.length ? finished : runs;
}

/** A column for each group. What differs within one, as its seeds do, is left out. */
function differences(names, settings) {
  const values = settings.map((some) => some.map((it) => new Map(flatten(it))));
  const keys = [...new Set(values.flat().flatMap((it) => [...it.keys()]))];
  const shared = keys.filter((key) => values.every((some) => new Set(some.map((it) => it.get(key))).size === 1));
  const rows = shared.map((key) => [key, ...values.map(([first]) => first.get(key) ?? "–")]);
  const differing = rows.filter(([, ...cells]) => new Set(cells).size > 1);
  return differing.length ? table(["Setting", ...names], differing, Infinity, { stacks: true }) : element("p.muted", "Their settings are the same.");
}

export class Comparison {
  #stage;
  #charts;
  #differences = element("div.card.scroll.phases.differences");
  #settingsSection = element("section", element("h2", "Settings that differ"), this.#differences);
  #stageName = address().get("stage");
  #standings;
  #probes;
  #notes = element("div.stack");
  #together = element("input", { type: "checkbox" });
  #togetherLabel = element("label", explained("Draws runs that differ only in their seed as one line."), this.#together, "Average seeds");
  #answers = new Map();
  #opened = new Set();
  /** The place of each run's line among the colours. */
  shades = new Map();

  constructor(refresh, signal) {
    this.#charts = new ChartGrid(CHARTS, { onZoom: refresh, kind: ".two" }, signal);
    this.#standings = new Standings(refresh);
    this.#probes = new ProbePanel(signal);
    this.#stage = element("select", { onchange: () => this.#chooseStage() });
    this.#together.checked = address().get("seeds") !== "apart";
    this.#together.onchange = () => {
      remember({ seeds: this.#together.checked ? null : "apart" });
      refresh();
    };
    const results = element("section.stack", element("h2", "Comparison"), this.#notes, this.#standings.node, this.#probes.node);
    const controls = element("div.row", element("h2.grow", "Training"), this.#togetherLabel, element("label", "Stage", this.#stage), this.#charts.controls);
    this.node = element("div", { hidden: "" }, results, element("section.stack", controls, this.#charts.node), this.#settingsSection);
  }

  #chooseStage() {
    this.#stageName = this.#stage.value || null;
    remember({ stage: this.#stageName });
    this.#charts.reset();
  }

  /** Each run is its outline. Returns whether any log was only skimmed. */
  async show(outlines) {
    this.node.hidden = outlines.length === 0;
    if (this.node.hidden) return false;
    const stage = this.#offerStages(outlines);
    const [first, last] = this.#charts.range ?? [];
    const names = outlines.map((it) => it.name);
    const { by } = this.#standings;
    const version = [names, by, outlines.map((it) => [it.started_at, it.state, it.snapshot, it.scored_at])];
    const results = await this.#remembered("results", version, () => source.comparison(names, by));
    const labels = results.groups; // none for a probe's trial at a rate that was not chosen
    const runs = await Promise.all(
      outlines.map(async ({ name, state, started_at: started, updated_at: updated }, index) => {
        const hurry = this.#opened.has(name) ? null : "";
        this.#opened.add(name);
        const query = { run: name, stage, first, last };
        const progress = await this.#remembered(`progress ${name}`, [query, updated], () => source.progress({ ...query, hurry }));
        if (progress.skimmed) this.#answers.delete(`progress ${name}`);
        return { ...progress, name, state, started, label: labels[index] };
      }),
    );
    this.#togetherLabel.hidden = new Set(labels).size === labels.length && !labels.includes(null);
    const together = !this.#togetherLabel.hidden && this.#together.checked;
    const members = Map.groupBy(runs, (it) => (together ? it.label : it.name));
    members.delete(null);
    const groups = [...members].map(([name, runs]) => ({ name, runs }));
    this.shades = new Map(groups.flatMap(({ runs }, shade) => runs.map((it) => [it.name, shade])));
    fill(this.#notes, results.notes.map((text) => element("p.notice", text)));
    this.#notes.hidden = results.notes.length === 0;
    this.#standings.show(results);
    this.#probes.show(results.probes, [...new Set(labels)].filter((it) => it != null));

    const span = [0, Math.max(...runs.map(({ series }) => series.loss?.x.at(-1) ?? 0))];
    const lastSteps = outlines.map((run) => (stage ? run.stages.find((it) => it.name === stage)?.done : run.last.step) ?? 0);
    const extent = [0, Math.max(span[1], ...lastSteps)];
    await this.#charts.show({ groups: groups.map(({ name, runs }) => ({ name, members: furthest(runs).map((it) => it.series) })), span, extent });
    this.#settingsSection.hidden = groups.length < 2;
    const settingsOf = ({ name, started }) => this.#remembered(`settings ${name}`, started, async () => (await source.details(name)).settings);
    const settings = await Promise.all(groups.map(({ runs }) => Promise.all(runs.map(settingsOf))));
    fill(this.#differences, differences(groups.map((it) => it.name), settings));
    return runs.some((it) => it.skimmed);
  }

  /** Asks again only when `version` changes, so that a sweep's finished runs cost nothing to keep showing. */
  async #remembered(key, version, ask) {
    const text = JSON.stringify([version]);
    if (this.#answers.get(key)?.text !== text) this.#answers.set(key, { text, answer: await ask() });
    return this.#answers.get(key).answer;
  }

  #offerStages(runs) {
    const names = [...new Set(runs.flatMap((run) => run.stages.map((stage) => stage.name)))];
    fill(this.#stage, element("option", { value: "" }, "each run's latest"), names.map((name) => element("option", { value: name, "data-key": name }, name)));
    this.#stage.value = names.includes(this.#stageName) ? this.#stageName : "";
    return this.#stage.value || null;
  }
}
