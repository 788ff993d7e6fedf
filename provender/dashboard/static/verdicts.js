// A badge for each check of each policy, and why any did not pass.

import { badge, h } from "./dom.js";
import { stepLink } from "./state.js";

export function drawVerdicts(verdicts) {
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
    .sort((a, b) => (b.status === "FAIL") - (a.status === "FAIL"))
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
