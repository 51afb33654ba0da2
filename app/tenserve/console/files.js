// Files and the clipboard: how data gets into the page and out of it.

import { fill, h, sleep } from "./dom.js";
import * as format from "./format.js";
import { quietButton } from "./widgets.js";

const MAX_TEXT_FILE_BYTES = 100e6;
const DOWNLOAD_MS = 60_000;
const CONFIRMATION_MS = 1500;

/** A button that asks for a file, and hands it to `onfile`. */
export function fileButton(label, accept, onfile) {
  const picker = h("input", { type: "file", accept, hidden: true });
  picker.addEventListener("input", (event) => event.stopPropagation());
  picker.addEventListener("change", () => {
    if (picker.files.length) onfile(picker.files[0]);
    picker.value = "";
  });
  return [quietButton(label, () => picker.click()), picker];
}

/** Lets a file stand in for the text of `box`, which is hidden behind `note` meanwhile. */
export function fileSlot(box, onchange) {
  const note = h("p.held.muted", { hidden: true });
  let file;

  function use(chosen) {
    file = chosen;
    [box.hidden, note.hidden] = [Boolean(file), !file];
    const remove = quietButton("Remove", () => use(undefined));
    fill(note, file && [`${file.name}: ${format.bytes(file.size)} `, remove]);
    onchange();
  }

  return { note, use, file: () => file };
}

/** Hands `onfile` each file that is dropped on `element`. */
export function acceptDrops(element, onfile) {
  element.addEventListener("dragover", (event) => event.preventDefault());
  element.addEventListener("drop", (event) => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    onfile(event.dataTransfer.files[0]);
  });
}

/** A file's text. Unlike `file.text()`, a FileReader follows the byte-order mark of UTF-16. */
export function textOf(file) {
  return new Promise((resolve, reject) => {
    if (file.size > MAX_TEXT_FILE_BYTES) {
      throw new Error(`it is larger than ${format.bytes(MAX_TEXT_FILE_BYTES)}`);
    }
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsText(file);
  });
}

/** A button that downloads what `contents()` gives: text, or a Blob. */
export function saveButton(label, fileName, contents) {
  return quietButton(label, async () => {
    const href = URL.createObjectURL(new Blob([contents()]));
    h("a", { href, download: fileName }).click();
    await sleep(DOWNLOAD_MS);
    URL.revokeObjectURL(href);
  });
}

export function copyButton(contents) {
  const button = quietButton("Copy", async () => {
    fill(button, (await copy(contents())) ? "Copied" : "Not copied");
    await sleep(CONFIRMATION_MS);
    fill(button, "Copy");
  });
  return button;
}

async function copy(text) {
  if (navigator.clipboard) {
    return navigator.clipboard.writeText(text).then(
      () => true,
      () => false,
    );
  }
  // A page served over plain HTTP has no `navigator.clipboard`.
  const put = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  addEventListener("copy", put);
  const isCopied = document.execCommand("copy");
  removeEventListener("copy", put);
  return isCopied;
}

/** Rows of cells for a spreadsheet, where text stays text and never becomes a formula. */
export function delimited(rows, separator) {
  const spell = (cell) => {
    if (typeof cell === "number") return format.exact(cell);
    const text = format.exact(cell);
    const safe = /^\s*[-+=@]/.test(text) && Number.isNaN(Number(text)) ? `'${text}` : text;
    return /[",;\t\r\n]/.test(safe) ? `"${safe.replaceAll('"', '""')}"` : safe;
  };
  return rows.map((row) => `${row.map(spell).join(separator)}\n`).join("");
}
