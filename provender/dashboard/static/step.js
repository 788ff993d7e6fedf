// A step's microbatches, drawn to scale as rows of segments.

import { colourAt, count, h, swatch, table, text } from "./dom.js";
import { GREY } from "./plot.js";
import { here } from "./state.js";

export const COLOURINGS = ["worker", "reward", "loss", "advantage"];

const [LOW, MIDDLE, HIGH, BROKEN] = [
  "#e8772e",
  "#d5dae3",
  "#2a62d4",
  "#d63b3b",
];

export function drawStep(step, ledger, { colour, worker, trajectory }) {
  const segments = step.microbatches.flatMap((batch) => batch.segments);
  const scale =
    colour === "worker"
      ? byWorker(segments, ledger.workers)
      : byNumber(segments, colour);

  function block(segment) {
    const { id, reward, advantage, loss, offset, length } = segment;
    const [left, width] = [offset, length].map(
      (tokens) => `${(100 * tokens) / step.seq_len}%`,
    );
    const node = h("a.segment", {
      href: here({ trajectory: id }),
      ariaLabel: id,
      style: { left, width, backgroundColor: scale.paint(segment) },
      tip: () => ({
        trajectory: id,
        worker: segment.worker,
        reward,
        advantage,
        loss,
        tokens: length,
      }),
    });
    node.classList.toggle("chosen", id === trajectory);
    node.classList.toggle("other", !!worker && segment.worker !== worker);
    return node;
  }

  const batches = step.microbatches.map(({ id, segments }) => {
    const byRow = Map.groupBy(segments, (segment) => segment.row);
    const rows = Array.from({ length: step.rows }, (_, row) => [
      h("span.quiet", {}, `${row}`),
      h("div.row", {}, byRow.get(row)?.map(block)),
    ]);
    const full =
      segments.reduce((sum, { length }) => sum + length, 0) /
      (step.rows * step.seq_len);
    const shape = `${count(step.rows, "row")} of ${count(step.seq_len, "token")}, ${(100 * full).toFixed(1)}% full`;
    return h(
      "div.microbatch",
      {},
      h("h4", {}, `${id} `, h("span.quiet", {}, shape)),
      h("div.rows", {}, rows),
    );
  });
  const trained = count(
    new Set(segments.map(({ id }) => id)).size,
    "trajectory",
    "trajectories",
  );
  const summary = `${trained} in ${count(batches.length, "microbatch", "microbatches")}, attempt ${step.attempt}`;
  return [
    !step.live &&
      h(
        "p.note.warn",
        {},
        "A resume or a rewind abandoned this step. It does not count as trained.",
      ),
    h(
      "section.card",
      {},
      h("h3", {}, `Step ${step.step} `, h("span.quiet", {}, summary)),
      h("div.legend", {}, scale.legend),
      batches,
    ),
    step.dropped.length > 0 &&
      h(
        "section.card",
        {},
        h("h3", {}, `Dropped: ${step.dropped.length}`),
        dropped(step.dropped),
      ),
  ];
}

function dropped(members) {
  const open = (id) => h("a", { href: here({ trajectory: id }) }, id);
  return table(
    members.map(({ id, reason, worker, reward }) => ({
      trajectory: open(id),
      reason,
      worker,
      reward,
    })),
  );
}

/** A worker keeps its colour from step to step. The first two are policies'. */
function byWorker(segments, workers) {
  const colour = (worker) =>
    worker == null ? GREY : colourAt(2 + workers.indexOf(worker));
  const present = [...new Set(segments.map(({ worker }) => worker))].sort();
  return {
    paint: ({ worker }) => colour(worker),
    legend: present.map((worker) =>
      swatch(colour(worker), worker ?? "no worker recorded"),
    ),
  };
}

/** Rewards span the step's range. Losses and advantages are centred on 0. */
function byNumber(segments, name) {
  const values = segments.map((segment) => segment[name]);
  const finite = values.filter(Number.isFinite).sort((a, b) => a - b);
  const reach = Math.max(-finite[0], finite.at(-1));
  const [low, high] =
    name === "reward" ? [finite[0], finite.at(-1)] : [-reach, reach];
  const [start, end] = name === "loss" ? [HIGH, LOW] : [LOW, HIGH];
  const ramp = h("i.ramp", {
    style: {
      background: `linear-gradient(90deg, ${start}, ${MIDDLE}, ${end})`,
    },
  });
  return {
    paint({ [name]: value }) {
      if (!Number.isFinite(value)) return value == null ? GREY : BROKEN;
      const side = high > low ? (2 * (value - low)) / (high - low) - 1 : 0;
      return `color-mix(in srgb, ${side < 0 ? start : end} ${(100 * Math.abs(side)).toFixed()}%, ${MIDDLE})`;
    },
    legend: [
      finite.length > 0 &&
        h("span.key", {}, `${name} ${text(low)}`, ramp, text(high)),
      values.includes(null) && swatch(GREY, `no ${name} recorded`),
      values.some((value) => typeof value === "string") &&
        swatch(BROKEN, "not finite"),
    ],
  };
}
