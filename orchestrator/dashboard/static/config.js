// An XP's config, and how it differs from the defaults.

import { param, set } from "./address.js";
import { feed } from "./api.js";
import { fill, h } from "./dom.js";
import { setting } from "./format.js";
import { card, loading, patch, problem, table, toggle } from "./widgets.js";

const value = (one) => h("span.value", setting(one));

export const finder = (label) =>
  h("input", {
    type: "search",
    placeholder: label,
    "aria-label": label,
    value: param("find"),
    oninput: ({ target }) => set({ find: target.value }, { replace: true }),
  });

export function configTab(parent, sig) {
  fill(parent, loading());
  feed(
    () => ["config", { sig }],
    ({ error, frozen, own, changes }) => {
      if (error) return fill(parent, problem(error));
      // A group's choice, such as model=big, changes every key below it.
      const changed = changes.map(([key]) => key.replaceAll("/", "."));
      const isChanged = (key) => changed.some((one) => key === one || key.startsWith(`${one}.`));
      const isWanted = ([key, one]) =>
        `${key} ${one}`.toLowerCase().includes(param("find").toLowerCase()) && (!param("changed") || isChanged(key));
      const row = ([key, one]) => (isChanged(key) ? [h("mark", key), h("mark", value(one))] : [key, value(one)]);
      const keys = (all) => (all.some(isWanted) ? table([], all.filter(isWanted).map(row)) : h("p.quiet", "No keys."));
      fill(
        parent,
        h("div.bar.tools", finder("Find a key or a value"), toggle(["Only", h("mark", "changed"), "keys"], "changed")),
        h("div.columns", card("In the signature", keys(frozen)), card("Outside it, in the newest attempt", keys(own))),
      );
    },
  );
}

export function diffTab(parent, sig) {
  let own, defaults;

  function show() {
    if (!own || own.error) return fill(parent, own ? problem(own.error) : loading());
    const { changes, drift, commit, patch: text, gaps } = own;
    const now = new Map(defaults?.values);
    const byDefault = (key) => {
      const found = now.get(key.replace(/^[+~]+/, ""));
      if (found !== undefined) return value(found);
      return h("em.quiet", !defaults ? "…" : defaults.known ? "absent" : "unknown");
    };
    const changed = changes.map(([key, one]) => [key, value(one), byDefault(key)]);
    const drifted = drift.map(([key, ...values]) => [key, ...values.map(value)]);
    const headings = ["key", "this XP", "default now"];
    const remarks = text || gaps.length ? gaps : ["It had no uncommitted changes."];
    const code = [text && patch(text), remarks.map((remark) => h("p.quiet", remark))];
    fill(
      parent,
      card("Config, against the defaults", changed.length ? table(headings, changed) : h("p.quiet", "No difference.")),
      drift.length > 0 && card("Defaults that have changed since", table(headings, drifted)),
      card(commit ? `Code, against commit ${commit.slice(0, 10)}` : "Code", code),
    );
  }

  show();
  feed(() => ["changes", { sig }], (answer) => show((own = answer)));
  feed(() => ["defaults", { sig }], (answer) => show((defaults = answer)));
}
