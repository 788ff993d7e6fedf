// One trajectory: its source, its labels and its tokens.

import { count, facts, h, swatch, text } from "./dom.js";

// A sampled token's shade is deepest from this log-prob down.
const UNLIKELY = -5;

/** `step` adds what that step made of it, if it holds the trajectory. */
export function drawTrajectory(item, step) {
  const members = step
    ? [...step.microbatches.flatMap((batch) => batch.segments), ...step.dropped]
    : [];
  const use = members.find(({ id }) => id === item.id) ?? {};
  const { file, line } = item.source;
  const shades = item.sequences[0].logprobs
    ? [
        swatch(shade(0), "sampled, log-prob near 0"),
        swatch(shade(UNLIKELY), `${UNLIKELY} or less`),
      ]
    : swatch(shade(0), "sampled, with no log-prob recorded");
  return [
    h("h3", {}, item.id),
    h(
      "p.source",
      {},
      h(
        "span.quiet",
        {},
        item.ingested
          ? "Source file and line"
          : "Written straight to the store: shard and row",
      ),
      h("code", {}, `${file}:${line}`),
    ),
    item.note && h("p.note.warn", {}, item.note),
    item.sequences.map((sequence, i) =>
      drawSequence(
        sequence,
        item.sequences.length > 1 ? `Sequence ${i + 1}` : "Tokens",
      ),
    ),
    h("div.legend", {}, shades, "Unshaded tokens are masked."),
    facts({
      dropped: use.reason,
      prompt: item.prompt_id,
      group: item.group_id,
      worker: item.worker,
      reward: item.reward,
      advantage: use.advantage,
      "share of the loss": use.loss,
      "largest log-prob gap": use.logprob_gap,
      truncated: use.truncated ? count(use.truncated, "token") : null,
      "policy version": item.policy_version,
      weights: item.weights_id,
      retokenized: item.retokenized ? "the ids were made from text" : null,
      events: item.events.join(" → ") || null,
      metadata: item.metadata === "{}" ? null : h("code", {}, item.metadata),
    }),
  ];
}

function shade(logprob) {
  const depth = Math.max(0, Math.min(1, logprob / UNLIKELY));
  return `rgb(59 116 232 / ${(0.18 + 0.52 * depth).toFixed(2)})`;
}

/** As text if there is any, and otherwise as ids above their log-probs. */
function drawSequence({ token_ids, loss_mask, logprobs, text: pieces }, title) {
  const tokens = token_ids.map((id, position) => {
    const sampled = loss_mask[position];
    const logprob = sampled ? logprobs?.[position] : null;
    const content = pieces
      ? pieces[position]
      : [`${id}`, logprobs && h("small", {}, logprob?.toFixed(2) ?? "·")];
    const style = sampled ? { background: shade(logprob ?? 0) } : {};
    const tip = () => ({
      position,
      id,
      mask: Number(sampled),
      "log-prob": logprob == null ? null : text(logprob),
    });
    return h(sampled ? "span.sampled" : "span", { style, tip }, content);
  });
  const sizes = `${token_ids.length}, of which ${loss_mask.filter(Boolean).length} were sampled`;
  return [
    h("h4", {}, `${title} `, h("span.quiet", {}, sizes)),
    h(pieces ? "div.tokens" : "div.tokens.ids", {}, tokens),
  ];
}
