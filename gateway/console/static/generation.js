// One chat completion, followed to its end through lost connections and lost gateways.

import { Refusal, request } from "./api.js";
import { readEvents } from "./sse.js";

const PAUSE = 500;
const LONGEST_OUTAGE = 120_000;
const CANCEL_ATTEMPTS = 4;

const pause = () => new Promise((resolve) => setTimeout(resolve, PAUSE));

export class Generation {
  #body;
  #name = { "Idempotency-Key": crypto.getRandomValues(new Uint32Array(4)).join("-") };
  #stopping = new AbortController();
  #lastEvent = null;
  id = null; // Known once a worker has accepted the request.

  constructor(body) {
    this.#body = { ...body, stream: true, stream_options: { include_usage: true } };
  }

  get isStopped() {
    return this.#stopping.signal.aborted;
  }

  /** Yields `{chunk, worker}`, and `{outage}` as the connection goes and comes back. */
  async *updates() {
    let lostAt = null;
    while (!this.isStopped) {
      try {
        const response = await this.#connect();
        if (lostAt) yield { outage: false };
        lostAt = null;
        if (response.status === 204) return;
        for await (const { data, id, worker } of readEvents(response)) {
          if (data === "[DONE]") return;
          const chunk = JSON.parse(data);
          // An error without an id ends only this connection.
          if (chunk.error) throw new Refusal(chunk.error.message, { isPassing: !id });
          this.#lastEvent = id;
          yield { chunk, worker };
        }
      } catch (error) {
        if (this.isStopped) return;
        const isFinal = error instanceof Refusal && !error.isPassing;
        if (isFinal || (lostAt && Date.now() - lostAt > LONGEST_OUTAGE)) throw error;
      }
      if (!lostAt) yield { outage: true };
      lostAt ??= Date.now();
      await pause();
    }
  }

  /** A resumable job outlives its connection, so hanging up is not enough. */
  async stop() {
    this.#stopping.abort();
    // The cancellation may overtake the request itself, or find the gateway away.
    for (let attempt = 0; attempt < CANCEL_ATTEMPTS; attempt++) {
      const options = { method: "DELETE", headers: this.#name, keepalive: true };
      if (await request("v1/streams", options).catch(() => null)) return;
      await pause();
    }
  }

  async #connect() {
    const signal = this.#stopping.signal;
    const headers = { "X-Show-Workers": "true" };
    if (this.id) {
      if (this.#lastEvent) headers["Last-Event-ID"] = this.#lastEvent;
      return request(`v1/streams/${this.id}`, { headers, signal });
    }
    Object.assign(headers, this.#name, { "X-Resumable": "true" });
    const response = await request("v1/chat/completions", { body: this.#body, headers, signal });
    this.id = response.headers.get("X-Request-Id");
    return response;
  }
}
