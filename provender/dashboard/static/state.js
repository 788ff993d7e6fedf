// The page's place, which is all in the URL, and the server's replies.

import { fill, h } from "./dom.js";

/** The view and its parameters, from a URL such as `#lineage?step=3`. */
export function place() {
  const [view, query] = location.hash.slice(1).split(/\?(.*)/);
  return { ...Object.fromEntries(new URLSearchParams(query)), view };
}

function search(parameters) {
  const pairs = Object.entries(parameters).filter(
    ([, value]) => value != null && value !== "",
  );
  return pairs.length ? `?${new URLSearchParams(pairs)}` : "";
}

const link = ({ view, ...parameters }) => `#${view}${search(parameters)}`;

/** A link to this place, with some parameters changed. */
export const here = (changes) => link({ ...place(), ...changes });

export const go = (changes) => location.assign(here(changes));

/** A link to a step's lineage, which keeps the colouring and the blame. */
export function stepLink(policy, step, attempt) {
  const { colour, worker } = place();
  return link({ view: "lineage", policy, step, attempt, colour, worker });
}

export async function get(path, parameters = {}) {
  const reply = await fetch(`api/${path}${search(parameters)}`);
  if (reply.ok) return reply.json();
  const { error } = await reply
    .json()
    .catch(() => ({ error: reply.statusText }));
  throw Object.assign(new Error(error), { status: reply.status });
}

const panels = new WeakMap();

/**
 * Fills `node` with `await render()`, unless it already shows these `inputs`.
 * A failure is shown in its place and tried again on the next call, and a late
 * reply never replaces a newer one.
 */
export async function show(node, inputs, render) {
  const turn = { inputs: JSON.stringify(inputs) };
  if (panels.get(node)?.inputs === turn.inputs) return;
  panels.set(node, turn);
  let content;
  try {
    content = await render();
  } catch (error) {
    turn.inputs = null;
    content = h(
      error.status === 404 ? "p.note" : "p.note.bad",
      {},
      error.message,
    );
  }
  if (panels.get(node) === turn) fill(node, content);
}
