// A run's name, state, progress and stages.

import { bar, element, explained } from "./dom.js";
import { compact, date, duration, shortNames, shortened, whole } from "./format.js";
import { report } from "./source.js";

const STATES = {
  running: "A process is training this run.",
  unfinished: "It was still training when this copy of its page was made.",
  unknown: "It was training when the page last had news of it.",
  completed: "Every stage reached its last step.",
  stopped: "It was stopped before its last step. `ssmjax resume RUN` continues it.",
  crashed: "Training ended with an error, or its process was killed. `ssmjax resume RUN` continues from the last checkpoint.",
  damaged: "Its run.json cannot be read. Restore it from a copy.",
  imported: "These weights were imported, so they have no training log.",
  exported: "This is an export, which has no training log.",
};

export const stateBadge = (state) => element("span.state", { "data-state": state, ...explained(STATES[state]) }, [state]);

export function fractionDone(stages) {
  const total = (name) => stages.reduce((sum, stage) => sum + stage[name], 0);
  return total("steps") ? total("done") / total("steps") : null;
}

/** Whole, because its neighbours in a sweep may differ from it anywhere. */
export const runName = (name) => element(name.length > 64 ? "h1.long" : "h1", name);

export function heading(name, progress) {
  const { device, parameters, recipe, stages, state } = progress;
  const facts = [
    recipe && shortened(String(recipe), 48),
    parameters && `${compact(parameters)} parameters`,
    device.kind && `${device.count} × ${device.kind}`,
    device.precision,
  ];
  const time = (label, text, tip) => element("span.muted.times", explained(tip), `${label} `, element("b", text));
  const done = fractionDone(stages);
  const elapsed = duration(progress.elapsed_seconds) ?? "not measured";
  const remaining = duration(progress.remaining_seconds) ?? "not measured yet";
  return [
    runName(name),
    stateBadge(state),
    element("span.muted.grow", facts.filter(Boolean).join(" · ")),
    done != null && [
      time("Progress", `${Math.floor(100 * done)}%`, "The share of all stages' steps that are done."),
      time("Elapsed", elapsed, "Steps, compilation, evaluation, sampling and saving, over all stages and resumes."),
      state === "running" && time("ETA", remaining, "The steps left in all stages, at the recent pace of this one."),
    ],
  ];
}

function dateNotice({ taken_at: time, state }) {
  if (time == null) return null;
  const when = `${date(time)}${state === "unfinished" ? ", while the run was still training" : ""}`;
  return report ? `This report was made on ${when}. It does not update.` : `The server closed on ${when}. This is what it last sent.`;
}

export function notices(progress) {
  const { reason, damaged_lines: damaged, skimmed } = progress;
  const texts = [
    dateNotice(progress),
    reason,
    progress.markers_damage,
    damaged > 0 && `${whole(damaged)} damaged ${damaged > 1 ? "lines of the log are" : "line of the log is"} left out.`,
    skimmed && "Every step's loss is drawn. The rest is from a sample of steps while the whole log is read.",
  ];
  return texts.filter(Boolean).map((text) => element("p.notice", [text]));
}

export function stageButtons({ stages, stage: shown }, choose) {
  const labels = shortNames(stages.map((it) => it.name), 48);
  return stages.map(({ name, steps, done, train, frozen }) =>
    element(
      "button.stage",
      { "aria-pressed": name === shown, onclick: () => choose(name) },
      element("span.row", element("b.grow", labels.get(name)), element("small", `${whole(done)} / ${whole(steps)}`)),
      bar(done / steps),
      element("small", `Trains ${listed(train) || "every part"} · ${frozen.length ? `frozen: ${listed(frozen)}` : "nothing frozen"}`),
    ),
  );
}

const listed = (parts) => (parts.length > 8 ? `${parts.slice(0, 7).join(", ")} and ${parts.length - 7} more` : parts.join(", "));
