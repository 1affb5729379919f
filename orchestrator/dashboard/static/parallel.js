// Parallel coordinates of settings against a metric. Plotly's own need WebGL, which remote desktops often lack, so the
// lines are ordinary SVG traces, and brushing is done in a layer above them.

import { go, kept, named, set, setNamed, xpUrl } from "./address.js";
import { feed } from "./api.js";
import { axis, draw, plain, themed } from "./charts.js";
import { fill, h } from "./dom.js";
import { count, metric, whole } from "./format.js";
import { OFF, scale } from "./scales.js";
import { noMatch, scope, showScope, viewUrl } from "./scope.js";
import { valueCell } from "./table.js";
import { badge, button, empty, loading, picker, segments, select, sigLink } from "./widgets.js";

const SHADES = "#6f3cc3 #5553cf #3a6fcc #2a88b8 #1fa2a5 #2fb78a #6bc45e #b0c436 #e3b51f #f5921e".split(" ");
const [BOTTOM, TOP] = [OFF - 0.04, 1.04];
const ROWS_LISTED = 20;

const encodeBrush = (ends) => ends?.map((end) => encodeURIComponent(end).replaceAll("~", "%7E")).join("~");

function decodeBrush(text) {
  try {
    return text.split("~").map(decodeURIComponent);
  } catch {
    return null;
  }
}

/** The axes and the lines, placed, with the brushes of the URL applied. */
function arrange({ headings, rows }) {
  const axes = headings.map(({ name, kind }, index) => {
    const own = scale(rows.map(({ cells }) => cells[index]), named("scale").get(name), kind === "metric");
    const ends = named("brush").has(name) && decodeBrush(named("brush").get(name));
    return { name, ...own, brush: ends?.length === 2 && own.decode(ends) };
  });
  const lines = rows.map((row) => {
    const places = axes.map(({ place }, index) => place(row.cells[index]));
    const isIn = axes.every(({ brush }, index) => !brush || (brush[0] <= places[index] && places[index] <= brush[1]));
    const shade = SHADES[Math.min(SHADES.length - 1, Math.floor(places.at(-1) * SHADES.length))];
    return { ...row, places, isIn, colour: shade ?? themed("quiet") };
  });
  return { axes, lines, left: -0.35, right: axes.length - 0.65 };
}

function figure({ axes, lines, left, right }) {
  const bundle = (some, color, width, opacity) => ({
    x: some.flatMap(({ places }) => [...places.keys(), null]),
    y: some.flatMap(({ places }) => [...places, null]),
    mode: "lines",
    line: { color, width },
    opacity,
  });
  const inside = lines.filter(({ isIn }) => isIn);
  const [width, opacity] = inside.length > 200 ? [1, 0.35] : inside.length > 40 ? [1.3, 0.6] : [2, 0.85];
  const ticks = axes.flatMap((one, x) => one.ticks.map(([y, text]) => ({ x, y, text })));
  const traces = [
    bundle(lines.filter(({ isIn }) => !isIn), themed("line"), 1, 0.6),
    ...[themed("quiet"), ...SHADES.toReversed()].map((shade) =>
      bundle(inside.filter(({ colour }) => colour === shade), shade, width, SHADES.includes(shade) ? opacity : 0.35),
    ),
    {
      x: axes.flatMap((_, x) => [x, x, null]),
      y: axes.flatMap(() => [0, 1, null]),
      mode: "lines",
      line: { color: themed("quiet"), width: 1 },
    },
    {
      x: ticks.map(({ x }) => x),
      y: ticks.map(({ y }) => y),
      text: ticks.map(({ text }) => `\u00a0${plain(text)}\u00a0`),
      mode: "markers+text",
      marker: { size: 4, color: themed("text") },
      textposition: ticks.map(({ x }) => (x === axes.length - 1 ? "middle right" : "middle left")),
      textfont: { color: themed("text"), size: 12 },
      cliponaxis: false,
    },
  ];
  const layout = {
    margin: { l: 0, r: 0, t: 0, b: 0 },
    dragmode: false,
    xaxis: axis({ visible: false, range: [left, right] }),
    yaxis: axis({ visible: false, range: [BOTTOM, TOP] }),
  };
  return [traces, layout];
}

