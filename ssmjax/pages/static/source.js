// Where the page's data comes from: the server, or the JSON inside a report.

const embedded = document.getElementById("report");
export const report = embedded && JSON.parse(embedded.textContent);

// What a server left as it closed, in the form of a report. It is undefined if this page awaits no such thing.
let ending;

// What the server showed when this page was loaded. Another one on the same port answers its requests with 205.
let identity;

/** Has the page told how the run ended, even in a background tab, where it does not poll. */
export function awaitEnding() {
  ending = null;
  const name = `ending ${location.pathname}`;
  const tabs = new BroadcastChannel(name);
  const keep = ({ data }) => {
    const left = JSON.parse(data);
    ending = left?.identity === identity ? left : null;
    dispatchEvent(new Event("ending"));
  };
  tabs.onmessage = keep;
  const listen = () =>
    new Promise((release) => {
      const events = new EventSource("api/ending");
      events.onmessage = (event) => {
        keep(event);
        tabs.postMessage(event.data);
      };
      events.onerror = () => {
        if (events.readyState !== EventSource.CLOSED) return;
        source.runs().catch(() => {}); // a dashboard, which has no such stream, may have taken the port
        release();
      };
    });
  // One tab listens for all, because a browser opens only six connections to a server.
  if (navigator.locks) navigator.locks.request(name, listen);
  else listen();
}

export async function checked(response) {
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status, code: body?.error?.code });
}

async function ask(path, query = {}, options = {}) {
  const given = Object.entries(query).filter(([, value]) => value != null);
  const headers = identity ? { "Ssmjax-Site": identity } : {};
  const response = await fetch(`api/${path}?${new URLSearchParams(given)}`, { ...options, headers }).catch(() => {
    throw new Error("The server does not answer. The page keeps what it last showed, and keeps trying.");
  });
  if (response.status === 205) {
    location.reload();
    await new Promise(() => {}); // nothing more may be shown or sent under the old name
  }
  return (await checked(response)).json();
}

async function askForSite(signal) {
  const site = await ask("runs", {}, { signal });
  identity ??= site.identity;
  return site;
}

/** The server's answer, or once the server has closed, the same from what it left. */
async function askOrRecall(path, query, recall) {
  if (ending) return recall(ending);
  try {
    return await ask(path, query);
  } catch (error) {
    if (ending === null) await new Promise((resolve) => setTimeout(resolve, 1000)); // it may be on its way
    if (ending) return recall(ending);
    throw error;
  }
}

/** `taken_at` marks progress that will not change any more. */
function storedProgress({ progress, taken_at }, stage) {
  const absent = stage == null ? {} : { stage, figures: {}, series: {}, not_finite: [], baselines: {}, counters: [] };
  const found = progress.find((it) => it.stage === stage) ?? { ...progress[0], ...absent };
  return { ...found, taken_at, state: found.state === "running" ? "unfinished" : found.state };
}

/** A run as it may be shown when news of it has stopped. */
export const outOfTouch = (run) => (run.state === "running" ? { ...run, state: "unknown" } : run);

/** The report of a folder has, for each of its runs, what that run's own report would hold. */
function reported(name) {
  const found = report.runs ? report.runs.find((run) => run.name === name)?.contents : report;
  if (!found) throw Object.assign(new Error("This report has no such run. Choose one from the list."), { status: 404 });
  return found;
}

const asReported = ({ name, outline }) => ({ ...outline, name, state: outline.state === "running" ? "unfinished" : outline.state });

export const source = report
  ? {
      runs: async () => ({ folder: report.name, single: !report.runs, serving: false, runs: report.runs?.map(asReported) ?? [] }),
      progress: async ({ run, stage }) => storedProgress(reported(run), stage),
      details: async (run) => reported(run).details,
      comparison: async (runs, by) => report.comparisons.find((it) => it.by === by) ?? report.comparisons[0],
    }
  : {
      runs: askForSite,
      progress: (query) => askOrRecall("progress", query, (left) => storedProgress(left, query.stage)),
      details: (run) => askOrRecall("details", { run }, (left) => left.details),
      comparison: (runs, by) => ask("comparison", {}, { method: "POST", body: JSON.stringify({ runs, by }) }),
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
  addEventListener("ending", now, { signal });
  now();
  return now;
}
