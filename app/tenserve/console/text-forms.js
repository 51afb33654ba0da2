// The forms for embeddings, reranking, text classification and entities.

import { pathOf } from "./api.js";
import { h } from "./dom.js";
import * as format from "./format.js";
import { outputView } from "./output.js";
import { answerCard, fetchAnswer } from "./result.js";
import { keptField, taskForm, textField, truncationNotice } from "./task-form.js";
import { bars, growing } from "./widgets.js";

const TEXTS = "Texts, one per line";
const MAX_COMPARED = 32;
const VECTORS = { type: "float32", datatype: "FP32", shape: [], isEmbedding: true };

export function embeddingForm(model, runner) {
  const example = "A cat sits on the mat.\nA kitten rests on the rug.\nShares fell on Monday.";
  const texts = textField(model, TEXTS, example);
  const names = Object.keys(model.task.prompts ?? {});
  const options = [
    h("option", { value: "" }, "The default"),
    names.map((name) => h("option", name)),
  ];
  const prompt = keptField(model, "Prompt", h("select", options));
  return textForm(model, runner, [texts, names.length > 0 && prompt], () => {
    const input = texts.lines();
    return {
      url: "v1/embeddings",
      request: { model: model.name, input, prompt_name: prompt.value() || undefined },
      render({ data }) {
        const vectors = data.map((item) => item.embedding);
        return [similarities(input, vectors), outputView("embeddings", vectors, VECTORS)];
      },
    };
  });
}

export function rerankForm(model, runner) {
  const query = textField(model, "Query", "Where is Paris?");
  const example =
    "Bread needs yeast.\nParis is the capital of France.\nThe Seine flows through it.";
  const texts = textField(model, "Documents, one per line", example);
  return textForm(model, runner, [query, texts], () => {
    const documents = texts.lines();
    const row = ({ index, relevance_score: score }) => ({
      ...scoreRow({ label: documents[index], score }),
      note: `document ${index + 1}`,
    });
    return {
      url: "v1/rerank",
      request: { model: model.name, query: query.value(), documents },
      render: ({ results }) =>
        h(
          "div.ranking",
          growing(results, 20, (shown) => bars(shown.map(row), 1)),
        ),
    };
  });
}

export function classificationForm(model, runner) {
  const texts = textField(model, TEXTS, "A fine film, well acted.\nI want those two hours back.");
  return classifyingForm(model, runner, texts, (text, scores) => [h("p", text), scoreBars(scores)]);
}

export function entitiesForm(model, runner) {
  const texts = textField(model, TEXTS, "Ada Lovelace loved her visit to Paris.");
  const row = (entity) => ({ ...scoreRow(entity), label: entity.text, note: entity.label });
  return classifyingForm(model, runner, texts, (text, entities) => [
    h("p.marked", marked(text, entities)),
    entities.length ? bars(entities.map(row), 1) : h("p.muted.small", "No entity was found."),
  ]);
}

/** Labels with their scores, best first. */
export function scoreBars(scores) {
  return growing(scores, 5, (shown) => bars(shown.map(scoreRow), 1));
}

function scoreRow({ label, score }) {
  return {
    label: String(label),
    value: Math.max(score, 0) || 0,
    text: typeof score === "number" ? format.rounded(score) : score,
  };
}

/** `prepare` gives the `url`, the `request`, and how to `render` its answer. */
function textForm(model, runner, fields, prepare) {
  const submit = () =>
    runner.run(async (run) => {
      const { url, request, render } = prepare();
      const reply = await fetchAnswer(run, url, { body: JSON.stringify(request) });
      run.show(
        await answerCard(reply, (answer) => [truncationNotice(model, answer), render(answer)]),
      );
    });
  return {
    element: taskForm(
      "Request",
      fields.map((field) => field.element),
      submit,
    ),
  };
}

function classifyingForm(model, runner, texts, renderOne) {
  return textForm(model, runner, [texts], () => {
    const inputs = texts.lines();
    const item = (result, index) => h("div.output", renderOne(inputs[index], result));
    return {
      url: `${pathOf(model)}/classify`,
      request: { inputs },
      render: ({ results }) => growing(results, 20, (shown) => shown.map(item)),
    };
  });
}

/** The server counts code points, where a string's own indices count UTF-16 units. */
function marked(text, entities) {
  const characters = [...text];
  const between = (start, end) => characters.slice(start, end).join("");
  const parts = entities.map(({ label, start, end }, index) => [
    between(entities[index - 1]?.end ?? 0, start),
    h("mark", between(start, end), h("small", label)),
  ]);
  return [parts, between(entities.at(-1)?.end ?? 0)];
}

function similarities(texts, vectors) {
  if (texts.length < 2) return h("p.muted", "Give two texts or more to compare them.");
  const compared = vectors.slice(0, MAX_COMPARED);
  const dot = (a, b) => a.reduce((sum, value, index) => sum + value * b[index], 0);
  const cell = (a, b) => {
    const cosine = dot(a, b) / Math.sqrt(dot(a, a) * dot(b, b));
    const background = `color-mix(in srgb, var(--bar) ${45 * Math.max(cosine, 0)}%, transparent)`;
    return h("td", { style: { background } }, cosine.toFixed(3));
  };
  const head = compared.map((_, index) => h("th", { scope: "col" }, index + 1));
  const rows = compared.map((a, index) =>
    h(
      "tr",
      h("th", { scope: "row" }, `${index + 1}. ${texts[index]}`),
      compared.map((b) => cell(a, b)),
    ),
  );
  const scope = texts.length > MAX_COMPARED && ` of the first ${MAX_COMPARED} texts`;
  const table = h("table", h("thead", h("tr", h("th"), head)), h("tbody", rows));
  return [
    h("p.muted.small", "Cosine similarities", scope, ", rounded to three places"),
    h("div.sheet.similarities", { tabindex: 0 }, table),
  ];
}
