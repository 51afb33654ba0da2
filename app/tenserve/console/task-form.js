// Pieces that the forms of tasks share.

import { h } from "./dom.js";
import { stored } from "./storage.js";
import { card, notice } from "./widgets.js";

/** A form that calls `onsubmit`. `title` may be a list that adds buttons. */
export function taskForm(title, fields, onsubmit, action = "Run") {
  const submit = (event) => {
    event.preventDefault();
    onsubmit();
  };
  const button = h("button.primary", { title: "Ctrl+Enter" }, action);
  return h("form.task", { onsubmit: submit }, card(title, fields, h("div.actions", button)));
}

/** A labelled control whose value is kept. `initial` is its value until it is edited. */
export function keptField(model, label, control, initial = "") {
  const draft = stored(model, "field", label);
  control.id = `field-${label.replace(/\W+/g, "-")}`;
  control.value = draft.get() ?? initial;
  control.addEventListener("input", () => draft.set(control.value));
  return {
    element: h("div.field", h("label", { for: control.id }, label), control),
    control,
    value: () => control.value,
    lines: () => control.value.split("\n").filter((line) => line.trim()),
    isEdited: () => draft.get() !== null,
    set(value) {
      control.value = value;
      draft.set(value);
    },
  };
}

export function textField(model, label, initial) {
  return keptField(model, label, h("textarea", { required: true }), initial);
}

/** Says which of the inputs, counted from 1, the model has not read whole. */
export function truncationNotice({ task }, { truncated }) {
  const numbers = truncated?.map((index) => index + 1).join(", ");
  return (
    truncated && notice("warn", `Cut at the limit of ${task.max_length} tokens: text ${numbers}.`)
  );
}
