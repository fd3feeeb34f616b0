// What each chart of a run shows. `traces` gets the stage's progress and the smoothing, from 0 to 1.

import { heightAt, mapped, smoothed, throughput } from "./curves.js";
import { precise } from "./format.js";
import { colour, seriesColour } from "./plot.js";
import { dots, line, noisy } from "./traces.js";

const NOT_TERMS = new Set([
  ...["loss", "gradient_norm", "clipped", "skipped", "learning_rate", "seconds", "tokens_per_second", "mfu"],
  ...["peak_memory_bytes", "tokens"],
]);
const DASHES = ["2px,3px", "6px,3px", "13px,4px", "2px,8px", "7px,9px"];
const NO_VALIDATION = "Not measured: no step in view was evaluated.";

/** What the objective logs, whether at every step or only in evaluations. */
function objectiveNames(series) {
  const names = new Set(Object.keys(series).map((name) => name.replace(/^val_/, "")));
  return [...names].filter((name) => !NOT_TERMS.has(name) && !name.endsWith("_seconds"));
}

const termsOf = ({ series, counters }) => objectiveNames(series).filter((name) => !counters.includes(name));
const countsOf = ({ series, counters }) => objectiveNames(series).filter((name) => counters.includes(name));
const pausesOf = (series) => Object.keys(series).filter((name) => name.endsWith("_seconds") && name !== "data_seconds");
const scaled = (series, factor) =>
  series && { ...mapped(series, (y) => y * factor), mean: mapped(series.mean, (y) => y * factor) };

function notFinite({ series, not_finite: x }) {
  const top = Math.max(...(series.loss?.y ?? [1]));
  const marker = { color: colour("bad"), symbol: "x", size: 7 };
  return x.length ? [{ name: "not finite", x, y: x.map(() => top), mode: "markers", marker, hovertext: "not finite" }] : [];
}

/** Each term with its own baselines, in one colour and one row of the legend. */
function termTraces(progress, smoothing) {
  const { series, baselines, span } = progress;
  const terms = new Set([...termsOf(progress), ...Object.keys(baselines).filter((term) => series[term])]);
  const hasBaselines = [...terms].some((term) => baselines[term]);
  return [...terms].flatMap((term, index) => {
    const [color, heldOut] = [seriesColour(index), series[`val_${term}`]];
    const row = hasBaselines ? term : undefined;
    const meta = { row, label: heldOut ? `${term} ${precise(heldOut.y.at(-1))}` : term };
    const own = [...noisy(term, series[term], color, smoothing), ...dots(term, heldOut, color, "markers")];
    const x = series[term]?.mean.x ?? span;
    const levels = Object.entries(baselines[term] ?? {}).flatMap(([name, value], place) => {
      const style = { dash: DASHES[place % DASHES.length], width: 1.2, meta: { row, label: `${name} ${precise(value)}` } };
      return line(`${term}: ${name}`, { x, y: x.map(() => value) }, color, style);
    });
    return [...own.map((trace) => ({ ...trace, meta })), ...levels];
  });
}

function perplexity(progress, smoothing) {
  const { series, baselines } = progress;
  // Only a cross-entropy has a perplexity, and only a cross-entropy has a uniform baseline.
  const term = series.next_token ? "next_token" : termsOf(progress).find((name) => baselines[name]?.uniform);
  if (!term) return [];
  return [
    ...line(term, mapped(smoothed(series[term]?.mean, smoothing), Math.exp), seriesColour(0)),
    ...dots("validation", mapped(series[`val_${term}`], Math.exp), seriesColour(1)),
  ];
}

