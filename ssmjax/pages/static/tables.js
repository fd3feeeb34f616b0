// The architecture and the settings, each as a table or as JSON.

import { element, fill, table } from "./dom.js";
import { flatten, percent, whole } from "./format.js";

class TablePanel {
  #filter = element("input.grow", { type: "search", placeholder: "Filter", "aria-label": "Filter", oninput: () => this.#render() });
  #asJson = element("input", { type: "checkbox", onchange: () => this.#render() });
  #body = element("div.scroll");
  #content;

  constructor(title) {
    const controls = element("div.row", this.#filter, element("label", this.#asJson, "JSON"));
    this.node = element("section", { "data-table": title }, element("h2", title), element("div.card.stack", controls, this.#body));
  }

  show(content) {
    this.#content = content;
    this.#render();
  }

  #render() {
    if (!this.#content) return;
    const { value, headings, rows, firstNumber, absent } = this.#content;
    const wanted = this.#filter.value.toLowerCase();
    const kept = rows.filter((row) => row.some((cell) => (cell?.textContent ?? cell)?.toLowerCase().includes(wanted)));
    this.#filter.disabled = this.#asJson.checked;
    if (this.#asJson.checked) fill(this.#body, element("pre.sample", JSON.stringify(value, null, 2)));
    else if (rows.length === 0) fill(this.#body, element("span.muted", absent));
    else {
      // Copies, because `fill` changes the nodes that it has shown.
      const copies = kept.map((row) => row.map((cell) => cell?.cloneNode?.(true) ?? cell));
      fill(this.#body, table(headings, copies, firstNumber));
    }
  }
}

const sizeOf = (shape) => shape.reduce((product, length) => product * length, 1);
const partSize = (tensors) => Object.values(tensors).reduce((sum, shape) => sum + sizeOf(shape), 0);

export class ArchitecturePanel extends TablePanel {
  constructor() {
    super("Architecture");
  }

  show({ parts, settings }) {
    const total = Object.values(parts).reduce((sum, tensors) => sum + partSize(tensors), 0);
    const sizes = (size) => [whole(size), percent(size / total)];
    const rows = Object.entries(parts).flatMap(([part, tensors]) => [
      [element("b", part), "", ...sizes(partSize(tensors))],
      ...Object.entries(tensors).map(([name, shape]) => [
        element("span.muted", `${part}.${name}`),
        shape.join(" × ") || "scalar",
        ...sizes(sizeOf(shape)),
      ]),
    ]);
    super.show({
      value: { model: settings.model, parts },
      headings: ["Part", "Shape", "Parameters", "Share"],
      rows: total ? [[element("b", `${settings.model?.name ?? "model"}, in all`), "", ...sizes(total)], ...rows] : [],
      firstNumber: 1,
      absent: "The shapes appear with the first checkpoint.",
    });
  }
}

export class SettingsPanel extends TablePanel {
  constructor() {
    super("Settings");
  }

  show({ settings, provenance }) {
    const known = Object.fromEntries(Object.entries(provenance).filter(([, value]) => value));
    const value = { ...settings, ...known };
    super.show({ value, headings: ["Setting", "Value"], rows: flatten(value), absent: "No settings were recorded." });
  }
}
