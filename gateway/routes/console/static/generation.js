// One chat completion, followed to its end through lost connections and lost gateways.

import { Refusal, pause, request } from "./api.js";
import { cancel } from "./cancellations.js";
import { readEvents } from "./sse.js";

const LONGEST_OUTAGE = 120_000;
const GAVE_UP = "The connection was lost for over two minutes, so the page gave up.";

export class Generation {
  #body;
  #key = crypto.getRandomValues(new Uint32Array(4)).join("-");
  #stopping = new AbortController();
  #lastEvent = null;
  id = null; // Known once a worker has accepted the request.
  cancelled = null; // After `stop`, a promise that the job has ended.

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
        if (isFinal || (lostAt && Date.now() - lostAt > LONGEST_OUTAGE)) {
          if (this.id || lostAt) cancel(this.#key); // The job may run on, with nobody to read it.
          throw isFinal ? error : new Refusal(GAVE_UP, { isPassing: true });
        }
      }
      yield { outage: true };
      lostAt ??= Date.now();
      await pause();
    }
  }

  stop() {
    this.#stopping.abort();
    this.cancelled ??= cancel(this.#key);
  }

  async #connect() {
    const signal = this.#stopping.signal;
    const headers = { "X-Show-Workers": "true" };
    if (this.id) {
      if (this.#lastEvent) headers["Last-Event-ID"] = this.#lastEvent;
      return request(`v1/streams/${this.id}`, { headers, signal });
    }
    Object.assign(headers, { "Idempotency-Key": this.#key, "X-Resumable": "true" });
    const response = await request("v1/chat/completions", { body: this.#body, headers, signal });
    this.id = response.headers.get("X-Request-Id");
    return response;
  }
}
