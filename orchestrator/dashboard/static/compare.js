// Two XPs side by side.

import { here, kept, linkTo, param, params } from "./address.js";
import { feed } from "./api.js";
import { fill, h } from "./dom.js";
import { isNotFinite, metric, setting } from "./format.js";
import { overlay } from "./overlay.js";
import { badge, card, crumbs, gridCrumb, loading, patch, problem, sigLink, table } from "./widgets.js";

function change({ a, b }) {
  if (typeof a !== "number" || typeof b !== "number" || a === b) return "";
  const share = a ? ` (${b > a ? "+" : "−"}${Math.abs((100 * (b - a)) / a).toFixed(1)}%)` : "";
  return `${b > a ? "+" : "−"}${metric(Math.abs(b - a))}${share}`;
}

function sections({ xps, config, metrics, packages, code, notes }) {
  const sigs = xps.map(({ sig }) => sig);
  const side = (row, name, format) => {
    if (!(name in row)) return h("em.quiet", "absent");
    const when = row.at && row.at.a !== row.at.b && h("small.quiet", ` at ${row.unit} ${row.at[name]}`);
    return [h("span.value", { class: isNotFinite(row[name]) && "bad" }, format(row[name])), when];
  };
  const sides = (row, format) => [row.name, side(row, "a", format), side(row, "b", format)];
  const changes = metrics.map((row) => [...sides(row, metric), h("span.value", change(row))]);
  const differences = (heading, rows, remarks) => [
    rows.length > 0 && table([heading, ...sigs], rows.map((row) => sides(row, setting))),
    (rows.length || remarks.length ? remarks : ["No difference."]).map((remark) => h("p.quiet", remark)),
  ];
  const commit = ({ commit: id, dirty }) => (id ? `${id.slice(0, 10)}${dirty ? " with changes" : ""}` : "no commit");
  return h(
    "div.columns",
    h(
      "div",
      card("Config", differences("key", config, notes.config)),
      card("Packages", differences("package", packages, notes.packages)),
      card(
        "Code",
        h("p.quiet", `${sigs[0]}: ${commit(code.a ?? {})}. ${sigs[1]}: ${commit(code.b ?? {})}.`),
        code.note && h("p", code.note),
        code.patch ? patch(code.patch) : !code.note && h("p.quiet", "No difference."),
      ),
    ),
    card(
      "Latest metrics",
      metrics.length > 0 && table(["metric", ...sigs, "change"], changes),
      notes.metrics.map((remark) => h("p.quiet", remark)),
    ),
  );
}

export function compareView(main) {
  const content = h("div", loading());
  main.append(content);
  crumbs(gridCrumb(), ["Comparison"]);
  feed(
    () => ["compare", kept("a", "b")],
    (data) => {
      if (data.error) return fill(content, h("h1", "Comparison"), problem(data.error));
      const swap = h("a.button.right", linkTo(() => here({ a: param("b"), b: param("a") })), "Swap");
      const one = ({ sig, state, name }) => h("div.bar", sigLink(sig), badge(state), h("span.value", name));
      const title = h("div.bar.title", h("h1", "Comparison"), swap);
      fill(content, title, h("div.card.pair", data.xps.map(one)), sections(data));
    },
  );
  overlay(main, () => ({ xp: [...params("a"), ...params("b")] }), { also: () => true });
}
