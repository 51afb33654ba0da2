// One input of the tensor form, as JSON. What a person types or loads into it is kept.

import { fill, h } from "./dom.js";
import * as format from "./format.js";
import { parseJson, respaced, shapeOf } from "./json.js";
import { stored } from "./storage.js";

// A text box with more than this is slow to lay out, so a larger value is held aside.
const MAX_EDITED_CHARACTERS = 30_000;

export function tensorField(model, spec, id, picker) {
  const draft = stored(model, "input", spec.name);
  const box = h("textarea.mono", { id, spellcheck: "false", oninput: keepTyped });
  const note = h("p.held.muted", { hidden: true });
  let held = null;
  let shape, mistake;

  const text = () => (held ?? box.value).trim();

  function check() {
    try {
      [shape, mistake] = [text() ? shapeOf(parseJson(text())) : [], undefined];
    } catch (error) {
      [shape, mistake] = [[], error.message];
    }
  }

  function setText(json, source, remark) {
    held = json.length > MAX_EDITED_CHARACTERS ? json : null;
    box.value = held ? "" : json;
    [box.hidden, note.hidden] = [Boolean(held), !held];
    check();
    fill(note, `${source}, of shape [${shape.join(", ")}]: ${format.bytes(json.length)}. `, remark);
  }

  function keepTyped() {
    draft.set({ json: box.value, source: "Your text" });
    check();
  }

  function useExample(inputs) {
    draft.set(null);
    setText(readable(inputs.get(spec.name) ?? ""), "An example");
  }

  function useFile(contents, file) {
    const json = readable(contents);
    const isKept = draft.set({ json, source: file.name });
    setText(json, file.name, !isKept && "It is too large to keep if the page is reloaded.");
  }

  function json() {
    if (!mistake) return text();
    box.focus();
    throw new Error(`Input “${spec.name}” is not valid JSON: ${mistake}`);
  }

  setText(draft.get()?.json ?? "", draft.get()?.source);
  const label = h("label", { for: id }, h("code", spec.name), h("code.type", spec.type));
  return {
    element: h("div.field", h("div.actions", label, picker), box, note),
    spec,
    text,
    json,
    useExample,
    useFile,
    shape: () => shape,
    isEdited: () => draft.get() !== null,
  };
}

/** Indentation alone may have made a small value too long to edit. */
function readable(json) {
  return json.length > 20 * MAX_EDITED_CHARACTERS ? json : respaced(json);
}
