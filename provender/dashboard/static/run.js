// The Run view: processes, trackers, artifacts and events.

import { badge, count, fill, h, menu, table } from "./dom.js";
import { get, go, here, show } from "./state.js";

const clock = (seconds) =>
  h("time", {}, new Date(seconds * 1000).toLocaleString("sv"));
const card = (title, ...content) =>
  h("section.card", { ariaLabel: title }, h("h3", {}, title), content);

/** A shard's name without its instance id, as in `rollout-3`. */
const shortName = (shard, { instance_id }) =>
  shard.replace(`-${instance_id}`, "");

export function runView(root) {
  const [overview, filters, events] = [
    h("div"),
    h("div.toolbar"),
    h("div.events"),
  ];
  const log = card("Events", filters, events);
  fill(root, overview, log);

  return async ({ shard, type }, meta, run) => {
    log.hidden = !run.state;
    await show(overview, [run, type], () => [
      run.problems.map((problem) => h("p.note.warn", {}, problem)),
      run.state
        ? drawState(run)
        : h(
            "p.note",
            {},
            `${meta.path} has no events so far. If they are kept apart, give --metadata_path.`,
          ),
    ]);
    if (!run.state) return;
    await show(
      events,
      [shard, type, run.processes.map((process) => process.event_count)],
      async () => {
        const reply = await get("run/events", { shard, type });
        const shards = run.processes.map((process) => process.shard);
        show(filters, [shard, type, shards, reply.types], () => [
          menu("Process", shards, shard, (shard) => go({ shard }), "all"),
          menu("Type", reply.types, type, (type) => go({ type }), "all"),
        ]);
        return [
          h(
            "p.quiet",
            {},
            `The newest ${reply.events.length} of ${count(reply.count, "event")}`,
          ),
          table(reply.events.map(eventRow)),
        ];
      },
    );
  };
}

function drawState({ processes, trackers, artifacts }) {
  const processRows = processes.map((process) => ({
    process: h(
      "a",
      { href: here({ shard: process.shard }), title: process.shard },
      shortName(process.shard, process),
    ),
    policy: process.policy,
    state: badge(process.state),
    "train step": process.train_step,
    "weight step": process.weight_step,
    where: process.host && `${process.host}:${process.pid}`,
    started: clock(process.started),
    "last seen": clock(process.last_seen),
    events: process.event_count,
    reason: process.reason,
  }));
  const trackerRows = trackers.map(
    ({ tracker, stream, project, run_id, url }) => ({
      tracker,
      stream,
      project,
      run: run_id,
      // Any other scheme, such as javascript:, stays text.
      link: /^https?:\/\//i.test(url)
        ? h("a", { href: url, target: "_blank", rel: "noreferrer" }, url)
        : url,
    }),
  );
  const artifactRows = artifacts.map(
    ({ name, type, stream, worker, path }) => ({
      type,
      stream,
      worker,
      name,
      path: h("code", {}, path),
    }),
  );
  return [
    card("Processes", table(processRows)),
    card("Trackers", table(trackerRows)),
    card("Artifacts", table(artifactRows)),
  ];
}

function eventRow({ time, shard, event_type, provenance, payload }) {
  return {
    time: clock(time),
    process: shortName(shard, provenance),
    policy: provenance.policy,
    type: event_type,
    step:
      provenance.train_step ??
      provenance.rollout_step ??
      provenance.weight_step,
    payload: h("code", {}, payload !== "{}" && payload),
  };
}
