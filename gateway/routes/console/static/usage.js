// The usage view: what each key used, in all and by day and model.

import { explain, fetchJson } from "./api.js";
import { byId, patch } from "./dom.js";
import * as tables from "./tables.js";

const FIGURES = ["requests", "prompt_tokens", "cached_tokens", "completion_tokens"];
const period = byId("period");

export async function loadUsage() {
  if (byId("usage").hidden) return;
  const days = period.value;
  try {
    const { usage } = await fetchJson(`v1/usage?days=${days}`, { patience: 10 });
    if (days !== period.value) return; // The answer for the new period is on its way.
    patch(byId("usage-by-key"), ...tables.usageByKey(sumByKey(usage)));
    patch(byId("usage-by-day"), ...tables.usageByDay(usage.toSorted(newestFirst)));
    patch(byId("usage-problem"));
  } catch (error) {
    patch(byId("usage-problem"), explain(error));
  }
}

const newestFirst = (a, b) => b.day.localeCompare(a.day);

function sumByKey(usage) {
  const sum = (rows, figure) => [figure, rows.reduce((all, row) => all + row[figure], 0)];
  return [...Map.groupBy(usage, ({ key }) => key)].map(([key, rows]) => ({
    key,
    ...Object.fromEntries(FIGURES.map((figure) => sum(rows, figure))),
  }));
}

period.addEventListener("change", loadUsage);
