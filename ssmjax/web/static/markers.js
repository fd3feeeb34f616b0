// The list of a stage's markers, and the form that adds one.

import { element, fill } from "./dom.js";
import { whole } from "./format.js";
import { report, source } from "./source.js";

export class Markers {
  #chips = element("div.row");
  #problem = element("span.bad", { role: "alert" });
  node = element("div.row", this.#chips, this.#problem);
  #form;
  #run;
  #onChange;

  constructor(run, onChange, signal) {
    this.#run = run;
    this.#onChange = onChange;
    addEventListener("keydown", ({ key }) => key === "Escape" && this.close(), { signal });
    signal.addEventListener("abort", () => this.close());
  }

  show(markers) {
    const chips = markers.map(({ id, step, label }) => {
      const onclick = () => this.#send("DELETE", { id }, this.#problem);
      const remove = !report && element("button.quiet", { onclick, "data-id": id, "aria-label": `Remove ${label}` }, "×");
      return element("span.marker", element("span.muted", `${whole(step)} `), element("span", label), remove);
    });
    fill(this.#chips, chips);
    this.node.hidden = chips.length === 0;
  }

  open(stage, step, { pageX, pageY }) {
    this.close();
    const place = element("input", { type: "number", min: 0, required: "", value: Math.max(1, Math.round(step)) });
    const label = element("input", { maxlength: 120, required: "", placeholder: "What happened here?", "aria-label": "Label" });
    const problem = element("p.bad", { role: "alert" });
    const onsubmit = (event) => {
      event.preventDefault();
      this.#send("POST", { stage, step: place.valueAsNumber, label: label.value }, problem);
    };
    const cancel = element("button.quiet", { type: "button", onclick: () => this.close() }, "Cancel");
    const buttons = element("div.row", element("button.primary", "Add marker"), cancel);
    // Clear of the pointer, so that the second half of a double click still reaches the chart.
    const style = `left:${Math.max(8, Math.min(pageX - 140, innerWidth - 304))}px;top:${pageY + 16}px`;
    this.#form = element("form.card.stack.popover", { onsubmit, style }, label, element("label", "Step", place), buttons, problem);
    document.body.append(this.#form);
    label.focus({ preventScroll: true });
  }

  close() {
    this.#form?.remove();
  }

  async #send(method, marker, problem) {
    try {
      await source.mark(this.#run, method, marker);
      problem.textContent = "";
      this.close();
      this.#onChange();
    } catch (error) {
      problem.textContent = error.message;
    }
  }
}
