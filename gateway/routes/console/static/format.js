// Numbers as people read them. A value that is not known is a dash.

export const UNKNOWN = "–";

const whole = new Intl.NumberFormat("en");
const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const known = (format) => (value) => (Number.isFinite(value) ? format(value) : UNKNOWN);

export const count = known((value) => whole.format(value));
export const percent = known((share) => `${Math.round(100 * share)}%`);
export const compact = known((value) => short.format(value));
export const rate = known((value) => compact(Math.round(10 * value) / 10));
export const shortId = (id) => id.slice(0, 8);
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export const duration = known((seconds) => {
  if (seconds < 0.9995) return `${rate(1000 * seconds)} ms`;
  return seconds < 60 ? `${Number(seconds.toPrecision(3))} s` : age(seconds);
});

export const age = known((seconds) => {
  if (seconds < 120) return `${Math.max(0, Math.floor(seconds))} s`;
  if (seconds < 7200) return `${Math.floor(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.floor(seconds / 3600)} h` : `${Math.floor(seconds / 86400)} d`;
});

export function bytes(size) {
  return size < 2 ** 30
    ? `${(size / 2 ** 20).toFixed(1)} MiB`
    : `${(size / 2 ** 30).toFixed(1)} GiB`;
}
