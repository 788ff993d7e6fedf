// The Lineage view: a step's microbatches, a trajectory, and a worker's blame.

import { drawBlame } from "./blame.js";
import { chartCard } from "./chart.js";
import { fill, h, menu } from "./dom.js";
import { get, go, here, show } from "./state.js";
import { COLOURINGS, drawStep } from "./step.js";
import { drawTrajectory } from "./trajectory.js";

export function lineageView(root) {
  const [toolbar, blame, batches, detail] = [
    h("div.toolbar"),
    h("div"),
    h("div"),
    h("section.card.trajectory"),
  ];
  const loss = chartCard("train/loss");
  const body = h("div.split", {}, batches, h("aside", {}, detail, loss.card));
  fill(root, toolbar, blame, body);

  let newest, cached;
  return async (at, meta) => {
    const policy = at.policy ?? meta.policies[0];
    const turn = (newest = get("lineage", { policy }).catch((error) => error));
    const ledger = await turn;
    if (turn !== newest) return;
    body.hidden = ledger instanceof Error;
    if (body.hidden) {
      show(toolbar, [policy, meta.policies], () => policyMenu(policy, meta));
      return show(blame, ledger.message, () => Promise.reject(ledger));
    }
    // The URL names the step at once, so that it shows others the same thing.
    if (!at.step && ledger.last_step)
      return location.replace(here({ policy, step: ledger.last_step }));

    const { attempt, worker, trajectory, colour = "worker" } = at;
    const step = Number(at.step ?? 1);
    const wanted = JSON.stringify([policy, step, attempt, ledger.revision]);
    if (cached?.wanted !== wanted)
      cached = {
        wanted,
        reply: get("lineage/step", { policy, step, attempt }),
      };
    const { reply } = cached;
    reply.catch(() => (cached = null));

    const columns = meta.columns.filter(
      (column) =>
        column.name === "train/loss" && column.policy === (policy ?? null),
    );
    const marks = {
      resumes: [],
      checkpoints: ledger.checkpoints.map((saved) => ({
        policy: null,
        step: saved,
      })),
    };
    loss.card.hidden = !columns.length;
    await Promise.all([
      show(
        toolbar,
        [policy, step, colour, worker, ledger.workers, meta.policies],
        () => [
          policyMenu(policy, meta),
          stepper(step),
          menu(
            "Colour by",
            COLOURINGS.map((name) => [name, name]),
            colour,
            (colour) => go({ colour }),
          ),
          menu(
            "Blame",
            [["", "no worker"], ...ledger.workers.map((name) => [name, name])],
            worker,
            (worker) => go({ worker }),
          ),
        ],
      ),
      show(batches, [wanted, colour, worker, trajectory], async () =>
        drawStep(await reply, ledger, { colour, worker, trajectory }),
      ),
      show(
        blame,
        [policy, worker, colour, ledger],
        async () =>
          worker &&
          drawBlame(
            worker,
            await get("lineage/blame", { policy, worker }),
            ledger,
          ),
      ),
      show(detail, [policy, trajectory, step, attempt], async () => {
        if (!trajectory)
          return h(
            "p.quiet",
            {},
            "Click a segment to see its trajectory, tokens and source.",
          );
        return drawTrajectory(
          await get("lineage/trajectory", { policy, id: trajectory }),
          await reply.catch(() => null),
        );
      }),
      columns.length && loss.draw(columns, meta, { marks, step }),
    ]);
  };
}

function policyMenu(policy, { policies }) {
  const choose = (name) =>
    go({ policy: name, attempt: null, trajectory: null });
  return (
    policies.length > 0 &&
    menu(
      "Policy",
      policies.map((name) => [name, name]),
      policy,
      choose,
    )
  );
}

function stepper(step) {
  const move = (to) => go({ step: to, attempt: null, trajectory: null });
  const button = (sign, ariaLabel, to) =>
    h("button", { ariaLabel, disabled: to < 1, onclick: () => move(to) }, sign);
  const input = h("input", {
    type: "number",
    min: 1,
    value: step,
    ariaLabel: "Step",
    onchange: () => move(input.value),
  });
  return h(
    "span.stepper",
    {},
    "Step",
    button("‹", "Previous step", step - 1),
    input,
    button("›", "Next step", step + 1),
  );
}