/** The layer that takes the pointer: drag along an axis to brush, and point at a line to see or open its XP. */
function interact(layer, marks, { axes, lines, left, right }) {
  const across = (x) => `${(100 * (x - left)) / (right - left)}%`;
  const down = (y) => (100 * (TOP - Math.max(BOTTOM, Math.min(TOP, y)))) / (TOP - BOTTOM);
  const extent = (x, [low, high]) => `left:${across(x)};top:${down(high)}%;height:${down(low) - down(high)}%`;
  const band = (x, ends) => h("span.brush", { style: extent(x, ends) });
  const colours = `${extent(axes.length - 1, [0, 1])};background:linear-gradient(to top,${SHADES})`;
  const bands = () => [h("span.colours", { style: colours }), axes.map(({ brush }, x) => brush && band(x, brush))];
  const at = ({ clientX, clientY }) => {
    const box = layer.getBoundingClientRect();
    const x = left + ((clientX - box.left) / box.width) * (right - left);
    const isOnAxis = (Math.abs(x - Math.round(x)) * box.width) / (right - left) < 14;
    const y = TOP - ((clientY - box.top) / box.height) * (TOP - BOTTOM);
    return { x, y, axis: isOnAxis && axes[Math.round(x)] };
  };
  const nearest = ({ x, y }) => {
    const from = Math.floor(x);
    const gap = ({ places }) => Math.abs(places[from] + (places[from + 1] - places[from]) * (x - from) - y);
    return lines.filter((line) => line.isIn && gap(line) < 0.025).sort((a, b) => gap(a) - gap(b))[0];
  };
  const trace = ({ places, colour }) => {
    const corners = places.map((y, x) => [across(x), down(y)]);
    const edge = (shift) => corners.map(([x, y]) => `${x} calc(${y}% + ${shift}px)`);
    return h("span.trace", { style: `background:${colour};clip-path:polygon(${[...edge(-3), ...edge(3).reverse()]})` });
  };
  const tip = (line, { x, y }) =>
    h(
      "span.tip",
      { style: `left:${across(x)};top:${down(y)}%`, class: x > (left + right) / 2 && "flipped" },
      h("strong", `${line.sig} · ${axes.at(-1).name} ${metric(line.cells.at(-1) ?? "none")}`),
      line.name,
    );
  const dragged = (point) => [layer.start.y, point.y].sort((a, b) => a - b);

  layer.onpointerdown = (event) => {
    layer.start = !event.button && at(event).axis && at(event);
    if (layer.start) layer.setPointerCapture(event.pointerId);
  };
  layer.onpointermove = (event) => {
    const point = at(event);
    const line = !layer.start && !point.axis && nearest(point);
    layer.style.cursor = line ? "pointer" : point.axis || layer.start ? "ns-resize" : "";
    const growing = layer.start && band(Math.round(layer.start.x), dragged(point));
    fill(marks, bands(), growing, line && [trace(line), tip(line, point)]);
  };
  layer.onpointerup = (event) => {
    const [point, { start }] = [at(event), layer];
    if (start) {
      const [low, high] = dragged(point);
      layer.start = null;
      fill(marks, bands());
      setNamed("brush", start.axis.name, high - low > 0.01 && encodeBrush(start.axis.encode(low, high)));
    } else if (!event.button && nearest(point)) go(xpUrl(nearest(point).sig));
  };
  layer.onpointerleave = () => fill(marks, bands());
  fill(marks, bands());
  const title = ({ name, canLog, isLog }, x) =>
    h(
      "span.axis",
      { style: `left:${across(x)};max-width:${(x && x < axes.length - 1 ? 98 : 70) / (right - left)}%` },
      h("strong", { title: name }, name),
      canLog && button(isLog ? "log" : "linear", () => setNamed("scale", name, isLog ? "linear" : "log")),
    );
  return axes.map(title);
}

function listing({ headings, total }, { lines, axes }) {
  const inside = lines.filter(({ isIn }) => isIn);
  const listed = inside.slice(0, ROWS_LISTED);
  const row = ({ sig, state, cells, colour }) =>
    h(
      "tr",
      h("td", h("span.swatch", { style: `border-top:3px solid ${colour}` }), " ", sigLink(sig)),
      h("td", badge(state)),
      headings.map((heading, index) => valueCell(heading, cells[index])),
    );
  const isBrushed = axes.some(({ brush }) => brush);
  const size = isBrushed ? `${whole(inside.length)} of ${count(lines.length, "XP")} brushed` : count(total, "XP");
  const href = viewUrl("/curves", { xp: listed.map(({ sig }) => sig) });
  const names = ["sig", "state", ...headings.map(({ name }) => name)];
  return [
    h(
      "div.bar.tools",
      h("strong", size),
      isBrushed && button("Clear brushes", () => set({ brush: null })),
      listed.length > 0 && h("a.button", { href }, `Plot the ${listed.length} below`),
      h("span.right", segments("First", "order", { "": "Lowest", highest: "Highest" })),
    ),
    h(
      "div.scroll.card.sheet",
      h("table", h("thead", h("tr", names.map((name) => h("th", name)))), h("tbody", listed.map(row))),
    ),
  ];
}

export function parallelView(main) {
  const [head, tools, notes, below] = [h("div"), h("div.bar.tools"), h("div", loading()), h("div")];
  const [titles, plot, marks] = [h("div.titles"), h("div.plot"), h("div.marks")];
  const layer = h("div.layer", marks);
  const chart = h("section.card.parallel", { hidden: true }, titles, h("div.stage", plot, layer));
  main.append(head, tools, notes, chart, below);
  showScope(head);
  feed(
    () => ["parallel", { ...scope(), ...kept("metric", "axis", "order"), sort: null }],
    (data) => {
      showScope(head, data);
      chart.classList.toggle("stale", !!data.error);
      if (data.error) return fill(notes);
      const settings = data.headings.slice(0, -1).map(({ name }) => name);
      const lack = !data.total
        ? noMatch()
        : !data.metric
          ? empty("No metrics yet", "This view needs an XP that has finished an epoch.")
          : !settings.length && empty("No setting varies", "This view needs XPs that differ in their config.");
      fill(
        tools,
        data.metric && [
          select("Metric", data.metric, data.metrics.map((name) => [name, name]), (name) => set({ metric: name })),
          segments("Values", "best", { "": "Last", yes: "Best" }),
          picker("Axes", "axis", { Settings: data.settings }, settings),
          h("span.quiet.right", "Drag along an axis to brush. Click a line to open its XP."),
        ],
      );
      fill(notes, lack, data.notes.map((note) => h("p.note", note)));
      chart.hidden = !!lack;
      if (lack) return fill(below);
      const arranged = arrange(data);
      draw(plot, ...figure(arranged));
      fill(titles, interact(layer, marks, arranged));
      fill(below, listing(data, arranged));
    },
  );
}
