// The overlaid curves of a grid, or of the selected XPs.

import { here, kept, linkTo, params } from "./address.js";
import { fill, h } from "./dom.js";
import { count } from "./format.js";
import { overlay } from "./overlay.js";
import { noMatch, scope, showScope } from "./scope.js";

export function curvesView(main) {
  const [head, selected] = [h("div"), h("div")];
  main.append(head, selected);
  showScope(head);
  const also = (data) => {
    showScope(head, data);
    const { length } = params("xp");
    const all = h("a", linkTo(() => here({ xp: null })), "Show all that match");
    fill(selected, length > 0 && h("p.note", `${count(length, "XP")} selected. `, all));
    return true;
  };
  overlay(main, () => ({ ...scope(), ...kept("xp") }), { also, nothing: noMatch });
}
