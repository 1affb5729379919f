// What the table, the curves and the parallel coordinates share: a grid, a filter and a selection.

import { kept, param, set, url } from "./address.js";
import { fill, h } from "./dom.js";
import { crumbs, empty, gridCrumb, problem, stateCounts, tabs } from "./widgets.js";

const VIEWS = { "/table": "Table", "/curves": "Curves", "/parallel": "Parallel" };

export const scope = () => kept("grid", "where", "sort", "best");
export const viewUrl = (path, changes) => url(path, { ...scope(), ...kept("xp"), ...changes });

function filter(event) {
  event.preventDefault();
  set({ where: event.currentTarget.closest("form").elements.where.value.trim(), page: null });
}

/** Fill `element` with the title, the tabs and the filter box, and under that what was wrong with the request. */
export function showScope(element, { error, states } = {}) {
  crumbs(gridCrumb());
  fill(
    element,
    h("div.bar.title", h("h1", gridCrumb()[0]), stateCounts(states ?? {}, param("grid"))),
    h(
      "div.bar.views",
      tabs(Object.entries(VIEWS).map(([path, text]) => [text, () => viewUrl(path), path === location.pathname])),
      h(
        "form",
        { onsubmit: filter },
        h("input", {
          type: "search",
          name: "where",
          value: param("where"),
          placeholder: "Filter, such as optim.lr<1e-3 and state==completed",
          title: "Press / to come here, and Enter to apply",
          "aria-label": "Filter",
          "aria-invalid": error && param("where") && "true",
          spellcheck: "false",
          autocomplete: "off",
          oninput: (event) => event.target.value || filter(event),
        }),
      ),
    ),
    error && problem([error, "\n", h("a", { href: url(location.pathname, kept("grid")) }, "Reset this view")]),
  );
}

export const noMatch = () =>
  param("where")
    ? empty("No XP matches", "Loosen the filter, or clear it.")
    : empty("No XPs yet", "They appear here as they are submitted.");
