// The page of one run, kept up to date.

import { address, remember } from "./address.js";
import { ChartGrid } from "./chart_grid.js";
import { element, fill } from "./dom.js";
import { stageFigures } from "./figures.js";
import { heading, notices, runName, stageButtons } from "./header.js";
import { Markers } from "./markers.js";
import { ProbePanel } from "./probes.js";
import { ProfilePanel } from "./profile.js";
import { promptBox } from "./prompt.js";
import { RUN_CHARTS } from "./run_charts.js";
import { SamplePanel } from "./samples.js";
import { outOfTouch, poll, source } from "./source.js";
import { ArchitecturePanel, SettingsPanel } from "./tables.js";
import { TokenMapPanel } from "./token_map.js";

export function runPage(run, name, { serving, identity }, signal) {
  let chosenStage = address().get("stage"); // none follows the latest
  let progress;
  let details;
  let detailsShown = {};

  const title = element("div.row", runName(name), element("span.muted", "Reading the log…"));
  const remarks = element("div.stack");
  const stages = element("div.stages");
  const figures = element("div.card.figures");
  const markers = new Markers(run, () => refreshNow(), () => openMarker(charts.range ? (charts.range[0] + charts.range[1]) / 2 : Infinity), signal);
  const handlers = { onZoom, onClick: openMarker, onDoubleClick: () => markers.close() };
  const charts = new ChartGrid(RUN_CHARTS, handlers, signal);
  const [profile, tokenMap] = [new ProfilePanel(signal), new TokenMapPanel(signal)];
  const [samples, architecture, settings] = [new SamplePanel(), new ArchitecturePanel(), new SettingsPanel()];
  const probe = new ProbePanel(signal);
  const prompt = serving && promptBox(name, identity, signal);
  const hint = element("span.muted.grow");
  const controls = element("div.row", element("h2", "Training"), hint, charts.controls, markers.button);
  const chartSection = element("section.stack", controls, markers.node, charts.node);
  const later = element(
    "div",
    { hidden: "" },
    profile.node,
    element("div.pair", samples.node, tokenMap.node),
    element("div.pair", architecture.node, settings.node),
  );
  figures.hidden = chartSection.hidden = true;

  const stageDone = () => progress.stages.find((it) => it.name === progress.stage)?.done ?? progress.last.step;

  function openMarker(step, pointer) {
    if (progress.taken_at == null) markers.open(progress.stage, Math.min(step, stageDone()), pointer);
  }

  function choose(stage) {
    chosenStage = progress.state === "running" && stage === progress.last.stage ? null : stage;
    markers.close();
    charts.reset();
  }

  function onZoom() {
    // Steps mean something only within a stage, so a zoom names it even while the latest is followed.
    remember({ stage: chosenStage ?? (charts.range && progress.stage) });
    refreshNow();
  }

  async function showProgress() {
    const { series, baselines, counters, not_finite: lost } = progress;
    const own = progress.markers.filter((it) => it.stage === progress.stage);
    fill(title, heading(name, progress));
    fill(remarks, notices(progress));
    fill(stages, stageButtons(progress, choose));
    fill(figures, stageFigures(progress.figures));
    const isLive = progress.taken_at == null;
    markers.show(own, isLive);
    if (prompt) prompt.offer(isLive);
    const hints = matchMedia("(pointer: coarse)").matches ? ["", "Tap a chart to add a marker."] : ["Drag to zoom. ", "Click to add a marker."];
    fill(hint, hints[0], isLive && hints[1]);
    for (const part of [remarks, stages]) part.hidden = !part.hasChildNodes();
    figures.hidden = chartSection.hidden = profile.node.hidden = samples.node.hidden = progress.stage == null;
    const span = [0, Math.max(0, ...[series.loss?.x, series.seconds?.x, lost].map((steps) => steps?.at(-1) ?? 0))];
    const extent = [0, Math.max(span[1], stageDone())];
    if (progress.stage != null) await charts.show({ series, baselines, counters, not_finite: lost, span, extent }, own);
  }

  async function showDetails() {
    const { details_version: version, stage } = progress;
    if (version === detailsShown.version && stage === detailsShown.stage) return;
    if (version !== detailsShown.version) details = await source.details(run);
    detailsShown = { version, stage };
    later.hidden = false;
    probe.show(details.probe);
    profile.show(details.profiles[stage]);
    samples.show(details.samples);
    tokenMap.show(details.token_map);
    architecture.show(details);
    settings.show(details);
  }

  function showFailure(error) {
    const back = error.status === 404 && element("a", { href: "#" }, "All runs");
    const words = error.status === 404 ? "There is no such run." : "It could not be read.";
    fill(title, progress ? heading(name, outOfTouch(progress)) : [runName(name), element("span.muted", words), back]);
    throw error;
  }

  async function refresh() {
    const [first, last] = charts.range ?? [];
    const shownStage = progress?.stage;
    progress = await source.progress({ run, stage: chosenStage, first, last, hurry: progress ? null : "" });
    const isKnown = progress.figures.loss !== undefined || progress.stages.some((it) => it.name === chosenStage);
    if (chosenStage != null && !isKnown) {
      choose(null); // the address names a stage that this run lacks
      return 0;
    }
    if (charts.range && shownStage != null && progress.stage !== shownStage) charts.reset();
    await showProgress();
    await showDetails();
    if (progress.skimmed) return 0;
    return progress.state === "running" ? 1 : 3;
  }

  const refreshNow = poll(() => refresh().catch(showFailure), signal);
  const header = element("header.stack", title, remarks, stages, figures);
  return element("div", header, prompt && prompt.node, probe.node, chartSection, later);
}
