// The list of nodes. The server filters and pages, so the page holds only what has been seen.

import { fetchNode, fetchNodes } from "./api.js";
import { fill, h, latest } from "./dom.js";
import * as format from "./format.js";
import { nodeName } from "./neighbourhood.js";
import { showProblem } from "./problems.js";
import { confirmed } from "./repository.js";
import { linkTo } from "./route.js";
import { empty, wrapping } from "./widgets.js";

const PAGE_SIZE = 60;

/** `onleave` is called when the up arrow passes the first row. */
export function nodeList(model, onleave) {
  const rows = h("ul.node-list", { "aria-label": "Nodes", onkeydown: moveWithArrows });
  const [head, foot, outsider] = [h("div"), h("div"), h("div.outsider")];
  const scroller = h("div.scroller", head, rows, foot);
  const total = h("span.muted.small", { role: "status" });
  const nearEnds = new IntersectionObserver(
    (entries) => {
      const end = entries.findLast((entry) => entry.isIntersecting)?.target;
      if (end) extend(end);
    },
    { root: scroller, rootMargin: "400px" },
  );
  // What the rows are: those of `filters`, from `offset` on, of `count` in all.
  let listed = {};

  const links = () => [...rows.querySelectorAll("a")];
  const linkOf = (id) => rows.querySelector(`a[data-id="${id}"]`);

  function fetchPage(filters, query, signal) {
    const all = { ...filters, search: filters.search?.trim() ?? "", ...query, limit: PAGE_SIZE };
    return confirmed(fetchNodes(model, all, signal), signal);
  }

  /** Lists the matches around a node, or from the first. Resolves to whether that went well. */
  const show = latest(async (signal, filters, id, retry) => {
    const isSame = JSON.stringify(filters) === JSON.stringify(listed.filters);
    try {
      if (!isSame || !(id === undefined ? listed.offset === 0 : linkOf(id))) {
        await load(filters, id, signal);
      }
      const isFilteredOut = id !== undefined && !linkOf(id) && Object.keys(filters).length > 0;
      fill(outsider, isFilteredOut && outsiderOf(await fetchNode(model, id, signal)));
      select(id);
      return true;
    } catch (error) {
      if (signal.aborted) return false;
      listed = {};
      for (const element of [rows, total, outsider]) fill(element);
      showProblem(foot, error, retry);
      return false;
    }
  });

  async function load(filters, id, signal) {
    const page = await fetchPage(filters, id === undefined ? {} : { around: id }, signal);
    extend.abort();
    listed = { filters, offset: page.offset, count: page.total };
    fill(rows, page.nodes.map(row));
    fill(head);
    fill(foot, !page.total && empty("Nothing matches", "Try fewer filters."));
    fill(total, format.plural(page.total, "node"));
    scroller.scrollTop = 0;
    watchEnds();
  }

  /** Adds a page at one end of the list, and keeps what is in view where it is. */
  const extend = latest(async (signal, end) => {
    nearEnds.disconnect();
    if (!listed.filters) return;
    const offset = listed.offset + (end === head ? -PAGE_SIZE : rows.children.length);
    try {
      const page = await fetchPage(listed.filters, { offset }, signal);
      const height = scroller.scrollHeight;
      fill(end);
      if (end === head) {
        rows.prepend(...page.nodes.map(row));
        scroller.scrollTop += scroller.scrollHeight - height;
        listed.offset = offset;
      } else {
        rows.append(...page.nodes.map(row));
      }
      watchEnds();
    } catch (error) {
      showProblem(end, error, () => extend(end));
    }
  });

  function watchEnds() {
    nearEnds.disconnect();
    if (listed.offset > 0) nearEnds.observe(head);
    if (listed.offset + rows.children.length < listed.count) nearEnds.observe(foot);
  }

  function row(node) {
    const href = linkTo(model, "nodes", { ...listed.filters, node: node.id });
    const attributes = { href, "data-id": node.id, "data-name": node.name, tabindex: -1 };
    return h("li", h("a.node", attributes, label(node)));
  }

  function outsiderOf(node) {
    const href = linkTo(model, "nodes", { node: node.id });
    return [
      h("p.small.muted", "Not among the matches. ", h("a", { href }, "Clear the filters")),
      h("div.node", { "aria-current": true }, label(node)),
    ];
  }

  function select(id) {
    const [all, current] = [links(), linkOf(id)];
    for (const link of all) {
      link.ariaCurrent = link === current ? "true" : null;
      link.tabIndex = link === (current ?? all[0]) ? 0 : -1;
    }
    if (!current) return;
    // Only the list moves, where scrollIntoView would move the page as well.
    const [box, frame] = [current.getBoundingClientRect(), scroller.getBoundingClientRect()];
    if (box.top < frame.top - 1 || box.bottom > frame.bottom + 1) {
      scroller.scrollTop += box.top - frame.top - (frame.height - box.height) / 2;
    }
  }

  function moveWithArrows(event) {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!step) return;
    event.preventDefault();
    const next = links()[links().indexOf(event.target) + step];
    if (next) {
      next.focus();
      location.replace(next.href);
    } else if (step < 0 && listed.offset === 0) {
      onleave();
    }
  }

  /** The first match of a search. Otherwise the first operator, which has the most to show. */
  function first() {
    const operator = !listed.filters.search && rows.querySelector("a:has([data-kind=operator])");
    const link = operator || links()[0];
    return link && Number(link.dataset.id);
  }

  const focus = () => rows.querySelector("[aria-current]")?.focus();
  const nameOf = (id) => linkOf(id)?.dataset.name;
  return { element: [outsider, scroller], total, show, first, focus, nameOf };
}

function label(node) {
  return [
    h("span.glyph", { "data-kind": node.kind, role: "img", "aria-label": node.kind }),
    wrapping(nodeName(node)),
    h("span.summary", node.op_type ?? node.type),
  ];
}
