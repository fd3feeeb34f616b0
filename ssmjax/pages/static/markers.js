// The list of a stage's markers, and the form that adds one.

import { element, fill } from "./dom.js";
import { whole } from "./format.js";
import { source } from "./source.js";

export class Markers {
  #chips = element("div.row");
  #problem = element("span.bad", { role: "alert" });
  node = element("div.row", this.#chips, this.#problem);
  button;
  #form;
  #opener;
  #run;
  #onChange;

  constructor(run, onChange, onNew, signal) {
    this.button = element("button", { onclick: onNew }, "New marker");
    this.#run = run;
    this.#onChange = onChange;
    addEventListener("keydown", ({ key }) => key === "Escape" && this.close(), { signal });
    signal.addEventListener("abort", () => this.close());
  }

  show(markers, canChange) {
    this.button.hidden = !canChange;
    const chips = markers.map(({ id, step, label }) => {
      // By the second half of a double click, the next marker may have moved under the pointer.
      const onclick = ({ detail }) => detail > 1 || this.#send("DELETE", { id }, this.#problem);
      const remove = canChange && element("button.quiet", { onclick, "aria-label": `Remove ${label}` }, "×");
      return element("span.marker", { "data-key": id }, element("span.muted", `${whole(step)} `), element("span", label), remove);
    });
    fill(this.#chips, chips);
    this.node.hidden = chips.length === 0;
  }

  /** Beside the pointer, or without one, beside the button. */
  open(stage, step, pointer) {
    this.close();
    this.#opener = pointer ? null : this.button;
    const place = element("input", { type: "number", min: 0, required: "", value: Math.max(1, Math.round(step)) });
    const label = element("input", { maxlength: 120, required: "", placeholder: "What happened here?", "aria-label": "Label" });
    const problem = element("p.bad", { role: "alert" });
    const onsubmit = (event) => {
      event.preventDefault();
      this.#send("POST", { stage, step: place.valueAsNumber, label: label.value }, problem);
    };
    const cancel = element("button.quiet", { type: "button", onclick: () => this.close() }, "Cancel");
    const buttons = element("div.row", element("button.primary", "Add marker"), cancel);
    const form = element("form.card.stack.popover", { onsubmit }, label, element("label", "Step", place), buttons, problem);
    this.node.after((this.#form = form));
    const { left, bottom } = this.button.getBoundingClientRect();
    const [x, y] = pointer ? [pointer.clientX, pointer.clientY] : [left, bottom];
    const { clientWidth, clientHeight } = document.documentElement;
    const top = y + 16 + form.offsetHeight < clientHeight ? y + 12 : Math.max(8, y - 44 - form.offsetHeight);
    form.style.left = `${scrollX + Math.max(8, Math.min(x - form.offsetWidth / 2, clientWidth - form.offsetWidth - 8))}px`;
    form.style.top = `${scrollY + top}px`;
    label.focus();
  }

  close() {
    if (this.#form?.contains(document.activeElement)) this.#opener?.focus();
    this.#form?.remove();
  }

  async #send(method, marker, problem) {
    try {
      await source.mark(this.#run, method, marker);
      problem.textContent = "";
      if (this.#chips.contains(document.activeElement)) this.button.focus({ preventScroll: true }); // its chip is about to go
      this.close();
      this.#onChange();
    } catch (error) {
      problem.textContent = error.message;
    }
  }
}
