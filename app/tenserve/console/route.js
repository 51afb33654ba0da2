// The place in the console lives in the URL's fragment, so that any view can be linked to.

export function currentRoute() {
  return Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
}

/** A link to a tab of a model. `details` holds that tab's own parameters. */
export function linkTo(model, tab, details = {}) {
  const all = { model: model.name, version: model.version, tab, ...details };
  return `#${new URLSearchParams(Object.entries(all).filter(([, value]) => value != null))}`;
}
