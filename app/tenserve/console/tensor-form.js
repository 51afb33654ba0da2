// A form for /predict, with each input as JSON. It starts from a valid example.

import { fetchExample, pathOf } from "./api.js";
import { dimensionControls } from "./dimensions.js";
import { fill, h, latest } from "./dom.js";
import { fileButton, textOf } from "./files.js";
import { showProblem } from "./problems.js";
import { readRequest } from "./request-file.js";
import { fetchAnswer, tensorCards } from "./result.js";
import { linkTo, redirect } from "./route.js";
import { stored } from "./storage.js";
import { tensorField } from "./tensor-field.js";
import { card, quietButton } from "./widgets.js";

export function tensorForm(model, runner) {
  const fields = model.inputs.map((spec, index) => {
    const picker = fileButton("From file", ".json", (file) => loadFile(file, fields[index]));
    return tensorField(model, spec, `input-${index}`, picker);
  });
  const dimensions = dimensionControls(model, fields, loadExample);
  const inputs = h("div.fields", { "data-many": fields.length > 2 });
  const problem = h("div.problem");
  const outputs = h("textarea.mono", {
    id: "outputs",
    rows: 1,
    placeholder: "All. Or name values, one per line",
    spellcheck: "false",
  });
  const traceNan = h("input", { type: "checkbox" });
  const options = stored(model, "options");
  const buttons = [
    h("button.primary", { value: "run", disabled: true, title: "Ctrl+Enter" }, "Run"),
    h("button", { value: "profile", disabled: true }, "Profile"),
  ];
  let loading;

  /** Puts an example of these sizes into the `replaced` fields, and into all that are unedited. */
  const fillInExample = latest(async (signal, sizes, replaced) => {
    try {
      const example = await fetchExample(model, sizes, signal);
      for (const field of fields) {
        if (replaced.includes(field) || !field.isEdited()) field.useExample(example);
      }
      dimensions.keep(sizes);
      fill(problem);
    } catch (error) {
      if (signal.aborted) return;
      const canRetry = error.isTransient || error.needsKey;
      showProblem(problem, error, canRetry && (() => loadExample(sizes, replaced)));
    }
    dimensions.update();
    if (inputs.firstChild) return;
    fill(inputs, [dimensions.element, ...fields.map((field) => field.element)]);
    for (const button of buttons) button.disabled = false;
  });

  function loadExample(sizes, replaced) {
    loading = fillInExample(sizes, replaced);
  }

  function reset() {
    setOptions({ outputs: "", traceNan: false });
    runner.clear();
    loadExample(new Map(), fields);
  }

  /** A file may hold a whole request, or the value of the field whose button chose it. */
  async function loadFile(file, chosenField) {
    try {
      const text = await textOf(file);
      const request = readRequest(text, model.inputs, chosenField?.spec);
      if (request) {
        for (const field of fields) field.useFile(request.inputs.get(field.spec.name) ?? "", file);
        setOptions({ outputs: request.outputs.join("\n"), traceNan: request.traceNan });
      } else {
        chosenField.useFile(text, file);
      }
      fill(problem);
      dimensions.update();
      runner.outdate();
    } catch (error) {
      showProblem(problem, new Error(`“${file.name}” cannot be loaded: ${error.message}`));
      problem.scrollIntoView({ block: "nearest" });
    }
  }

  function setOptions(changes) {
    options.set({ outputs: outputs.value, traceNan: traceNan.checked, ...changes });
    ({ outputs: outputs.value, traceNan: traceNan.checked } = options.get());
  }

  /** Joined from the fields' own text, since parsing would round 64-bit integers. */
  function requestBody(profile) {
    const given = fields.filter((field) => field.text());
    const pairs = given.map((field) => `${JSON.stringify(field.spec.name)}: ${field.json()}`);
    const parts = [`"inputs": {${pairs.join(", ")}}`];
    const names = outputs.value.split("\n").map((name) => name.trim());
    if (names.some(Boolean)) parts.push(`"outputs": ${JSON.stringify(names.filter(Boolean))}`);
    const parameters = { profile: profile || undefined, trace_nan: traceNan.checked || undefined };
    if (profile || traceNan.checked) parts.push(`"parameters": ${JSON.stringify(parameters)}`);
    return `{${parts.join(", ")}}`;
  }

  function submit(event) {
    event.preventDefault();
    const profile = event.submitter?.value === "profile";
    runner.run(async (run) => {
      await loading;
      const reply = await fetchAnswer(run, `${pathOf(model)}/predict`, {
        body: requestBody(profile),
      });
      run.show(await tensorCards(model, reply));
    });
  }

  /** A link may name a value to ask for. From then on it is the form's, like one that was typed. */
  function show(route) {
    if (!route.output) return;
    if (route.output !== outputs.value) runner.outdate();
    setOptions({ outputs: route.output });
    redirect(linkTo(model, "run", { form: "tensors" }));
  }

  setOptions(options.get());
  outputs.oninput = traceNan.oninput = () => setOptions();
  loadExample(dimensions.kept(), []);
  const load = fileButton("Load request", ".json", (file) => loadFile(file));
  const element = h(
    "form",
    { onsubmit: submit, novalidate: true },
    card(
      ["Request", load, quietButton("Reset to example", reset)],
      problem,
      inputs,
      h("div.field", h("label", { for: "outputs" }, "Outputs"), outputs),
      h("div.actions.submit", buttons, h("label.check", traceNan, "Trace NaN")),
    ),
  );
  return { element, show };
}
