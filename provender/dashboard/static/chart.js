// One metric's chart, with a curve for each policy that logs it.

import { colourAt, h, swatch, text } from "./dom.js";
import { GREY, plot, rule } from "./plot.js";
import { get, show, stepLink } from "./state.js";

export const colourOf = (policy, meta) =>
  colourAt(
    policy == null ? meta.policies.length : meta.policies.indexOf(policy),
  );

/** Whether its steps are the ledger's. An evaluator may count otherwise. */
const countsUpdates = ({ step_key }) =>
  /^step$|(^|\/)train\/step$/.test(step_key);

/** A card, and the function that draws `columns` of `/api/meta` in it. */
export function chartCard(name) {
  const [legend, area, axes] = [h("div.legend"), h("div.plot"), h("div.axes")];
  const card = h(
    "section.card.chart",
    { ariaLabel: name },
    h("h3", { title: name }, name),
    legend,
    area,
    axes,
  );
  let newest;

  function draw(columns, meta, { marks, step, range, zoom }) {
    const [from, to] = range ?? [];
    return show(
      legend,
      [meta.revision, columns, marks, step, range],
      async () => {
        const asked = columns.map(({ key, step_key }) =>
          get("metrics", { keys: key, x: step_key, from, to }),
        );
        const turn = (newest = Promise.all(asked));
        const curves = (await turn).map((reply, i) => ({
          ...columns[i],
          ...reply[columns[i].key],
          colour: colourOf(columns[i].policy, meta),
        }));
        if (turn !== newest) return;
        const shapes = curves.flatMap((curve) =>
          resumeRules(curve, marks.resumes),
        );
        if (step != null) shapes.push(rule(step, GREY, "solid"));
        const traces = [
          ...curves.flatMap((curve) =>
            curve.abandoned.map((lost) => line(curve, lost)),
          ),
          ...curves.map((curve) => line(curve)),
          ...curves.flatMap((curve, i) =>
            flags(curve, marks.checkpoints, 0.02 + 0.04 * i),
          ),
        ];
        const yaxis2 = {
          overlaying: "y",
          range: [0, 1],
          visible: false,
          fixedrange: true,
        };
        plot(area, traces, { range, zoom, shapes, yaxis2 });
        axes.textContent = [
          ...new Set(columns.map((column) => column.step_key)),
        ].join(" · ");
        return curves.map(({ colour, policy, x, y }) => {
          const index = step == null ? x.length - 1 : x.indexOf(step);
          return swatch(
            colour,
            policy,
            index >= 0 &&
              h("b", { title: `At step ${x[index]}` }, value(y[index])),
          );
        });
      },
    );
  }
  return { card, draw };
}

const value = (y) => (y == null ? "not finite" : text(y));

/** A curve's live points, or those that one attempt `lost`. */
function line(curve, lost) {
  const { x, y, ts, attempt } = lost ?? curve;
  const color = lost ? GREY : curve.colour;
  return {
    x,
    y,
    mode: curve.x.length > 40 && x.length > 1 ? "lines" : "lines+markers",
    line: { color, width: x.length > 400 ? 1 : 1.6 },
    marker: { color, size: 4 },
    opacity: lost ? 0.7 : 1,
    tip: (i) => ({
      [curve.key]: value(y[i]),
      [curve.step_key]: x[i],
      abandoned: lost && `attempt ${text(attempt)}`,
      logged: ts[i] && new Date(ts[i] * 1000).toLocaleString(),
    }),
    href: (i) => countsUpdates(curve) && stepLink(curve.policy, x[i], attempt),
  };
}

function resumeRules(curve, resumes) {
  const own = resumes.filter(
    ({ policy, step_key }) =>
      policy === curve.policy && step_key === curve.step_key,
  );
  return own.map(({ step }) => rule(step, curve.colour, "dot"));
}

/** Checkpoints along the bottom, and non-finite values along the top. */
function flags(curve, checkpoints, lift) {
  const own = checkpoints.filter(
    ({ policy }) =>
      countsUpdates(curve) && [null, curve.policy].includes(policy),
  );
  const saved = own.map(({ step }) => step);
  const broken = curve.x.filter((_, i) => curve.y[i] == null);
  const along = (x, height, marker, rest) => ({
    x,
    y: x.map(() => height),
    yaxis: "y2",
    mode: "markers",
    marker,
    ...rest,
  });
  return [
    along(saved, lift, { symbol: "triangle-up", size: 7, color: curve.colour }),
    along(
      broken,
      0.98 - lift,
      { symbol: "x", size: 8, color: "#d63b3b" },
      {
        tip: (i) => ({ [curve.key]: value(null), [curve.step_key]: broken[i] }),
        href: (i) => countsUpdates(curve) && stepLink(curve.policy, broken[i]),
      },
    ),
  ].filter(({ x }) => x.length);
}

/** The resumes and checkpoints. A damaged ledger hides no curve. */
export async function getMarks() {
  const saved = get("timeline/checkpoints").catch((error) => ({
    checkpoints: [],
    problem: error.message,
  }));
  return { ...(await get("timeline/resumes")), ...(await saved) };
}
