// The node browser. The server filters and pages, so the page holds only what has been seen.

import { fetchNodes } from "./api.js";
import { fill, h, latest } from "./dom.js";
import * as format from "./format.js";
import { nodeName } from "./neighbourhood.js";
import { nodeDetail } from "./node-detail.js";
import { linkTo } from "./route.js";
import { empty, segmented, showProblem, tail } from "./widgets.js";

const PAGE_SIZE = 60;
const TYPING_PAUSE_MS = 120;
const KINDS = [
  ["", "All"],
  ["operator", "Operators"],
  ["value", "Values"],
  ["constant", "Constants"],
];

export function nodesView(model) {
  const search = h("input", {
    type: "search",
    placeholder: "Search by name",
    "aria-label": "Search nodes by name",
    "aria-keyshortcuts": "/",
    spellcheck: "false",
    oninput: afterTyping,
  });
  const types = Object.keys(model.metadata.operator_counts).map((name) => name.split(".").at(-1));
  const operator = h(
    "select",
    { "aria-label": "Operator", onchange: () => list(0) },
    h("option", { value: "" }, "Any operator"),
    [...new Set(types)].sort().map((type) => h("option", { value: type }, type)),
  );
  const kinds = segmented("Kind", KINDS, () => list(0));
  const rows = h("ul.node-list", { "aria-label": "Nodes" });
  const footer = h("div");
  const scroller = h("div.scroller", rows, footer);
  const total = h("span.muted.small", { role: "status" });
  const detail = nodeDetail(model);
  const nearEnd = new IntersectionObserver(
    (entries) => entries.at(-1).isIntersecting && list(rows.children.length),
    { root: scroller, rootMargin: "400px" },
  );
  let typing, selected, isListed;

  const list = latest(async (signal, offset) => {
    nearEnd.disconnect();
    const kind = kinds.querySelector(":checked").value;
    const filters = { name: search.value.trim(), op: operator.value, kind };
    try {
      const page = await fetchNodes(model, { ...filters, offset, limit: PAGE_SIZE }, signal);
      if (offset === 0) fill(rows).parentElement.scrollTop = 0;
      rows.append(...page.nodes.map(row));
      fill(total, format.plural(page.total, "node"));
      fill(footer, !page.total && empty("Nothing matches", "Try fewer filters."));
      if (rows.children.length < page.total) nearEnd.observe(footer);
      select(selected ?? (page.nodes.find((node) => node.op_type) ?? page.nodes[0])?.id);
    } catch (error) {
      showProblem(footer, error, () => list(offset));
    }
  });

  function afterTyping() {
    clearTimeout(typing);
    typing = setTimeout(list, TYPING_PAUSE_MS, 0);
  }

  function row(node) {
    const link = h(
      "a",
      { href: linkTo(model, "nodes", { node: node.id }), "data-id": node.id, tabindex: -1 },
      h("span.glyph", { "data-kind": node.kind, role: "img", "aria-label": node.kind }),
      tail(nodeName(node)),
      h("span.summary", node.op_type ?? node.type),
    );
    return h("li", link);
  }

  function select(id) {
    if (id !== selected) detail.show(id);
    selected = id;
    const links = [...rows.querySelectorAll("a")];
    const current = links.find((link) => Number(link.dataset.id) === id);
    for (const link of links) {
      link.ariaCurrent = link === current ? "true" : null;
      link.tabIndex = link === (current ?? links[0]) ? 0 : -1;
    }
  }

  function moveWithArrows(event) {
    const step = { ArrowDown: 1, ArrowUp: -1, Enter: 0 }[event.key];
    const links = [...rows.querySelectorAll("a")];
    const index = links.indexOf(event.target);
    if (step === undefined || (index < 0 && event.target !== search)) return;
    event.preventDefault();
    const next = links[index < 0 ? 0 : Math.min(index + step, links.length - 1)];
    (next ?? search).focus();
    if (next) location.replace(next.href);
  }

  function searchOnSlash(event) {
    if (event.key !== "/" || event.target.matches("input, select, textarea")) return;
    event.preventDefault();
    search.select();
    search.focus();
  }

  function show(route) {
    addEventListener("keydown", searchOnSlash);
    if (route.node) select(Number(route.node));
    if (route.op) {
      [operator.value, search.value, selected] = [route.op, "", undefined];
      kinds.querySelector("input").checked = true;
    }
    if (route.op || !isListed) list(0);
    isListed = true;
  }

  const filters = h("div.filters", search, kinds, h("div.actions", operator, total));
  const browser = h("section.card.browser", { onkeydown: moveWithArrows }, filters, scroller);
  return {
    element: h("div.nodes", browser, detail.element),
    show,
    hide: () => removeEventListener("keydown", searchOnSlash),
  };
}
