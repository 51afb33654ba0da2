// The node browser. The address holds the filters and the chosen node, and the view follows it.

import { fetchNodes } from "./api.js";
import { fill, h, latest, sleep } from "./dom.js";
import { nodeDetail } from "./node-detail.js";
import { nodeList } from "./node-list.js";
import { linkTo, redirect } from "./route.js";
import { stored } from "./storage.js";
import { quietButton, segmented } from "./widgets.js";

const TYPING_PAUSE_MS = 120;
const MAX_NAMESAKES = 1000;
const FILTERS = ["search", "kind", "op", "parent", "subgraph"];
const KINDS = [
  ["", "All"],
  ["operator", "Operators"],
  ["value", "Values"],
  ["constant", "Constants"],
];

export function nodesView(model) {
  const search = h("input", {
    type: "search",
    placeholder: "Search by name or operator",
    "aria-label": "Search nodes by name or operator",
    "aria-keyshortcuts": "/",
    spellcheck: "false",
    oninput: () => refine({ search: search.value }),
    onkeydown: goToFirstMatch,
  });
  const types = Object.keys(model.metadata.operator_counts).map((name) => name.split(".").at(-1));
  const operator = h("select", {
    "aria-label": "Operator",
    onchange: () => refine({ op: operator.value }),
  });
  const kinds = segmented("Kind", KINDS, (kind) => refine({ kind }));
  const scope = h("div.scope");
  const list = nodeList(model, () => search.focus());
  const lastChosen = stored(model, "node");
  const revision = `${model.version} ${model.revision}`;
  const detail = nodeDetail(model, ({ id, name }) => lastChosen.set({ id, name, revision }));
  let filters = {};
  let chosen, wantsFocus;

  const linkWith = (details) => linkTo(model, "nodes", { ...filters, ...details });

  /** New filters show their first match, but clearing them all keeps the node. */
  function refine(changes) {
    const isFiltered = Object.values({ ...filters, ...changes }).some(Boolean);
    redirect(linkWith({ ...changes, node: isFiltered ? null : chosen }));
  }

  function goToFirstMatch(event) {
    if (event.key !== "Enter" && event.key !== "ArrowDown") return;
    event.preventDefault();
    wantsFocus = true;
    redirect(linkWith({}));
  }

  const follow = latest(async (signal, id) => {
    const before = lastChosen.get();
    if (before && before.revision !== revision) return findAgain(before, id, signal);
    if (id !== undefined) {
      if (id !== before?.id) lastChosen.set({ id, name: list.nameOf(id), revision });
      detail.show(id, filters);
    }
    if (document.activeElement === search && !wantsFocus) await sleep(TYPING_PAUSE_MS);
    if (signal.aborted) return;
    const isListed = await list.show(filters, id, () => follow(id));
    if (signal.aborted || !isListed) return;
    if (id === undefined && list.first() !== undefined) {
      return redirect(linkWith({ node: list.first() }));
    }
    if (id === undefined) detail.clear();
    else if (wantsFocus) list.focus();
    wantsFocus = false;
  });

  /** Ids belong to one file. In the model that has replaced it, the node is sought by its name. */
  async function findAgain(before, id, signal) {
    const isStale = before.id === id;
    const query = { name: before.name, limit: MAX_NAMESAKES };
    const page = isStale && before.name && (await fetchNodes(model, query).catch(() => null));
    if (signal.aborted) return;
    lastChosen.set(null);
    const namesake = page?.nodes?.find((node) => node.name === before.name);
    redirect(
      linkWith(isStale ? { node: namesake?.id, parent: null, subgraph: null } : { node: id }),
    );
  }

  function showFilters() {
    const { search: text = "", kind = "", op = "", parent, subgraph } = filters;
    if (search.value !== text) search.value = text;
    const choices = [...new Set([...types, op])].filter(Boolean).sort();
    const options = choices.map((type) => h("option", { value: type }, type));
    fill(operator, h("option", { value: "" }, "Any operator"), options).value = op;
    for (const radio of kinds.querySelectorAll("input")) radio.checked = radio.value === kind;
    const owner = h("a", { href: linkTo(model, "nodes", { node: parent }) }, `node ${parent}`);
    const leave = quietButton("Leave", () => refine({ parent: "", subgraph: "" }));
    fill(scope, parent && [h("p", "Inside ", h("code", subgraph), " of ", owner), leave]);
  }

  function searchOnSlash(event) {
    if (event.key !== "/" || event.target.matches("input, select, textarea")) return;
    event.preventDefault();
    search.select();
    search.focus();
  }

  function show(route) {
    addEventListener("keydown", searchOnSlash);
    filters = Object.fromEntries(
      FILTERS.filter((key) => route[key]).map((key) => [key, route[key]]),
    );
    chosen = /^\d+$/.test(route.node) ? Number(route.node) : undefined;
    showFilters();
    follow(chosen);
  }

  function hide() {
    removeEventListener("keydown", searchOnSlash);
    follow.abort();
    detail.clear();
  }

  const controls = h("div.filters", search, kinds, h("div.actions", operator, list.total), scope);
  const browser = h("section.card.browser", controls, list.element);
  return { element: h("div.nodes", browser, detail.element), show, hide };
}
