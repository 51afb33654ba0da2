// The form for records: rows pasted from a spreadsheet, or a CSV file. The server reads either.

import { fetchExample, pathOf } from "./api.js";
import { h } from "./dom.js";
import { acceptDrops, delimited, fileButton, fileSlot } from "./files.js";
import * as format from "./format.js";
import { parseJson } from "./json.js";
import { outputView } from "./output.js";
import { answerCard, fetchAnswer } from "./result.js";
import { keptField, taskForm } from "./task-form.js";
import { growing, notice } from "./widgets.js";

/** A model takes rows if it names its columns, or if its one input is a matrix of fixed width. */
export function takesRows({ columns, inputs }) {
  const [{ dims } = {}] = inputs;
  const isMatrix = inputs.length === 1 && dims?.length === 2 && typeof dims[1] === "number";
  return Boolean(columns?.length) || isMatrix;
}

export function tableForm(model, runner) {
  const names = model.columns?.map((column) => column.name);
  const box = h("textarea.mono", { wrap: "off", spellcheck: "false" });
  const rows = keptField(model, "Rows, as CSV or pasted from a spreadsheet", box);
  // A file goes to the server as it is, whatever its encoding.
  const slot = fileSlot(rows.element, runner.outdate);

  async function fillInExample() {
    const example = await fetchExample(model, []).catch(() => new Map());
    const cells = [...example.values()].flatMap((json) => [parseJson(json)].flat(Infinity));
    const lines = [names, cells].filter((row) => row?.length);
    if (!rows.isEdited()) box.value = delimited(lines, ",");
  }

  function submit() {
    const options = slot.file()
      ? { body: slot.file(), type: "text/csv" }
      : { body: rows.value(), type: "text/csv; charset=utf-8" };
    runner.run(async (run) => {
      const reply = await fetchAnswer(run, `${pathOf(model)}/predict`, options);
      run.show(await answerCard(reply, (answer) => predictionsView(model, answer)));
    });
  }

  fillInExample();
  const columnList = (shown) => h("p.muted.small", `Columns: ${shown.join(", ")}`);
  const fields = [rows.element, slot.note, names && growing(names, 30, columnList)];
  const element = taskForm(
    ["Request", fileButton("From file", ".csv,.tsv,.txt", slot.use)],
    fields,
    submit,
  );
  acceptDrops(element, slot.use);
  return { element };
}

function predictionsView(model, { predictions, warning }) {
  const given = model.outputs.filter(({ name }) => Object.hasOwn(predictions[0] ?? {}, name));
  const view = (spec) =>
    outputView(
      spec.name,
      predictions.map((row) => row[spec.name]),
      spec,
    );
  const count = format.plural(predictions.length, "row");
  return [
    warning && notice("warn", warning),
    h("p.muted.small", count, predictions.length > 1 && ", numbered from 0"),
    growing(given, 6, (shown) => shown.map(view)),
  ];
}
