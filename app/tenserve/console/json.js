// JSON as the server reads and writes it: with NaN, infinity and 64-bit integers.

const STRING = String.raw`"[^"\\]*(?:\\.[^"\\]*)*"`;
const UNUSUAL = String.raw`NaN|-?Infinity|(?<![\d.])-?\d{16,}(?![\d.eE])`;
const STRING_OR_UNUSUAL = new RegExp(`${STRING}|${UNUSUAL}`, "g");
const STRING_OR_BRACKET = new RegExp(String.raw`(${STRING})(\s*:)?|[[\]{}]`, "g");
const STRING_OR_SPACING = new RegExp(String.raw`${STRING}|\s+|[,:]`, "g");
const STRING_OR_PUNCTUATION = new RegExp(String.raw`${STRING}|\{\}|[[\]{}]|, `, "g");

/** Parses JSON. NaN, infinity and integers too long for a double become text. */
export function parseJson(text) {
  return JSON.parse(
    text.replace(STRING_OR_UNUSUAL, (word) => (word[0] === '"' ? word : `"${word}"`)),
  );
}

/** The source text of each member of a valid JSON object, so that no number is rounded. */
export function membersOf(text) {
  const members = new Map();
  let depth = 0;
  let name, start;
  for (const { 0: token, 1: string, 2: colon, index } of text.matchAll(STRING_OR_BRACKET)) {
    if (depth === 1 && (colon || token === "}")) {
      if (start) members.set(name, text.slice(start, index).trim().replace(/,$/, ""));
      if (colon) [name, start] = [JSON.parse(string), index + token.length];
    }
    if (!string) depth += "[{".includes(token) ? 1 : -1;
  }
  return members;
}

/** Valid JSON on one line, with a space after each comma and colon. */
export function respaced(text) {
  return text.replace(STRING_OR_SPACING, (token) =>
    token === "," || token === ":" ? `${token} ` : token.trim(),
  );
}

/** Valid JSON with each member of an object on a line of its own. Lists stay on one line. */
export function indented(text) {
  const open = [];
  const newLine = () => `\n${"  ".repeat(open.filter((bracket) => bracket === "{").length)}`;
  return respaced(text).replace(STRING_OR_PUNCTUATION, (token) => {
    if (token === "{" || token === "[") open.push(token);
    if (token === "}" || token === "]") open.pop();
    if (token === "{") return `{${newLine()}`;
    if (token === "}") return `${newLine()}}`;
    return token === ", " && open.at(-1) === "{" ? `,${newLine()}` : token;
  });
}

export function isObject(value) {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

export function shapeOf(nested) {
  return Array.isArray(nested) ? [nested.length, ...shapeOf(nested[0])] : [];
}
