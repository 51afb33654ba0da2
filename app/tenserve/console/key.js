// The key that requests carry, and the dialog that asks for it.

import { fill, h } from "./dom.js";

const STORAGE_NAME = "tenserve-key";

const reason = h("p.muted");
const field = h("input", { id: "key", type: "password", autocomplete: "off", pattern: "[ -~]*" });
const dialog = h(
  "dialog",
  { "aria-labelledby": "key-title" },
  h(
    "form",
    { method: "dialog" },
    h("h2", { id: "key-title" }, "Enter a key"),
    reason,
    h("label.eyebrow", { for: "key" }, "API key or admin key"),
    field,
    h("p.muted.small", "It is kept in this tab only, until the tab closes."),
    h(
      "div.actions",
      h("button.primary", { value: "save" }, "Use key"),
      h("button", { value: "cancel", formnovalidate: true }, "Cancel"),
    ),
  ),
);
document.body.append(dialog);

let pending;
let formerKey = "";
let hasDeclined = false;

export const currentKey = () => sessionStorage.getItem(STORAGE_NAME) ?? "";
export const isAskingForKey = () => dialog.open;

/**
 * Resolves to whether a key was entered, which also fires `keychange` on the window.
 * Callers at the same time share one dialog.
 */
export function askForKey(why) {
  pending ??= new Promise((resolve) => {
    fill(reason, why);
    field.value = dialog.returnValue = "";
    dialog.onclose = () => {
      const isSaved = dialog.returnValue === "save";
      pending = undefined;
      if (isSaved) useKey(field.value.trim());
      resolve(isSaved);
    };
    dialog.showModal();
  });
  return pending;
}

/**
 * Goes back to the key that a refused one replaced, and asks for another unless the person has
 * already declined. Resolves to whether there is now a different key to try.
 */
export async function replaceRefusedKey(refused) {
  if (refused === currentKey()) {
    sessionStorage.setItem(STORAGE_NAME, formerKey);
    formerKey = "";
    const why = refused ? "The server did not accept that key." : "The server asks for a key.";
    if (!hasDeclined && (await askForKey(why))) return true;
    hasDeclined = true;
  }
  return ![refused, ""].includes(currentKey());
}

function useKey(key) {
  formerKey = key && key !== currentKey() ? currentKey() : "";
  hasDeclined = false;
  sessionStorage.setItem(STORAGE_NAME, key);
  dispatchEvent(new Event("keychange"));
}
