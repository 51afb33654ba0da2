// Pieces that several views share.

import { askForKey } from "./key.js";
import { fill, h } from "./dom.js";

export function card(title, ...children) {
  const [text, ...extras] = [title].flat();
  return h("section.card", h("header", h("h2", text), extras), children);
}

/** A name that loses its start when space is short, since paths differ at their ends. */
export function tail(name) {
  return h("span.tail", { title: name }, h("bdi", name));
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

/** A horizontal bar chart of `{label, note, value, text, href}` rows. */
export function bars(rows) {
  const largest = rows.reduce((most, row) => Math.max(most, Math.abs(row.value) || 0), 0) || 1;
  const items = rows.map(({ label, note, value, text, href }) => {
    const width = `${(100 * (Math.abs(value) || 0)) / largest}%`;
    return h(
      "li",
      h(href ? "a.label" : "span.label", { href }, tail(label), note && h("span.muted", note)),
      h("span.track", h(value < 0 ? "span.bar.negative" : "span.bar", { style: { width } })),
      h("span.amount", text),
    );
  });
  return h("ol.bars", items);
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

/** An error, with a way to try again. An aborted request is no error, and shows nothing new. */
export function showProblem(element, error, retry) {
  if (error.name === "AbortError") return;
  const again = async () => (!error.needsKey || (await askForKey(error.message))) && retry();
  const label = error.needsKey ? "Enter a key" : "Try again";
  const button = retry && h("button", { type: "button", onclick: again }, label);
  fill(element, h("div.notice.bad", { role: "alert" }, h("p", error.message), button));
}
