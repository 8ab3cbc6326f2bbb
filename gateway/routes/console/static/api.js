// Requests to the gateway that served this page, under whatever prefix it was served.

import { askForKey, currentKey } from "./key.js";

const ROOT = new URL("..", import.meta.url);

/** An error that the gateway, or a proxy before it, has answered with. */
export class Refusal extends Error {
  constructor(message, { status = 0, code = null, isPassing = false } = {}) {
    super(message);
    this.status = status;
    this.code = code;
    this.isPassing = isPassing;
  }
}

/** `patience` is the seconds to wait for a reply. Time spent asking for the key does not count. */
export async function request(path, { body, headers, patience, ...options } = {}) {
  for (;;) {
    const key = currentKey();
    const response = await fetch(new URL(path, ROOT), {
      method: body ? "POST" : "GET",
      body: body && JSON.stringify(body),
      // Not `Authorization`, which a proxy's own login may need.
      headers: { ...headers, "Content-Type": "application/json", "X-Api-Key": key },
      cache: "no-store",
      signal: patience && AbortSignal.timeout(1000 * patience),
      ...options,
    });
    if (response.ok) return response;
    if (response.status !== 401) throw await refusal(response);
    await askForKey(key);
  }
}

export const fetchJson = async (path, options) => (await request(path, options)).json();

/** Between two attempts at a request. */
export const pause = () => new Promise((resolve) => setTimeout(resolve, 500));

export const explain = (error) =>
  error instanceof Refusal ? error.message : "The gateway cannot be reached.";

async function refusal(response) {
  const { status, headers } = response;
  const body = await response.json().catch(() => null);
  const isPassing = status >= 502 && status <= 504 && headers.get("X-Should-Retry") !== "false";
  return new Refusal(body?.error?.message ?? `The server answered ${status}.`, {
    status,
    code: body?.error?.code,
    isPassing,
  });
}
