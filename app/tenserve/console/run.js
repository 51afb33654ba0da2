// A form that sends a request, starting from a valid example.

import { fetchExample, parseJson, predict, predictUrl } from "./api.js";
import { fill, h, latest } from "./dom.js";
import * as format from "./format.js";
import { currentKey } from "./key.js";
import { profileCard } from "./profile.js";
import { resultCard } from "./result.js";
import { card, empty, showProblem } from "./widgets.js";

// Past these, a text box is slow to lay out and a command is unwieldy to paste.
const MAX_EDITED_CHARACTERS = 30_000;
const MAX_INLINE_BODY = 4000;

export function runView(model) {
  const inputs = h("div.fields");
  const outputs = h("textarea.mono", {
    id: "outputs",
    rows: 1,
    placeholder: "All. Or name values, one a line",
    spellcheck: "false",
  });
  const traceNan = h("input", { type: "checkbox" });
  const results = h(
    "div.stack.results",
    card("Result", empty("Nothing has run yet", "Press Run.")),
  );
  const curl = h("div");
  const buttons = [
    h("button.primary", { value: "run", disabled: true, title: "Ctrl+Enter" }, "Run"),
    h("button", { value: "profile", disabled: true }, "Profile"),
  ];
  let fields = [];
  let download;

  async function loadExample() {
    try {
      const example = await fetchExample(model);
      fields = model.inputs.map((spec, index) => field(spec, index, example[spec.name]));
    } catch (error) {
      fields = model.inputs.map((spec, index) => field(spec, index));
      showProblem(results, error, loadExample);
    }
    fill(
      inputs,
      fields.map((field) => field.element),
    );
    for (const button of buttons) button.disabled = false;
  }

  /** Joined from the fields' own text, since parsing would round 64-bit integers. */
  function requestBody(profile) {
    const given = fields.filter((field) => field.text());
    const pairs = given.map((field) => `${JSON.stringify(field.name)}: ${field.json()}`);
    const parts = [`"inputs": {${pairs.join(", ")}}`];
    const names = outputs.value.split("\n").map((name) => name.trim());
    if (names.some(Boolean)) parts.push(`"outputs": ${JSON.stringify(names.filter(Boolean))}`);
    const parameters = { profile: profile || undefined, trace_nan: traceNan.checked || undefined };
    if (profile || traceNan.checked) parts.push(`"parameters": ${JSON.stringify(parameters)}`);
    return `{${parts.join(", ")}}`;
  }

  const send = latest(async (signal, profile) => {
    results.ariaBusy = "true";
    try {
      const body = requestBody(profile);
      const traced = traceNan.checked;
      fill(curl, curlCard(body));
      const answer = await predict(model, body, signal);
      const profiled = answer.profile && profileCard(model, answer.profile.nodes);
      fill(results, profiled, resultCard(model, answer, traced));
    } catch (error) {
      showProblem(results, error, error.needsKey && (() => send(profile)));
    }
    if (signal.aborted) return;
    results.ariaBusy = null;
    results.firstChild.scrollIntoView({ block: "nearest" });
  });

  function curlCard(body) {
    const isInline = body.length <= MAX_INLINE_BODY;
    const command = [
      `curl ${format.shellQuote(predictUrl(model))}`,
      currentKey() && `-H "Authorization: Bearer $TENSERVE_API_KEY"`,
      "-H 'Content-Type: application/json'",
      `-d ${isInline ? format.shellQuote(body) : "@request.json"}`,
    ];
    const code = h("pre.curl", { tabindex: 0 }, command.filter(Boolean).join(" \\\n  "));
    URL.revokeObjectURL(download);
    download = URL.createObjectURL(new Blob([body], { type: "application/json" }));
    const save = h("a.button", { href: download, download: "request.json" }, "Save body");
    return card(["The same with curl", !isInline && save, copyButton(code)], code);
  }

  function submit(event) {
    event.preventDefault();
    send(event.submitter?.value === "profile");
  }

  function submitOnControlEnter(event) {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) buttons[0].click();
  }

  loadExample();
  const reset = h("button.quiet", { type: "button", onclick: loadExample }, "Reset to example");
  const form = h(
    "form",
    { onsubmit: submit, onkeydown: submitOnControlEnter },
    card(
      ["Request", reset],
      inputs,
      h("div.field", h("label", { for: "outputs" }, "Outputs"), outputs),
      h("div.actions", buttons, h("label.check", traceNan, "Trace NaN")),
    ),
  );
  const show = (route) => route.output && (outputs.value = route.output);
  return { element: h("div.columns.run", form, results, curl), show };
}

/** One input, as JSON. A large value is held aside, and can be replaced from a file. */
function field(spec, index, example) {
  const id = `input-${index}`;
  const box = h("textarea.mono", { id, spellcheck: "false" });
  const note = h("p.held.muted");
  let held = null;

  function setText(text, description) {
    held = text.length > MAX_EDITED_CHARACTERS ? text : null;
    box.value = held ? "" : text;
    [box.hidden, note.hidden] = [Boolean(held), !held];
    fill(note, `${description}, ${format.bytes(text.length)} of JSON`);
  }

  function json() {
    try {
      if (!held) parseJson(text());
    } catch (error) {
      box.focus();
      throw new Error(`Input “${spec.name}” is not valid JSON: ${error.message}`);
    }
    return text();
  }

  async function readFile() {
    const [file] = picker.files;
    if (file) setText(await file.text(), file.name);
    picker.value = "";
  }

  const text = () => (held ?? box.value).trim();
  const picker = h("input", { type: "file", accept: ".json", hidden: true, onchange: readFile });
  const pick = { type: "button", onclick: () => picker.click() };
  const shape = format.shapeOf(example).join(", ");
  setText(JSON.stringify(example)?.replaceAll(",", ", ") ?? "", `An example of shape [${shape}]`);
  const label = h("label", { for: id }, h("code", spec.name), h("code.type", spec.type));
  const top = h("div.actions", label, h("button.quiet", pick, "From file"), picker);
  return { name: spec.name, element: h("div.field", top, box, note), text, json };
}

function copyButton(source) {
  const button = h("button", { type: "button", onclick: copy }, "Copy");
  async function copy() {
    // The clipboard is closed to pages served over plain HTTP, where the selection has to do.
    getSelection().selectAllChildren(source);
    try {
      await navigator.clipboard.writeText(source.textContent);
      fill(button, "Copied");
    } catch {
      fill(button, "Press Ctrl+C");
    }
  }
  return button;
}
