// Where a step's time goes, from the run's profile.

import { bar, element, fill, table } from "./dom.js";
import { profileFigures } from "./figures.js";
import { milliseconds, percent, whole } from "./format.js";
import { Plot, colour, seriesColour } from "./plot.js";

const SHARES = ["forward", "backward", "optimizer", "data", "sync", "unattributed"];
const shade = (name) => (name === "unattributed" ? colour("muted") : seriesColour(SHARES.indexOf(name)));
const BARS = { type: "bar", orientation: "h", textposition: "none" };

function breakdown({ shares = {}, step_seconds: seconds }) {
  const traces = SHARES.filter((name) => Number.isFinite(shares[name])).map((name) => {
    const hovertext = `${name}: ${milliseconds(shares[name] * seconds)} ms, ${percent(shares[name])}`;
    return { ...BARS, name, x: [1000 * shares[name] * seconds], y: [0], hovertext, marker: { color: shade(name) } };
  });
  return { traces, layout: { barmode: "stack", dragmode: false, ...axes() } };
}

function timeline({ timeline: events = [] }) {
  const traces = SHARES.flatMap((name) => {
    const own = events.filter((it) => it.direction === name);
    const place = { base: own.map((it) => 1000 * it.start), x: own.map((it) => 1000 * it.seconds), y: own.map((it) => it.lane) };
    const hovertext = own.map((it) => `${it.phase} · ${it.name} · ${milliseconds(it.seconds)} ms`);
    return own.length ? [{ ...BARS, ...place, name, hovertext, width: 0.8, marker: { color: shade(name), line: { width: 0 } } }] : [];
  });
  return { traces, layout: { barmode: "overlay", ...axes() } };
}

const axes = () => ({
  hovermode: "closest",
  margin: { l: 12, r: 16, t: 8, b: 24 },
  xaxis: { ticksuffix: " ms" },
  yaxis: { visible: false, fixedrange: true, autorange: "reversed" },
});

/** Why the profile may not describe the run's own steps. */
function caveat({ step, changed_settings: changes }) {
  if (!changes) return step == null && "This profile was taken apart from training, and does not record whether its settings were the run's.";
  const spelt = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  const listed = Object.entries(changes).map(([name, values]) => `${name} = ${spelt(values?.profile)} (the run has ${spelt(values?.run)})`);
  return listed.length > 0 && `This profile was taken with other settings than the run's: ${listed.join(", ")}.`;
}

export class ProfilePanel {
  #figures = element("div.card.figures.seven");
  #summary = element("span.muted");
  #caveat = element("p.notice");
  #phases = element("div.card.scroll.phases");
  #breakdown;
  #timeline;
  #measured;

  constructor(signal) {
    this.#breakdown = new Plot({ title: "Step breakdown", kind: ".short", tip: "The mean profiled step, divided by what it waited on." }, signal);
    this.#timeline = new Plot({ title: "One step's timeline", tip: "The operations of one step, in a row for each thread or stream. Drag to zoom.", zooms: ["xaxis"] }, signal);
    this.#measured = element("div.pair.spaced", element("div.stack", this.#breakdown.node, this.#timeline.node), this.#phases);
    this.node = element("section.stack", element("div.row", element("h2", "Inside a step"), this.#summary), this.#caveat, this.#figures, this.#measured);
  }

  show(profile) {
    fill(this.#figures, profileFigures(profile));
    fill(this.#caveat, profile && caveat(profile));
    this.#caveat.hidden = !this.#caveat.hasChildNodes();
    this.#measured.hidden = !profile;
    if (!profile) {
      const [now, always] = [element("code", "ssmjax profile RUN"), element("code", "--profile")];
      return fill(this.#summary, "This stage has no profile. Run ", now, ", or train with ", always, ".");
    }
    const when = profile.step == null ? "" : ` at step ${whole(profile.step)}`;
    const speed = `${milliseconds(profile.step_seconds)} ms a step, device busy ${percent(profile.utilisation)}`;
    fill(this.#summary, `${whole(profile.steps)} steps traced${when} on ${profile.device}: ${speed}`);
    const phases = (profile.phases ?? []).toSorted((left, right) => right.seconds - left.seconds);
    const rows = phases.map((it) => [it.name, it.direction, bar(it.seconds / phases[0].seconds), milliseconds(it.seconds), percent(it.share)]);
    fill(this.#phases, table(["Phase", "Pass", "", "ms", "Share"], rows, 3));
    this.#breakdown.draw(() => breakdown(profile));
    this.#timeline.draw(() => timeline(profile));
  }
}
