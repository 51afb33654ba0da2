// The shell: the list of models, the state of the connection, and the page of the chosen model.

import { fetchServer } from "./api.js";
import { fill, h } from "./dom.js";
import * as format from "./format.js";
import { askForKey } from "./key.js";
import { modelPage, stateOf } from "./model-page.js";
import { watchRepository } from "./repository.js";
import { currentRoute, linkBackTo, linkTo, redirect } from "./route.js";
import { showSidebar } from "./sidebar.js";
import { empty } from "./widgets.js";

const byId = (id) => document.getElementById(id);
const sidebar = showSidebar("Models", { href: "docs", label: "API" });

let entries = null;
let lastAnswered, lastError;
let open = {};

function onIndex(index) {
  if (lastError || !entries) showServerVersion();
  [lastAnswered, lastError] = [new Date(), undefined];
  delete document.body.dataset.offline;
  fill(byId("connection"));
  if (JSON.stringify(index) === JSON.stringify(entries)) return;
  entries = index;
  render({ byServer: true });
}

function onError(error) {
  if (error.message === lastError?.message) return;
  lastError = error;
  document.body.dataset.offline = "";
  const cause = error.message.replace(/\.?$/, ".");
  const age = entries && ` This page shows how things stood at ${format.timeOfDay(lastAnswered)}.`;
  const remedy = error.needsKey
    ? h("button", { type: "button", onclick: () => askForKey(cause) }, "Enter a key")
    : h("span.small", "Trying again…");
  fill(byId("connection"), h("div.banner.bad", h("p", cause, age), remedy));
}

async function showServerVersion() {
  const server = await fetchServer().catch(() => ({}));
  fill(sidebar.version, server.version);
}

/** The version that the address names if it is still there, or else the one that answers. */
function chosenEntry(route) {
  const isReady = (entry) => entry.state === "READY";
  const name = route.model ?? (entries.find(isReady) ?? entries[0])?.name;
  const versions = entries.filter((entry) => entry.name === name);
  const pinned = versions.find((entry) => entry.version === route.version);
  const answering = versions.findLast(isReady);
  const entry = pinned ?? answering ?? versions.at(-1);
  return entry && { ...entry, isPinned: entry === pinned, answers: entry === answering };
}

function render({ byServer }) {
  if (entries === null) return;
  const route = currentRoute();
  const chosen = chosenEntry(route);
  const isNewName = chosen?.name !== open.entry?.name;
  document.title = chosen ? `${chosen.name} · tenserve` : "tenserve";

  const { name, version, revision, state, isPinned, answers } = chosen ?? { name: route.model };
  const key = JSON.stringify([name, version, revision, state, isPinned, answers]);
  if (key !== open.key) {
    open.page?.close?.();
    const before = byServer && !isNewName ? open.entry : undefined;
    const page = chosen ? modelPage(chosen, newsOf(chosen, route, before)) : missingPage(name);
    open = { key, entry: chosen, page };
    fill(byId("main"), page.element);
  }
  if (chosen && (!route.model || (route.version && !isPinned))) {
    redirect(linkTo(chosen, route.tab, { ...route, model: name, version: null }));
  } else {
    open.page.show?.(route, chosen);
  }
  renderList(chosen, route.tab, isNewName);
}

/** Why the page shows another model than was asked for, or than it showed a moment ago. */
function newsOf(entry, route, before) {
  const { version, state } = entry;
  if (route.version && route.version !== version) {
    return `The server has no version ${route.version}, so this page shows version ${version}.`;
  }
  if (before?.state !== "READY" || state !== "READY") return undefined;
  if (before.version === version && before.revision === entry.revision) return undefined;
  return before.version === version
    ? `This model was loaded again at ${format.timeOfDay()}. The page shows the new one.`
    : `Version ${version} took over from version ${before.version} at ${format.timeOfDay()}.`;
}

function renderList(chosen, tab, isNewName) {
  const hadFocus = sidebar.list.contains(document.activeElement);
  const versions = Map.groupBy(entries, (entry) => entry.name);
  const items = entries.map((entry) => {
    const { word, tone } = stateOf(entry);
    const isPinned = versions.get(entry.name).length > 1;
    const isChosen = entry.name === chosen?.name && entry.version === chosen.version;
    const href = linkBackTo({ ...entry, isPinned }, tab);
    const link = h(
      "a",
      { href, title: entry.name, "aria-current": isChosen && "page" },
      h("span.dot", { "data-tone": tone }),
      h("span.name", entry.name),
      h("span.muted.small", isPinned && `v${entry.version} `, tone !== "good" && word),
    );
    return h("li", link);
  });
  fill(sidebar.list, items);
  const current = sidebar.list.querySelector("[aria-current]");
  if (hadFocus) current?.focus();
  if (isNewName) current?.scrollIntoView({ block: "nearest", inline: "center" });
}

function missingPage(name) {
  const element = name
    ? empty(`There is no model named “${name}”`, "Choose one from the list.")
    : empty("No models yet", "Start the server with the path of a model or of a folder of models.");
  return { element };
}

addEventListener("hashchange", () => render({ byServer: false }));
watchRepository(onIndex, onError);
