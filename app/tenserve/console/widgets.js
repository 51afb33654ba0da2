// Pieces that several views share.

import { fill, h } from "./dom.js";
import * as format from "./format.js";

export function card(title, ...children) {
  const [text, ...extras] = [title].flat();
  return h("section.card", h("header", h("h2", text), extras), children);
}

/** A name that loses its start when space is short, since paths differ at their ends. */
export function tail(name) {
  return h("span.tail", { title: name }, h("bdi", name));
}

/** A name in full, which wraps after its slashes. */
export function wrapping(name) {
  const parts = name.split(/(?<=.\/)/).map((part) => [part, h("wbr")]);
  return h("span.wrapping", parts);
}

export function notice(tone, ...text) {
  return h(`div.notice.${tone}`, h("p", text));
}

export function quietButton(label, onclick) {
  return h("button.quiet", { type: "button", onclick }, label);
}

export function badge(text, tone = "plain") {
  return h(`span.badge.${tone}`, text);
}

export function empty(title, hint) {
  return h("div.empty", h("strong", title), hint && h("p", hint));
}

/** Pairs of a term and its value. Those with no value are left out. */
export function facts(pairs) {
  const known = pairs.filter(([, value]) => value != null && value !== "" && value.length !== 0);
  return h(
    "dl.facts",
    known.map(([term, value]) => [h("dt", term), h("dd", value)]),
  );
}

export function figure(label, value, note) {
  return h("div.figure", h("span.eyebrow", label), h("strong", value), h("span.muted", note));
}

/**
 * A horizontal bar chart of `{label, note, value, text, href}` rows. A whole bar stands for `full`,
 * or for the largest value if that is more.
 */
export function bars(rows, full = 0) {
  const largest = rows.reduce((most, row) => Math.max(most, row.value), full) || 1;
  const items = rows.map(({ label, note, value, text, href }) => {
    const width = `${(100 * value) / largest}%`;
    return h(
      "li",
      h(href ? "a.label" : "span.label", { href }, wrapping(label), note && h("span.muted", note)),
      h("span.track", h("span.bar", { style: { width } })),
      h("span.amount", text),
    );
  });
  return h("ol.bars", { "data-scaled": full > 0 }, items);
}

/** Renders the first `step` items, with a button that adds more. */
export function growing(items, step, render) {
  const element = h("div.growing");
  const show = (shown) => {
    const rest = items.length - shown;
    const more = () =>
      show(shown + Math.max(step, 100))
        .querySelector(".more")
        ?.focus();
    return fill(
      element,
      render(items.slice(0, shown)),
      rest > 0 && h("button.quiet.more", { type: "button", onclick: more }, `Show more (${rest})`),
    );
  };
  return show(step);
}

/** A line that unfolds. Its contents are made when it first does. */
export function disclosure(line, contents) {
  const element = h("details", h("summary", line));
  element.addEventListener("toggle", () => element.append(h("div", contents())), { once: true });
  return element;
}

/** Steps through `total` things, `size` at a time, or jumps to one. Absent if all fit at once. */
export function pager(noun, total, size, onchange) {
  if (total <= size) return null;
  const label = `First of the ${noun} shown`;
  const first = h("input", { type: "number", min: 0, max: total - 1, "aria-label": label });
  const range = h("span");
  const back = quietButton("‹", () => move(start - size));
  const forward = quietButton("›", () => move(start + size));
  [back.ariaLabel, forward.ariaLabel] = [`Previous ${noun}`, `Next ${noun}`];
  let start = 0;

  function draw() {
    first.value = start;
    fill(range, `to ${Math.min(start + size, total) - 1} of ${format.count(total)}`);
    [back.disabled, forward.disabled] = [start === 0, start + size >= total];
  }

  function move(to) {
    start = Math.min(Math.max(Math.trunc(to) || 0, 0), total - 1);
    draw();
    onchange(start);
  }

  first.onchange = () => move(first.valueAsNumber);
  draw();
  return h("div.pager", h("span.noun", noun), first, range, back, forward);
}

/** A choice of one among a few `[value, label]` pairs. */
export function segmented(label, choices, onchange) {
  const name = `choice-${Math.random()}`;
  const options = choices.map(([value, text], index) =>
    h("label", h("input", { type: "radio", name, value, checked: index === 0 }), h("span", text)),
  );
  const changed = (event) => onchange(event.target.value);
  return h(
    "div.segmented",
    { role: "radiogroup", "aria-label": label, onchange: changed },
    options,
  );
}
