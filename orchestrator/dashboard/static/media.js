// The text, images and audio that an XP has logged, by epoch.

import { kept, named, param, set, setNamed } from "./address.js";
import { ask, feed, fileUrl } from "./api.js";
import { finder } from "./config.js";
import { fill, h } from "./dom.js";
import { count, whole } from "./format.js";
import { empty, loading, problem, select } from "./widgets.js";

export function mediaTab(parent, sig) {
  let texts = new Map();
  let data;

  function text({ file, time }, wanted) {
    const id = `${time} ${file}`;
    if (!texts.has(id)) {
      ask("medium", { sig, file }).then((answer) => {
        if (answer) texts.set(id, JSON.parse(answer));
        else texts.delete(id);
        if (answer) show(data);
      });
    }
    const found = texts.get(id) ?? { text: "…" };
    wanted.set(id, found);
    return problem(found.error) || h("pre.prose", found.text);
  }

  function group({ name, kind, items }, wanted) {
    const chosen = named("at").get(name);
    const byEpoch = items.findLastIndex(({ epoch }) => !param("epoch") || epoch <= Number(param("epoch")));
    const byTime = items.findLastIndex(({ time }) => time <= Number(chosen));
    const index = chosen ? Math.max(0, byTime) : byEpoch;
    const item = items[index];
    if (!item) return h("figure.card", h("h2", name), h("p.quiet", `First logged in epoch ${items[0].epoch}.`));
    const src = fileUrl("medium", { sig, file: item.file, time: item.time });
    const when = [item.epoch != null && `epoch ${item.epoch}`, item.step != null && `step ${whole(item.step)}`];
    const slide = ({ target }) => {
      const isNewest = Number(target.value) === items.length - 1 && !param("epoch");
      setNamed("at", name, !isNewest && String(items[target.value].time), { replace: true });
    };
    return h(
      "figure.card",
      h("figcaption.bar", h("h2", name), h("span.quiet.right", when.filter(Boolean).join(", "))),
      items.length > 1 &&
        h("input", { type: "range", max: items.length - 1, value: index, "aria-label": name, oninput: slide }),
      kind === "text" && text(item, wanted),
      kind === "image" && h("a", { href: src, target: "_blank" }, h("img", { src, alt: name, loading: "lazy" })),
      kind === "audio" && h("audio", { src, controls: true, preload: "metadata" }),
    );
  }

  function show(answer) {
    const { error, groups, total } = (data = answer);
    if (error) return fill(parent, problem(error));
    if (!total && !param("find")) {
      return fill(parent, empty("No media yet", "It comes from log_text, log_image and log_audio."));
    }
    const epochs = new Set(groups.flatMap(({ items }) => items.flatMap(({ epoch }) => epoch ?? [])));
    const options = [["", "newest"], ...[...epochs].sort((a, b) => b - a).map((one) => [String(one), String(one)])];
    const choice = select("Epoch", param("epoch"), options, (epoch) => set({ epoch, at: null }));
    const wanted = new Map();
    fill(
      parent,
      h("div.bar.tools", finder("Find a key"), choice),
      h("div.media", groups.map((one) => group(one, wanted))),
      total > groups.length && h("p.note", `${groups.length} of ${count(total, "key")}. Find others by name.`),
    );
    texts = wanted;
  }

  fill(parent, loading());
  feed(() => ["media", { sig, ...kept("find") }], show);
}
