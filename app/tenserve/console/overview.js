// A model's task and signature, whether it batches, and what its file holds.

import { fetchModel } from "./api.js";
import { fill, h } from "./dom.js";
import * as format from "./format.js";
import { linkTo } from "./route.js";
import { bars, card, facts, figure, growing, notice } from "./widgets.js";

export function overviewView(model) {
  const element = h("div", summary(model));
  let shown = JSON.stringify(model);

  /** The server may have turned batching off since the model was first described. */
  async function refresh() {
    const now = await fetchModel(model).catch(() => undefined);
    if (!now || JSON.stringify(now) === shown) return;
    shown = JSON.stringify(now);
    fill(element, summary(now));
  }

  return { element, show: refresh };
}

function summary(model) {
  const { metadata, batching, packing } = model;
  const counts = Object.entries(metadata.operator_counts);
  const total = counts.reduce((sum, [, count]) => sum + count, 0);
  const opsets = Object.entries(metadata.opsets).map((pair) => pair.join(" "));
  const weights = format.bytes(metadata.parameter_bytes);
  const file = [
    ["Producer", metadata.producer],
    ["Opsets", opsets.join(", ")],
    ["Description", metadata.description],
    ...Object.entries(metadata.properties),
  ];
  return h(
    "div.stack",
    h(
      "div.figures",
      figure("Format", `.${metadata.format}`, opsets[0]),
      figure("Parameters", format.compact(metadata.parameter_count), weights),
      figure("Operators", format.count(total), format.plural(counts.length, "type")),
      figure(
        "Batching",
        batching.enabled || packing.enabled ? "On" : "Off",
        packing.enabled ? "at any lengths" : `${batching.safe ? "" : "not "}proved safe`,
      ),
    ),
    h(
      "div.columns",
      h(
        "div.stack",
        model.task && taskCard(model.task),
        card("Inputs", signature(model.inputs)),
        card("Outputs", signature(model.outputs)),
        card("Batching", h("p.verdict", { "data-safe": batching.safe }, batching.reason)),
        packing.packs && card("Packing", h("p.verdict", { "data-safe": true }, packing.reason)),
      ),
      h(
        "div.stack",
        card(
          "Operators",
          growing(counts, 8, (shown) => operatorBars(model, shown)),
        ),
        card("File", facts([["Format", metadata.format], ...file])),
      ),
    ),
  );
}

function taskCard(task) {
  const tokens = (count) => count && format.plural(count, "token");
  const names = (items) => items?.length > 0 && growing(items, 12, (shown) => shown.join(", "));
  const pooling = task.pooling === "model" ? "by the model itself" : task.pooling;
  const settings = [
    ["Name", task.name],
    ["Max length", tokens(task.max_length)],
    ["Max answer", tokens(task.max_tokens)],
    ["Image size", task.image_size?.join(" × ")],
    ["Dimensions", task.dimensions],
    ["Pooling", pooling && `${pooling}${task.normalize ? ", normalized" : ""}`],
    ["Prompts", names(Object.keys(task.prompts ?? {}))],
    ["Labels", names(task.labels)],
  ];
  const assumed =
    "The folder does not say how to pool, so the mean is used. " +
    "If that is wrong, set pooling in the model's TOML file.";
  return card(
    "Task",
    facts(settings.filter(([, value]) => value)),
    task.pooling_assumed && notice("plain", assumed),
  );
}

function signature(specs) {
  const row = ({ name, type, labels }) =>
    h(
      "li",
      h("code", name),
      h("code.type", type),
      labels && growing(labels, 50, (shown) => h("p.muted.small", `Labels: ${shown.join(", ")}`)),
    );
  if (!specs.length) return h("p.muted", "None");
  return growing(specs, 8, (shown) => h("ul.rows", shown.map(row)));
}

function operatorBars(model, counts) {
  return bars(
    counts.map(([label, value]) => ({
      label,
      value,
      text: format.count(value),
      href: linkTo(model, "nodes", { op: label.split(".").at(-1) }),
    })),
  );
}
