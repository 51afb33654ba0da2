// One output, in the form that suits its size. All of it can be read, copied and saved.

import { fill, h } from "./dom.js";
import { copyButton, delimited, saveButton } from "./files.js";
import * as format from "./format.js";
import { isObject, shapeOf } from "./json.js";
import { largestIn, sheetOf, tableOf } from "./output-table.js";
import { bars, pager } from "./widgets.js";

const MAX_BARS = 12;
const TOP_COUNT = 5;
const VALUES_PER_PAGE = 48;
const ROWS_PER_PAGE = 12;
const COLUMNS_PER_PAGE = 48;

/** `spec` is absent for an intermediate value. */
export function outputView(name, value, spec) {
  const table = tableOf(value, spec);
  const hasValues = value !== null && table.width > 0;
  const heading = h("h3", h("code", name), h("code.type", shapeText(value, spec, table)));
  // The byte-order mark makes Excel read UTF-8.
  const csv = () => `\ufeff${delimited(sheetOf(table), ",")}`;
  const tools = hasValues && [
    copyButton(() => delimited(sheetOf(table), "\t")),
    saveButton("Save CSV", `${name}.csv`, csv),
  ];
  const body = hasValues ? contents(table) : h("p.muted", value === null ? "absent" : "empty");
  return h("div.output", h("div.actions", heading, tools), body);
}

function shapeText(value, spec, { isRagged }) {
  if (value === null || isObject(value)) return "";
  if (isRagged || spec?.type.startsWith("sequence<")) return `sequence of ${value.length}`;
  const sizes = shapeOf(value);
  // JSON does not say what an empty list would have held.
  const isCutShort = sizes.at(-1) === 0 && sizes.length !== spec?.dims?.length;
  return `[${sizes.join(", ")}${isCutShort ? ", …" : ""}]`;
}

function contents(table) {
  const { rows, width, labels, hasBest, isFloat } = table;
  if (rows.length * width === 1 && !labels) return h("p.answer", format.exact(rows[0].cells[0]));
  const summary = isFloat && rows.length * width > MAX_BARS && statistics(rows);
  if (rows.length > 1 && (width > 1 || labels)) return [summary, rowTable(table)];
  if (rows.length > 1) {
    return [summary, valueList(rows.length, (i) => [rows[i].path.join(", "), rows[i].cells[0]])];
  }
  const [{ cells }] = rows;
  const all = valueList(width, (column) => [table.nameOf(column), cells[column]]);
  if (!hasBest) return [summary, all];
  if (width <= MAX_BARS) return [bestLine(table), chart(table, [...cells.keys()])];
  return [bestLine(table), chart(table, largestIn(cells, TOP_COUNT)), summary, all];
}

function bestLine({ rows: [{ cells }], bestTitle, bestOf }) {
  return h("p.best", h("span.muted", bestTitle), " ", h("strong", bestOf(cells)));
}

/** Where there are negative scores, as among logits, bars start at the row's least. */
function chart({ rows: [{ cells }], nameOf }, columns) {
  const floor = cells.reduce((low, cell) => (Number.isFinite(cell) ? Math.min(low, cell) : low), 0);
  return bars(
    columns.map((column) => ({
      label: nameOf(column),
      value: Number.isFinite(cells[column]) ? cells[column] - floor : 0,
      text: format.exact(cells[column]),
    })),
  );
}

/** The values of one row or one column, each beside its place. */
function valueList(count, entryAt) {
  const list = h("ol.values");
  const draw = (start) => {
    const entries = range(start, VALUES_PER_PAGE, count).map(entryAt);
    const item = ([place, cell]) => h("li", h("span.muted", place), h("span", spell(cell)));
    fill(list, entries.map(item));
  };
  draw(0);
  return [list, pager("values", count, VALUES_PER_PAGE, draw)];
}

function rowTable({ rows, width, nameOf, hasBest, bestTitle, bestOf }) {
  const table = h("table");
  let [firstRow, firstColumn] = [0, 0];

  function draw(row = firstRow, column = firstColumn) {
    [firstRow, firstColumn] = [row, column];
    const columns = range(firstColumn, COLUMNS_PER_PAGE, width);
    const titles = ["Row", hasBest && bestTitle, ...columns.map(nameOf)];
    const head = titles.map((title) => title !== false && h("th", { scope: "col" }, title));
    const body = rows.slice(firstRow, firstRow + ROWS_PER_PAGE).map(({ path, cells }) => {
      const [best] = hasBest ? largestIn(cells, 1) : [];
      return h(
        "tr",
        h("th", { scope: "row" }, path.join(", ")),
        hasBest && h("td.best", bestOf(cells)),
        columns.map((i) => h(i === best ? "td.largest" : "td", spell(cells[i]))),
      );
    });
    fill(table, h("thead", h("tr", head)), h("tbody", body));
  }

  draw();
  const pagers = [
    pager("rows", rows.length, ROWS_PER_PAGE, (row) => draw(row)),
    pager("columns", width, COLUMNS_PER_PAGE, (column) => draw(firstRow, column)),
  ];
  return [h("div.sheet", { tabindex: 0 }, table), pagers.some(Boolean) && h("div.pagers", pagers)];
}

function statistics(rows) {
  let [least, most, sum, finite, others] = [Infinity, -Infinity, 0, 0, 0];
  for (const { cells } of rows) {
    for (const cell of cells) {
      if (Number.isFinite(cell)) {
        least = Math.min(least, cell);
        most = Math.max(most, cell);
        sum += cell;
        finite += 1;
      } else if (cell !== undefined) {
        others += 1;
      }
    }
  }
  const figures = [
    finite > 0 && ["min", format.exact(least)],
    finite > 0 && ["mean", format.rounded(sum / finite)],
    finite > 0 && ["max", format.exact(most)],
    others > 0 && ["not finite", format.count(others)],
  ];
  return h(
    "p.statistics",
    figures.filter(Boolean).map(([name, text]) => h("span", h("span.muted", name), text)),
  );
}

const spell = (cell) => (cell === undefined ? "" : format.exact(cell));

function range(start, size, total) {
  return Array.from({ length: Math.min(size, total - start) }, (_, offset) => start + offset);
}
