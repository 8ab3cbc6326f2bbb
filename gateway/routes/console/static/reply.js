// The assistant's turn: its reasoning, text and calls as they stream, and where workers changed.

import { el, facts, patch } from "./dom.js";
import { count, duration, plural, rate, shortId } from "./format.js";
import { hasWorker } from "./models.js";

const ENDINGS = { length: "Cut off at the token limit.", stopped: "Stopping…" };

export class Reply {
  #blocks = el("div.blocks", {});
  #state = el("p.state", {});
  #model;
  #isCutOff = false; // From the gateway.
  #isStalled = false; // The gateway or Redis has failed to answer since the last piece.
  #isOrphaned = false; // The worker that wrote the last piece has gone.
  #open = null; // The block that the last piece went to.
  #marks = []; // They wait for the next piece, which may open another block.
  #text = { content: "", reasoning_content: "" };
  #calls = [];
  #workers = [];
  #times = { sent: performance.now() };
  #usage = null;
  #finish = null;

  constructor(model) {
    this.#model = model;
    const speaker = el("h3", {}, "Assistant ", el("span.model", {}, model));
    this.element = el(
      "li.turn.assistant",
      { "aria-busy": true },
      speaker,
      this.#blocks,
      this.#state,
    );
    this.#showState();
  }

