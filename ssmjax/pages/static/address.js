// The view that the address keeps after its "#", so that a reload or a shared link shows the same.

export const address = () => new URLSearchParams(location.hash.slice(1));

/** Each change is a value, a list of values, or null to drop the name. It adds nothing to the history. */
export function remember(changes) {
  const kept = address();
  for (const [name, value] of Object.entries(changes)) {
    kept.delete(name);
    for (const item of [value ?? []].flat()) kept.append(name, item);
  }
  if (`${kept}` !== `${address()}`) history.replaceState(null, "", `${location.href.split("#")[0]}#${kept}`);
}

export const spellRange = (range) => range && range.map((it) => Number(it.toPrecision(10))).join("_");

/** Null unless the text is two numbers in order. */
export function parseRange(text) {
  const range = (text ?? "").split("_").map(parseFloat);
  return range.length === 2 && range.every(Number.isFinite) && range[0] < range[1] ? range : null;
}
