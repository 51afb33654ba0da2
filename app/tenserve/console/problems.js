// Error panels, which try again by themselves once their cause may have gone.

import { fill, h } from "./dom.js";
import { askForKey } from "./key.js";

const retries = new WeakMap();

/** An error, with a way to try again. An aborted request is no error, and shows nothing new. */
export function showProblem(element, error, retry) {
  if (error.name === "AbortError") return;
  const button = error.needsKey
    ? h("button", { type: "button", onclick: () => askForKey(error.message) }, "Enter a key")
    : h("button", { type: "button", onclick: () => retry() }, "Try again");
  const awaited = error.needsKey ? "key" : error.isTransient && "server";
  const attributes = { role: "alert", "data-awaits": retry && awaited };
  const panel = h("div.notice.bad", attributes, h("p", error.message), retry && button);
  retries.set(panel, retry);
  fill(element, panel);
}

/** Tries again wherever a panel awaits this: a "key", or the "server". */
export function retryProblems(awaited) {
  for (const panel of document.querySelectorAll(`[data-awaits=${awaited}]`)) {
    delete panel.dataset.awaits;
    retries.get(panel)();
  }
}

addEventListener("keychange", () => retryProblems("key"));
