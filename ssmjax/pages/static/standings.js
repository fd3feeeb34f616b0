// The groups' ranking. The server works out every number and verdict, with the code that `ssmjax compare` uses.

import { address, remember } from "./address.js";
import { element, explained, fill, table } from "./dom.js";
import { fixed, whole, withSpread } from "./format.js";

const VERDICTS = {
  best: "It beats every other group by more than the seeds vary.",
  tie: "The interval of the difference includes zero, so these seeds do not tell the groups apart.",
  worse: "The interval of its difference from the best group excludes zero.",
  undecided: "One seed does not show how much a score varies by chance.",
};
const DATA = { test: "the test text", validation: "validation data" };

export const verdictBadge = (verdict) => verdict && element("span.verdict", { "data-verdict": verdict, ...explained(VERDICTS[verdict]) }, verdict);

const signed = (value) => (value == null ? null : `${value < 0 ? "−" : "+"}${fixed(Math.abs(value), 4)}`);

// Each has a heading and a group's cell. A column that is empty throughout is left out.
const COLUMNS = [
  ["Seeds", ({ seeds, runs }) => (seeds === runs ? `${seeds}` : `${seeds} of ${runs}`)],
  ["Score", ({ score, score_spread: spread }) => withSpread(score, spread, 4)],
  ["Difference", ({ rank, difference }) => (rank > 1 ? signed(difference) : null)],
  ["95% interval", ({ difference_low: low, difference_high: high }) => (low == null ? null : `${signed(low)} to ${signed(high)}`)],
  ["Verdict", ({ verdict }) => verdictBadge(verdict)],
  ["Parameters", ({ mean }) => whole(mean.parameters)],
  ["State bytes", ({ mean }) => whole(mean.state_bytes)],
  ["Training tokens/s", ({ mean }) => whole(mean.training_tokens_per_second)],
  ["Decoding tokens/s", ({ mean }) => whole(mean.decoding_tokens_per_second)],
  ["Matched", ({ matched }) => matched || null],
  ["Tuned", ({ tuned, at_edge: atEdge }) => (tuned ? `${tuned}${atEdge ? " (at the edge)" : ""}` : null)],
];

function league(rows) {
  const [{ ranked_by: term, scored_on: data, higher_is_better: isHigher }] = rows;
  const title = term ? `Ranked by ${term} on ${DATA[data]} after the last stage; ${isHigher ? "higher" : "lower"} is better` : "Not ranked";
  const columns = COLUMNS.filter(([, cell]) => rows.some((row) => cell(row) != null));
  const cells = rows.map((row) => [row.group, ...columns.map(([, cell]) => cell(row) ?? "–")]);
  return [element("h3", title), table(["Group", ...columns.map(([heading]) => heading)], cells, 1)];
}

export class Standings {
  /** The term that was chosen, or null for the main score. */
  by = address().get("by");
  #choice = element("select");
  #tables = element("div.stack.scroll");
  node = element("div.card.stack.standings", { hidden: "" }, element("label", "Rank by", this.#choice), this.#tables);

  constructor(onChange) {
    this.#choice.onchange = () => {
      this.by = this.#choice.value || null;
      remember({ by: this.by });
      onChange();
    };
  }

  show({ standings, terms }) {
    this.node.hidden = standings.length === 0;
    fill(this.#choice, element("option", { value: "" }, "the main score"), terms.map((term) => element("option", { value: term, "data-key": term }, term)));
    this.#choice.value = terms.includes(this.by) ? this.by : "";
    fill(this.#tables, [...Map.groupBy(standings, (row) => row.league).values()].map(league));
  }
}
