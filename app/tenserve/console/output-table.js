// An output as rows and columns. The last axis, or a map's keys, makes the columns.

import { isObject } from "./json.js";

export function tableOf(value, spec) {
  const leaves = [];
  collect(value, [], leaves);
  const keys = isObject(leaves[0].leaf) && [
    ...new Set(leaves.flatMap(({ leaf }) => Object.keys(leaf))),
  ];
  let rows = leaves.map(({ path, leaf }) => ({
    path,
    cells: keys ? keys.map((key) => leaf[key]) : Array.isArray(leaf) ? leaf : [leaf],
  }));
  // Unless its length is fixed or labelled, a vector holds one value for each row of the batch.
  const isVector = !keys && rows[0].path.length === 0 && rows[0].cells.length > 0;
  const isOfClasses = spec?.shape[0] > 1 || spec?.labels?.length === rows[0].cells.length;
  if (isVector && !isOfClasses) {
    rows = rows[0].cells.map((cell, index) => ({ path: [index], cells: [cell] }));
  }

  const width = rows.reduce((most, { cells }) => Math.max(most, cells.length), 0);
  const labels = keys || (spec?.labels?.length === width && spec.labels.map(String));
  const isFloat = spec
    ? /^(FP|BF|FLOAT)/.test(spec.datatype)
    : rows.some(({ cells }) => cells.some((cell) => typeof cell === "number" && cell % 1));
  const nameOf = (column) => (labels ? labels[column] : String(column));
  return {
    rows,
    width,
    labels,
    nameOf,
    isFloat,
    isRagged: !keys && rows.some(({ cells }) => cells.length < width),
    hasBest: isFloat && width > 1 && !spec?.isEmbedding,
    bestTitle: labels ? "Best class" : "Largest at",
    bestOf: (cells) => largestIn(cells, 1).map(nameOf)[0] ?? "none",
  };
}

/** Finds the innermost lists and maps, each with its indices. */
function collect(value, path, leaves) {
  if (Array.isArray(value) && value[0] !== null && typeof value[0] === "object") {
    value.forEach((item, index) => collect(item, [...path, index], leaves));
  } else {
    leaves.push({ path, leaf: value });
  }
}

/** The columns of a row's largest scores, best first. NaN is never among them. */
export function largestIn(cells, count) {
  const best = [];
  cells.forEach((cell, column) => {
    const score = Number(cell);
    if (Number.isNaN(score) || (best.length === count && score <= best.at(-1).score)) return;
    best.push({ column, score });
    best.sort((a, b) => b.score - a.score).splice(count);
  });
  return best.map(({ column }) => column);
}

/** The whole table, with its titles, for a spreadsheet. */
export function sheetOf({ rows, width, labels, nameOf, hasBest, bestTitle, bestOf }) {
  const titles =
    width > 1 || labels ? Array.from({ length: width }, (_, i) => nameOf(i)) : ["Value"];
  const lines = rows.map(({ path, cells }) => [
    path.join(" ") || 0,
    ...(hasBest ? [bestOf(cells)] : []),
    ...cells.map((cell) => cell ?? ""),
  ]);
  return [["Row", ...(hasBest ? [bestTitle] : []), ...titles], ...lines];
}
