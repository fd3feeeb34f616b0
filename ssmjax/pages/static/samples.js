// What the model wrote at each checkpoint.

import { element, fill } from "./dom.js";
import { whole } from "./format.js";

const MOST_SHOWN = 10; // checkpoints, from the chosen one back

export class SamplePanel {
  #choice = element("select", { "aria-label": "Checkpoint", onchange: () => this.#showChosen() });
  #texts = element("div.stack.scroll", { id: "samples" });
  #places = new Map();
  node = element("section", element("h2", "Samples"), element("div.card.stack", element("div.row", this.#choice), this.#texts));

  show(samples) {
    // Someone who has gone back to an earlier checkpoint stays there; otherwise the newest is followed.
    const kept = this.#choice.selectedIndex > 0 && this.#choice.value;
    this.#places = Map.groupBy(samples, ({ stage, step }) => `${stage}, step ${whole(step)}`);
    fill(this.#choice, [...this.#places.keys()].reverse().map((place) => element("option", { value: place, "data-key": place }, place)));
    this.#choice.value = this.#places.has(kept) ? kept : [...this.#places.keys()].at(-1);
    this.#choice.parentNode.hidden = samples.length === 0;
    this.#showChosen();
  }

  #showChosen() {
    const shown = [...this.#places].reverse().slice(this.#choice.selectedIndex).slice(0, MOST_SHOWN);
    const texts = shown.map(([place, samples], index) => [
      index > 0 && element("small.muted", place),
      samples.map(({ prompt, text }) => element("pre.sample", element("b", [prompt]), [text])),
    ]);
    const absent = "No samples yet. The setting samples.every_steps takes them during training.";
    fill(this.#texts, texts.length ? texts : element("span.muted", absent));
  }
}
