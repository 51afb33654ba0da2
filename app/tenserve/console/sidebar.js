// The sidebar of both pages: the server's version, a list of links, and the key and the theme.

import { fill, h } from "./dom.js";
import { askForKey } from "./key.js";
import { quietButton } from "./widgets.js";

const THEMES = ["auto", "light", "dark"];
const STORAGE_NAME = "tenserve-theme";

/** Returns the `list` and the `version`, for the page to fill. `other` leads to the other page. */
export function showSidebar(title, other) {
  const list = h("ul", { id: title.toLowerCase() });
  const version = h("span.muted");
  const icon = h("img", { src: "console/icon.svg", alt: "", width: 22, height: 22 });
  fill(
    document.querySelector(".sidebar"),
    h("div.brand", icon, h("strong", "tenserve"), version),
    h("nav", { "aria-label": title }, h("h2.eyebrow", title), list),
    h(
      "div.tools",
      h("a.button.quiet", { href: other.href }, other.label),
      quietButton("Key", () => askForKey("Leave it empty to send no key.")),
      themeButton(),
    ),
  );
  return { list, version };
}

function themeButton() {
  const { dataset } = document.documentElement;
  const next = () => THEMES[(THEMES.indexOf(dataset.theme) + 1) % THEMES.length];
  const button = quietButton("", () => setTheme(next()));

  function setTheme(theme) {
    dataset.theme = theme;
    fill(button, `Theme: ${theme}`);
    localStorage.setItem(STORAGE_NAME, theme);
  }

  setTheme(localStorage.getItem(STORAGE_NAME) ?? "auto");
  return button;
}
