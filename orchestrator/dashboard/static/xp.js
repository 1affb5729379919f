// The page of one XP.

import { go, kept, param, url, xpUrl } from "./address.js";
import { feed } from "./api.js";
import { configTab, diffTab } from "./config.js";
import { fill, h } from "./dom.js";
import { date, duration, isNotFinite, metric, shorten, whole } from "./format.js";
import { logsTab } from "./logs.js";
import { mediaTab } from "./media.js";
import { overlay } from "./overlay.js";
import { badge, button, card, crumbs, gridCrumb, loading, mark, problem, sigLink, table, tabs } from "./widgets.js";

const TABS = { "": "Overview", curves: "Curves", config: "Config", diff: "Diff", logs: "Logs", media: "Media" };
const OWN_FEEDS = {
  "": (parent, sig) => overlay(parent, () => ({ xp: sig }), { hasLegend: false, isBrief: true }),
  curves: (parent, sig) => overlay(parent, () => ({ xp: sig }), { hasLegend: false }),
  config: configTab,
  diff: diffTab,
  logs: logsTab,
  media: mediaTab,
};

const withCode = (text) => text.split("`").map((part, index) => (index % 2 ? h("code", part) : part));

function figures(xp) {
  const of = (done, total) => whole(done) + (total ? ` of ${whole(total)}` : "");
  const { best, gpu_hours_at_least: hours } = xp;
  const all = [
    ["Epoch", of(xp.epoch, xp.epochs)],
    xp.step > 0 && ["Step", of(xp.step, xp.total_steps)],
    best?.epoch && [`Best ${best.metric}`, metric(best.value), ` at epoch ${best.epoch}`],
    xp.seconds_left != null && ["Time left", duration(xp.seconds_left)],
    xp.seconds_to_limit != null && ["Time limit in", duration(xp.seconds_to_limit)],
    hours > 0 && ["GPU hours", hours.toFixed(hours < 10 ? 2 : 0), xp.gpu_hours === null && " or more"],
    xp.gpu_hours === 0 && ["GPU hours", "0"],
    xp.job_id && ["Job", xp.job_id],
  ];
  return h("dl.figures", all.map((one) => one && h("div.card", h("dt", one[0]), h("dd", one[1], h("small", one[2])))));
}

function failure({ failure: { cause, next, why: message, rank }, reason, sig }) {
  const why = message || reason;
  const log = h("a.right", { href: xpUrl(sig, { tab: "logs", rank }) }, "Open the log");
  return h(
    "section.card.failure",
    h("div.bar", h("h2", why ? `Failed: ${shorten(why, 140)}` : "Failed"), log),
    h("div.from-end", h("pre", cause)),
    next && h("p", h("strong", "Next: "), withCode(next)),
  );
}

function attemptRow(xp, one) {
  const name = one.kind === "train" ? String(one.number) : `${one.kind}-${one.number}`;
  const why = one.traceback ?? one.message;
  return [
    h("a", { href: xpUrl(xp.sig, { tab: "logs", attempt: name }), title: "Its log" }, name),
    [badge(one.state), " ", why ? h("details", h("summary", one.reason ?? "why"), h("pre", why)) : one.reason],
    date(one.start ?? one.submitted),
    one.start && one.end ? duration(one.end - one.start) : "",
    one.step ? whole(one.step) : "",
    `${one.backend} ${one.job_id ?? ""}`,
    one.hosts?.length ? h("span.value", `${one.ranks} on ${one.hosts.join(", ")}`) : "",
    one.commit ? h("code", one.commit.slice(0, 10) + (one.dirty ? " +changes" : "")) : "",
  ];
}

function copy({ target }, text) {
  const done = (word) => fill(target, word);
  navigator.clipboard.writeText(text).then(() => done("Copied"), () => done("Not allowed"));
  setTimeout(() => done("Copy"), 1500);
}

