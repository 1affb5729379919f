// Small parts that several views share.

import { flipped, here, linkTo, param, params, set, url, xpUrl } from "./address.js";
import { meta } from "./api.js";
import { fill, h } from "./dom.js";
import { whole } from "./format.js";

const STATES = ["completed", "pruned", "running", "pending", "failed", "cancelled", "unknown", "waiting", "new"];

export const badge = (state, text = state) => h("span.state", { "data-state": state }, text);
export const mark = (text) => h("span.tag.mark", text);
export const sigLink = (sig) => h("a.sig", { href: xpUrl(sig) }, sig);
export const empty = (title, ...text) => h("div.empty", h("h2", title), h("p", ...text));
export const loading = () => h("div.empty.loading", "Loading…");
export const problem = (text) => text && h("pre.problem", { role: "alert" }, text);
export const card = (title, ...body) => h("section.card", h("h2", title), ...body);
export const button = (text, onclick, more) => h("button", { type: "button", onclick, ...more }, text);

export const byState = (states) =>
  Object.entries(states).sort(([one], [other]) => STATES.indexOf(one) - STATES.indexOf(other));

/** Each count leads to the XPs that it counts. */
export const stateCounts = (states, grid) =>
  byState(states).map(([state, number]) => {
    const href = url("/table", { grid, where: `state==${state}` });
    return h("a.plain", { href }, badge(state, `${whole(number)} ${state}`));
  });

/** The way here, as [text, href] pairs. The last names the browser's tab. */
export function crumbs(...steps) {
  const all = [[meta("project"), "/"], ...steps];
  fill(document.getElementById("crumbs"), all.map(([text, href]) => h(href ? "a" : "span", { href }, text)));
  document.title = `${all.at(-1)[0]} · orch`;
}

export const gridCrumb = () => [param("grid") || "All XPs", url("/table", { grid: param("grid") })];

/** Links given as [text, a function that gives the target, isCurrent]. The digit keys choose among them. */
export const tabs = (items) =>
  h(
    "nav.tabs",
    { "aria-label": "Views" },
    items.map(([text, target, isCurrent], index) =>
      h("a", { ...linkTo(target), "aria-current": isCurrent && "page", title: `Press ${index + 1}` }, text),
    ),
  );

/** A choice among a few values of a parameter, given as {value: text}. `also` changes with it. */
export const segments = (label, name, options, also = {}) =>
  h(
    "span.control",
    label,
    h(
      "span.segments",
      Object.entries(options).map(([value, text]) =>
        h(
          "a",
          { ...linkTo(() => here({ [name]: value, ...also })), "aria-current": param(name) === value && "true" },
          text,
        ),
      ),
    ),
  );

export const toggle = (label, name) =>
  h(
    "label.control",
    h("input", { type: "checkbox", checked: !!param(name), onchange: () => set({ [name]: !param(name) }) }),
    label,
  );

/** Options are [value, text] pairs. */
export const select = (label, value, options, choose) =>
  h(
    "label.control",
    label,
    h(
      "select",
      { value, "aria-label": label, onchange: (event) => choose(event.target.value) },
      options.map(([one, text]) => h("option", { value: one }, text)),
    ),
  );

/** What is typed in each menu's search box, which must outlast a redraw. */
const sought = new Map();

/** A menu of names to tick, in groups given as {title: names}. It keeps them in a parameter. */
export function picker(label, name, groups, shown) {
  const chosen = () => (params(name).length ? params(name) : shown);
  const [ticked, value] = [chosen(), sought.get(label) ?? ""];
  const flip = (one) => set({ [name]: flipped(chosen(), one) });
  const isHidden = (one) => !one.toLowerCase().includes((sought.get(label) ?? "").toLowerCase());
  const narrow = ({ target }) => {
    sought.set(label, target.value);
    for (const row of target.closest(".menu").querySelectorAll("label")) row.hidden = isHidden(row.textContent);
  };
  const tick = (one) => h("input", { type: "checkbox", checked: ticked.includes(one), onchange: () => flip(one) });
  const row = (one) => h("label", { hidden: isHidden(one) }, tick(one), one);
  return h(
    "details.picker",
    h("summary", label),
    h(
      "div.menu",
      h(
        "div.bar",
        h("input", { type: "search", value, placeholder: "Find", "aria-label": `Find in ${label}`, oninput: narrow }),
        button("Reset", () => set({ [name]: null })),
      ),
      Object.entries(groups).map(([title, names]) => names.length && [h("h3", title), names.map(row)]),
    ),
  );
}

export const table = (headings, rows) =>
  h(
    "div.scroll",
    h(
      "table",
      h("thead", h("tr", headings.map((heading) => h("th", heading)))),
      h("tbody", rows.map((cells) => h("tr", cells.map((cell) => h("td", cell))))),
    ),
  );

export function patch(text) {
  const kind = (line) =>
    /^(diff |index |--- |\+\+\+ )/.test(line) ? "file" : { "+": "added", "-": "removed", "@": "hunk" }[line[0]];
  return h("pre.patch", text.trimEnd().split("\n").map((line) => h("span", { class: kind(line) }, `${line}\n`)));
}
