// The overview: one snapshot of the fleet as figures and tables, and the last minutes as charts.

import { Chart } from "./chart.js";
import { byId, el, facts, patch, prose } from "./dom.js";
import { age, bytes, compact, count, duration, percent, plural, rate } from "./format.js";
import { History, hitRate, sum } from "./history.js";
import * as tables from "./tables.js";

const history = new History();
let totals = {}; // The last that were whole. There are none while a shard is away.

const throughput = (title, fields) => {
  const series = Object.entries(fields).map(([name, field]) => [name, (at) => at.recent?.[field]]);
  return new Chart({
    title,
    note: "tokens/s",
    format: rate,
    tick: compact,
    series: Object.fromEntries(series),
  });
};

const latency = (title, field) =>
  new Chart({
    title,
    note: "online",
    format: duration,
    tick: duration,
    idle: "No online requests",
    series: {
      Median: (at) => at.recent?.[field][0],
      p95: (at) => at.recent?.[field][1],
    },
  });

const charts = [
  throughput("Output throughput", { Generated: "generated" }),
  throughput("Prompt throughput", { All: "prompt", Cached: "cached" }),
  latency("Time to first token", "firstToken"),
  latency("Time between tokens", "interToken"),
];
byId("charts").append(...charts.map((chart) => chart.element));

export function showSnapshot(snapshot) {
  const { tiers = [], shards = [] } = snapshot; // An older gateway may answer at the same address.
  const isWhole = !shards.some((shard) => shard.is_away);
  history.add({ time: snapshot.time, totals: isWhole ? snapshot.totals : null });
  if (isWhole) totals = snapshot.totals;
  showOutage("");
  byId("fleet").hidden = false;
  const problem = ({ message }) => el("p.problem.warn", {}, ...prose(message));
  patch(byId("problems"), ...snapshot.problems.map(problem));
  patch(byId("figures"), ...figures(snapshot).map(figure));
  charts.forEach((chart) => chart.show(history.points));
  patch(byId("workers"), ...tables.workers(snapshot));
  patch(byId("queues"), ...tables.queues(snapshot, (model) => hitRate(totals[model])));
  byId("shards-card").hidden = shards.length < 2;
  patch(byId("shards"), ...tables.shards(shards));
  byId("tiers-card").hidden = !tiers.length;
  patch(byId("tiers"), ...tables.tiers(tiers, sum(Object.values(totals))));
  patch(byId("batches"), ...tables.batches(snapshot));
  patch(byId("dead"), ...tables.deadLetters(snapshot));
  patch(byId("about"), ...facts(about(snapshot)));
}

/** The last snapshot stays in view, as it may explain the outage. */
export function showOutage(cause) {
  const sequel = byId("fleet").hidden ? "" : " Below is the last that was seen.";
  byId("loading").hidden = true;
  byId("fleet").classList.toggle("stale", Boolean(cause));
  patch(byId("outage"), ...(cause ? [cause + sequel] : []));
}

function figure([name, value, note]) {
  return el("div", {}, el("dt", {}, name), el("dd", {}, value), el("dd.note", {}, note));
}

function figures({ workers, queues }) {
  const total = (read) => queues.reduce((all, queue) => all + read(queue), 0);
  const states = sum(workers.map(({ state }) => ({ [state]: 1 })));
  const byState = Object.entries(states).map(([state, number]) => `${number} ${state}`);
  const waiting = total((queue) => Object.values(queue.waiting).reduce((a, b) => a + b));
  const oldest = Math.max(0, ...queues.map((queue) => queue.oldest_wait ?? 0));
  const backlog = total((queue) => queue.backlog);
  const ever = sum(Object.values(totals));
  const lately = hitRate(history.within(60).fields);
  const takeovers = ["death", "handover"].map((cause) => ever[`takeovers:${cause}`] ?? 0);
  return [
    ["Workers", count(workers.length), byState.sort().join(", ") || "none running"],
    ["Running", count(total((queue) => queue.running)), "requests"],
    [
      "Waiting",
      count(waiting),
      backlog
        ? `and ${plural(backlog, "batch line")}`
        : waiting
          ? `oldest ${age(oldest)}`
          : "requests",
    ],
    ["Output", rate(history.points.at(-1).recent?.generated), "tokens a second"],
    Number.isFinite(lately)
      ? ["Cache hit rate", percent(lately), "in the last minute"]
      : ["Cache hit rate", percent(hitRate(ever)), "of all prompt tokens"],
    ["Takeovers", count(takeovers[0] + takeovers[1]), `${count(takeovers[0])} after a death`],
  ];
}

function about({ cell, gateways, memory, inbox }) {
  const versions = new Set(gateways.map(({ version }) => version).filter(Boolean));
  return {
    Cell: cell,
    Gateways: count(gateways.length),
    Version: [...versions].sort().join(", "),
    "Redis memory":
      memory && bytes(memory.used) + (memory.limit ? ` of ${bytes(memory.limit)}` : ""),
    Inbox: inbox && plural(inbox, "unread line"),
  };
}