/** A row for each stage. */
function latest(metrics) {
  const stages = new Map();
  for (const [name, value] of metrics) {
    const [stage, ...rest] = name.split(".");
    const shown = h("span.value", { class: isNotFinite(value) && "bad" }, metric(value));
    stages.set(stage, [...(stages.get(stage) ?? []), h("span", h("span.quiet", rest.join(".")), " ", shown)]);
  }
  const rows = [...stages].map(([stage, values]) => [h("strong", stage), h("div.bar", values)]);
  return h("section.card.stages", h("h2", "Latest metrics"), rows.length ? table([], rows) : h("p.quiet", "None yet."));
}

function reproduction({ reproduce, reproduce_warnings: warnings }) {
  const text = reproduce.join("\n");
  return h(
    "section.card",
    h("div.bar", h("h2", "Reproduce"), button("Copy", (event) => copy(event, text), { class: "right" })),
    h("pre.prose", text),
    warnings.map((warning) => h("p.quiet", withCode(warning))),
  );
}

const ancestor = ({ sig, name, how, source, epoch, note }) =>
  h(
    "li",
    h("div.bar", h("code", how), sig ? sigLink(sig) : h("span.value", source), epoch != null && `at epoch ${epoch}`),
    h("div.quiet", h("span.value", name), " ", note),
  );

const note = ({ text, time, author }) => h("li", h("p.prose", text), h("small.quiet", `${author}, ${date(time)}`));

function facts(xp) {
  const { lineage = [], notes = [], reproduce = [], earlier_notes: earlier } = xp;
  const rest = earlier > 0 && h("p.quiet", `orch info prints the ${whole(earlier)} before these.`);
  const headings = ["attempt", "state", "started", "took", "step", "job", "ranks", "commit"];
  const attempts = xp.attempts.toReversed().map((one) => attemptRow(xp, one));
  return [
    h(
      "div.columns",
      h("div", latest(xp.metrics), notes.length > 0 && card("Notes", rest, h("ul.list", notes.map(note)))),
      h(
        "div",
        reproduce.length > 0 && reproduction(xp),
        lineage.length > 0 && card("Lineage", h("ol.list", lineage.map(ancestor))),
        card("Folder", h("code.value", xp.folder)),
      ),
    ),
    card("Attempts", attempts.length ? table(headings, attempts) : h("p.quiet", "It has not been submitted.")),
  ];
}

export function xpView(main, sig) {
  const tab = Object.hasOwn(TABS, param("tab")) ? param("tab") : "";
  const [head, content, below] = [h("div", loading()), h("div"), h("div")];
  main.append(head, content, below);
  crumbs(gridCrumb(), [sig]);
  const hint = "Compare with signature";
  const compare = (event) => {
    event.preventDefault();
    go(url("/compare", { ...kept("grid"), a: sig, b: event.target.elements.other.value.trim() }));
  };
  feed(
    () => ["overview", { sig }],
    (xp) => {
      content.hidden = below.hidden = !!xp.error;
      if (xp.error) return fill(head, h("h1", sig), problem(xp.error));
      const share = xp.total_steps ? xp.step / xp.total_steps : xp.epochs ? xp.epoch / xp.epochs : null;
      fill(
        head,
        h(
          "div.bar.title",
          h("h1.sig", xp.sig),
          badge(xp.state),
          xp.state === "running" && share != null && h("progress", { value: share, "aria-label": "Progress" }),
          xp.reason && h("span.quiet", xp.reason),
          xp.stale.length > 0 && mark("stale"),
          xp.mixed && mark(`mixed from ${xp.mixed}`),
          xp.tags?.map((tag) => h("span.tag", tag)),
        ),
        h("p.value.subtitle", xp.name || "The defaults"),
        h(
          "div.bar.views",
          tabs(Object.entries(TABS).map(([name, text]) => [text, () => xpUrl(sig, { tab: name }), name === tab])),
          h(
            "form.short",
            { onsubmit: compare },
            h("input", { type: "search", name: "other", required: true, placeholder: hint, "aria-label": hint }),
          ),
        ),
        xp.stale.length > 0 && card("Stale", h("ul.list", xp.stale.map((cause) => h("li", cause)))),
        !tab && [xp.problems?.map(problem), xp.failure && failure(xp), figures(xp)],
      );
      if (!tab) fill(below, facts(xp));
    },
  );
  OWN_FEEDS[tab](content, sig);
}
