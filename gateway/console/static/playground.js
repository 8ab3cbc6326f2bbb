// The conversation: sending a turn, following its reply, stopping, and starting again.

import { explain } from "./api.js";
import { asMessages, draft, setDraft, thumbnail } from "./composer.js";
import { byId, el } from "./dom.js";
import { Generation } from "./generation.js";
import { watchPrompt } from "./prompt.js";
import { Reply } from "./reply.js";
import { followEnd } from "./scrolling.js";
import { requestFor } from "./settings.js";

let history = [];
let previous = null; // The last reply, whose calls may await their results.
let running = null;

const additions = () => [...(previous?.results ?? []), ...asMessages(draft())];
const nextRequest = () => requestFor([...history, ...additions()]);
const refreshPrompt = watchPrompt(nextRequest);
const scrollToEnd = followEnd(byId("transcript"), byId("turns"));
const announce = (text) => (byId("progress").textContent = text);

async function send() {
  if (running || !additions().length) return;
  byId("problem").textContent = "";
  let body;
  try {
    body = nextRequest();
  } catch (error) {
    byId("problem").textContent = error.message;
    return;
  }
  const before = { history, previous, draft: draft() };
  const reply = new Reply(body.model);
  const turns = [...asMessages(draft()).map(() => userTurn(draft())), reply.element];
  [history, previous] = [[...history, ...additions()], null];
  setDraft({});
  byId("turns").append(...turns);
  scrollToEnd();

  const generation = new Generation(body);
  setRunning(generation);
  const problem = await follow(generation, reply).catch(explain);
  setRunning(null);

  const { id, isStopped } = generation;
  if (reply.hasBegun || !(isStopped || problem)) {
    before.previous?.seal();
    announce(reply.end({ id, isStopped, problem }));
    [history, previous] = [[...history, reply.message], reply];
    // Unless the user has moved on, what comes next is the first call's result.
    if (document.activeElement === byId("message") && !draft().text) {
      reply.element.querySelector("textarea")?.focus();
    }
  } else {
    // Nothing came of it, so the user gets back what they wrote, to mend and send again.
    ({ history, previous } = before);
    turns.forEach((turn) => turn.remove());
    const text = [before.draft.text, draft().text].filter(Boolean).join("\n");
    setDraft({ text, pictures: [...before.draft.pictures, ...draft().pictures] });
    byId("problem").textContent = problem ?? "";
    announce("The message was not sent.");
  }
  refreshPrompt();
}

async function follow(generation, reply) {
  announce("Waiting for the reply.");
  for await (const { chunk, worker, outage } of generation.updates()) {
    if (worker && reply.noteWorker(worker)) announce("Another worker took the reply over.");
    if (chunk) reply.add(chunk);
    else {
      reply.noteOutage(outage);
      announce(outage ? "The connection was lost. Reconnecting." : "Reconnected.");
    }
  }
}

function userTurn({ text, pictures }) {
  const album = pictures.length > 0 && el("div.album", {}, ...pictures.map(thumbnail));
  const said = text.trim() && el("div.text", { dir: "auto" }, text);
  return el("li.turn.user", {}, el("h3", {}, "You"), el("div.blocks", {}, album, said));
}

function setRunning(generation) {
  // A button that is about to go must not take the focus with it.
  if (document.activeElement.matches("#send, #stop, #clear, .go-on, .result *")) {
    byId("message").focus();
  }
  running = generation;
  byId("send").hidden = byId("clear").disabled = Boolean(running);
  byId("stop").hidden = !running;
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
byId("stop").addEventListener("click", () => running?.stop());
byId("clear").addEventListener("click", () => {
  [history, previous] = [[], null];
  byId("turns").replaceChildren();
  byId("problem").textContent = "";
  byId("message").focus();
  refreshPrompt();
});
byId("playground").addEventListener("input", refreshPrompt);
byId("playground").addEventListener("keydown", (event) => {
  if (event.isComposing) return;
  if (event.key === "Escape") running?.stop();
  if (
    event.key === "Enter" &&
    !event.shiftKey &&
    event.target.matches("#message, .result :read-write")
  ) {
    event.preventDefault();
    const nextResult = event.target.closest(".call")?.nextElementSibling?.querySelector("textarea");
    if (nextResult) nextResult.focus();
    else send();
  }
});
addEventListener("pagehide", () => running?.stop());
