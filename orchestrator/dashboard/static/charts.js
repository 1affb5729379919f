// Plotly, loaded when the first chart needs it.

import { meta } from "./api.js";
import { h } from "./dom.js";

const HUES = "#3b72e8 #ee7d1b #1fa567 #e0455a #9463d9 #14a8c0 #dd62b4 #a5a015 #a5694a #7d8898".split(" ");
const DASHES = ["solid", "dot"];
let loaded;

/** Plotly reads tags and entities in every text that it draws. */
export const plain = (text) => String(text).replace(/[&<>%]/g, (sign) => `&#${sign.charCodeAt(0)};`);

export const pen = (index) => ({ color: HUES[index % HUES.length], dash: DASHES[Math.floor(index / HUES.length) % 2] });
export const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

function load() {
  return (loaded ??= new Promise((resolve) => {
    const retry = () => setTimeout(() => ((loaded = null), resolve(load())), 2000);
    document.head.append(h("script", { src: meta("plotly"), onload: resolve, onerror: retry }));
  }));
}

export const axis = (more) => ({
  gridcolor: themed("faint"),
  linecolor: themed("line"),
  zeroline: false,
  automargin: true,
  exponentformat: "SI",
  ...more,
});

const resizer = new ResizeObserver((entries) => {
  for (const { target } of entries) {
    if (target.clientWidth && target.layout && target.layout.width !== target.clientWidth) target.redraw();
  }
});

/** Draw or redraw. `events` are Plotly's, by name. */
export async function draw(element, traces, layout, events = {}) {
  element.redraw = () => draw(element, traces, layout, events);
  await load();
  if (!element.isConnected) return;
  const look = {
    width: element.clientWidth,
    height: element.clientHeight,
    paper_bgcolor: themed("card"),
    plot_bgcolor: themed("card"),
    font: { family: themed("font"), size: 11, color: themed("quiet") },
    hoverlabel: { bgcolor: themed("card"), font: { color: themed("text"), size: 12 }, align: "left" },
    modebar: { bgcolor: "transparent", color: themed("quiet"), activecolor: themed("accent") },
    showlegend: false,
  };
  await Plotly.react(element, traces, { ...look, ...layout }, {
    displaylogo: false,
    showSendToCloud: false,
    showTips: false,
    doubleClick: "autosize",
    modeBarButtons: [["toImage", "zoom2d", "pan2d"]],
    staticPlot: layout.dragmode === false,
    toImageButtonOptions: { filename: "chart", scale: 2 },
  });
  if (!element.layout) return; // The view was left meanwhile.
  resizer.observe(element);
  for (const [name, listener] of Object.entries(events)) {
    element.removeAllListeners(name);
    element.on(name, listener);
  }
}

export function dropCharts(within = document) {
  for (const element of within.querySelectorAll(".js-plotly-plot")) {
    resizer.unobserve(element);
    Plotly.purge(element);
  }
}
