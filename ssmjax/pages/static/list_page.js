// The folder's runs. Those that are ticked are compared, and the address remembers which.

import { address, remember } from "./address.js";
import { Comparison } from "./comparison.js";
import { bar, element, fill, table } from "./dom.js";
import { compact, date, duration, precise, shortNames, whole } from "./format.js";
import { fractionDone, stateBadge } from "./header.js";
import { colour, seriesColour } from "./plot.js";
import { outOfTouch, poll, report, source } from "./source.js";

const absent = () => element("span.muted", { "data-tip": "Not measured" }, "–");
const age = (seconds) => (seconds < 60 ? "just now" : `${duration(seconds).split(" ").slice(0, 2).join(" ")} ago`);

const wrapped = (text, label = text) => element("span.wrapped", { title: text }, String(label));

// Each has a heading, what it sorts by, how that is shown (given its short label, if it is a name), and perhaps an explanation.
const COLUMNS = [
  ["Run", (run) => run.name, (name, label) => element("a", { href: `#${new URLSearchParams({ run: name })}` }, wrapped(name, label))],
  ["State", (run) => run.state, stateBadge],
  ["Recipe", (run) => run.recipe, wrapped],
  ["Stage", (run) => run.last.stage, wrapped],
  ["Progress", (run) => fractionDone(run.stages), bar],
  ["Step", (run) => run.last.step, whole],
  ["Loss", ({ last }) => (last.step == null ? null : (last.loss ?? Infinity)), (loss) => precise(loss) ?? "not finite"],
  ["Best validation", (run) => run.best_val_loss, precise],
  ["Tokens/s", (run) => run.tokens_per_second, whole, "Over all steps of the latest stage, without compilation, evaluation, sampling or saving."],
  ["Parameters", (run) => run.parameters, compact],
  ["Updated", (run) => run.updated_at, (time) => age(Date.now() / 1000 - time)],
];

/** As in `ssmjax compare`, the trials that only led to a tuned value are left out, unless there are no others yet. */
function withoutSearches(runs) {
  const final = runs.filter((run) => !run.is_of_a_search);
  return final.length ? final : runs;
}

export function listPage(signal) {
  let runs = [];
  let order = { column: COLUMNS.length - 1, direction: -1 };
  let compared = address().getAll("compare");
  // A filter: every run that it keeps is compared, also those that start later. A report has ranked all of its runs.
  let all = report ? "" : address().get("all");
  const list = element("div.card.runs");
  const filter = element("input", { type: "search", placeholder: "Filter", "aria-label": "Filter", value: all, oninput: showList });
  const comparison = new Comparison(() => refreshNow(), signal);

  const matching = (text) => runs.filter((run) => `${run.name} ${run.recipe} ${run.state}`.toLowerCase().includes(text.toLowerCase()));

  function choose(names, filterText = null) {
    [compared, all] = [names, filterText];
    remember({ compare: all == null ? compared : null, all });
    showList();
    refreshNow();
  }

  function tickBox({ name }) {
    if (report) return null;
    const shade = comparison.shades.get(name);
    const state = compared.includes(name) ? { checked: "", style: `accent-color:${shade == null ? colour("muted") : seriesColour(shade)}` } : {};
    const onchange = () => choose(compared.includes(name) ? compared.filter((it) => it !== name) : [...compared, name]);
    return element("input", { type: "checkbox", "aria-label": `Compare ${name}`, onchange, ...state });
  }

  function sortButton([heading, , , tip], column) {
    const onclick = () => {
      order = { column, direction: order.column === column ? -order.direction : 1 };
      showList();
    };
    return element("button.quiet", { onclick, "data-tip": tip, "data-label": heading }, heading, order.column === column && (order.direction > 0 ? " ↑" : " ↓"));
  }

  function inOrder(left, right) {
    const [first, second] = [left, right].map(COLUMNS[order.column][1]);
    if (first == null || second == null) return (first == null) - (second == null);
    return order.direction * ((first > second) - (first < second));
  }

  function showList() {
    if (runs.length === 0) return fill(list, element("p.empty", "There are no runs here yet. They appear as soon as training starts."));
    list.classList.toggle("scroll", all != null); // or a sweep's rows would push its charts out of sight
    const kept = matching(filter.value);
    const labels = COLUMNS.map(([, value]) => shortNames(runs.map(value).filter((it) => typeof it === "string"), 64));
    const cells = (run) => COLUMNS.map(([, value, show], column) => (value(run) == null ? absent() : show(value(run), labels[column].get(value(run)))));
    const rows = kept.sort(inOrder).map((run) => [tickBox(run), ...cells(run)]);
    fill(list, table(["", ...COLUMNS.map(sortButton)], rows, 6, { keys: kept.map((run) => run.name) }));
  }

  async function refresh() {
    const site = await source.runs().catch((error) => {
      runs = runs.map(outOfTouch);
      if (runs.length) showList();
      throw error;
    });
    if (site.single) location.reload(); // training has made the folder itself a run
    const isExperiment = site.runs.some((run) => run.is_trial) && !site.runs.some((run) => run.name.includes("/"));
    if (isExperiment && runs.length === 0 && compared.length === 0) all ??= ""; // the folder of one sweep or probe
    runs = site.runs;
    compared = all == null ? [...new Set(compared)].filter((name) => runs.some((run) => run.name === name)) : withoutSearches(matching(all)).map((run) => run.name);
    showList();
    const skimmed = await comparison.show(compared.map((name) => runs.find((run) => run.name === name)));
    showList(); // in the colours of the lines
    return skimmed ? 0 : 2;
  }

  const refreshNow = poll(refresh, signal);
  addEventListener("theme", showList, { signal });
  const compareAll = element("button", { onclick: () => choose([], filter.value), "data-tip": "Every run that the filter keeps, such as a whole sweep, without the trials of its search for a tuned value." }, "Compare all");
  const compareNone = element("button", { onclick: () => choose([]) }, "Clear");
  if (report) {
    const made = element("span.muted.grow", `This report was made on ${date(report.taken_at)}. It does not update.`);
    const runList = element("section.stack", element("div.row", element("h2.grow", "Runs"), filter), list);
    return element("div", element("header.row", element("h1", report.name), made), comparison.node, runList);
  }
  const title = element("div.row", element("h1", "Runs"), element("span.muted.grow", "Tick runs to compare them."), filter, compareAll, compareNone);
  return element("div", element("header.stack", title, list), comparison.node);
}
