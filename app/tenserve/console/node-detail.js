// One node: its neighbourhood, drawn, and all that is known of it.

import { fetchNode } from "./api.js";
import { fill, h, latest } from "./dom.js";
import * as format from "./format.js";
import { neighbourhood, nodeName } from "./neighbourhood.js";
import { showProblem } from "./problems.js";
import { confirmed } from "./repository.js";
import { linkTo } from "./route.js";
import { badge, facts, growing } from "./widgets.js";

const FATES = {
  runs: "Runs as it is",
  folded: "Folded away before the first run",
  unused: "No output needs it, so it never runs",
};
const SUBGRAPH = /^<graph of /;

/** `onshown` gets each node that has been drawn. */
export function nodeDetail(model, onshown) {
  const element = h("section.card.detail", { "aria-label": "Node", tabindex: -1 });
  let shown;

  const draw = latest(async (signal, id, filters) => {
    const hrefOf = (other) => linkTo(model, "nodes", { ...filters, node: other });
    const fetchAll = async () => {
      const node = await fetchNode(model, id, signal);
      return [node, await neighbourhood(node, (other) => fetchNode(model, other, signal), hrefOf)];
    };
    element.ariaBusy = "true";
    try {
      const [node, drawing] = await confirmed(fetchAll(), signal);
      const hadFocus = element.contains(document.activeElement);
      fill(element, heading(model, node), drawing, facts(factsOf(model, node, hrefOf)));
      drawing.scrollLeft = (drawing.scrollWidth - drawing.clientWidth) / 2;
      if (hadFocus) element.focus({ preventScroll: true });
      onshown(node);
    } catch (error) {
      showProblem(element, error, () => draw(id, filters));
    }
    if (!signal.aborted) element.ariaBusy = null;
  });

  /** Links to other nodes keep the list's `filters`. */
  function show(id, filters) {
    const wanted = JSON.stringify([id, filters]);
    if (wanted !== shown) draw(id, filters);
    shown = wanted;
  }

  function clear() {
    draw.abort();
    shown = undefined;
    fill(element);
  }

  return { element, show, clear };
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

function factsOf(model, node, hrefOf) {
  const link = (other, text) => h("a", { href: hrefOf(other) }, text);
  const subgraphLink = (parent, subgraph) =>
    h("a", { href: linkTo(model, "nodes", { parent, subgraph }) }, subgraph);
  const item = (other) =>
    other
      ? h("li", link(other.id, nodeName(other)), " ", h("span.muted", other.summary))
      : h("li.muted", "left out");
  const links = (others) =>
    others.length ? growing(others, 8, (shown) => h("ul.mono", shown.map(item))) : null;
  const inside = node.parent && [
    subgraphLink(node.parent.id, node.subgraph),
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
  const { fused_into: fusion, no_kernel_reason: reason, declined_fusions: declined } = node;
  const others = fusion?.nodes.filter((other) => other.id !== node.id) ?? [];
  const fate = FATES[node.fate] ?? [
    "Fused into ",
    badge(fusion.op_type, "good"),
    others.map((other, index) => [index ? ", " : " with ", link(other.id, other.summary)]),
  ];
  const attributes = Object.entries(node.attributes).map(([name, value]) =>
    SUBGRAPH.test(value)
      ? h("li", subgraphLink(node.id, name), " ", h("span.muted", value.slice(1, -1)))
      : h("li", h("span.muted", name), " ", format.exact(value)),
  );
  return [
    ["Operator", [node.op_type, " ", h("span.muted", node.domain)]],
    ["In a run", fate],
    ["Kernel", node.kernel ? h("code", node.kernel) : reason && `None: ${reason}`],
    [
      "Fusions declined",
      declined.length
        ? h(
            "ul",
            declined.map((why) => h("li", why)),
          )
        : null,
    ],
    ["Inside", inside],
    ["Attributes", attributes.length ? h("ul.mono", attributes) : null],
    ["Inputs", links(node.inputs)],
    ["Outputs", links(node.outputs)],
  ];
}