export const RUN_CHARTS = [
  {
    title: "Loss",
    tip: "The training loss of every step, and the validation loss. However long the run, each spike is drawn at its own step and height.",
    kind: ".wide",
    followsScale: true,
    traces: (progress) => [
      ...line("training", progress.series.loss, seriesColour(0), { width: 1.2 }),
      ...dots("validation", progress.series.val_loss, seriesColour(1)),
      ...notFinite(progress),
    ],
  },
  {
    title: "Terms and baselines",
    tip: "Each term of the loss, and any other score that the objective logs. Dots are on the validation data. Broken lines in a term's colour are what simple predictors score there. The legend has a row for each term: its latest validation score in view, then its baselines.",
    kind: ".wide",
    followsScale: true,
    traces: termTraces,
  },
  {
    title: "Counts a step",
    tip: "What the objective counts in each batch.",
    kind: ".full",
    followsScale: true,
    applies: (progress) => countsOf(progress).length > 0,
    yaxis: () => ({ rangemode: "tozero" }),
    traces: (progress, smoothing) =>
      countsOf(progress).flatMap((name, index) => noisy(name, progress.series[name], seriesColour(index), smoothing)),
  },
  {
    title: "Smoothed loss",
    tip: "A line fitted to the steps around each step, so it does not lag. The Smoothing slider sets how many.",
    followsScale: true,
    traces: ({ series }, smoothing) => line("loss", smoothed(series.loss?.mean, smoothing), seriesColour(0)),
  },
  {
    title: "Loss velocity",
    tip: "The slope of the smoothed loss, for each 100 steps. Below zero the model is still learning.",
    yaxis: () => ({ zeroline: true, zerolinecolor: colour("muted") }),
    traces: ({ series }, smoothing) => {
      const fit = smoothed(series.loss?.mean, Math.min(1, 1.6 * smoothing));
      return line("each 100 steps", fit && { x: fit.x, y: fit.slope.map((it) => 100 * it) }, seriesColour(3));
    },
  },
  {
    title: "Perplexity",
    tip: "e to the power of the cross-entropy: among how many equally likely options the model is choosing.",
    absent: "Not measured: no term of this stage is known to be a cross-entropy.",
    yaxis: (traces) => {
      const values = traces.flatMap((trace) => trace.y);
      return Math.max(...values) > 10 * Math.min(...values) ? { type: "log" } : {};
    },
    traces: perplexity,
  },
  {
    title: "Validation gap",
    tip: "The validation loss minus the smoothed training loss at that step. A gap that grows means overfitting.",
    absent: NO_VALIDATION,
    yaxis: () => ({ rangemode: "tozero", zeroline: true, zerolinecolor: colour("muted") }),
    traces: ({ series }, smoothing) => {
      const training = smoothed(series.loss?.mean, smoothing);
      return training ? dots("gap", mapped(series.val_loss, (y, x) => y - heightAt(training, x)), seriesColour(1)) : [];
    },
  },
  {
    title: "Learning rate",
    tip: "The rate that each step's update used.",
    yaxis: () => ({ rangemode: "tozero", exponentformat: "e" }),
    traces: ({ series }) => line("rate", series.learning_rate, seriesColour(2)),
  },
  {
    title: "Gradient norm",
    tip: "The norm of all trained gradients, before clipping.",
    followsScale: true,
    traces: ({ series }, smoothing) => noisy("norm", series.gradient_norm, seriesColour(3), smoothing),
  },
  {
    title: "Clipping",
    tip: "The share of nearby steps whose gradient was clipped. A cross is a step whose update was withheld.",
    yaxis: () => ({ tickformat: ".0%", range: [-0.05, 1.05] }),
    traces: ({ series }, smoothing) => {
      const x = series.skipped?.x.filter((_, index) => series.skipped.y[index]) ?? [];
      const marker = { color: colour("bad"), symbol: "x", size: 7 };
      return [
        ...line("clipped", smoothed(series.clipped?.mean, smoothing), seriesColour(4)),
        ...line("withheld", { x, y: x.map(() => 1) }, marker.color, { mode: "markers", marker }),
      ];
    },
  },
  {
    title: "Throughput (tokens/s)",
    tip: "Tokens over the smoothed step time, without compilation, evaluation, sampling or saving.",
    yaxis: () => ({ rangemode: "tozero" }),
    traces: ({ series }, smoothing) => line("tokens/s", throughput(series, smoothing), seriesColour(2)),
  },
  {
    title: "Step time (ms)",
    tip: "The wall time of each step, and how much of it went on waiting for data. The profile below divides the rest.",
    kind: ".double",
    yaxis: () => ({ rangemode: "tozero" }),
    traces: ({ series }, smoothing) => [
      ...noisy("step", scaled(series.seconds, 1000), seriesColour(0), smoothing),
      ...noisy("waiting for data", scaled(series.data_seconds, 1000), seriesColour(1), smoothing),
    ],
  },
  {
    title: "Time between steps (s)",
    tip: "How long compilation, evaluation, sampling and saving held training up.",
    yaxis: () => ({ rangemode: "tozero" }),
    traces: ({ series }) =>
      pausesOf(series).flatMap((name, index) => dots(name.replace(/_seconds$/, ""), series[name], seriesColour(index), "markers")),
  },
  {
    title: "Peak memory (MB)",
    tip: "The most memory used so far: the device's, or on a CPU the process's.",
    yaxis: () => ({ rangemode: "tozero" }),
    traces: ({ series }) => line("peak", scaled(series.peak_memory_bytes, 1e-6), seriesColour(6)),
  },
];
