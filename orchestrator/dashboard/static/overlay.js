// A chart for each metric, with a line for each XP.

import { flipped, kept, named, param, params, set, setNamed } from "./address.js";
import { feed } from "./api.js";
import { axis, draw, dropCharts, pen, plain } from "./charts.js";
import { fill, h } from "./dom.js";
import { count, shorten, whole } from "./format.js";
import { badge, button, empty, loading, picker, problem, segments, sigLink, toggle } from "./widgets.js";

const range = (name, metric) => named(name).get(metric)?.split("~").map(Number);

function controls({ names, charts }) {
  const steps = names.filter((name) => name.startsWith("step."));
  const groups = { "Each epoch": names.filter((name) => !steps.includes(name)), "Each step": steps };
  return [
    picker("Metrics", "metric", groups, charts.map(({ name }) => name)),
    segments("X axis", "x", { "": "Auto", epoch: "Epoch", step: "Step", time: "Time" }, { zoom: null }),
    h(
      "label.control",
      "Smoothing",
      h("input", {
        type: "range",
        min: 0,
        max: 0.99,
        step: 0.01,
        value: param("smoothing") || 0,
        oninput: ({ target }) => fill(target.nextSibling, Number(target.value).toFixed(2)),
        onchange: ({ target }) => set({ smoothing: Number(target.value) || null }),
      }),
      h("output", Number(param("smoothing")).toFixed(2)),
    ),
    toggle("Log scale", "log"),
  ];
}

function timeUnit(lines) {
  const longest = Math.max(...lines.map(({ x }) => x.at(-1) ?? 0));
  return longest > 7200 ? [3600, "hours"] : longest > 180 ? [60, "minutes"] : [1, "seconds"];
}

function traces(line, { name, style }, unit, isSparse) {
  const x = line.x.map((value) => value / unit);
  const isAlone = (index) => line.y[index - 1] == null && line.y[index + 1] == null;
  const hasDots = isSparse || line.y.some((value, index) => value != null && isAlone(index));
  const base = { x, type: "scatter", meta: line.sig, mode: "lines" };
  const value = line.smoothed ? "<b>%{customdata:.5~g}</b> (smoothed %{y:.5~g})" : "<b>%{y:.5~g}</b>";
  const hovertemplate = `${value} at %{x:,.7~r}<br>${line.sig}<br>${plain(shorten(name, 50))}<extra></extra>`;
  const shown = {
    ...base,
    y: line.smoothed ?? line.y,
    mode: hasDots ? "lines+markers" : "lines",
    marker: { size: x.map((_, index) => (isSparse || isAlone(index) ? 5 : 0)), opacity: 1, line: { width: 0 } },
    line: { ...style, width: x.length > 100 && !line.smoothed ? 1.1 : 1.7 },
    hoverlabel: { bordercolor: style.color },
    hovertemplate,
    customdata: line.y,
  };
  const raw = { ...base, y: line.y, line: { color: `${style.color}30`, width: 1 }, hoverinfo: "skip" };
  return line.smoothed ? [raw, shown] : [shown];
}

function caption({ lines, note }) {
  const sent = lines.reduce((sum, { x }) => sum + x.length, 0);
  const total = lines.reduce((sum, line) => sum + line.total, 0);
  const broken = lines.filter(({ y }) => y.includes(null)).length;
  const hidden = param("log") && lines.some(({ y }) => y.some((value) => value !== null && value <= 0));
  const thinned = "Thinned, keeping the highest and the lowest. Zoom in for more.";
  return [
    !lines.length && h("span.quiet", "No values"),
    broken > 0 && h("span.bad", `NaN or infinite in ${count(broken, "XP")}`),
    hidden && h("span.quiet", "Values ≤ 0 not shown"),
    note && h("span.quiet", note),
    sent < total && h("span.quiet", { title: thinned }, `${whole(sent)} of ${count(total, "point")}`),
  ];
}

function drawChart(figure, chart, xps) {
  const { name, x_name: xName } = chart;
  const [heading, plot] = figure.children;
  const lines = chart.lines.filter(({ sig }) => !params("hide").includes(sig));
  const [unit, xTitle] = xName === "time" ? timeUnit(chart.lines) : [1, xName];
  const isLog = !!param("log");
  const [xRange, yRange] = [range("zoom", name), range("yzoom", name)];
  const zoom = (x, y) => {
    const text = (pair, old) => (pair === undefined ? old : pair)?.map((end) => Number(end.toPrecision(9))).join("~");
    const [xText, yText] = [text(x, xRange), text(y, yRange)];
    const movesX = xText !== named("zoom").get(name);
    setNamed("zoom", name, xText);
    setNamed("yzoom", name, yText, { replace: movesX });
  };
  const reset = (xRange || yRange) && button("Reset zoom", () => zoom(null, null));
  fill(heading, h("h2", name), h("span.bar.right", caption({ ...chart, lines }), reset));

  const fitsY = yRange && (!isLog || yRange[0] > 0);
  const span = Math.max(...lines.map(({ x }) => x.at(-1) - x[0]));
  const layout = {
    margin: { l: 46, r: 12, t: 8, b: 34 },
    hovermode: "closest",
    xaxis: axis({
      type: "linear",
      title: { text: xTitle, standoff: 4, font: { size: 11 } },
      dtick: xName !== "time" && !xRange && span < 6 ? 1 : undefined,
      range: xRange?.map((end) => end / unit),
      autorange: !xRange,
    }),
    yaxis: axis({
      type: isLog ? "log" : "linear",
      minorloglabels: "complete",
      exponentformat: "e",
      range: fitsY ? yRange.map(isLog ? Math.log10 : Number) : undefined,
      autorange: !fitsY,
    }),
  };
  const onZoom = (change) => {
    const moved = (key, scale) =>
      change[`${key}.autorange`]
        ? null
        : Object.keys(change).some((one) => one.startsWith(`${key}.range`))
          ? plot.layout[key].range.map(scale)
          : undefined;
    zoom(moved("xaxis", (end) => end * unit), moved("yaxis", (end) => (isLog ? 10 ** end : end)));
  };
  const drawing = JSON.stringify([lines, layout, [...xps], document.documentElement.dataset.theme]);
  if (plot.drawing === drawing) return;
  plot.drawing = drawing;
  const isSparse = lines.every(({ x }) => x.length <= 20);
  const all = lines.flatMap((line) => traces(line, xps.get(line.sig), unit, isSparse));
  draw(plot, all, { ...layout, dragmode: plot.layout?.dragmode }, { plotly_relayout: onZoom });
}

