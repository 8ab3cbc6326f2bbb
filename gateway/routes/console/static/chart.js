// A line chart of the last minutes. A pointer or the arrow keys pick the moment that it reads out.

import { el, patch, svg } from "./dom.js";
import { age } from "./format.js";

const SPANS = [60, 120, 300]; // Seconds. The axis grows with the history.
const MOVES = { ArrowLeft: -1, ArrowRight: 1, PageDown: -10, PageUp: 10, Home: -1e9, End: 1e9 };

export class Chart {
  #readout = el("dl.readout", { "aria-hidden": true }); // The plot's value says the same.
  #when = el("span.note", {});
  #drawing = svg("svg", { "aria-hidden": true });
  #points = [];
  #picked = null; // A point's time, or null to follow the latest.
  #options;
  #plot;

  /** `series` maps names to functions of a point, `format` spells a value, and `tick` a level. */
  constructor(options) {
    const { title, note } = (this.#options = options);
    const label = `${title} (${note}) over time`;
    this.#plot = el(
      "div.plot",
      { role: "slider", tabindex: 0, "aria-label": label },
      this.#drawing,
    );
    const heading = el("header", {}, el("h2", {}, title), this.#when);
    this.element = el("div.card.chart", {}, heading, this.#readout, this.#plot);

    this.#plot.addEventListener("keydown", (event) => this.#step(event));
    this.#plot.addEventListener("pointermove", (event) => this.#point(event));
    this.#plot.addEventListener("pointerdown", (event) => this.#point(event));
    this.#plot.addEventListener("blur", () => this.#pick(null));
    this.#plot.addEventListener("pointerleave", ({ pointerType }) => {
      if (pointerType === "mouse") this.#pick(null); // A finger leaves as soon as it has tapped.
    });
  }

  /** Each point has a `time`. Where a series gives no number, its line breaks. */
  show(points) {
    this.#points = points;
    if (!points.length) return;
    const { series, format, tick, note, idle } = this.#options;
    const { now, span, index } = this.#frame();
    const lines = Object.values(series).map((read) => points.map(read));
    const numbers = lines.flat().filter(Number.isFinite);
    const top = roundUp(Math.max(0, ...numbers) || 10);
    const label = (value) => (value ? (numbers.length ? tick(value) : "") : "0");
    const x = ({ time }) => 100 - (100 * (now - time)) / span;
    const y = (value) => 100 - (100 * value) / top;
    const runs = lines.map((values) =>
      unbroken(points.map((at, n) => [x(at), y(values[n] ?? NaN)])),
    );
    const paths = [
      svg("path.area", { d: runs[0].map(area).join("") }),
      ...runs.map((each, number) => svg(`path.series-${number}`, { d: each.map(line).join("") })),
    ];
    const cursor = `${x(points[index])}%`;
    patch(
      this.#drawing,
      svg("g", {}, ...[0, top / 2, top].flatMap((value) => level(y(value), label(value)))),
      svg("g", {}, ...[span, span / 2, 0].map((ago) => moment(ago, span))),
      svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" }, ...paths),
      svg(
        "text.idle",
        { x: "50%", y: "30%" },
        numbers.length ? "" : points[1] ? idle : "Measuring…",
      ),
      ...(this.#picked ? [svg("line.cursor", { x1: cursor, x2: cursor, y2: "100%" })] : []),
    );

    const values = Object.keys(series).map((name, number) => [name, lines[number][index]]);
    const when = this.#picked ? `${age(now - points[index].time)} ago` : "now";
    const entry = ([name, value], number) =>
      el(`div.series-${number}`, {}, el("dt", {}, name), el("dd", {}, format(value)));
    patch(this.#readout, ...values.map(entry));
    patch(this.#when, this.#picked ? when : note);
    // A screen reader would speak each refresh of the control that it rests on.
    if (document.activeElement !== this.#plot) this.#speak(index, when);
  }

  #speak(index, when) {
    const values = [...this.#readout.children].map(
      ({ firstChild, lastChild }) => `${firstChild.textContent} ${lastChild.textContent}`,
    );
    this.#plot.ariaValueMax = this.#points.length - 1;
    this.#plot.ariaValueNow = index;
    this.#plot.ariaValueText = `${when}: ${values.join(", ")}`;
  }

  #frame() {
    const points = this.#points;
    const now = points.at(-1).time;
    const span = SPANS.find((seconds) => seconds >= now - points[0].time) ?? SPANS.at(-1);
    const index = points.findIndex(({ time }) => time >= (this.#picked ?? now));
    return { now, span, index: index < 0 ? points.length - 1 : index };
  }

  #pick(time) {
    this.#picked = time;
    this.show(this.#points);
  }

  #step(event) {
    if (!(event.key in MOVES) || event.altKey || event.metaKey) return;
    event.preventDefault();
    const { now, index } = this.#frame();
    const next = Math.max(0, Math.min(index + MOVES[event.key], this.#points.length - 1));
    const { time } = this.#points[next];
    this.#pick(time < now ? time : null);
    this.#speak(next, time < now ? `${age(now - time)} ago` : "now");
  }

  #point({ clientX }) {
    const { now, span } = this.#frame();
    const { left, right } = this.#plot.getBoundingClientRect();
    this.#pick(now - span * Math.max(0, (right - clientX) / (right - left)));
  }
}

/** The least round number, with a round half, that is no less than `value`. */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 3, 4, 6, 8, 10].find((step) => step * power >= value);
}

/** The stretches of `places` that lie between its gaps. */
function unbroken(places) {
  const runs = [[]];
  for (const [x, y] of places) {
    if (Number.isFinite(y)) runs.at(-1).push([x.toFixed(2), y.toFixed(2)]);
    else runs.push([]);
  }
  return runs.filter((run) => run.length);
}

const line = (run) => `M${run.join("L")}h0`; // With round caps, even one point shows.
const area = (run) => `${line(run)}V100H${run[0][0]}Z`;

function level(height, label) {
  const y = `${height}%`;
  return [svg("line", { x2: "100%", y1: y, y2: y }), svg("text.level", { x: -8, y }, label)];
}

function moment(ago, span) {
  const place = { x: `${100 - (100 * ago) / span}%`, y: "100%", dy: 17 };
  const anchor = ago === span ? "start" : ago ? "middle" : "end";
  const label = ago < 120 ? `−${ago} s` : `−${ago / 60} min`;
  return svg("text", { ...place, "text-anchor": anchor }, ago ? label : "now");
}
