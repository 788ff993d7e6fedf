// The Metrics view: verdicts, where the trainers waited, and a chart a metric.

import { chartCard, getMarks } from "./chart.js";
import { count, fill, h, swatch } from "./dom.js";
import { GREY } from "./plot.js";
import { get, go, here, show } from "./state.js";
import { stripsCard } from "./strips.js";
import { drawVerdicts } from "./verdicts.js";

// These names and groups come first, in this order.
const LEADING = [
  "train/loss",
  "rollout/raw_reward",
  "eval/reward",
  "train/",
  "rollout/",
  "eval/",
  "data/",
  "perf/",
];

export function metricsView(root) {
  const [verdicts, problems, strips, grid] = [
    h("section.verdicts"),
    h("div"),
    stripsCard(),
    h("div.grid"),
  ];
  const oninput = () =>
    location.replace(here({ view: "metrics", filter: filter.value }));
  const filter = h("input", {
    type: "search",
    placeholder: "Filter metrics",
    ariaLabel: "Filter metrics",
    oninput,
  });
  const [tally, reset] = [h("span.quiet"), h("a", {}, "Show all steps")];
  fill(
    root,
    verdicts,
    problems,
    strips.card,
    h("div.toolbar", {}, filter, tally, reset, key()),
    grid,
  );

  // Only the charts in sight are fetched and drawn.
  const charts = new Map();
  const inSight = new Set();
  const watcher = new IntersectionObserver(
    (entries) => {
      for (const { target, isIntersecting } of entries) {
        inSight[isIntersecting ? "add" : "delete"](target);
        if (isIntersecting) target.redraw();
      }
    },
    { rootMargin: "200px" },
  );

  let newest;
  return async (at, meta) => {
    const range =
      at.from && at.to ? [Number(at.from), Number(at.to)] : undefined;
    const zoom = (span) => go({ view: "metrics", ...span });
    if (document.activeElement !== filter) filter.value = at.filter ?? "";
    Object.assign(reset, {
      hidden: !range,
      href: here({ from: null, to: null }),
    });
    const turn = (newest = getMarks());
    const marks = await turn;
    if (turn !== newest) return;

    const words = (at.filter ?? "").toLowerCase().split(/\s+/);
    const matching = meta.columns.filter(({ key }) =>
      words.every((word) => key.toLowerCase().includes(word)),
    );
    const byName = Map.groupBy(matching, (column) => column.name);
    const names = [...byName.keys()].sort(
      (a, b) =>
        rank(a) - rank(b) || a.localeCompare(b, "en", { numeric: true }),
    );
    for (const name of names) {
      if (!charts.has(name)) charts.set(name, chartCard(name));
      const { card, draw } = charts.get(name);
      card.redraw = () => draw(byName.get(name), meta, { marks, range, zoom });
      watcher.observe(card);
    }
    tally.textContent = count(names.length, "metric");
    const empty = h(
      "p.note",
      {},
      meta.columns.length
        ? "No metric matches the filter."
        : "No metrics so far.",
    );
    await show(grid, [names, meta.columns.length], () =>
      names.length ? names.map((name) => charts.get(name).card) : empty,
    );
    await Promise.all([
      ...[...inSight].map((card) => card.redraw()),
      show(problems, [meta.problem_count, marks.problem], () =>
        problemNotes(meta, marks),
      ),
      strips.draw(meta, range, zoom),
      get("checks").then((outcome) =>
        show(
          verdicts,
          outcome,
          () => meta.columns.length > 0 && drawVerdicts(outcome.verdicts),
        ),
      ),
    ]);
  };
}

function rank(name) {
  const index = LEADING.findIndex((lead) =>
    lead.endsWith("/") ? name.startsWith(lead) : name === lead,
  );
  return index < 0 ? LEADING.length : index;
}

function key() {
  const marks = [
    h("span", {}, "▲ checkpoint"),
    h("span", {}, "┊ resume"),
    swatch(GREY, "abandoned"),
  ];
  return h(
    "span.legend.end",
    {},
    marks,
    h("span", {}, "Drag to zoom. Click a point for its data."),
  );
}

function problemNotes({ problems, problem_count }, marks) {
  return [
    problem_count > 0 &&
      h(
        "p.note.warn",
        {},
        `${count(problem_count, "line")} could not be read, such as ${problems[0]}`,
      ),
    marks.problem &&
      h("p.note.bad", {}, `Checkpoints are not marked: ${marks.problem}`),
  ];
}
