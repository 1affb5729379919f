// Choosing the view for the URL, and what works in every view: links, keys and the theme.

import { go, param } from "./address.js";
import { moveFeeds, stopFeeds, stored } from "./api.js";
import { dropCharts } from "./charts.js";
import { compareView } from "./compare.js";
import { curvesView } from "./curves.js";
import { gridsView } from "./grids.js";
import { parallelView } from "./parallel.js";
import { tableView } from "./table.js";
import { xpView } from "./xp.js";

const VIEWS = { "": gridsView, table: tableView, curves: curvesView, parallel: parallelView, compare: compareView };
const main = document.querySelector("main");
let shown;

function route() {
  const view = `${location.pathname}/${param("tab")}`;
  if (shown === view) return moveFeeds();
  shown = view;
  stopFeeds();
  dropCharts();
  main.replaceChildren();
  scrollTo(0, 0);
  const [, name, sig] = shown.split("/");
  (VIEWS[name] ?? xpView)(main, sig);
}

function closeMenus(except) {
  for (const menu of document.querySelectorAll("details.picker[open]")) menu.open = menu.contains(except);
}

addEventListener("click", (event) => {
  closeMenus(event.target);
  const link = event.target.closest?.("a[href^='/']:not([target])");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  go(link.getAttribute("href"));
});

function stepThroughRows(step) {
  const links = [...main.querySelectorAll("a.sig")];
  const at = links.findIndex((link) => link.closest("tr, li")?.contains(document.activeElement));
  links[Math.max(0, Math.min(links.length - 1, at + step))]?.focus();
}

addEventListener("keydown", (event) => {
  if (event.key === "Escape") {
    document.activeElement.closest("details.picker")?.querySelector("summary").focus();
    return closeMenus(null);
  }
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("[type=search], select")) return;
  if (event.key === "/") main.querySelector("form [type=search]")?.focus();
  else if (event.key === "j" || event.key === "k") stepThroughRows(event.key === "j" ? 1 : -1);
  else if (event.key === "x") document.activeElement.closest("tr")?.querySelector("[type=checkbox]")?.click();
  else if (/^[1-9]$/.test(event.key)) main.querySelectorAll(".tabs a")[event.key - 1]?.click();
  else return;
  event.preventDefault();
});

const switcher = document.getElementById("theme");
const prefersDark = matchMedia("(prefers-color-scheme: dark)");

function applyTheme(theme) {
  document.documentElement.dataset.theme = theme || (prefersDark.matches ? "dark" : "light");
  switcher.textContent = document.documentElement.dataset.theme === "dark" ? "Light" : "Dark";
  moveFeeds(); // Charts have the colours drawn in.
}

switcher.onclick = () => applyTheme(stored("theme", switcher.textContent.toLowerCase()));
prefersDark.onchange = () => applyTheme(stored("theme"));
addEventListener("popstate", route);
addEventListener("moved", route);
applyTheme(stored("theme"));
route();
