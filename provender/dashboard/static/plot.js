// The one place that calls Plotly. It reads markup in its titles, legends and
// hovers, so it gets only numbers and colours, and the page draws the words.

import { hideTip, showTip } from "./dom.js";

export const GREY = "#98a1b0";

const AXIS = { gridcolor: "#8892a222", zeroline: false, exponentformat: "e" };
const CONFIG = { displayModeBar: false, showTips: false, doubleClick: false };

/**
 * Draws traces in `node`.
 *
 * A trace may have `tip(i)`, the facts of its point i, and `href(i)`, where a
 * click on it leads. `range` is that of x, which a drag asks `zoom` to change.
 */
export function plot(node, traces, { range, zoom, xaxis, yaxis, ...layout }) {
  const first = !node.traces;
  Object.assign(node, { traces, zoom });
  const places = traces.flatMap((trace) => trace.x);
  const [low, high] = range ?? [Math.min(...places), Math.max(...places)];
  const steps = {
    dtick: high - low < 8 ? 1 : undefined,
    tickformat: ",d",
    showgrid: false,
  };
  Plotly.react(
    node,
    traces.map(({ tip, href, ...trace }) => ({
      ...trace,
      hoverinfo: tip ? "none" : "skip",
    })),
    {
      width: node.clientWidth || undefined,
      height: node.clientHeight || undefined,
      margin: { l: 56, r: 12, t: 6, b: 22 },
      font: {
        family: "Inter, system-ui, sans-serif",
        size: 11,
        color: "#7a8494",
      },
      paper_bgcolor: "transparent",
      plot_bgcolor: "transparent",
      showlegend: false,
      hovermode: "closest",
      hoverdistance: 40,
      xaxis: {
        ...AXIS,
        ...steps,
        range,
        autorange: !range,
        fixedrange: !zoom,
        ...xaxis,
      },
      yaxis: {
        ...AXIS,
        nticks: 6,
        ticklabelstandoff: 4,
        fixedrange: true,
        ...yaxis,
      },
      ...layout,
    },
    CONFIG,
  );
  if (first) listen(node);
}

function listen(node) {
  let width = node.clientWidth;
  new ResizeObserver(() => {
    if (!node.clientWidth || node.clientWidth === width) return;
    width = node.clientWidth;
    Plotly.relayout(node, { width, height: node.clientHeight });
  }).observe(node);

  const ask = (name, { points: [point] }) =>
    node.traces[point.curveNumber][name]?.(point.pointIndex);
  node.on("plotly_hover", (data) => {
    node.classList.toggle("pointing", Boolean(ask("href", data)));
    showTip(data.event, ask("tip", data));
  });
  node.on("plotly_unhover", () => {
    node.classList.remove("pointing");
    hideTip();
  });
  node.on("plotly_click", (data) => {
    const href = ask("href", data);
    if (href) location.assign(href);
  });
  node.on(
    "plotly_relayout",
    ({ "xaxis.range[0]": from, "xaxis.range[1]": to }) => {
      if (from != null && to != null)
        node.zoom({ from: Math.floor(from), to: Math.ceil(to) });
    },
  );
}

/** A line from the bottom of a chart to its top. */
export function rule(x, color, dash) {
  return {
    type: "line",
    x0: x,
    x1: x,
    yref: "paper",
    y0: 0,
    y1: 1,
    line: { color, dash, width: 1.2 },
  };
}
