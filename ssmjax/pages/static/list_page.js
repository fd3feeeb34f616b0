// The folder's runs. Those that are ticked are compared, and the address remembers which.

import { Comparison } from "./comparison.js";
import { bar, element, fill, table } from "./dom.js";
import { compact, duration, precise, shortened, whole } from "./format.js";
import { fractionDone, stateBadge } from "./header.js";
import { seriesColour } from "./plot.js";
import { outOfTouch, poll, source } from "./source.js";

const absent = () => element("span.muted", { "data-tip": "Not measured" }, "–");
const age = (seconds) => (seconds < 60 ? "just now" : `${duration(seconds).split(" ").slice(0, 2).join(" ")} ago`);

const wrapped = (text) => element("span.wrapped", { title: text }, shortened(String(text), 64));

// Each has a heading, what it sorts by, how that is shown, and perhaps an explanation.
const COLUMNS = [
  ["Run", (run) => run.name, (name) => element("a", { href: `#${new URLSearchParams({ run: name })}` }, wrapped(name))],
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

export function listPage(signal) {
  let runs = [];
  let order = { column: COLUMNS.length - 1, direction: -1 };
  const address = new URLSearchParams(location.hash.slice(1));
  let compared = address.getAll("compare");
  let all = address.get("all"); // a filter: every run that it keeps is compared, also those that start later
  const list = element("div.card.runs");
  const filter = element("input", { type: "search", placeholder: "Filter", "aria-label": "Filter", value: all, oninput: showList });
  const comparison = new Comparison(() => refreshNow(), signal);

  const matching = (text) => runs.filter((run) => `${run.name} ${run.recipe} ${run.state}`.toLowerCase().includes(text.toLowerCase()));

  function choose(names, filterText = null) {
    [compared, all] = [names, filterText];
    history.replaceState(null, "", `#${new URLSearchParams(all == null ? compared.map((it) => ["compare", it]) : { all })}`);
    showList();
    refreshNow();
  }

  function tickBox({ name }) {
    const place = compared.indexOf(name);
    const state = place < 0 ? {} : { checked: "", style: `accent-color:${seriesColour(comparison.shades.get(name) ?? place)}` };
    const onchange = () => choose(compared.includes(name) ? compared.filter((it) => it !== name) : [...compared, name]);
    return element("input", { type: "checkbox", "aria-label": `Compare ${name}`, onchange, ...state });
  }

  function sortButton([heading, , , tip], column) {
    const onclick = () => {
      order = { column, direction: order.column === column ? -order.direction : 1 };
      showList();
    };
    return element("button.quiet", { onclick, "data-tip": tip }, heading, order.column === column && (order.direction > 0 ? " ↑" : " ↓"));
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
    const cells = (run) => COLUMNS.map(([, value, show]) => (value(run) == null ? absent() : show(value(run))));
    const rows = kept.sort(inOrder).map((run) => [tickBox(run), ...cells(run)]);
    fill(list, table(["", ...COLUMNS.map(sortButton)], rows, 6, kept.map((run) => run.name)));
  }

  async function refresh() {
    const site = await source.runs().catch((error) => {
      runs = runs.map(outOfTouch);
      if (runs.length) showList();
      throw error;
    });
    if (site.single) location.reload(); // training has made the folder itself a run
    runs = site.runs;
    compared = all == null ? compared.filter((name) => runs.some((run) => run.name === name)) : matching(all).map((run) => run.name);
    showList();
    const skimmed = await comparison.show(compared.map((name) => runs.find((run) => run.name === name)));
    showList(); // in the colours of the lines
    return skimmed ? 0 : 2;
  }

  const refreshNow = poll(refresh, signal);
  addEventListener("theme", showList, { signal });
  const compareAll = element("button", { onclick: () => choose([], filter.value), "data-tip": "Every run that the filter keeps, such as a whole sweep." }, "Compare all");
  const compareNone = element("button", { onclick: () => choose([]) }, "Clear");
  const title = element("div.row", element("h1", "Runs"), element("span.muted.grow", "Tick runs to compare them."), filter, compareAll, compareNone);
  return element("div", element("header.stack", title, list), comparison.node);
}
