// Switching between the views, and polling for them while the tab can be seen.

import { explain, fetchJson } from "./api.js";
import { byId, patch } from "./dom.js";
import { loadModels } from "./models.js";
import { showOutage, showSnapshot } from "./overview.js";
import { noteFleet } from "./playground.js";
import { loadUsage } from "./usage.js";

const FLEET_INTERVAL = 1000;
const SLOW_INTERVAL = 5000;
const FORBIDDEN_INTERVAL = 30_000; // The key file may give the key another role.

let isForbidden = false; // The key's role shows it neither the fleet nor usage.

function showView() {
  const current =
    ["playground", "usage"].find((view) => location.hash === `#/${view}`) ?? "overview";
  const isBarred = isForbidden && current !== "playground";
  byId("forbidden").hidden = !isBarred;
  for (const link of document.querySelectorAll("nav a")) {
    const view = link.hash.slice("#/".length);
    byId(view).hidden = view !== current || isBarred;
    link.ariaCurrent = view === current ? "page" : null;
    if (view === current) document.title = `${link.textContent} · Tailrace`;
  }
  loadUsage();
}

function setForbidden(forbidden) {
  if (forbidden === isForbidden) return;
  isForbidden = forbidden;
  showView();
}

async function readFleet() {
  let snapshot;
  try {
    snapshot = await fetchJson("v1/fleet", { patience: 10 });
  } catch (error) {
    const isTheGateways = Boolean(error.code); // A proxy's own refusal has no code.
    if (error.status === 403 && isTheGateways) {
      setForbidden(true);
      return showLink("Connected", "good");
    }
    showLink(error.status === 503 ? "Unavailable" : "Offline", "bad");
    showOutage(explain(error));
    return noteFleet(null);
  }
  setForbidden(false);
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
    await new Promise((wake) => setTimeout(wake, interval()));
  }
}

addEventListener("hashchange", showView);
showView();
poll(readFleet, () => (isForbidden ? FORBIDDEN_INTERVAL : FLEET_INTERVAL));
poll(loadModels, () => SLOW_INTERVAL);
poll(loadUsage, () => SLOW_INTERVAL);
