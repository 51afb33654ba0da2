// JSON Schema as a list of fields. An object within a field unfolds on request.

import { h } from "./dom.js";
import * as format from "./format.js";
import { disclosure } from "./widgets.js";

// A maximum from here up only keeps a number within its type, and is not worth showing.
const MAX_INT32 = 2 ** 31 - 1;
const LIMITS = {
  default: "default",
  minimum: "at least",
  maximum: "at most",
  exclusiveMinimum: "above",
  minItems: "length at least",
  maxItems: "length at most",
};

/** Text from the document, where backticks mark code. */
export function prose(text = "") {
  return text.split("`").map((part, index) => (index % 2 ? h("code", part) : part));
}

export function schemaView(api, schema) {
  const fields = objectsIn(api, schema).map((object) => fieldList(api, object));
  return [h("code.type", typeOf(schema)), fields];
}

/** A schema's type, in a few words. */
export function typeOf(schema = {}) {
  if (schema.$ref) return schema.$ref.split("/").at(-1);
  if (choicesOf(schema)) return choicesOf(schema).map(typeOf).join(" | ");
  if (schema.enum) return schema.enum.map((value) => JSON.stringify(value)).join(" | ");
  if ("const" in schema) return JSON.stringify(schema.const);
  if (schema.prefixItems) return `[${schema.prefixItems.map(typeOf).join(", ")}]`;
  if (schema.type === "array") return `list<${typeOf(schema.items)}>`;
  if (typeof schema.additionalProperties === "object") {
    return `map<string, ${typeOf(schema.additionalProperties)}>`;
  }
  return schema.format === "binary" ? "bytes" : [schema.type ?? "any"].flat().join(" | ");
}

/** A description, and the default and the limits that go with it. */
export function explanation(description, schema) {
  const facts = Object.assign({}, ...(choicesOf(schema) ?? []), schema);
  const limits = Object.entries(LIMITS)
    .filter(([key]) => facts[key] != null && facts[key] !== "")
    .filter(([key]) => key !== "maximum" || facts.maximum < MAX_INT32)
    .map(([key, words]) => `${words} ${format.exact(facts[key])}`);
  const text = description ?? facts.description;
  const hasAny = text || limits.length > 0;
  return hasAny && h("p.explanation", prose(text), " ", h("span.muted", limits.join(", ")));
}

const choicesOf = (schema) => schema.anyOf ?? schema.oneOf;

/** The objects with named fields that a value may be, or may hold as items. */
function objectsIn(api, schema) {
  if (typeof schema !== "object") return [];
  if (schema.$ref) return objectsIn(api, api.components.schemas[schema.$ref.split("/").at(-1)]);
  if (schema.properties) return [schema];
  const inner = choicesOf(schema) ?? [schema.items, schema.additionalProperties];
  return inner.flatMap((other) => objectsIn(api, other));
}

function fieldList(api, { properties, required = [], description }) {
  const item = ([name, schema]) => {
    const line = [
      h("code", name),
      h("code.type", typeOf(schema)),
      required.includes(name) && h("span.muted.small", "required"),
    ];
    const objects = objectsIn(api, schema);
    const unfold = () => objects.map((object) => fieldList(api, object));
    const heading = objects.length ? disclosure(line, unfold) : h("div.line", line);
    return h("li", heading, explanation(undefined, schema));
  };
  const fields = Object.entries(properties);
  const unsupported = fields.filter(([, schema]) => schema["x-unsupported"]).map(([name]) => name);
  const supported = fields
    .filter(([name]) => !unsupported.includes(name))
    .sort(([a], [b]) => required.includes(b) - required.includes(a));
  const refusal = `Not supported, and refused unless null, empty or off: ${unsupported.join(", ")}.`;
  return [
    description && h("p.explanation", prose(description)),
    h("ul.schema", supported.map(item)),
    unsupported.length > 0 && h("p.explanation.muted", refusal),
  ];
}
