// The key that requests carry, and the dialog that asks for it.

import { fill } from "./dom.js";

const STORAGE_NAME = "tenserve-key";
const dialog = document.getElementById("key-dialog");
const field = document.getElementById("key");
let pending;

export const currentKey = () => sessionStorage.getItem(STORAGE_NAME) ?? "";

/** Resolves to whether a key was entered. Callers at the same time share one dialog. */
export function askForKey(reason) {
  pending ??= new Promise((resolve) => {
    fill(document.getElementById("key-reason"), reason);
    field.value = dialog.returnValue = "";
    dialog.onclose = () => {
      const saved = dialog.returnValue === "save";
      if (saved) sessionStorage.setItem(STORAGE_NAME, field.value.trim());
      pending = undefined;
      resolve(saved);
    };
    dialog.showModal();
  });
  return pending;
}
