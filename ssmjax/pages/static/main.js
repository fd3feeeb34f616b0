// Chooses the theme and the page.

import { address } from "./address.js";
import { element, fill } from "./dom.js";
import { listPage } from "./list_page.js";
import { loadPlotly } from "./plot.js";
import { runPage } from "./run_page.js";
import { awaitEnding, poll, report, source } from "./source.js";
import { showExplanations } from "./tips.js";

function followTheme() {
  const root = document.documentElement;
  const button = document.getElementById("theme");
  const system = matchMedia("(prefers-color-scheme: dark)");
  let storage = {};
  try {
    storage = localStorage ?? {};
  } catch {
    // A notebook's sandbox has none, so there the choice lasts as long as the page.
  }
  const apply = () => {
    root.dataset.theme = storage.ssmjaxTheme ?? (system.matches ? "dark" : "light");
    button.textContent = root.dataset.theme === "dark" ? "Light" : "Dark";
    dispatchEvent(new Event("theme"));
  };
  button.addEventListener("click", () => {
    storage.ssmjaxTheme = root.dataset.theme === "dark" ? "light" : "dark";
    apply();
  });
  system.addEventListener("change", apply);
  apply();
}

let leaving = new AbortController();

function show(site) {
  leaving.abort();
  leaving = new AbortController();
  const run = site.single ? site.folder : address().get("run");
  const trail = site.single ? [] : [element("a", { href: "#" }, site.folder), run && ` / ${run}`];
  fill(document.getElementById("trail"), trail);
  document.title = `${run ?? site.folder} · ssmjax`;
  const page = run == null ? listPage(leaving.signal) : runPage(site.single ? "" : run, run, site, leaving.signal);
  document.querySelector("main").replaceChildren(page);
  loadPlotly(); // after the page has asked for its data
}

/** In a notebook's frame, a link to "#..." would lead to the notebook's own address. */
function followInPlace(event) {
  const link = event.target.closest("a[href^='#']");
  if (!link || location.protocol !== "about:") return;
  event.preventDefault();
  location.hash = link.getAttribute("href");
}

followTheme();
showExplanations();
if (report) addEventListener("click", followInPlace);
const starting = new AbortController();
poll(async () => {
  const site = await source.runs();
  starting.abort();
  if (site.serving) awaitEnding();
  addEventListener("hashchange", () => show(site));
  show(site);
  return 0;
}, starting.signal);
