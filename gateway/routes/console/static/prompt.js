// The rendered prompt: what the model's template makes of the next request.

import { explain, fetchJson } from "./api.js";
import { byId, patch } from "./dom.js";
import { hasWorker } from "./models.js";

const WAITING = "Waiting for a worker to render it…";
const SETTLING = 300; // Each rendering is a job for a worker, so typing must pause first.

/** Returns a function that renders `nextRequest()` again, if the panel is open. */
export function watchPrompt(nextRequest) {
  const [panel, toggle, output] = ["prompt-panel", "show-prompt", "prompt"].map(byId);
  let timer, latest;

  function show(text, isNote) {
    output.classList.toggle("note", isNote);
    patch(output, text);
  }

  async function render() {
    latest?.abort();
    const { signal } = (latest = new AbortController());
    try {
      const body = nextRequest();
      if (!body.messages.length) return show("Write a message to see its prompt.", true);
      if (!hasWorker(body.model)) return show(WAITING, true);
      show((await fetchJson("apply-template", { body, signal })).prompt, false);
    } catch (error) {
      if (!signal.aborted) show(explain(error), true);
    }
  }

  toggle.addEventListener("click", () => {
    panel.hidden = !panel.hidden;
    toggle.setAttribute("aria-expanded", !panel.hidden);
    if (panel.hidden) return;
    show(WAITING, true);
    render();
  });

  return () => {
    clearTimeout(timer);
    if (!panel.hidden) timer = setTimeout(render, SETTLING);
  };
}
