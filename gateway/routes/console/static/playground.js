// The conversation: sending a turn, following its reply, stopping, and starting again.

import { explain } from "./api.js";
import { asMessages, draft, setDraft, thumbnail } from "./composer.js";
import { byId, el } from "./dom.js";
import { Generation } from "./generation.js";
import { holdModel, updateModels } from "./models.js";
import { watchPrompt } from "./prompt.js";
import { Reply } from "./reply.js";
import { followEnd } from "./scrolling.js";
import { requestFor } from "./settings.js";

let history = [];
let previous = null; // The last reply, whose calls may await their results.
let running = null; // Of `{generation, reply}`.
let isProblemPassing = false;

const additions = () => [...(previous?.results ?? []), ...asMessages(draft())];
const nextRequest = () => requestFor([...history, ...additions()]);
const refreshPrompt = watchPrompt(nextRequest);
const scrollToEnd = followEnd(byId("transcript"), byId("turns"));
const stop = () => running?.generation.stop();
const announce = (text) => (byId("progress").textContent = text);

/** `snapshot` is null during an outage. What the page has said of one goes when it is over. */
export async function noteFleet(snapshot) {
  if (await updateModels(snapshot)) {
    if (isProblemPassing) showProblem(null);
    refreshPrompt();
  }
  running?.reply.noteFleet(snapshot);
}

function showProblem(error) {
  byId("problem").textContent = error ? explain(error) : "";
  isProblemPassing = Boolean(error) && (error.isPassing || error.status === 503);
}

async function send() {
  if (running || !additions().length) return;
  showProblem(null);
  let body;
  try {
    body = nextRequest();
  } catch (error) {
    return showProblem(error);
  }
  const before = { history, previous, draft: draft() };
  const reply = new Reply(body.model);
  const turns = [...asMessages(draft()).map(() => userTurn(draft())), reply.element];
  [history, previous] = [[...history, ...additions()], null];
  setDraft({});
  byId("turns").append(...turns);
  scrollToEnd();

  const generation = new Generation(body);
  setRunning({ generation, reply });
  before.previous?.seal(true);
  holdModel(true);
  const failure = await follow(generation, reply).catch((error) => error);
  setRunning(null);

  const { id, isStopped, cancelled } = generation;
  if (reply.hasBegun || !(isStopped || failure)) {
    announce(reply.end({ id, isStopped, cancelled, problem: failure && explain(failure) }));
    [history, previous] = [[...history, reply.message], reply];
    // Unless the user has moved on, what comes next is the first call's result.
    if (document.activeElement.matches("#message, body") && !draft().text) {
      reply.element.querySelector("textarea")?.focus();
    }
  } else {
    // Nothing came of it, so the user gets back what they wrote, to mend and send again.
    ({ history, previous } = before);
    previous?.seal(false);
    holdModel(history.length > 0);
    turns.forEach((turn) => turn.remove());
    const text = [before.draft.text, draft().text].filter(Boolean).join("\n");
    setDraft({ text, images: [...before.draft.images, ...draft().images] });
    showProblem(failure);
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

function userTurn({ text, images }) {
  const thumbnails = images.length > 0 && el("div.thumbnails", {}, ...images.map(thumbnail));
  const said = text.trim() && el("div.text", { dir: "auto" }, text);
  return el("li.turn.user", {}, el("h3", {}, "You"), el("div.blocks", {}, thumbnails, said));
}

/** Send and Stop have a place each, so that a second or a late click never meets the other. */
function setRunning(turn) {
  // A button that is about to be disabled must not take the focus with it.
  if (document.activeElement.matches("#send, #stop, #clear, .go-on, .result *")) {
    byId("message").focus();
  }
  running = turn;
  byId("send").disabled = byId("clear").disabled = Boolean(running);
  byId("stop").disabled = !running;
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
byId("stop").addEventListener("click", stop);
byId("clear").addEventListener("click", () => {
  [history, previous] = [[], null];
  byId("turns").replaceChildren();
  showProblem(null);
  holdModel(false);
  byId("message").focus();
  refreshPrompt();
});
byId("playground").addEventListener("input", refreshPrompt);
byId("settings").addEventListener("input", () => showProblem(null));
byId("playground").addEventListener("keydown", (event) => {
  if (event.isComposing) return;
  if (
    event.key === "Enter" &&
    !event.shiftKey &&
    event.target.matches("#message, .result :read-write")
  ) {
    event.preventDefault();
    if (event.repeat) return; // A key that is held would answer each call with nothing.
    const nextResult = event.target.closest(".call")?.nextElementSibling?.querySelector("textarea");
    if (nextResult) nextResult.focus();
    else send();
  }
});
addEventListener("keydown", ({ key, isComposing }) => key === "Escape" && !isComposing && stop());
addEventListener("pagehide", stop);
