// Cancelling jobs. A resumable job outlives its connection, so hanging up is not enough.

import { pause, request } from "./api.js";
import { byId, patch } from "./dom.js";
import { recall, remember } from "./storage.js";

const LOOKS = 4; // For a job that is not there: a cancellation may overtake its request.
const NOTICE = "A stopped job may still be running. It will be cancelled once the gateway answers.";

const pending = new Map(); // From a job's idempotency key to whether its cancellation is held up.

/** Resolves once a gateway has confirmed that the job is over. It goes on after a reload. */
export async function cancel(key) {
  const options = { method: "DELETE", headers: { "Idempotency-Key": key }, keepalive: true };
  pending.set(key, false);
  publish();
  for (let looks = 0; ; await pause()) {
    try {
      await request("v1/streams", { ...options, patience: 5 });
      break;
    } catch (error) {
      const isUnknown = error.code === "not_found"; // A proxy's own 404 has no code.
      if (isUnknown && ++looks === LOOKS) break;
      pending.set(key, !isUnknown);
      publish();
    }
  }
  pending.delete(key);
  publish();
}

function publish() {
  remember("cancellations", [...pending.keys()].join(" "));
  patch(byId("cancelling"), ...([...pending.values()].includes(true) ? [NOTICE] : []));
}

recall("cancellations").split(" ").filter(Boolean).forEach(cancel);
