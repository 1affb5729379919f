// The table of XPs, a page at a time.

import { here, kept, linkTo, params, set, url } from "./address.js";
import { feed } from "./api.js";
import { fill, h } from "./dom.js";
import { isNotFinite, metric, setting, whole } from "./format.js";
import { noMatch, scope, showScope, viewUrl } from "./scope.js";
import { badge, button, loading, mark, picker, segments, sigLink } from "./widgets.js";

function heading({ name, kind }, isNumeric) {
  const order = (sort = params("sort")) =>
    sort.includes(name) ? "ascending" : sort.includes(`-${name}`) ? "descending" : null;
  const turn = ({ shiftKey }) => {
    const next = { ascending: [`-${name}`], descending: [], null: [name] }[order()];
    const others = params("sort").filter((one) => one !== name && one !== `-${name}`);
    set({ sort: shiftKey ? [...others, ...next] : next, page: null });
  };
  const dot = name.lastIndexOf(".") + 1;
  return h(
    "th",
    { class: `${kind} ${isNumeric ? "number" : ""}`, "aria-sort": order() },
    button(
      [h("small", name.slice(0, dot)), h("span", name.slice(dot))],
      turn,
      { title: "Sort. With Shift, add to the order.", "aria-label": name },
    ),
  );
}

export function valueCell({ name, kind }, value, isNumeric, hasFractions) {
  if (name === "sig") return h("td", value ? sigLink(value) : "–");
  if (name === "state") return h("td", badge(value));
  if (name === "stale" || name === "mixed") return h("td", String(value) === "true" && mark(name));
  const text = value == null ? "" : (kind === "config" ? setting : metric)(value, hasFractions);
  const classes = [kind, isNumeric && "number", kind === "metric" && isNotFinite(value) && "bad"];
  return h("td", { class: classes.filter(Boolean).join(" "), title: text && String(value) }, text);
}

function body({ headings, rows }) {
  const chosen = params("xp");
  const choose = (sigs, isOn) =>
    set({ xp: [...params("xp").filter((sig) => !sigs.includes(sig)), ...(isOn ? sigs : [])] }, { replace: true });
  const tick = (sigs, label) =>
    h("input", {
      type: "checkbox",
      "aria-label": label,
      checked: sigs.every((sig) => chosen.includes(sig)),
      onchange: (event) => choose(sigs, event.target.checked),
    });
  const numeric = headings.map(
    ({ kind }, index) => kind === "metric" || rows.some(({ cells }) => typeof cells[index] === "number"),
  );
  const fractional = headings.map((_, index) => rows.some(({ cells }) => cells[index] % 1));
  const row = ({ sig, cells }) =>
    h(
      "tr",
      { class: chosen.includes(sig) && "chosen" },
      h("td.tick", sig && tick([sig], `Select ${sig}`)),
      headings.map((one, index) => valueCell(one, cells[index], numeric[index], fractional[index])),
    );
  const all = tick(rows.map(({ sig }) => sig).filter(Boolean), "Select this page");
  return h(
    "div.scroll.card.sheet",
    h(
      "table",
      h("thead", h("tr", h("th.tick", all), headings.map((one, index) => heading(one, numeric[index])))),
      h("tbody", rows.map(row)),
    ),
  );
}

function selection() {
  const chosen = params("xp");
  const comparison = ([a, b] = params("xp")) => url("/compare", { ...kept("grid"), a, b });
  return h(
    "span.bar",
    chosen.length
      ? [
          h("strong", `${chosen.length} selected`),
          h("a.button", linkTo(() => viewUrl("/curves")), "Plot"),
          chosen.length === 2 && h("a.button", linkTo(comparison), "Compare"),
          h("a", linkTo(() => here({ xp: null })), "Clear"),
        ]
      : h("span.quiet", "Select rows to plot them, or two to compare."),
  );
}

function pager({ rows, total, page, page_size: size }) {
  const first = (page - 1) * size;
  const turn = (text, to, isOff) => button(text, () => set({ page: to > 1 && to }), { disabled: isOff });
  return h(
    "span.bar.right",
    h("span.quiet.range", total ? `${whole(first + 1)}–${whole(first + rows.length)} of ${whole(total)}` : ""),
    total > size && [turn("Previous", page - 1, page === 1), turn("Next", page + 1, first + size >= total)],
  );
}

export function tableView(main) {
  const [head, content] = [h("div"), h("div", loading())];
  main.append(head, content);
  showScope(head);
  feed(
    () => ["table", { ...scope(), ...kept("column", "page") }],
    (data) => {
      showScope(head, data);
      content.classList.toggle("stale", !!data.error);
      if (data.error) return content.querySelector(".loading")?.remove();
      fill(
        content,
        h(
          "div.bar.tools",
          segments("Values", "best", { "": "Last", yes: "Best" }),
          picker("Columns", "column", data.choices, data.headings.map(({ name }) => name).slice(2)),
          selection(),
          pager(data),
        ),
        data.total ? body(data) : noMatch(),
        data.notes.map((note) => h("p.note", note)),
      );
    },
  );
}
