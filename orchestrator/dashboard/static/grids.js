// The first page: every grid, with how its XPs are doing.

import { url } from "./address.js";
import { feed } from "./api.js";
import { fill, h } from "./dom.js";
import { count, date, shorten, whole } from "./format.js";
import { byState, crumbs, empty, loading, problem, sigLink, stateCounts, table } from "./widgets.js";

function gridCard({ name, size, states, updated }) {
  const link = (path, text) => h("a", { href: url(path, { grid: name }) }, text);
  const share = ([state, number]) => h("span", { "data-state": state, style: `flex:${number}` });
  return h(
    "section.card.grid",
    h("div.bar", h("h2", link("/table", name ?? "All XPs")), h("span.quiet.right", count(size, "XP"))),
    h("div.meter", byState(states).map(share)),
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

function stateCard(state, rows, total) {
  const row = ({ sig, name, cells: [epoch, step, reason] }) => [
    sigLink(sig),
    h("span.value", name),
    h("span.quiet.nowrap", state === "failed" ? shorten(reason ?? "", 40) : `epoch ${epoch}, step ${whole(step)}`),
  ];
  const all = h("a.right", { href: url("/table", { where: `state==${state}` }) }, `All ${whole(total)}`);
  const title = h("div.bar", h("h2", state === "failed" ? "Failed" : "Running"), total > rows.length && all);
  return h("section.card.newest", title, table([], rows.map(row)));
}

export function gridsView(main) {
  crumbs();
  fill(main, loading());
  feed(
    () => ["grids"],
    ({ error, all, grids, total, newest }) => {
      if (error) return fill(main, problem(error));
      if (!all.size && !total) {
        return fill(main, empty("No XPs yet", "Start some with ", h("code", "orch grid NAME"), "."));
      }
      fill(
        main,
        h("h1", "Grids"),
        h("div.grids", [all, ...grids].map(gridCard)),
        total > grids.length && h("p.note", `These are the ${grids.length} most recent of ${count(total, "grid")}.`),
        h("div.columns", Object.entries(newest).map(([state, rows]) => stateCard(state, rows, all.states[state]))),
      );
    },
  );
}
