// One model: its heading and its tabs. A tab keeps its state while another is in view.

import { activityView } from "./activity.js";
import { fetchModel } from "./api.js";
import { fill, h } from "./dom.js";
import { nodesView } from "./nodes.js";
import { overviewView } from "./overview.js";
import { showProblem } from "./problems.js";
import { linkBackTo, rememberPlace } from "./route.js";
import { runView } from "./run.js";
import { badge, empty, notice } from "./widgets.js";

// A view is an `element`, and may have `show(route)`, `hide()` and `close()`.
const TABS = new Map([
  ["overview", { label: "Overview", create: overviewView }],
  ["nodes", { label: "Nodes", create: nodesView }],
  ["run", { label: "Run", create: runView }],
  ["activity", { label: "Activity", create: activityView }],
]);

/** An index entry's state, as a word and a colour. */
export function stateOf({ state, reason }) {
  if (state === "READY" && reason) return { word: "problem", tone: "warn" };
  const tone = { READY: "good", LOADING: "plain", UNAVAILABLE: "bad" }[state];
  return { word: state.toLowerCase(), tone };
}

/** The page of one load of one version. `news` says why it has replaced another. */
export function modelPage(entry, news) {
  const heading = h("header.heading");
  const body = h("div.body");
  const links = new Map([...TABS].map(([tab, { label }]) => [tab, h("a", label)]));
  const views = new Map();
  let model, route, current, shownReason;

  function showHeading(latestEntry) {
    if (heading.firstChild && latestEntry.reason === shownReason) return;
    shownReason = latestEntry.reason;
    fill(heading, headingOf(latestEntry), news && notice("plain", news));
  }

  if (entry.state !== "READY") {
    const hint = "This page fills in as soon as the model is ready.";
    const element = h("div", heading, empty(`This model is ${stateOf(entry).word}`, hint));
    return { element, show: (_, latestEntry) => showHeading(latestEntry) };
  }

  async function load() {
    try {
      model = await fetchModel(entry);
      fill(body);
      if (route) showView();
    } catch (error) {
      showProblem(body, error, load);
    }
  }

  function show(newRoute, latestEntry) {
    route = { ...newRoute, tab: TABS.has(newRoute.tab) ? newRoute.tab : "overview" };
    rememberPlace(entry, route);
    showHeading(latestEntry);
    for (const [tab, link] of links) {
      link.href = linkBackTo(entry, tab);
      link.ariaCurrent = tab === route.tab ? "page" : null;
    }
    if (model) showView();
  }

  function showView() {
    const { tab } = route;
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
    for (const view of views.values()) view.close?.();
  }

  load();
  const tabs = h("nav.tabs", { "aria-label": "Views" }, [...links.values()]);
  return { element: h("div", heading, tabs, body), show, close };
}

function headingOf(entry) {
  const { word, tone } = stateOf(entry);
  const isStillServing = tone === "warn";
  const state = h("span.state", badge(isStillServing ? "serving, with a problem" : word, tone));
  const preface = "The model on this page is still serving. The last load reported: ";
  return [
    h("div.title", h("h1", entry.name), state, badge(`version ${entry.version}`)),
    entry.reason && notice("warn", isStillServing && preface, entry.reason),
  ];
}
