// Reads a saved request: a body for /predict or /infer, or just its inputs by name.

import { isObject, membersOf, parseJson } from "./json.js";

/**
 * The request in `text`, with each input as JSON text. It is null if the text is instead a value
 * for the input `chosen`. Throws if it is neither.
 */
export function readRequest(text, specs, chosen) {
  const body = parseJson(text);
  const given = body?.inputs;
  const isInfer = Array.isArray(given) && given.length > 0 && given.every((item) => item?.shape);
  const isWhole = isInfer || isObject(given);
  if (chosen && !isWhole && (!isObject(body) || chosen.type.includes("map<"))) return null;
  if (!isObject(body)) throw new Error("a request is a JSON object with the key “inputs”");

  const inputs = isInfer
    ? new Map(given.map((tensor) => [tensor.name, nestedJson(tensor)]))
    : membersOf(isWhole ? membersOf(text).get("inputs") : text);
  const names = specs.map((spec) => spec.name);
  const unknown = [...inputs.keys()].find((name) => !names.includes(name));
  if (unknown !== undefined) {
    throw new Error(`this model has no input “${unknown}”; its inputs are ${names.join(", ")}`);
  }
  const outputs = (isWhole && body.outputs) || [];
  return {
    inputs,
    outputs: outputs.map((output) => output.name ?? output),
    traceNan: isWhole && Boolean(body.parameters?.trace_nan),
  };
}

/** A tensor of /infer as nested lists. Numbers that were parsed as text go back as they came. */
function nestedJson({ name, datatype, shape, data = [] }) {
  const spell = /^bytes$/i.test(datatype) ? (item) => JSON.stringify(item) : String;
  const items = [data].flat(Infinity).map(spell);
  if (items.length !== shape.reduce((product, size) => product * size, 1)) {
    throw new Error(`input “${name}” has ${items.length} values, but the shape [${shape}]`);
  }
  let next = 0;
  const nest = ([size, ...inner]) =>
    size === undefined ? items[next++] : `[${Array.from({ length: size }, () => nest(inner))}]`;
  return nest(shape);
}
