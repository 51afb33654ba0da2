// One model: its heading and its tabs. A tab keeps its state while another is in view.

import { activityView } from "./activity.js";
import { fetchModel } from "./api.js";
import { fill, h } from "./dom.js";
import { nodesView } from "./nodes.js";
import { overviewView } from "./overview.js";
import { linkTo } from "./route.js";
import { runView } from "./run.js";
import { badge, empty, showProblem } from "./widgets.js";

const TABS = new Map([
  ["overview", { label: "Overview", create: overviewView }],
  ["nodes", { label: "Nodes", create: nodesView }],
  ["run", { label: "Run", create: runView }],
  ["activity", { label: "Activity", create: activityView }],
]);

export function modelPage(entry) {
  const state = (entry.state ?? "not loaded").toLowerCase();
  const tone = { ready: "good", unavailable: "bad" }[state];
  const version = entry.version && badge(`version ${entry.version}`);
  const heading = h(
    "header.heading",
    h("div.title", h("h1", entry.name), badge(state, tone), version),
    entry.reason && h("div.notice.warn", h("p", entry.reason)),
  );
  if (state !== "ready") {
    const hint = "This page fills in as soon as the model is ready.";
    return { element: h("div", heading, empty(`This model is ${state}`, hint)) };
  }

  const links = new Map(
    [...TABS].map(([tab, { label }]) => [tab, h("a", { href: linkTo(entry, tab) }, label)]),
  );
  const body = h("div.body");
  const views = new Map();
  let model, route, current;

  async function load() {
    try {
      model = await fetchModel(entry);
      fill(body);
      if (route) show(route);
    } catch (error) {
      showProblem(body, error, load);
    }
  }

  function show(newRoute) {
    route = newRoute;
    const tab = TABS.has(route.tab) ? route.tab : "overview";
    for (const [name, link] of links) link.ariaCurrent = name === tab ? "page" : null;
    if (!model) return;
    if (!views.has(tab)) {
      views.set(tab, TABS.get(tab).create(model));
      body.append(views.get(tab).element);
    }
    if (current !== views.get(tab)) current?.hide?.();
    current = views.get(tab);
    for (const view of views.values()) view.element.hidden = view !== current;
    current.show?.(route);
  }

  function close() {
    route = undefined;
    current?.hide?.();
  }

  load();
  const tabs = h("nav.tabs", { "aria-label": "Views" }, [...links.values()]);
  return { element: h("div", heading, tabs, body), show, close };
}
