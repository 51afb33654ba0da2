// One node: its neighbourhood, drawn, and all that is known of it.

import { fetchNode } from "./api.js";
import { fill, h, latest } from "./dom.js";
import * as format from "./format.js";
import { neighbourhood, nodeName } from "./neighbourhood.js";
import { linkTo } from "./route.js";
import { badge, facts, growing, showProblem } from "./widgets.js";

const FATES = {
  runs: "Runs as it is",
  folded: "Folded away before the first run",
  unused: "No output needs it, so it never runs",
};

export function nodeDetail(model) {
  const element = h("section.card.detail", { "aria-label": "Node", tabindex: -1 });
  const show = latest(async (signal, id) => {
    if (id === undefined) return;
    try {
      const node = await fetchNode(model, id, signal);
      const drawing = await neighbourhood(model, node, signal);
      const hadFocus = element.contains(document.activeElement);
      fill(element, heading(model, node), drawing, facts(factsOf(model, node)));
      drawing.scrollLeft = (drawing.scrollWidth - drawing.clientWidth) / 2;
      if (hadFocus) element.focus({ preventScroll: true });
    } catch (error) {
      showProblem(element, error, () => show(id));
    }
  });
  return { element, show };
}

function heading(model, node) {
  const canRequest = node.kind !== "operator" && node.name && !node.parent;
  const href = linkTo(model, "run", { output: node.name });
  return h(
    "header",
    h("h2.mono", nodeName(node)),
    badge(node.role ?? node.kind),
    canRequest && h("a.button", { href }, "Request as output"),
  );
}

function factsOf(model, node) {
  const link = (other, text) => h("a", { href: linkTo(model, "nodes", { node: other }) }, text);
  const item = (other) =>
    other
      ? h("li", link(other.id, nodeName(other)), " ", h("span.muted", other.summary))
      : h("li.muted", "left out");
  const links = (others) =>
    others.length ? growing(others, 8, (shown) => h("ul.mono", shown.map(item))) : null;
  const inside = node.parent && [
    node.subgraph,
    " of ",
    link(node.parent.id, nodeName(node.parent)),
  ];

  if (node.kind !== "operator") {
    const elements = node.size != null && format.plural(node.size, "element");
    const size = [elements, node.bytes != null && format.bytes(node.bytes)].filter(Boolean);
    return [
      ["Type", h("code.type", node.type)],
      ["Size", size.join(", ")],
      ["Inside", inside],
      ["Producer", links(node.producer ? [node.producer] : [])],
      ["Consumers", links(node.consumers)],
    ];
  }
  const fusion = node.fused_into;
  const others = fusion?.nodes.filter((other) => other.id !== node.id) ?? [];
  const fate = FATES[node.fate] ?? [
    "Fused into ",
    badge(fusion.op_type, "good"),
    others.map((other, index) => [index ? ", " : " with ", link(other.id, other.summary)]),
  ];
  const attributes = Object.entries(node.attributes).map(([name, value]) =>
    h("li", h("span.muted", name), " ", typeof value === "string" ? value : JSON.stringify(value)),
  );
  return [
    ["Operator", [node.op_type, " ", h("span.muted", node.domain)]],
    ["In a run", fate],
    ["Inside", inside],
    ["Attributes", attributes.length ? h("ul.mono", attributes) : null],
    ["Inputs", links(node.inputs)],
    ["Outputs", links(node.outputs)],
  ];
}
