// The playground's settings, as the fields of a request.

import { Refusal, explain, fetchJson } from "./api.js";
import { byId, el, patch } from "./dom.js";
import { count } from "./format.js";

const EXAMPLE = [
  {
    type: "function",
    function: {
      name: "weather",
      description: "Today's weather in a city.",
      parameters: { type: "object", properties: { city: { type: "string" } }, required: ["city"] },
    },
  },
];

let models = [];

/** Throws a `Refusal` that names the setting which cannot be sent. */
export function requestFor(messages) {
  const [model, system, thinking] = ["model", "system", "thinking"].map((id) => byId(id).value);
  if (!model) throw new Refusal("No model is served yet. Start a worker.");
  const body = { model, messages, tools: tools() };
  if (system.trim()) body.messages = [{ role: "system", content: system }, ...messages];
  if (thinking) body.thinking = { type: thinking };
  for (const input of byId("sampling").querySelectorAll("input")) {
    if (!input.validity.valid) {
      throw new Refusal(`${input.labels[0].textContent.trim()}: ${input.validationMessage}`);
    }
    if (input.value) body[input.name] = input.valueAsNumber;
  }
  return body;
}

export async function loadModels() {
  const picker = byId("model");
  try {
    models = (await fetchJson("v1/models", { patience: 10 })).data;
  } catch (error) {
    if (!models.length) patch(byId("model-note"), explain(error));
    return;
  }
  const chosen =
    models.find(({ id }) => id === picker.value) ?? models.find((model) => model.max_model_len);
  patch(picker, ...models.map(({ id }) => el("option", { value: id }, id)));
  if (chosen && picker.value !== chosen.id) picker.value = chosen.id;
  describeModel();
}

function describeModel() {
  const model = models.find(({ id }) => id === byId("model").value);
  const length = model?.max_model_len;
  const note = length ? `Context of ${count(length)} tokens` : "No worker has announced it yet.";
  patch(byId("model-note"), model ? note : "No model is served yet. Start a worker.");
}

function tools() {
  const text = byId("tools").value;
  try {
    return text.trim() ? [JSON.parse(text)].flat() : undefined;
  } catch (error) {
    throw new Refusal(`The tools are not valid JSON: ${error.message}`);
  }
}

byId("model").addEventListener("change", describeModel);
byId("example").addEventListener("click", () => {
  byId("tools").value = JSON.stringify(EXAMPLE, null, 2);
  byId("tools").dispatchEvent(new Event("input", { bubbles: true }));
});
