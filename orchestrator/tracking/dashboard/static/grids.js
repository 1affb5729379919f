// The first page: every grid, with how its XPs are doing.

import { url } from "./address.js";
import { feed } from "./api.js";
import { fill, h } from "./dom.js";
import { count, date } from "./format.js";
import { byState, crumbs, empty, loading, problem, stateCounts } from "./widgets.js";

function gridCard({ name, size, states, updated }) {
  const link = (path, text) => h("a", { href: url(path, { grid: name }) }, text);
  return h(
    "section.card.grid",
    h("div.bar", h("h2", link("/table", name ?? "All XPs")), h("span.quiet.right", count(size, "XP"))),
    h("div.meter", byState(states).map(([state, number]) => h("span", { "data-state": state, style: `flex:${number}` }))),
    h("div.bar.counts", stateCounts(states, name)),
    h(
      "div.bar.links",
      link("/table", "Table"),
      link("/curves", "Curves"),
      link("/parallel", "Parallel"),
      h("span.quiet.right", { title: "When the grid was last run" }, date(updated)),
    ),
  );
}

export function gridsView(main) {
  crumbs();
  fill(main, loading());
  feed(
    () => ["grids"],
    ({ error, all, grids, total }) => {
      if (error) return fill(main, problem(error));
      if (!all.size && !total) {
        return fill(main, empty("No XPs yet", "Start some with ", h("code", "orch grid NAME"), " and they appear here."));
      }
      fill(
        main,
        h("h1", "Grids"),
        h("div.grids", [all, ...grids].map(gridCard)),
        total > grids.length && h("p.note", `These are the ${grids.length} most recent of ${count(total, "grid")}.`),
      );
    },
  );
}
