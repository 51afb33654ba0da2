// The shell: the list of models, the theme, and the page of the chosen model.

import { fetchIndex, fetchServer } from "./api.js";
import { fill, h, poll } from "./dom.js";
import { askForKey } from "./key.js";
import { modelPage } from "./model-page.js";
import { currentRoute, linkTo } from "./route.js";
import { empty, showProblem } from "./widgets.js";

const THEMES = ["auto", "light", "dark"];
const INDEX_POLL_MS = 3000;
const byId = (id) => document.getElementById(id);

let models = null;
let lockedOut = false;
let open = {};

async function refresh() {
  try {
    const index = await fetchIndex();
    lockedOut = false;
    fill(byId("connection"));
    if (JSON.stringify(index) === JSON.stringify(models)) return;
    const isFirst = models === null;
    models = index;
    render();
    if (isFirst) fill(byId("server-version"), (await fetchServer()).version);
  } catch (error) {
    lockedOut = error.needsKey;
    showProblem(byId("connection"), error, refresh);
  }
}

function chosenModel({ model: name, version }) {
  const matches = models.filter(
    (model) => (!name || model.name === name) && (!version || model.version === version),
  );
  return matches.find((model) => model.state === "READY") ?? matches[0];
}

function render() {
  if (models === null) return;
  const route = currentRoute();
  const chosen = chosenModel(route);
  renderList(chosen, route.tab);
  document.title = chosen ? `${chosen.name} · tenserve` : "tenserve";

  const key = JSON.stringify(chosen ?? route.model);
  if (!open.page || key !== open.key) {
    open.page?.close?.();
    const page = chosen ? modelPage(chosen) : missingPage(route.model);
    open = { key, name: chosen?.name, page };
    fill(byId("main"), page.element);
  }
  open.page.show?.(route);
}

function renderList(chosen, tab) {
  const hadFocus = byId("models").contains(document.activeElement);
  const items = models.map((model) => {
    const state = (model.state ?? "not loaded").toLowerCase();
    const hasSiblings = models.some((other) => other !== model && other.name === model.name);
    const link = h(
      "a",
      { href: linkTo(model, tab), title: model.name, "aria-current": model === chosen && "page" },
      h("span.dot", { "data-state": state }),
      h("span.name", model.name),
      h("span.muted.small", hasSiblings && `v${model.version} `, state !== "ready" && state),
    );
    return h("li", link);
  });
  fill(byId("models"), items);
  const current = byId("models").querySelector("[aria-current]");
  if (hadFocus) current?.focus();
  if (chosen?.name !== open.name) current?.scrollIntoView({ block: "nearest", inline: "center" });
}

function missingPage(name) {
  const element = name
    ? empty(`There is no model named “${name}”`, "Choose one from the list.")
    : empty("No models yet", "Start the server with the path of a model or of a folder of models.");
  return { element };
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  fill(byId("theme"), `Theme: ${theme}`);
  localStorage.setItem("tenserve-theme", theme);
}

byId("theme").onclick = () => {
  const index = THEMES.indexOf(document.documentElement.dataset.theme);
  setTheme(THEMES[(index + 1) % THEMES.length]);
};
byId("change-key").onclick = async () => {
  if (await askForKey("Leave it empty to send no key.")) refresh();
};
addEventListener("hashchange", render);
setTheme(localStorage.getItem("tenserve-theme") ?? "auto");
poll(() => lockedOut || refresh(), INDEX_POLL_MS);
