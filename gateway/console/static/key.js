// The API key: asking for it, and keeping it for as long as the tab is open.

import { byId } from "./dom.js";

// Deployments behind different prefixes of one host must not be sent each other's keys.
const SLOT = `tailrace key ${location.pathname}`;

let key = stored((storage) => storage.getItem(SLOT)) ?? "";
let asking = null;
let returnTo = null;

export const currentKey = () => key;

/** Resolves once there is another key to try than `refused`. */
export function askForKey(refused) {
  if (!asking && refused === key) {
    asking = Promise.withResolvers();
    returnTo = document.activeElement;
    byId("key-problem").textContent = refused && "The gateway refused that key.";
    keep("");
    showGate(true);
    byId("key").focus();
  }
  return asking?.promise;
}

function keep(value) {
  key = value;
  stored((storage) => (key ? storage.setItem(SLOT, key) : storage.removeItem(SLOT)));
  byId("forget").hidden = !key;
}

function stored(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null; // Storage is blocked, so the key lasts until the next reload.
  }
}

function showGate(shown) {
  byId("gate").hidden = !shown;
  byId("views").hidden = shown;
  document.body.classList.toggle("locked", shown);
}

byId("gate").addEventListener("submit", (event) => {
  event.preventDefault();
  const typed = byId("key").value.trim();
  if (!/^[ -~]+$/.test(typed)) {
    byId("key-problem").textContent = "A browser can only send a key of plain ASCII characters.";
    return;
  }
  keep(typed);
  byId("key").value = "";
  showGate(false);
  (byId("views").contains(returnTo) ? returnTo : byId("views")).focus();
  asking.resolve();
  asking = null;
});

byId("forget").hidden = !key;
byId("forget").addEventListener("click", () => {
  keep("");
  location.reload(); // What the key has shown goes with it.
});
