// The Run tab: the form that suits the model's task, beside its results.

import { h } from "./dom.js";
import { createRunner } from "./runner.js";
import { tensorForm } from "./tensor-form.js";
import { card, empty } from "./widgets.js";

// A form is made from the model and a runner. It is an `element` that is or holds a <form>, and it
// may have `show(route)`. It keeps what is typed with `stored`. Tensors suit any model.
const FORMS_BY_TASK = new Map();

export function runView(model) {
  const runner = createRunner(card("Result", empty("Nothing has run yet", "Press Run.")));
  const form = (FORMS_BY_TASK.get(model.task?.name) ?? tensorForm)(model, runner);
  form.element.addEventListener("input", runner.outdate);
  form.element.addEventListener("keydown", submitOnControlEnter);
  const element = h("div.columns.run", form.element, runner.results, runner.curl);
  return { element, show: form.show, close: runner.clear };
}

function submitOnControlEnter(event) {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  event.target.closest("form")?.querySelector("button.primary").click();
}
