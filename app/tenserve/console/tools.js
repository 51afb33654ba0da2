// The sidebar's buttons for the key and the theme, which both pages have.

import { fill } from "./dom.js";
import { askForKey } from "./key.js";

const THEMES = ["auto", "light", "dark"];
const STORAGE_NAME = "tenserve-theme";
const themeButton = document.getElementById("theme");

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  fill(themeButton, `Theme: ${theme}`);
  localStorage.setItem(STORAGE_NAME, theme);
}

themeButton.onclick = () => {
  const index = THEMES.indexOf(document.documentElement.dataset.theme);
  setTheme(THEMES[(index + 1) % THEMES.length]);
};
document.getElementById("change-key").onclick = () => askForKey("Leave it empty to send no key.");
setTheme(localStorage.getItem(STORAGE_NAME) ?? "auto");
