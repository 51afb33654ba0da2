// What a model wants, whether it batches, and what its file holds.

import { h } from "./dom.js";
import * as format from "./format.js";
import { linkTo } from "./route.js";
import { bars, card, facts, figure, growing } from "./widgets.js";

export function overviewView(model) {
  const { metadata, batching } = model;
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
  const element = h(
    "div.stack",
    h(
      "div.figures",
      figure("Format", `.${metadata.format}`, opsets[0]),
      figure("Parameters", format.compact(metadata.parameter_count), weights),
      figure("Operators", format.count(total), format.plural(counts.length, "type")),
      figure(
        "Batching",
        batching.enabled ? "On" : "Off",
        `${batching.safe ? "" : "not "}proved safe`,
      ),
    ),
    h(
      "div.columns",
      h(
        "div.stack",
        card("Inputs", signature(model.inputs)),
        card("Outputs", signature(model.outputs)),
        card("Batching", h("p.verdict", { "data-safe": batching.safe }, batching.reason)),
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
  return { element };
}

function signature(specs) {
  const row = ({ name, type, labels }) =>
    h(
      "li",
      h("code", name),
      h("code.type", type),
      labels && h("span.muted.small.labels", `Labels: ${labels.slice(0, 50).join(", ")}`),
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
