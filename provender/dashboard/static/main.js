// Shows the view that the URL names, and keeps it current.

import { badge, h, hideTip } from "./dom.js";
import { lineageView } from "./lineage.js";
import { metricsView } from "./metrics.js";
import { runView } from "./run.js";
import { get, place, show } from "./state.js";

// A view fills its root, and returns the function that updates it.
const VIEWS = new Map([
  ["metrics", metricsView],
  ["lineage", lineageView],
  ["run", runView],
]);
const PAUSE_MS = 2000;

const find = (selector) => document.querySelector(selector);
let current, meta, run;

function draw() {
  const view = VIEWS.has(place().view) ? place().view : "metrics";
  if (current?.view !== view) {
    const root = h("main");
    find("main").replaceWith(root);
    current = { view, update: VIEWS.get(view)(root) };
    scrollTo(0, 0);
  }
  for (const tab of document.querySelectorAll("nav a")) {
    tab.ariaCurrent = tab.hash === `#${view}` ? "page" : null;
  }
  return current.update(place(), meta, run);
}

function drawHeader() {
  document.title = `${meta.run} · Provender`;
  Object.assign(find("#name"), { textContent: meta.run, title: meta.path });
  const step =
    run.train_step == null
      ? null
      : h("span.quiet", {}, `step ${run.train_step}`);
  show(
    find("#state"),
    [run.state, run.train_step],
    () => run.state && [badge(run.state), step],
  );
}

async function reporting(work) {
  try {
    await work();
    find("#trouble").hidden = true;
  } catch (error) {
    const textContent = `This page is not current, and keeps trying: ${error.message}`;
    Object.assign(find("#trouble"), { textContent, hidden: false });
  }
}

async function follow() {
  const began = performance.now();
  if (!meta || !document.hidden) {
    await reporting(async () => {
      [meta, run] = await Promise.all([get("meta"), get("run")]);
      drawHeader();
      await draw();
    });
  }
  // A run that is slow to read is asked less often.
  setTimeout(follow, Math.max(PAUSE_MS, 2 * (performance.now() - began)));
}

addEventListener("hashchange", () => {
  hideTip();
  if (meta) reporting(draw);
});
follow();
