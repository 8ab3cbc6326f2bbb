// The playground's settings, as the fields of a request.

import { Refusal } from "./api.js";
import { byId } from "./dom.js";
import { NO_MODEL } from "./models.js";

const EXAMPLE = {
  type: "function",
  function: {
    name: "weather",
    description: "Today's weather in a city.",
    parameters: {
      type: "object",
      properties: { city: { type: "string" } },
      required: ["city"],
      additionalProperties: false,
    },
  },
};

/** Throws a `Refusal` that names the setting which cannot be sent. */
export function requestFor(messages) {
  const [model, system, thinking] = ["model", "system", "thinking"].map((id) => byId(id).value);
  if (!model) throw new Refusal(NO_MODEL, { isPassing: true });
  const body = { model, messages };
  const declared = tools();
  if (declared.length) Object.assign(body, { tools: declared, ...toolChoice(messages) });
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

function tools() {
  const text = byId("tools").value;
  try {
    return text.trim() ? [JSON.parse(text)].flat() : [];
  } catch (error) {
    throw new Refusal(`The tools are not valid JSON: ${error.message}`);
  }
}

function toolChoice(messages) {
  const choice = byId("tool-choice").value;
  if (choice !== "first") return { tool_choice: choice };
  if (messages.some((message) => message.tool_calls)) return { tool_choice: "auto" };
  return { tool_choice: "required", parallel_tool_calls: false }; // Or a small model repeats it.
}

/** Adds it after the typed tools. A small model seldom calls a tool unless it must. */
function addExample() {
  const typed = tools();
  if (!typed.some((tool) => tool?.function?.name === EXAMPLE.function.name)) {
    byId("tools").value = JSON.stringify([...typed, EXAMPLE], null, 2);
  }
  byId("tool-choice").value = "first";
  byId("tools").dispatchEvent(new Event("input", { bubbles: true }));
}

byId("example").addEventListener("click", () => {
  try {
    addExample();
  } catch (error) {
    byId("tools-problem").textContent = `${error.message}. Mend or delete them to add the example.`;
  }
});
byId("tools").addEventListener("input", () => (byId("tools-problem").textContent = ""));