function legend(xps, charts, highlight) {
  const hidden = params("hide");
  const flip = (sig) => set({ hide: flipped(params("hide"), sig) });
  const item = ({ sig, name, state, style }) =>
    h(
      "li",
      { onmouseenter: () => highlight(sig), onmouseleave: () => highlight(null) },
      h("input", {
        type: "checkbox",
        checked: !hidden.includes(sig),
        "aria-label": `Show ${sig}`,
        onchange: () => flip(sig),
      }),
      h("span.swatch", { style: `border-top: 3px ${style.dash === "solid" ? "solid" : "dotted"} ${style.color}` }),
      sigLink(sig),
      badge(state),
      h(
        "span.name",
        name,
        !charts.some(({ lines }) => lines.some((line) => line.sig === sig)) && h("em", " (no values yet)"),
      ),
    );
  return h("ul", [...xps.values()].map(item));
}

/**
 * `which` gives the parameters that choose the XPs. `also` gets each answer, and has shown its error if it returns
 * true. A brief overlay has no controls, and takes no room while there is nothing to draw.
 */
export function overlay(parent, which, { also = () => false, hasLegend = true, isBrief = false, nothing } = {}) {
  const [tools, notes, key] = [h("div.bar.tools"), h("div"), h("aside.card.legend", { hidden: true })];
  fill(notes, !isBrief && loading());
  const board = h("div.charts", { class: isBrief && "brief" });
  parent.append(tools, notes, h("div.overlay", board, key));
  const figures = new Map();
  const pens = new Map();
  let putOff;
  board.onpointerdown = ({ button: pressed }) => {
    if (pressed) return; // The browser's own menu would take the release.
    // A redraw would break off the drag that zooms.
    putOff ??= () => {};
    const dragging = new AbortController();
    const resume = () => {
      dragging.abort();
      setTimeout(() => [putOff, (putOff = null)][0]?.());
    };
    for (const end of ["pointerup", "pointercancel"]) addEventListener(end, resume, { signal: dragging.signal });
  };

  function highlight(sig) {
    for (const plot of board.querySelectorAll(".js-plotly-plot")) {
      const opacity = plot.data?.map(({ meta }) => (!sig || meta === sig ? 1 : 0.12));
      if (opacity?.length) Plotly.restyle(plot, { opacity });
    }
  }

  /** An XP keeps its colour while others come and go. */
  function withPens(xps) {
    for (const sig of pens.keys()) if (!xps.some((xp) => xp.sig === sig)) pens.delete(sig);
    for (const { sig } of xps) {
      if (!pens.has(sig)) pens.set(sig, xps.findIndex((_, index) => ![...pens.values()].includes(index)));
    }
    return new Map(xps.map((xp) => [xp.sig, { ...xp, style: pen(pens.get(xp.sig)) }]));
  }

  function show(data) {
    if (putOff) return (putOff = () => show(data));
    const isShown = also(data);
    board.classList.toggle("stale", !!data.error);
    if (data.error) return fill(notes, !isShown && problem(data.error));
    const xps = withPens(data.xps);
    const noMetrics = () => empty("No metrics yet", "Curves appear here with the first logged step or finished epoch.");
    fill(tools, !isBrief && data.names.length > 0 && controls(data));
    fill(
      notes,
      data.notes.map((note) => h("p.note", note)),
      data.more > 0 && h("p.note", `Reading ${count(data.more, "more XP")}…`),
      !xps.size ? nothing?.() : !data.charts.length && !data.more && !isBrief && noMetrics(),
    );
    key.hidden = !hasLegend || !data.charts.length;
    const shared = data.shared && h("p.quiet", `All have ${data.shared}`);
    fill(key, hasLegend && [shared, legend(xps, data.charts, highlight)]);
    for (const [name, figure] of figures) {
      if (data.charts.some((chart) => chart.name === name)) continue;
      dropCharts(figure);
      figure.remove();
      figures.delete(name);
    }
    board.dataset.count = data.charts.length;
    data.charts.forEach(({ name }, index) => {
      const figure = figures.get(name) ?? h("figure.card", { "data-metric": name }, h("figcaption.bar"), h("div.plot"));
      figures.set(name, figure);
      if (board.children[index] !== figure) board.insertBefore(figure, board.children[index] ?? null);
    });
    for (const chart of data.charts) drawChart(figures.get(chart.name), chart, xps);
  }

  feed(() => ["curves", { ...which(), brief: isBrief, ...kept("metric", "x", "smoothing", "zoom") }], show);
}
