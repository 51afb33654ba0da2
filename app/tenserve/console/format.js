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

export const timeOfDay = (date = new Date()) => date.toLocaleTimeString();

/** A value of a tensor, with every digit that the server sent. */
export function exact(value) {
  if (typeof value === "object") return JSON.stringify(value);
  if (typeof value !== "number") return String(value);
  if (Object.is(value, -0)) return "-0";
  const size = Math.abs(value);
  const isExtreme = size > Number.MAX_SAFE_INTEGER || (size > 0 && size < 1e-4);
  return isExtreme ? value.toExponential() : String(value);
}

/** A figure that the page has worked out, marked if it is rounded. */
export function rounded(value) {
  const short = Number(value.toPrecision(6));
  return short === value ? exact(value) : `≈ ${exact(short)}`;
}

export function shellQuote(text) {
  return /^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", `'\\''`)}'`;
}
