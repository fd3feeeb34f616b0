// Numbers as text. Each gives null for what was not measured, so that it can never pass for zero.

const measured = (write) => (value) => (Number.isFinite(value) ? write(value) : null);

// Without Intl, whose first use holds the page up for 50 ms.
export const whole = measured((value) => String(Math.round(value)).replace(/\B(?=(\d{3})+$)/g, ","));
export const compact = measured((value) => {
  const rounded = Number(value.toPrecision(3));
  const thousands = [1e3, 1e6, 1e9, 1e12].filter((it) => rounded >= it).length;
  return `${rounded / 1000 ** thousands}${["", "K", "M", "B", "T"][thousands]}`;
});
export const percent = measured((value) => `${value && Math.abs(value) < 5e-4 ? (100 * value).toPrecision(1) : (100 * value).toFixed(1)}%`);
export const milliseconds = measured((value) => (value < 0.1 ? (1000 * value).toPrecision(3) : whole(1000 * value)));
export const bytes = measured((value) => (value < 1e9 ? `${whole(value / 1e6)} MB` : `${(value / 1e9).toFixed(2)} GB`));

export const fixed = (value, digits) => (Number.isFinite(value) ? value.toFixed(digits) : null);
export const withSpread = (mean, spread, digits) => fixed(mean, digits) && [mean, spread].map((it) => fixed(it, digits)).filter(Boolean).join(" ± ");

export const precise = measured((value) => {
  const size = Math.abs(value);
  if (size === 0) return "0";
  return size < 1e-3 || size >= 1e4 ? value.toExponential(2) : value.toPrecision(4);
});

export const duration = measured((value) => {
  const seconds = Math.round(value);
  if (seconds < 60) return `${value < 10 ? value.toFixed(1) : seconds} s`;
  const minutes = Math.floor(seconds / 60);
  const hours = Math.floor(minutes / 60);
  if (hours < 1) return `${minutes} min ${seconds % 60} s`;
  return hours < 48 ? `${hours} h ${minutes % 60} min` : `${Math.floor(hours / 24)} d ${hours % 24} h`;
});

export const date = measured((seconds) => new Date(1000 * seconds).toLocaleString("en-GB", { dateStyle: "long", timeStyle: "long" }));

/** Cut in the middle. Names that are shown together need `shortNames`. */
export function shortened(text, most) {
  const letters = [...text];
  return letters.length > most ? [...letters.slice(0, most / 2), "…", ...letters.slice(1 - most / 2)].join("") : text;
}

const LETTERS_KEPT = { first: 8, before: 14, after: 8, last: 10 };

/** A map to labels that differ as the names do. Those above `most` letters keep their ends, and where they part from others. */
export function shortNames(names, most) {
  const spelt = [...new Set(names)].map((name) => [...name]);
  const tree = new Map();
  const paths = spelt.map((letters) => {
    let node = tree;
    return [...letters, ""].map((letter) => {
      const parent = node;
      node = parent.get(letter) ?? parent.set(letter, new Map()).get(letter);
      return parent;
    });
  });
  const labels = spelt.map((letters, index) => {
    if (letters.length <= most) return letters.join("");
    const forks = paths[index].flatMap((node, place) => (node.size > 1 ? [place] : []));
    if (forks.length === 0) return shortened(letters.join(""), most);
    const { first, before, after, last } = LETTERS_KEPT;
    const isKept = (place) => place < first || place >= letters.length - last || forks.some((fork) => place >= fork - before && place < fork + after);
    return letters.map((letter, place) => (isKept(place) ? letter : isKept(place - 1) ? "…" : "")).join("");
  });
  const sharing = Map.groupBy(labels, (label) => label);
  return new Map(spelt.map((letters, index) => [letters.join(""), sharing.get(labels[index]).length > 1 ? letters.join("") : labels[index]]));
}

/** Nested settings as [dotted name, text] pairs, spelt as `--set` takes them. */
export function flatten(value, path = []) {
  const named = Array.isArray(value) && value.length > 0 && value.every((item) => item?.name);
  if (named) return value.flatMap((item) => flatten(item, [...path, item.name]));
  if (value?.constructor !== Object) return [[path.join("."), typeof value === "string" ? value : JSON.stringify(value)]];
  return Object.entries(value).flatMap(([name, item]) => flatten(item, [...path, name]));
}
