// Where the page's data comes from: the server, or the JSON inside a report.

const embedded = document.getElementById("report");
export const report = embedded && JSON.parse(embedded.textContent);

export async function checked(response) {
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
}

async function ask(path, query = {}, options = {}) {
  const given = Object.entries(query).filter(([, value]) => value != null);
  const response = await fetch(`api/${path}?${new URLSearchParams(given)}`, options).catch(() => {
    throw new Error("The server does not answer. The page keeps what it last showed, and keeps trying.");
  });
  return (await checked(response)).json();
}

export const source = report
  ? {
      runs: async () => ({ folder: report.name, single: true, serving: false, runs: [] }),
      progress: async ({ stage }) => report.progress.find((it) => it.stage === stage) ?? report.progress[0],
      details: async () => report.details,
    }
  : {
      runs: () => ask("runs"),
      progress: (query) => ask("progress", query),
      details: (run) => ask("details", { run }),
      mark: (run, method, marker) => ask("markers", { run }, { method, body: JSON.stringify(marker) }),
    };

export function showTrouble(error) {
  const banner = document.getElementById("trouble");
  banner.hidden = !error;
  banner.textContent = error?.message ?? "";
}

/** Calls `refresh`, which returns the seconds until its next call, one call at a time. Returns a way to call it now. */
export function poll(refresh, signal) {
  let timer;
  let busy = false;
  let again = false;
  async function now() {
    clearTimeout(timer);
    again = busy;
    if (busy || signal.aborted) return;
    busy = true;
    let seconds = 3;
    try {
      seconds = await refresh();
      showTrouble(null);
    } catch (error) {
      if (!signal.aborted) showTrouble(error);
    }
    busy = false;
    if (again) now();
    else if (!report && !document.hidden) timer = setTimeout(now, 1000 * seconds);
  }
  document.addEventListener("visibilitychange", () => document.hidden || now(), { signal });
  now();
  return now;
}
