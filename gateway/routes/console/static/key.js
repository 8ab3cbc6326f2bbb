// The API key: asking for it, and keeping it for as long as the tab is open.

import { byId } from "./dom.js";
import { recall, remember } from "./storage.js";

let key = recall("key");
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
  remember("key", key);
  byId("forget").hidden = !key;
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
  remember("key", ""); // The page still needs it on its way out, to cancel a running job.
  location.reload(); // What the key has shown goes with it.
});
