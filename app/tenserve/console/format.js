// Numbers and values as people read them.

const whole = new Intl.NumberFormat("en");
const rough = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const three = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });

export const count = (n) => whole.format(n);
export const compact = (n) => rough.format(n);
export const percent = (share) => `${(share * 100).toFixed(1)}%`;
export const plural = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;

export function bytes(n) {
  const power = Math.min(4, Math.floor(Math.log10(n || 1) / 3));
  return `${three.format(n / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

export function duration(seconds) {
  if (seconds >= 1) return `${three.format(seconds)} s`;
  if (seconds >= 1e-3) return `${three.format(seconds * 1e3)} ms`;
  return `${three.format(seconds * 1e6)} µs`;
}

export function number(value) {
  if (typeof value !== "number" || Number.isSafeInteger(value)) return String(value);
  return Math.abs(value) < 1e-3 ? value.toExponential(2) : String(Number(value.toPrecision(4)));
}

export function shapeOf(nested) {
  return Array.isArray(nested) ? [nested.length, ...shapeOf(nested[0])] : [];
}

export function shellQuote(text) {
  return /^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", `'\\''`)}'`;
}
