// The outputs of a request, each in the form that suits its size.

import { h } from "./dom.js";
import * as format from "./format.js";
import { linkTo } from "./route.js";
import { bars, card, growing } from "./widgets.js";

const MAX_BARS = 12;
const TOP_COUNT = 5;
const PREVIEW_COUNT = 32;
const NUMBER_AS_TEXT = /^(NaN|-?Infinity|-?\d{16,})$/;

export function resultCard(model, answer, traced) {
  const outputs = Object.entries(answer.outputs);
  const time = h("span.muted.small", `${format.duration(answer.roundTrip)} round trip`);
  return card(
    ["Result", time],
    traced && nanNotice(model, answer.first_nan),
    growing(outputs, 6, (shown) => shown.map(([name, value]) => output(name, value))),
  );
}

function nanNotice(model, origin) {
  if (!origin) return h("div.notice.good", h("p", "No node produced NaN or infinity."));
  const href = linkTo(model, "nodes", { node: origin.node_id });
  const node = h("a", { href }, origin.name || origin.output);
  const kind = origin.kind === "nan" ? "NaN" : "infinity";
  return h(
    "div.notice.warn",
    h("p", `The first ${kind} came from `, node, ` (${origin.op_type}).`),
  );
}

function output(name, value) {
  const shape = format.shapeOf(value);
  const heading = h("h3", h("code", name), h("code.type", `[${shape.join(", ")}]`));
  return h("div.output", heading, contents([value].flat(Infinity), shape));
}

function contents(items, shape) {
  const [first] = items;
  if (items.length === 1 && first?.constructor === Object) return ranked(Object.entries(first));
  if (items.length === 1) return h("p.answer", format.number(first));
  const isNumeric = items.some((item) => typeof item === "number" || NUMBER_AS_TEXT.test(item));
  if (!isNumeric) return preview(items, JSON.stringify);
  const isOneRow = shape.at(-1) === items.length;
  if (isOneRow && items.length <= MAX_BARS) return chart([...items.entries()]);
  return [
    statistics(items),
    isOneRow && ranked([...items.entries()]),
    preview(items, format.number),
  ];
}

/** Bars start at `floor`. */
function chart(pairs, floor = 0) {
  return bars(
    pairs.map(([key, item]) => ({
      label: String(key),
      value: Number.isFinite(item) ? item - floor : 0,
      text: format.number(item),
    })),
  );
}

function ranked(pairs) {
  if (pairs.length <= MAX_BARS) return chart(pairs);
  const largest = pairs.filter(([, item]) => Number.isFinite(item)).sort((a, b) => b[1] - a[1]);
  const floor = Math.min(0, largest.at(-1)?.[1] ?? 0);
  return [h("p.eyebrow", "Largest"), chart(largest.slice(0, TOP_COUNT), floor)];
}

function statistics(items) {
  const finite = items.map((item) => Number(item ?? NaN)).filter(Number.isFinite);
  const spell = (reducer, divisor = 1) =>
    finite.length ? format.number(finite.reduce(reducer) / divisor) : "none";
  const figures = [
    ["min", spell((a, b) => Math.min(a, b))],
    ["mean", spell((a, b) => a + b, finite.length)],
    ["max", spell((a, b) => Math.max(a, b))],
  ];
  if (finite.length < items.length) {
    figures.push(["not finite", format.count(items.length - finite.length)]);
  }
  return h(
    "p.statistics",
    figures.map(([name, text]) => h("span", h("span.muted", name), text)),
  );
}

function preview(items, spell) {
  const shown = items.slice(0, PREVIEW_COUNT).map((item) => spell(item));
  const rest = items.length - shown.length;
  const more = rest > 0 && h("span.muted", ` and ${format.count(rest)} more`);
  return h("pre", shown.join(", ") || "empty", more);
}
