// For each policy a bar a step, as high as the share of it spent waiting.

import { colourOf } from "./chart.js";
import { h, swatch, text } from "./dom.js";
import { plot } from "./plot.js";
import { get, show, stepLink } from "./state.js";

/** A card, and the function that draws the strips in it. */
export function stripsCard() {
  const rows = h("div");
  const title = h(
    "h3",
    {},
    "Trainer bubbles ",
    h("span.quiet", {}, "the share of each step spent waiting for data"),
  );
  const card = h("section.card", { hidden: true }, title, rows);
  const strips = new Map();

  function draw(meta, range, zoom) {
    return show(rows, [meta.revision, range], async () => {
      const { bubbles, totals } = await get("timeline/bubbles", {
        from: range?.[0],
        to: range?.[1],
      });
      card.hidden = !totals.length;
      const steps = bubbles.map(({ step }) => step);
      const [low, high] = range ?? [Math.min(...steps), Math.max(...steps)];
      return totals.map(({ policy, step_time, wait_time }, i) => {
        if (!strips.has(policy)) strips.set(policy, h("div.plot"));
        const [area, colour, last] = [
          strips.get(policy),
          colourOf(policy, meta),
          i === totals.length - 1,
        ];
        const own = bubbles.filter((bubble) => bubble.policy === policy);
        area.style.height = last ? "52px" : "34px";
        plot(area, [bars(own, colour, (high - low + 1) / own.length)], {
          range: [low - 0.5, high + 0.5],
          zoom,
          margin: { l: 4, r: 14, t: 2, b: last ? 20 : 2 },
          plot_bgcolor: "#8892a21a",
          hovermode: "x",
          xaxis: { showticklabels: last },
          yaxis: { range: [0, 1], visible: false },
        });
        const share =
          wait_time == null
            ? "no waits logged"
            : `waited ${percent(wait_time / step_time)} of ${duration(step_time)}`;
        const label = h(
          "div",
          {},
          swatch(colour, h("b", {}, policy ?? "trainer")),
          h("div.quiet", {}, share),
        );
        return h("div.strip", { ariaLabel: policy }, label, area);
      });
    });
  }
  return { card, draw };
}

function bars(bubbles, color, spacing) {
  return {
    type: "bar",
    x: bubbles.map(({ step }) => step),
    y: bubbles.map(({ wait_ratio }) => wait_ratio),
    // Thinned steps lie unevenly, and a gap would pass for a step with no wait.
    width: bubbles.length > 300 && spacing > 1.5 ? 4 * spacing : 0.86,
    marker: { color, line: { width: 0 } },
    tip(i) {
      const { policy, step, step_time, wait_ratio } = bubbles[i];
      return {
        policy,
        step,
        took: duration(step_time),
        waited: percent(wait_ratio),
      };
    },
    href: (i) => stepLink(bubbles[i].policy, bubbles[i].step),
  };
}

const percent = (share) =>
  Number.isFinite(share) ? `${Math.round(100 * share)}%` : "–";

function duration(seconds) {
  const [size, unit] =
    seconds >= 7200 ? [3600, "h"] : seconds >= 120 ? [60, "min"] : [1, "s"];
  return `${text(Number((seconds / size).toPrecision(3)))} ${unit}`;
}
