// Rates and percentiles over time, from the differences of the snapshots' cumulative totals.
// protocol/metrics/totals.py names their fields.

const KEPT = 300; // Seconds, as are the next three.
const LONGEST_STEP = 10; // After a longer one, nobody knows when in it the work was done.
const RATE_WINDOW = 5;
const LATENCY_WINDOW = 10;
const BOUNDS = [3, 4, 5, 6, 7, 8].flatMap((power) => [1, 2, 3, 5, 7].map((n) => n * 10 ** power));

export class History {
  /** Of `{time, recent}`, where `recent` has rates and percentiles, and is absent at a gap. */
  points = [];
  #steps = []; // Since the last gap.
  #last = null;

  /** Null `totals` leave a gap. */
  add({ time, totals }) {
    const last = this.#last;
    if (time === last?.time) return;
    if (time < last?.time) this.points = []; // Another Redis has taken over, with another clock.
    this.#last = { time, totals };
    const seconds = time - last?.time;
    const isStep = seconds > 0 && seconds <= LONGEST_STEP && last.totals && totals;
    const grown = isStep && growth(last.totals, totals);
    this.#steps = grown ? [...this.#steps, { time, seconds, grown }] : [];
    this.#steps = this.#steps.filter((step) => step.time > time - 60);
    this.points.push({ time, recent: grown ? this.#recent() : undefined });
    this.points = this.points.filter((point) => point.time >= time - KEPT);
  }

  /** What was counted in about the last `seconds`, up to a minute. */
  within(seconds) {
    const steps = this.#steps.filter((step) => step.time > this.#last.time - seconds);
    const length = steps.reduce((total, step) => total + step.seconds, 0);
    return { fields: sum(steps.map((step) => step.grown)), seconds: length };
  }

  #recent() {
    const { fields, seconds } = this.within(RATE_WINDOW);
    const perSecond = (name) => (fields[name] ?? 0) / seconds;
    const timings = this.within(LATENCY_WINDOW).fields;
    const spread = (name) => [0.5, 0.95].map((share) => quantile(timings, name, share));
    return {
      generated: perSecond("generated_tokens"),
      prompt: perSecond("prompt_tokens"),
      cached: perSecond("cached_tokens"),
      firstToken: spread("first_token"),
      interToken: spread("inter_token"),
    };
  }
}

export function sum(records) {
  const total = {};
  for (const [name, value] of records.flatMap(Object.entries)) {
    total[name] = (total[name] ?? 0) + value;
  }
  return total;
}

export const hitRate = ({ cached_tokens = 0, prompt_tokens } = {}) => cached_tokens / prompt_tokens;

/** In seconds, of online requests, estimated as Prometheus does. NaN if there were none. */
export function quantile(fields, timing, share) {
  const counts = [...BOUNDS, "inf"].map((bound) => fields[`${timing}:online:${bound}`] ?? 0);
  let rank = share * counts.reduce((total, count) => total + count);
  if (!rank) return NaN;
  for (const [index, upper] of BOUNDS.entries()) {
    const lower = BOUNDS[index - 1] ?? 0;
    if (rank <= counts[index]) return (lower + ((upper - lower) * rank) / counts[index]) / 1e6;
    rank -= counts[index];
  }
  return BOUNDS.at(-1) / 1e6;
}

/** What all models have added, or null if a total has fallen, as it does when Redis loses data. */
function growth(before, after) {
  // A model that has only now been listed may bring totals from long ago.
  const models = Object.keys(before).filter((model) => Object.hasOwn(after, model));
  const [earlier, later] = [before, after].map((totals) => sum(models.map((name) => totals[name])));
  if (Object.entries(earlier).some(([name, value]) => (later[name] ?? 0) < value)) return null;
  const changed = Object.entries(later).filter(([name, value]) => value !== earlier[name]);
  return Object.fromEntries(changed.map(([name, value]) => [name, value - (earlier[name] ?? 0)]));
}
