// The Run tab: the forms that suit the model, each beside its results.

import { chatForm } from "./chat-form.js";
import { fill, h } from "./dom.js";
import { imageForm } from "./image-form.js";
import { linkTo, redirect } from "./route.js";
import { createRunner } from "./runner.js";
import { tableForm, takesRows } from "./table-form.js";
import { tensorForm } from "./tensor-form.js";
import { classificationForm, embeddingForm, entitiesForm, rerankForm } from "./text-forms.js";
import { card, empty, segmented } from "./widgets.js";

// `create(model, runner)` gives a form's `element`, and perhaps `show(route)`. A route under /v1
// takes no version, so its form is only for the version that answers.
const TASK_FORMS = new Map([
  ["embedding", { label: "Similarity", create: embeddingForm, isUnversioned: true }],
  ["rerank", { label: "Rerank", create: rerankForm, isUnversioned: true }],
  ["classification", { label: "Classify", create: classificationForm }],
  ["entities", { label: "Entities", create: entitiesForm }],
  ["image-classification", { label: "Image", create: imageForm }],
  ["generation", { label: "Generate", create: chatForm, isUnversioned: true, streams: true }],
]);
const TABLE = { label: "Table", create: tableForm };
const TENSORS = { label: "Tensors", create: tensorForm };

/** The first is the one that opens. */
function formsFor(model) {
  const task = TASK_FORMS.get(model.task?.name);
  if (task) return task.isUnversioned && !model.answers ? [TENSORS] : [task, TENSORS];
  if (model.columns?.length > 1) return [TABLE, TENSORS];
  return takesRows(model) ? [TENSORS, TABLE] : [TENSORS];
}

export function runView(model) {
  const forms = new Map(formsFor(model).map((form) => [form.label.toLowerCase(), form]));
  const choices = [...forms].map(([key, { label }]) => [key, label]);
  const chooser = segmented("Form", choices, (form) => redirect(linkTo(model, "run", { form })));
  const body = h("div");
  const panels = new Map();

  function show(route) {
    const wanted = route.output ? "tensors" : route.form;
    const key = forms.has(wanted) ? wanted : choices[0][0];
    for (const radio of chooser.querySelectorAll("input")) radio.checked = radio.value === key;
    if (!panels.has(key)) panels.set(key, panel(model, forms.get(key)));
    if (body.firstChild !== panels.get(key).element) fill(body, panels.get(key).element);
    panels.get(key).show?.(route);
  }

  const close = () => panels.forEach((each) => each.close());
  return { element: h("div.stack.forms", forms.size > 1 && chooser, body), show, close };
}

function panel(model, { create, streams }) {
  const placeholder = card(
    "Result",
    empty("Nothing has run yet", "Fill in the form, and send it."),
  );
  const runner = createRunner(placeholder, streams ? "Stop" : "Cancel");
  const form = create(model, runner);
  // Typing the next message does not outdate a conversation.
  if (!streams) form.element.addEventListener("input", runner.outdate);
  form.element.addEventListener("keydown", submitOnControlEnter);
  const element = h("div.columns.run", form.element, runner.results, runner.curl);
  return { element, show: form.show, close: () => runner.clear() };
}

function submitOnControlEnter(event) {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  event.currentTarget.querySelector("button.primary").click();
}
