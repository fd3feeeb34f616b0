// What the model wrote at each checkpoint.

import { element, fill } from "./dom.js";
import { whole } from "./format.js";

export class SamplePanel {
  #choice = element("select", { "aria-label": "Checkpoint", onchange: () => this.#showChosen() });
  #texts = element("div.stack.scroll", { id: "samples" });
  #places = new Map();
  node = element("section", element("h2", "Samples"), element("div.card.stack", element("div.row", this.#choice), this.#texts));

  show(samples) {
    // Someone who has gone back to an earlier checkpoint stays there; otherwise the newest is followed.
    const kept = this.#choice.selectedIndex > 0 && this.#choice.value;
    this.#places = Map.groupBy(samples, ({ stage, step }) => `${stage}, step ${whole(step)}`);
    fill(this.#choice, [...this.#places.keys()].reverse().map((place) => element("option", { value: place }, place)));
    if (this.#places.has(kept)) this.#choice.value = kept;
    this.#choice.parentNode.hidden = samples.length === 0;
    this.#showChosen();
  }

  #showChosen() {
    const texts = this.#places.get(this.#choice.value)?.map(({ prompt, text }) => element("pre.sample", element("b", [prompt]), text));
    fill(this.#texts, texts ?? element("span.muted", "No samples yet. The setting samples.every_steps takes them during training."));
  }
}
