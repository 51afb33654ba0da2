// The place in the console lives in the URL's fragment, so that any view can be linked to.

import { stored } from "./storage.js";

export function currentRoute() {
  return Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
}

/**
 * A link to a tab of a model. `details` holds that tab's own parameters. Unless the model
 * `isPinned` to its version, the link leads to whichever version answers.
 */
export function linkTo(model, tab, details = {}) {
  const all = { model: model.name, version: model.isPinned ? model.version : "", tab, ...details };
  const given = Object.entries(all).filter(([, value]) => value != null && value !== "");
  return `#${new URLSearchParams(given)}`;
}

/** A link to a tab as it was last left. */
export function linkBackTo(model, tab) {
  return linkTo(model, tab, stored(model, "place", tab).get() ?? {});
}

export function rememberPlace(model, { model: name, version, tab, ...details }) {
  stored(model, "place", tab).set(details);
}

/** Follows a link in place of the current address, so that Back skips it. */
export function redirect(href) {
  history.replaceState(null, "", href);
  queueMicrotask(() => dispatchEvent(new Event("hashchange")));
}
