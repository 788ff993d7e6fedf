// The Metrics view: verdicts, where the trainers waited, and a chart a metric.

import { chartCard, colourOf, getMarks } from "./chart.js";
import { badge, count, fill, h, swatch, text } from "./dom.js";
import { GREY, plot } from "./plot.js";
import { get, go, here, show, stepLink } from "./state.js";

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
      (a, b) => rank(a) - rank(b) || a.localeCompare(b),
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

/** A badge for each check of each policy, and the words of those that did not pass. */
function drawVerdicts(verdicts) {
  const policies = [...Map.groupBy(verdicts, (verdict) => verdict.policy)].map(
    ([policy, own]) => {
      const badges = [...Map.groupBy(own, (verdict) => verdict.check)].map(
        ([check, all]) => {
          const status = ["FAIL", "ERROR", "PASS"].find((worst) =>
            all.some((verdict) => verdict.status === worst),
          );
          const title = all.map((verdict) => verdict.message).join("\n");
          return Object.assign(
            badge(
              status,
              `${{ PASS: "✓", FAIL: "✕", ERROR: "?" }[status]} ${check}`,
            ),
            { title },
          );
        },
      );
      return h("span.policy", {}, policy && h("b", {}, policy), badges);
    },
  );
  const failures = verdicts
    .filter(({ status }) => status !== "PASS")
    .map(({ status, check, policy, step, message }) => {
      const way =
        step != null &&
        h("a", { href: stepLink(policy, step) }, `Open step ${step}`);
      const name = h(
        "b",
        {},
        `${status} ${check}${policy ? ` [${policy}]` : ""}`,
      );
      return h(
        status === "FAIL" ? "p.note.bad" : "p.note.warn",
        {},
        name,
        ` ${message} `,
        way,
      );
    });
  return [
    h("div.toolbar", {}, h("h2", {}, "Checks"), policies),
    h("div.failures", {}, failures),
  ];
}

/** For each policy a bar a step, as high as the share of it spent waiting for data. */
function stripsCard() {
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
    width: bubbles.length > 300 ? spacing : 0.86,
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
