// An answer of /predict: its reports and its outputs.

import { h } from "./dom.js";
import { saveButton } from "./files.js";
import * as format from "./format.js";
import { parseJson } from "./json.js";
import { outputView } from "./output.js";
import { profileCard } from "./profile.js";
import { linkTo } from "./route.js";
import { card, empty, growing, notice } from "./widgets.js";

// Parsing more than this would freeze the page.
const MAX_PARSED_BYTES = 8e6;
const MAX_REPORT_BYTES = 4e6;

/** `blob` is the answer's body, and `seconds` the time that it took to come. */
export async function resultCards(model, { blob, seconds }) {
  const fits = blob.size <= MAX_PARSED_BYTES;
  const answer = fits ? parseJson(await blob.text()) : await reportsAtEnd(blob);
  const time = h("span.muted.small", `${format.duration(seconds)} round trip`);
  const result = card(
    ["Result", time, saveButton("Save answer", "answer.json", () => blob)],
    "first_nan" in answer && nanNotice(model, answer.first_nan),
    fits ? outputList(model, answer.outputs) : tooLarge(blob),
  );
  return [answer.profile && profileCard(model, answer.profile.nodes), result];
}

/** The profile and the trace follow the outputs, so they can be read without them. */
async function reportsAtEnd(blob) {
  const end = await blob.slice(-MAX_REPORT_BYTES).text();
  const start = end.search(/(?<=\},)"(profile|first_nan)":(\{"|null)/);
  return start < 0 ? {} : parseJson(`{${end.slice(start)}`);
}

function outputList(model, outputs) {
  const view = ([name, value]) =>
    outputView(
      name,
      value,
      model.outputs.find((spec) => spec.name === name),
    );
  return growing(Object.entries(outputs), 6, (shown) => shown.map(view));
}

function tooLarge(blob) {
  const hint = "Save the answer to read it elsewhere, or name fewer outputs.";
  return empty(`At ${format.bytes(blob.size)}, the answer is too large to show`, hint);
}

function nanNotice(model, origin) {
  if (!origin) return notice("good", "No node produced NaN or infinity.");
  const href = linkTo(model, "nodes", { node: origin.node_id });
  const node = h("a", { href }, origin.name || origin.output);
  const kind = origin.kind === "nan" ? "NaN" : "infinity";
  return notice("warn", `The first ${kind} came from `, node, ` (${origin.op_type}).`);
}
