// Fetches an answer, and shows it if the page can bear its size.

import { accepted, fromNetwork } from "./api.js";
import { h } from "./dom.js";
import { saveButton } from "./files.js";
import * as format from "./format.js";
import { parseJson } from "./json.js";
import { outputView } from "./output.js";
import { profileCard } from "./profile.js";
import { confirmed } from "./repository.js";
import { linkTo } from "./route.js";
import { card, empty, growing, notice } from "./widgets.js";

// Parsing more than this would freeze the page.
const MAX_PARSED_BYTES = 8e6;
const MAX_REPORT_BYTES = 4e6;

/** Sends a run's request. Resolves to the answer's `blob`, and the `seconds` that it took. */
export function fetchAnswer({ send, signal }, url, options) {
  const answer = async () => {
    const started = performance.now();
    const response = await accepted(await send(url, options));
    const blob = await fromNetwork(response.blob());
    return { blob, seconds: (performance.now() - started) / 1000 };
  };
  return confirmed(answer(), signal);
}

/** The card for what `fetchAnswer` gave. `render` gets the answer, unless it is too large. */
export async function answerCard(reply, render) {
  const { blob } = reply;
  return resultCard(reply, fits(blob) ? render(parseJson(await blob.text())) : tooLarge(blob));
}

/** The cards for an answer of tensors: its profile, its trace and its outputs. */
export async function tensorCards(model, reply) {
  const { blob } = reply;
  const answer = fits(blob) ? parseJson(await blob.text()) : await reportsAtEnd(blob);
  const result = resultCard(
    reply,
    "first_nan" in answer && nanNotice(model, answer.first_nan),
    fits(blob) ? outputList(model, answer.outputs) : tooLarge(blob),
  );
  return [answer.profile && profileCard(model, answer.profile.nodes), result];
}

const fits = (blob) => blob.size <= MAX_PARSED_BYTES;

function resultCard({ blob, seconds }, ...contents) {
  const time = h("span.muted.small", `${format.duration(seconds)} round trip`);
  return card(["Result", time, saveButton("Save answer", "answer.json", () => blob)], contents);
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
  const hint = "Save the answer to read it elsewhere, or ask for less.";
  return empty(`At ${format.bytes(blob.size)}, the answer is too large to show`, hint);
}

function nanNotice(model, origin) {
  if (!origin) return notice("good", "No node produced NaN or infinity.");
  const href = linkTo(model, "nodes", { node: origin.node_id });
  const node = h("a", { href }, origin.name || origin.output);
  const kind = origin.kind === "nan" ? "NaN" : "infinity";
  return notice("warn", `The first ${kind} came from `, node, ` (${origin.op_type}).`);
}
