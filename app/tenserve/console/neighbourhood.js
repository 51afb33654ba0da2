// Draws a node between what feeds it and what it feeds, two steps each way, flowing downwards.

import { h, svg } from "./dom.js";
import { tail } from "./widgets.js";

const MAX_COLUMNS = 5;
const MIN_COLUMN_PX = 118;
const MAX_COLUMN_PX = 330;
const ROW_PX = 76;
const BOX_PX = 46;

const upstream = (node) => (node.inputs ?? [node.producer]).filter(Boolean);
const downstream = (node) => node.outputs ?? node.consumers;

export const nodeName = (node) => node.name || `#${node.id}`;

/** `fetchOne` and `hrefOf` give the node and the link for an id. */
export async function neighbourhood(node, fetchOne, hrefOf) {
  const centre = { ...node, summary: node.op_type ?? node.type, x: 0, row: 0 };
  const [above, below] = await Promise.all([
    branch(centre, upstream, -1, fetchOne),
    branch(centre, downstream, 1, fetchOne),
  ]);
  const boxes = [...above, centre, ...below].sort((a, b) => a.row - b.row);
  const columns = 1 + 2 * Math.max(...boxes.map((box) => Math.abs(box.x)));
  const left = (box) => 50 + (100 * box.x) / columns;
  const top = (box) => (box.row - boxes[0].row) * ROW_PX;
  const height = top(boxes.at(-1)) + BOX_PX;

  const edges = [...above, ...below].map((box) => {
    const [from, to] = box.row < 0 ? [box, box.towards] : [box.towards, box];
    const [start, end] = [top(from) + BOX_PX, top(to)];
    const middle = (start + end) / 2;
    const [a, b] = [left(from), left(to)];
    return svg("path", { d: `M${a} ${start}C${a} ${middle} ${b} ${middle} ${b} ${end}` });
  });
  const elements = boxes.map((box) => {
    const others = boxes.filter((other) => other !== box && other.row === box.row);
    const gaps = others.map((other) => Math.abs(other.x - box.x));
    const room = Math.min(columns - 2 * Math.abs(box.x), ...gaps);
    const width = `min(${(100 * room) / columns}% - 10px, ${MAX_COLUMN_PX}px)`;
    const style = { left: `${left(box)}%`, top: `${top(box)}px`, width, height: `${BOX_PX}px` };
    const href = hrefOf(box.id);
    const attributes = { href, style, "data-kind": box.kind, "aria-current": box === centre };
    const summary = h("span.summary", { title: box.summary }, box.summary);
    return h("a.box", attributes, summary, box.kind !== "more" && tail(nodeName(box)));
  });
  const style = {
    height: `${height}px`,
    minWidth: `${columns * MIN_COLUMN_PX}px`,
    maxWidth: `${columns * MAX_COLUMN_PX}px`,
  };
  const lines = { viewBox: `0 0 100 ${height}`, preserveAspectRatio: "none", "aria-hidden": true };
  const graph = h("div.graph", { style }, svg("svg", lines, edges), elements);
  return h("div.neighbourhood", { role: "group", "aria-label": "Neighbourhood" }, graph);
}

/** One side, laid out as a tree: `x` counts columns from the middle. */
async function branch(centre, neighbours, direction, fetchOne) {
  const near = atMost(MAX_COLUMNS, neighbours(centre), centre);
  const share = Math.floor(MAX_COLUMNS / near.length);
  const far = await Promise.all(
    near.map(async (box) =>
      box.kind === "more" ? [] : atMost(share, neighbours(await fetchOne(box.id)), box),
    ),
  );
  const spans = far.map((boxes) => Math.max(1, boxes.length));
  let edge = -spans.reduce((sum, span) => sum + span, 0) / 2;
  return near.flatMap((link, index) => {
    const box = { ...link, x: edge + spans[index] / 2, row: direction, towards: centre };
    const row = 2 * direction;
    const outer = far[index].map((other, n) => ({
      ...other,
      x: edge + n + 0.5,
      row,
      towards: box,
    }));
    edge += spans[index];
    return [box, ...outer];
  });
}

/** Where there are too many links, the last box counts the rest and leads to their owner. */
function atMost(limit, links, owner) {
  if (links.length <= limit) return links;
  const rest = links.length - limit + 1;
  const summary = limit > 1 ? `${rest} more` : `${rest} nodes`;
  return [...links.slice(0, limit - 1), { id: owner.id, kind: "more", summary }];
}
