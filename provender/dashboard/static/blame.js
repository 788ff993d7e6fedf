// What one worker tainted, laid over the run's steps and checkpoints.

import { facts, h } from "./dom.js";
import { place, stepLink } from "./state.js";

export function drawBlame(worker, blame, { last_step, checkpoints }) {
  const last = Math.max(last_step, checkpoints.at(-1) ?? 1);
  const share = (steps) => `${(100 * steps) / last}%`;
  const open = (step) => stepLink(place().policy, step);

  const stretches = [];
  for (const step of blame.steps) {
    if (stretches.at(-1)?.to === step - 1) stretches.at(-1).to = step;
    else stretches.push({ from: step, to: step });
  }
  const steps = stretches.map(({ from, to }) => {
    const label = from === to ? `${from}` : `${from} to ${to}`;
    const style = { left: share(from - 1), width: share(to - from + 1) };
    return h("a.tainted", {
      href: open(from),
      ariaLabel: `Steps ${label}`,
      style,
      tip: () => ({ "tainted steps": label }),
    });
  });
  const tainted = new Set(blame.checkpoints);
  const saved = checkpoints.map((step) => {
    const state = tainted.has(step) ? "tainted" : "clean";
    const tip = () => ({ checkpoint: step, weights: state });
    const properties = {
      href: open(step),
      ariaLabel: `Checkpoint ${step}`,
      style: { left: share(step - 0.5) },
      tip,
    };
    return h(
      `a.checkpoint.${state}`,
      properties,
      checkpoints.length <= 24 && `${step}`,
    );
  });
  const { selector, ...summary } = blame.summary;
  const tracks = [
    [h("span.quiet", {}, `Steps 1 to ${last}`), h("div.row", {}, steps)],
    [h("span.quiet", {}, "Checkpoints"), h("div.row.bare", {}, saved)],
  ];
  const title = h(
    "h3",
    {},
    `Blame for ${worker} `,
    h(
      "span.quiet",
      {},
      "red is tainted and green is clean; below, other workers' segments are thin",
    ),
  );
  return h(
    "section.card.blame",
    {},
    title,
    h("div.rows", {}, tracks),
    facts(summary),
  );
}
