// One route of /docs: what it takes and gives, beside a form that tries it.

import { fromNetwork } from "./api.js";
import { explanation, prose, schemaView, typeOf } from "./docs-schema.js";
import { fill, h } from "./dom.js";
import { copyButton, fileButton, fileSlot, saveButton } from "./files.js";
import * as format from "./format.js";
import { indented, respaced } from "./json.js";
import { createRunner } from "./runner.js";
import { badge, card, disclosure, facts } from "./widgets.js";

const MAX_SHOWN_CHARACTERS = 100_000;

export function operationBody(api, operation) {
  const runner = createRunner();
  const form = tryForm(operation, runner);
  form.addEventListener("input", runner.outdate);
  const trial = h("div.stack", form, runner.results, runner.curl);
  return h("div.columns.operation", reference(api, operation), trial);
}

function reference(api, { description, versionedPath, security, requestBody, responses }) {
  const media = (content = {}) =>
    Object.entries(content).map(([type, { schema }]) =>
      h("div.media", h("span.muted.small", type), " ", schemaView(api, schema)),
    );
  const response = ([status, { description: meaning, content }]) => {
    const line = [badge(status, toneOf(status)), h("span", prose(meaning))];
    const element = disclosure(line, () => media(content));
    element.open = status.startsWith("2");
    return element;
  };
  return h(
    "div.reference",
    description && h("p", prose(description)),
    versionedPath && h("p.muted", "For one version: ", h("code", versionedPath)),
    security?.length === 0 && h("p.muted", "It never needs a key."),
    requestBody && [h("h3.eyebrow", "Body"), media(requestBody.content)],
    h("h3.eyebrow", "Responses"),
    Object.entries(responses)
      .sort(([a], [b]) => a.localeCompare(b))
      .map(response),
  );
}

function toneOf(status) {
  return { 2: "good", 4: "warn", 5: "bad" }[String(status)[0]];
}

function tryForm(operation, runner) {
  const fields = operation.parameters.map(parameterField).sort((a, b) => b.isInPath - a.isInPath);
  const body = operation.requestBody && bodyField(operation.requestBody.content, runner.outdate);

  function submit(event) {
    event.preventDefault();
    const given = fields.flatMap((field) => field.values().map((value) => ({ ...field, value })));
    const pairsIn = (place) =>
      given.filter((each) => each.place === place).map(({ name, value }) => [name, value]);
    const parts = new Map(pairsIn("path"));
    const template = (parts.has("version") && operation.versionedPath) || operation.path;
    const path = template
      .slice(1)
      .replace(/{(\w+)}/g, (_, key) => encodeURIComponent(parts.get(key)));
    const query = String(new URLSearchParams(pairsIn("query")));
    const headers = Object.fromEntries(pairsIn("header"));
    const options = { method: operation.method, headers, ...body?.contents() };
    runner.run(async ({ send, show }) => {
      const started = performance.now();
      await showResponse(await send(query ? `${path}?${query}` : path, options), started, show);
    });
  }

  return h(
    "form",
    { onsubmit: submit },
    card(
      "Try it",
      fields.map((field) => field.element),
      body?.element,
      h("div.actions", h("button.primary", "Send")),
    ),
  );
}

/** A parameter that may repeat takes one value per line. */
function parameterField({ name, in: place, required, description, example, schema = {} }) {
  const isList = typeOf(schema).startsWith("list");
  const attributes = { required, spellcheck: "false", placeholder: isList && "One per line" };
  const box = schema.enum
    ? h(
        "select",
        [...new Set(["", ...schema.enum])].map((value) => h("option", value)),
      )
    : h(isList ? "textarea" : "input", { rows: isList && 1, ...attributes });
  box.value = example ?? "";
  const line = h(
    "span.line",
    h("code", name),
    h("code.type", typeOf(schema)),
    h("span.muted.small", required ? `in the ${place}, required` : `in the ${place}`),
  );
  const element = h("div.field", h("label.parameter", line, box), explanation(description, schema));
  const values = () => box.value.split("\n").filter(Boolean);
  return { element, name, place, isInPath: place === "path", values };
}

/** The body is typed, starting from the document's example, or is a file. */
function bodyField(content, onfile) {
  const types = Object.keys(content).filter((type) => !type.startsWith("multipart/"));
  const choice = h(
    "select",
    { "aria-label": "Content type", onchange: showExample },
    types.map((type) => h("option", type)),
  );
  const box = h("textarea", { "aria-label": "Body", spellcheck: "false" });
  const slot = fileSlot(box, onfile);

  function showExample() {
    const { example, examples = {} } = content[choice.value];
    const value = example ?? Object.values(examples)[0]?.value ?? "";
    box.value = typeof value === "string" ? value : respaced(JSON.stringify(value));
    slot.use(undefined);
  }

  showExample();
  const top = h("div.actions.body-tools", choice, fileButton("From file", null, slot.use));
  const contents = () => ({ body: slot.file() ?? (box.value || undefined), type: choice.value });
  return { element: h("div.field", top, box, slot.note), contents };
}

/** Shows a response as it arrives, since some are streams. */
async function showResponse(response, started, show) {
  const type = response.headers.get("Content-Type") ?? "";
  const isText = /json|^text\//.test(type);
  const [note, tools] = [h("span.muted.small"), h("span.actions")];
  const shown = h("pre.response", { tabindex: 0, hidden: !isText });
  const headers = disclosure("Headers", () => facts([...response.headers]));
  const title = ["Response", badge(response.status, toneOf(response.status)), note, tools];
  show(card(title, shown, headers));

  const [reader, decoder, chunks] = [response.body.getReader(), new TextDecoder(), []];
  let text = "";
  for (let part; !(part = await fromNetwork(reader.read())).done;) {
    chunks.push(new Blob([part.value]));
    if (!isText || text.length > MAX_SHOWN_CHARACTERS) continue;
    text += decoder.decode(part.value, { stream: true });
    fill(shown, text.slice(0, MAX_SHOWN_CHARACTERS));
  }
  const blob = new Blob(chunks);
  const isWhole = isText && text.length <= MAX_SHOWN_CHARACTERS;
  fill(
    note,
    `${format.bytes(blob.size)} in ${format.duration((performance.now() - started) / 1000)}`,
  );
  const save = saveButton("Save", type.includes("json") ? "response.json" : "response", () => blob);
  fill(tools, save, isWhole && copyButton(() => text));
  if (isWhole && type.startsWith("application/json")) fill(shown, indented(text));
  if (!isWhole) shown.after(h("p.muted.small", "Save the response to read all of it."));
}
