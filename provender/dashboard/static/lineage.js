// The Lineage view: a step's microbatches, a trajectory, and a worker's blame.

import { drawBlame } from "./blame.js";
import { chartCard } from "./chart.js";
import { fill, h, menu } from "./dom.js";
import { get, go, here, show } from "./state.js";
import { COLOURINGS, drawStep } from "./step.js";
import { drawTrajectory } from "./trajectory.js";

const HINT = "Click a segment to see its trajectory, tokens and source.";

export function lineageView(root) {
  const toolbar = h("div.toolbar");
  const [top, batches] = [h("div"), h("div")];
  const detail = h("section.card.trajectory");
  const loss = chartCard("train/loss");
  const body = h("div.split", {}, batches, h("aside", {}, detail, loss.card));
  fill(root, toolbar, top, body);

  let newest, cached;
  return async (at, meta) => {
    const policy = at.policy ?? meta.policies[0];
    const turn = (newest = get("lineage", { policy }).catch((error) => error));
    const ledger = await turn;
    if (turn !== newest || !root.isConnected) return;
    body.hidden = ledger instanceof Error;
    if (body.hidden) {
      show(toolbar, [policy, meta.policies], () => policyMenu(policy, meta));
      return show(top, ledger.message, () => Promise.reject(ledger));
    }
    // The URL names the step at once, so that it shows others the same thing.
    if (!at.step && ledger.last_step) {
      return location.replace(here({ policy, step: ledger.last_step }));
    }

    const { attempt, worker, trajectory, colour = "worker" } = at;
    const step = Number(at.step ?? 1);
    const wanted = JSON.stringify([policy, step, attempt, ledger.revision]);
    if (cached?.wanted !== wanted) {
      const reply = get("lineage/step", { policy, step, attempt });
      reply.catch(() => (cached = null));
      cached = { wanted, reply };
    }
    const { reply } = cached;
    const choices = [policy, step, colour, worker];

    await Promise.all([
      show(toolbar, [choices, ledger.workers, meta.policies], () => [
        policyMenu(policy, meta),
        stepper(step),
        menu("Colour by", COLOURINGS, colour, (colour) => go({ colour })),
        menu("Blame", ledger.workers, worker, (w) => go({ worker: w }), "none"),
      ]),
      show(batches, [choices, wanted, trajectory], async () =>
        drawStep(await reply, ledger, { colour, worker, trajectory }),
      ),
      show(top, [policy, worker, colour, ledger], async () => {
        if (!worker) return null;
        const blame = await get("lineage/blame", { policy, worker });
        return drawBlame(worker, blame, ledger);
      }),
      show(detail, [policy, trajectory, step, attempt], async () => {
        if (!trajectory) return h("p.quiet", {}, HINT);
        const item = await get("lineage/trajectory", {
          policy,
          id: trajectory,
        });
        return drawTrajectory(item, await reply.catch(() => null));
      }),
      drawLoss(loss, meta, ledger, policy ?? null, step),
    ]);
  };
}

/** The policy's loss with this step marked, to go to another by. */
function drawLoss({ card, draw }, meta, ledger, policy, step) {
  const columns = meta.columns.filter(
    (column) => column.name === "train/loss" && column.policy === policy,
  );
  const checkpoints = ledger.checkpoints.map((step) => ({ policy, step }));
  card.hidden = !columns.length;
  if (card.hidden) return;
  return draw(columns, meta, { marks: { resumes: [], checkpoints }, step });
}

function policyMenu(policy, { policies }) {
  const choose = (policy) => go({ policy, attempt: null, trajectory: null });
  return policies.length > 0 && menu("Policy", policies, policy, choose);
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
