// Switching between the views, and polling for them while the tab can be seen.

import { explain, fetchJson } from "./api.js";
import { byId, patch } from "./dom.js";
import { loadModels } from "./models.js";
import { showOutage, showSnapshot } from "./overview.js";
import { noteFleet } from "./playground.js";

const FLEET_INTERVAL = 1000;
const MODELS_INTERVAL = 5000;

function showView() {
  const current = location.hash === "#/playground" ? "playground" : "overview";
  for (const link of document.querySelectorAll("nav a")) {
    const view = link.hash.slice("#/".length);
    byId(view).hidden = view !== current;
    link.ariaCurrent = view === current ? "page" : null;
    if (view === current) document.title = `${link.textContent} · Tailrace`;
  }
}

async function readFleet() {
  let snapshot;
  try {
    snapshot = await fetchJson("v1/fleet", { patience: 10 });
  } catch (error) {
    showLink(error.status === 503 ? "Unavailable" : "Offline", "bad");
    showOutage(explain(error));
    return noteFleet(null);
  }
  showLink("Live", "good");
  showSnapshot(snapshot);
  await noteFleet(snapshot);
}

function showLink(word, tone) {
  patch(byId("link"), word);
  byId("link").className = `link ${tone}`;
}

/** One call at a time, so that a slow gateway is not sent more. */
async function poll(read, interval) {
  for (;;) {
    while (document.hidden) {
      await new Promise((wake) =>
        document.addEventListener("visibilitychange", wake, { once: true }),
      );
    }
    await read().catch(reportError);
    await new Promise((wake) => setTimeout(wake, interval));
  }
}

addEventListener("hashchange", showView);
showView();
poll(readFleet, FLEET_INTERVAL);
poll(loadModels, MODELS_INTERVAL);