  get hasBegun() {
    return Boolean(this.#open);
  }

  /** The turn as the next request repeats it. */
  get message() {
    const tool_calls = this.#calls.map(({ id, name, text }) => ({
      id,
      type: "function",
      function: { name, arguments: text },
    }));
    return { role: "assistant", ...this.#text, ...(tool_calls.length && { tool_calls }) };
  }

  /** What the user has typed under each call, as messages. */
  get results() {
    return this.#calls.map(({ id, result }) => ({
      role: "tool",
      tool_call_id: id,
      content: result.value,
    }));
  }

  /** Returns whether another worker has taken the stream over. */
  noteWorker(worker) {
    const last = this.#workers.at(-1);
    if (worker === last) return false;
    this.#workers.push(worker);
    if (!last) return false;
    const title = `Worker ${worker} took over from ${last} here`;
    this.#marks.push(el("span.mark.takeover", { title }, `worker ${shortId(worker)} took over`));
    return true;
  }

  noteOutage(isOut) {
    this.#isCutOff = isOut;
    if (!isOut && this.#open) this.#marks.push(el("span.mark.resumed", {}, "reconnected"));
    this.#showState();
  }

  /** `snapshot` is null during an outage, which a stream that has only stalled does not show. */
  noteFleet(snapshot) {
    this.#isStalled = !snapshot;
    if (!snapshot) return this.#showState();
    const last = this.#workers.at(-1);
    this.#isOrphaned = Boolean(last) && !snapshot.workers.some(({ id }) => id === last);
    // A repeated request gets no headers until a worker has read it, so only this ends its outage.
    if (!this.#open) this.#isCutOff = false;
    this.#showState();
  }

  add({ choices: [choice], usage }) {
    const { reasoning_content, content, tool_calls = [] } = choice?.delta ?? {};
    this.#usage = usage ?? this.#usage;
    this.#finish = choice?.finish_reason ?? this.#finish;
    if (reasoning_content) this.#say("reasoning_content", reasoning_content);
    if (content) this.#say("content", content);
    tool_calls.forEach((piece) => this.#call(piece));
  }

  /** Returns a sentence about how it ended. */
  end({ id, isStopped, cancelled, problem }) {
    this.#open?.body.append(...this.#marks.splice(0));
    this.#withdrawUnfinishedCall();
    cancelled?.then(() => (this.#state.textContent = "Stopped."));
    this.element.removeAttribute("aria-busy");
    const ending = ENDINGS[isStopped ? "stopped" : this.#finish];
    this.#state.className = problem ? "problem" : "ending";
    this.#state.textContent = problem ?? ending ?? (this.#open ? "" : "The model said nothing.");
    this.element.append(this.#facts(id));
    for (const { card, name, result } of this.#calls) {
      card.append(el("label.result", {}, el("span", {}, `Result of ${name}`), result));
    }
    if (this.#calls.length) {
      this.#blocks.append(el("button.primary.go-on", { form: "composer" }, "Send results"));
    }
    const asks = this.#calls.length && `The model made ${plural(this.#calls.length, "tool call")}.`;
    return this.#state.textContent || asks || "The reply is complete.";
  }

  /** Once the results have been sent, they are part of the conversation. */
  seal(isSealed) {
    for (const { result } of this.#calls) result.readOnly = isSealed;
    this.element.querySelector(".go-on")?.toggleAttribute("hidden", isSealed);
  }

  #showState() {
    let state = this.#open ? "Writing…" : "Waiting for a worker…";
    if (this.#isOrphaned) state = "Its worker has gone. Waiting for another…";
    if ((this.#isOrphaned || !this.#open) && !hasWorker(this.#model)) {
      state = "No worker serves this model. Waiting for one to start…";
    }
    if (this.#isStalled) state = "The server does not answer. Waiting for it…";
    patch(this.#state, this.#isCutOff ? "The connection was lost. Reconnecting…" : state);
  }

  /** A call whose arguments were cut short takes no result, and is left out of later requests. */
  #withdrawUnfinishedCall() {
    const hasEndedEarly = !this.#finish || this.#finish === "length";
    if (!hasEndedEarly || this.#open?.holds !== "call" || isJson(this.#calls.at(-1).text)) return;
    const { card } = this.#calls.pop();
    card.classList.add("unfinished");
    card.append(el("p", {}, "This call is unfinished, so it is left out of the conversation."));
  }

  #say(field, text) {
    this.#text[field] += text;
    if (this.#open?.holds !== field) {
      const body = el("div.text", { dir: "auto" });
      const summary = el("summary", {}, "Reasoning");
      const isAnswer = field === "content";
      this.#blocks.append(isAnswer ? body : el("details.reasoning", { open: "" }, summary, body));
      this.#open = { holds: field, body };
    }
    this.#write(text);
  }

  #call({ index, id, function: { name, arguments: text = "" } }) {
    if (!this.#calls[index]) {
      const body = el("pre.arguments", {});
      const card = el("div.call", {}, el("p", {}, "Tool call ", el("code", {}, name)), body);
      this.#calls[index] = { id, name, text: "", card, result: el("textarea.code", { rows: 1 }) };
      this.#blocks.append(card);
      this.#open = { holds: "call", body };
    }
    this.#calls[index].text += text;
    this.#write(text);
  }

  #write(text) {
    const { body } = this.#open;
    body.append(...this.#marks.splice(0));
    if (body.lastChild instanceof Text) body.lastChild.appendData(text);
    else body.append(text);
    this.#times.last = performance.now();
    this.#times.first ??= this.#times.last;
    this.#isOrphaned = this.#isStalled = false;
    this.#showState();
  }

  #facts(id) {
    const { sent, first, last } = this.#times;
    const usage = this.#usage;
    const part = (tokens, what) => (tokens ? ` (${count(tokens)} ${what})` : "");
    const values = {
      Prompt:
        usage &&
        plural(usage.prompt_tokens, "token") +
          part(usage.prompt_tokens_details?.cached_tokens, "cached"),
      Output:
        usage &&
        plural(usage.completion_tokens, "token") +
          part(usage.completion_tokens_details?.reasoning_tokens, "reasoning"),
      "First token": first && duration((first - sent) / 1000),
      // A reply that came in one piece says nothing about speed.
      Speed:
        usage &&
        last - first > 100 &&
        `${rate((1000 * (usage.completion_tokens - 1)) / (last - first))} tokens/s`,
      Total: duration((performance.now() - sent) / 1000),
      Worker: this.#workers.map(shortId).join(" → "),
      Request: id,
    };
    return el("dl.facts", {}, ...facts(values));
  }
}

function isJson(text) {
  try {
    JSON.parse(text);
    return true;
  } catch {
    return false;
  }
}
