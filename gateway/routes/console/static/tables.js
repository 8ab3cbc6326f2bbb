// The console's tables. Each is a list of columns: a heading, a cell for a row, and a class.

import { el, prose } from "./dom.js";
import { UNKNOWN, age, bytes, count, percent, plural } from "./format.js";

const TONES = {
  busy: "active",
  draining: "warn",
  validating: "active",
  in_progress: "active",
  finalizing: "active",
  completed: "good",
  cancelling: "warn",
  expired: "warn",
  failed: "bad",
  up: "good",
  away: "bad",
};

const badge = (state) => el(`span.badge.${TONES[state] ?? "plain"}`, {}, state.replace("_", " "));
const aside = (text) => el("span.note", {}, text);
const flagged = (isBad, text) => el(isBad ? "strong.bad" : "span", {}, text);

function gauge(label, value, max, text) {
  const bar = el("progress", { value, max: max || 1, "aria-label": label });
  return el("span.gauge", {}, bar, el("span", {}, text));
}

export function workers({ workers }) {
  const sequences = ({ sequences: held, max_sequences: most }) => {
    const paused = held > most ? ` + ${count(held - most)} paused` : "";
    return gauge(
      "Sequences",
      held,
      most,
      `${count(Math.min(held, most))} / ${count(most)}${paused}`,
    );
  };
  const cache = ({ kv_pages_used: used, kv_pages: all }) =>
    gauge("KV cache in use", used, all, percent(used / all));
  const device = ({ device, kernels, ranks }) =>
    [device, kernels, ranks > 1 && `${ranks} ranks`].filter(Boolean).join(" · ") || UNKNOWN;
  return table(workers, "No worker is running. Start one with `tailrace worker`.", [
    ["Worker", ({ id }) => el("code", {}, id), "half"],
    ["State", ({ state }) => badge(state)],
    ["Model", ({ model }) => model, "name"],
    ["Weights", ({ system_fingerprint: id }) => (id ? el("code", {}, id) : UNKNOWN), "half"],
    ["Host", ({ host, pid }) => [host, " ", aside(`pid ${pid}`)], "name.half"],
    ["Device", device],
    ["Sequences", sequences],
    ["KV cache", cache],
    ["Uptime", ({ uptime }) => age(uptime), "number"],
  ]);
}

export function queues({ queues }, hitRate) {
  const classes = ({ waiting }) => Object.entries(waiting).filter(([, jobs]) => jobs);
  const spelled = (queue) => classes(queue).map(([name, jobs]) => `${count(jobs)} ${name}`);
  const isStuck = (queue) => !queue.workers && (queue.oldest_wait != null || queue.backlog > 0);
  return table(queues, "No model is served yet. A worker announces its model when it is ready.", [
    ["Model", ({ model }) => model, "name"],
    ["Workers", (queue) => flagged(isStuck(queue), count(queue.workers)), "number"],
    ["Running", ({ running }) => count(running), "number"],
    ["Waiting", (queue) => spelled(queue).join(", ") || "0", "number"],
    ["Oldest wait", ({ oldest_wait }) => age(oldest_wait), "number"],
    ["Batch backlog", ({ backlog }) => count(backlog), "number"],
    ["Cache hits", ({ model }) => percent(hitRate(model)), "number"],
  ]);
}

export function shards(rows) {
  const known = (read) => (shard) => (shard.is_away ? UNKNOWN : read(shard));
  const workers = ({ workers, visitors }) =>
    count(workers) + (visitors ? ` + ${count(visitors)} visiting` : "");
  const memory = ({ memory: { used, limit } }) =>
    limit ? gauge("Memory in use", used, limit, `${bytes(used)} / ${bytes(limit)}`) : bytes(used);
  return table(rows, "", [
    ["Shard", ({ name }) => name, "name.half"],
    ["State", ({ is_away }) => badge(is_away ? "away" : "up")],
    ["Master", ({ master }) => master ?? UNKNOWN, "name.half"],
    ["Workers", known(workers), "number"],
    ["Running", known(({ running }) => count(running)), "number"],
    ["Waiting", known(({ waiting }) => count(waiting)), "number"],
    ["Memory", (shard) => (shard.memory ? memory(shard) : UNKNOWN), "wide"],
  ]);
}

