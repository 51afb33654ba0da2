// The page at /docs: every route of the OpenAPI document, by section.

import { fetchOpenApi } from "./api.js";
import { operationBody } from "./docs-operation.js";
import { fill, h } from "./dom.js";
import { showProblem } from "./problems.js";
import { showSidebar } from "./sidebar.js";
import { disclosure, wrapping } from "./widgets.js";

const VERSION_PART = "/versions/{version}";
const byId = (id) => document.getElementById(id);
const sidebar = showSidebar("Routes", { href: "./", label: "Console" });

async function load() {
  try {
    render(await fetchOpenApi());
    openLinked();
  } catch (error) {
    showProblem(byId("sections"), error, load);
  }
}

function render(api) {
  const sections = [...Map.groupBy(operationsOf(api), (each) => each.tags?.[0] ?? "other")];
  const section = ([tag, operations]) =>
    h(
      "section.section",
      { id: tag },
      h("h2", tag),
      h(
        "div.card.operations",
        operations.map((operation) => entry(api, operation)),
      ),
    );
  fill(byId("sections"), sections.map(section));
  fill(
    sidebar.list,
    sections.map(([tag]) => h("li", h("a", { href: `#${tag}` }, tag))),
  );
  fill(sidebar.version, api.info.version);
}

/** A model's route and its twin for one version are one operation, whose version is optional. */
function operationsOf({ paths }) {
  const all = Object.entries(paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, rest]) => ({
      ...rest,
      path,
      method: method.toUpperCase(),
    })),
  );
  const twins = Map.groupBy(all, ({ method, path }) => method + path.replace(VERSION_PART, ""));
  return [...twins.values()].map((pair) => {
    const [plain, versioned] = pair.sort((a, b) => a.path.length - b.path.length);
    const version = versioned?.parameters.find(({ name }) => name === "version");
    const optional = version ? [{ ...version, required: false, example: undefined }] : [];
    const parameters = [...(plain.parameters ?? []), ...optional];
    return { ...plain, parameters, versionedPath: versioned?.path };
  });
}

function entry(api, operation) {
  const { method, path, summary, operationId } = operation;
  const line = [
    h("span.method", { "data-method": method }, method),
    h("code", wrapping(path)),
    h("span.muted", summary),
  ];
  const element = disclosure(line, () => operationBody(api, operation));
  element.id = operationId;
  element.firstChild.addEventListener("click", () => {
    history.replaceState(null, "", element.open ? location.pathname : `#${operationId}`);
  });
  return element;
}

function openLinked() {
  const target = byId(location.hash.slice(1));
  target?.scrollIntoView();
  if (!target?.matches("details:not([open])")) return;
  // Until the route has unfolded, the page may be too short to bring it to the top.
  target.addEventListener("toggle", () => target.scrollIntoView(), { once: true });
  target.open = true;
}

addEventListener("hashchange", openLinked);
load();