export function tiers(rows, totals) {
  const counted = (counter) => (tier) => count(totals[`tier_${counter}:${tier.name}`] ?? 0);
  const held = ({ used, size }) => gauge("Bytes held", used, size, `${bytes(used)} / ${bytes(size)}`);
  return table(rows, "", [
    ["Tier", ({ name }) => name, "name"],
    ["Holds", held, "wide"],
    ["Workers", ({ workers }) => count(workers), "number"],
    ["Tokens restored", counted("hit_tokens"), "number"],
    ["Evictions", counted("evictions"), "number"],
    ["Failures", counted("failures"), "number"],
  ]);
}

export function batches({ batches, time }) {
  const name = ({ id, reason }) => [el("code", {}, id), reason && el("p.note", {}, `${reason}.`)];
  const progress = ({ done, total, may_grow }) => {
    const text = `${count(done)} / ${count(total)}${may_grow ? " or more" : ""}`;
    return total ? gauge("Lines done", done, total, text) : UNKNOWN;
  };
  return table(batches, "No batches. They come through /v1/batches or Redis.", [
    ["Batch", name, "name"],
    ["Status", ({ status }) => badge(status)],
    ["Lines", progress, "wide"],
    ["Failed", ({ failed }) => flagged(failed, count(failed)), "number"],
    ["Age", ({ created }) => age(time - created), "number"],
  ]);
}

export function deadLetters({ dead_letters: letters, dead_letter_count: all, time }) {
  const listed = table(letters, "None. A request comes here if workers keep dying under it.", [
    ["Request", ({ id, model }) => [el("code", {}, id), el("p.note", {}, model)], "name.request"],
    ["Cause", ({ cause }) => cause, "name.half"],
    ["Age", (letter) => age(time - letter.time), "number"],
  ]);
  const more = `These are the newest of ${plural(all, "dead letter")}.`;
  return all > letters.length ? [...listed, el("p.empty", {}, more)] : listed;
}

const NO_USAGE = "No request was answered in this period.";
const MOST_USAGE_ROWS = 300;
const USAGE = Object.entries({
  Requests: "requests",
  "Prompt tokens": "prompt_tokens",
  "Of them cached": "cached_tokens",
  "Output tokens": "completion_tokens",
}).map(([name, field]) => [name, (row) => count(row[field]), "number"]);

export function usageByKey(rows) {
  const tokens = (row) => row.prompt_tokens + row.completion_tokens;
  const all = rows.reduce((sum, row) => sum + tokens(row), 0);
  const share = (row) => gauge("Share of tokens", tokens(row), all, percent(tokens(row) / all));
  const largestFirst = rows.toSorted((a, b) => tokens(b) - tokens(a));
  return table(largestFirst, NO_USAGE, [
    ["Key", ({ key }) => key, "name.half"],
    ...USAGE,
    ["Share of tokens", share, "wide"],
  ]);
}

export function usageByDay(rows) {
  const listed = table(rows.slice(0, MOST_USAGE_ROWS), NO_USAGE, [
    ["Day", ({ day }) => day],
    ["Key", ({ key }) => key, "name.half"],
    ["Model", ({ model }) => model, "name.half"],
    ...USAGE,
  ]);
  const more = `These are the newest of ${count(rows.length)} rows; \`tailrace usage\` prints all.`;
  return rows.length > MOST_USAGE_ROWS ? [...listed, el("p.empty", {}, ...prose(more))] : listed;
}

/** The roles are spelled out, because on a phone the style sheet stops treating it as a table. */
function table(rows, whenEmpty, columns) {
  if (!rows.length) return [el("p.empty", {}, ...prose(whenEmpty))];
  const line = (cells) => el("tr", { role: "row" }, ...cells);
  const heading = ([name, , kind = "plain"]) => el(`th.${kind}`, { role: "columnheader" }, name);
  const cell = (row, [name, read, kind = "plain"]) =>
    el(`td.${kind}`, { role: "cell", "data-label": name }, ...[read(row)].flat());
  const body = rows.map((row) => line(columns.map((column) => cell(row, column))));
  const head = el("thead", {}, line(columns.map(heading)));
  return [el("table", { role: "table" }, head, el("tbody", {}, ...body))];
}
