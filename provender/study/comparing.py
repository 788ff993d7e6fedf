"""Holds each resizing arm against the best fixed split, a layer at a time."""

import collections
from collections.abc import Iterator, Mapping, Sequence
import math
import statistics
from typing import Any

import msgspec

from provender.study import judging
from provender.study import matrix
from provender.study import schema

LAYERS = ("execution", "correctness", "quality", "benefit")

# One variant's result for each seed of a scenario, in the matrix's order.
_Results = Sequence[judging.Result]


def compare(
  evaluation: schema.Evaluation,
  items: Sequence[matrix.Item],
  results: Mapping[str, judging.Result],
) -> list[dict[str, Any]]:
  """A comparison for each scenario of each resizing arm that could run."""
  cells: dict[tuple[str, str], list[matrix.Item]] = collections.defaultdict(
    list
  )
  for item in items:
    if item.status != matrix.UNSUPPORTED or item.id in results:
      cells[item.scenario, item.variant].append(item)
  comparisons = []
  for (scenario, variant), own in cells.items():
    if own[0].resizes:
      fixed = {
        name: cell
        for (other, name), cell in cells.items()
        if other == scenario and not cell[0].resizes
      }
      layers = _layers(evaluation, own, fixed, results)
      comparisons.append({"arm": variant, "scenario": scenario, **layers})
  return comparisons


def benefit(
  evaluation: schema.Evaluation, speedups: Sequence[float]
) -> dict[str, Any]:
  """The geometric mean of paired speed-ups, and Student's interval for it."""
  least, count = evaluation.min_speedup, len(speedups)
  if isinstance(least, str) or evaluation.method == schema.UNRESOLVED:
    return _unjudged("evaluation.min_speedup or method is unresolved")
  logs = [math.log(speedup) for speedup in speedups]
  mean = statistics.fmean(logs)
  found = {"speedup": math.exp(mean), "interval": None, "speedups": speedups}
  if count < evaluation.min_seeds:
    reason = (
      f"the seeds number {count}, and min_seeds is {evaluation.min_seeds}"
    )
    return {"status": "insufficient", "reason": reason, **found}

  from scipy import special  # It takes a while to import.

  quantile = special.stdtrit(count - 1, (1 + evaluation.confidence) / 2)
  margin = quantile * statistics.stdev(logs) / math.sqrt(count)
  low, high = math.exp(mean - margin), math.exp(min(mean + margin, 700))
  if low >= least:
    status, reason = "positive", f"it is at least {least:g} times as fast"
  elif high < 1:
    status, reason = "negative", "it is slower than the best fixed split"
  elif high < least:
    status, reason = "negative", f"it is not {least:g} times as fast"
  else:
    status, reason = "inconclusive", f"the interval includes {least:g}"
  return {"status": status, "reason": reason, **found, "interval": [low, high]}


def _layers(
  evaluation: schema.Evaluation,
  own: Sequence[matrix.Item],
  fixed: Mapping[str, Sequence[matrix.Item]],
  results: Mapping[str, judging.Result],
) -> dict[str, Any]:
  layers: dict[str, Any] = {"baseline": None}
  # Which fixed split is best is known only once they have all run.
  needed = [*own, *(item for cell in fixed.values() for item in cell)]
  absent = [item.id for item in needed if item.id not in results]
  if not fixed:
    verdict = judging.Verdict("not_judged", "no fixed split can run")
  elif absent:
    more = f" and {len(absent) - 1} more" if absent[1:] else ""
    verdict = judging.Verdict("not_judged", f"no result for {absent[0]}{more}")
  else:
    verdict = _joint("execution", [results[item.id] for item in needed])
  layers["execution"] = msgspec.to_builtins(verdict)
  if verdict.passed:
    times = {
      name: [results[item.id].seconds or math.nan for item in cell]
      for name, cell in fixed.items()
    }
    best = min(times, key=lambda name: statistics.geometric_mean(times[name]))
    arm, baseline = ([results[i.id] for i in c] for c in (own, fixed[best]))
    verdict = _joint("correctness", [*arm, *baseline])
    if verdict.passed:
      verdict = judging.verdict(list(_unpaired(arm, baseline)))
    layers |= {"baseline": best, "correctness": msgspec.to_builtins(verdict)}
  if verdict.passed:
    verdict = _quality(evaluation, arm, baseline)
    layers["quality"] = msgspec.to_builtins(verdict)
  if verdict.passed:
    speedups = [
      seconds / (result.seconds or math.nan)
      for seconds, result in zip(times[best], arm, strict=True)
    ]
    return layers | {"benefit": benefit(evaluation, speedups)}
  waived = judging.waived(LAYERS[len(layers) - 2])
  for layer in LAYERS[:-1]:
    layers.setdefault(layer, msgspec.to_builtins(waived))
  return layers | {"benefit": _unjudged(waived.reason)}


def _joint(layer: str, results: _Results) -> judging.Verdict:
  """The first failure in a layer, or else the first that was not judged."""
  for status in ("fail", "not_judged"):
    for result in results:
      if (verdict := getattr(result, layer)).status == status:
        reason = f"{result.item}: {verdict.reason}"
        return judging.Verdict(verdict.status, reason)
  return judging.Verdict("pass")


def _unpaired(arm: _Results, baseline: _Results) -> Iterator[str]:
  for one, other in zip(arm, baseline, strict=True):
    if one.work_digest != other.work_digest:
      yield f"the ledgers of {one.item} and {other.item} hold different work"


def _quality(
  evaluation: schema.Evaluation, arm: _Results, baseline: _Results
) -> judging.Verdict:
  if not (joint := _joint("quality", [*arm, *baseline])).passed:
    return joint
  most = evaluation.max_reward_drop
  if isinstance(most, str):
    reason = "evaluation.max_reward_drop is unresolved"
    return judging.Verdict("not_judged", reason)
  ours, theirs = (
    statistics.fmean(result.reward or 0 for result in results)
    for results in (arm, baseline)
  )
  worse = (
    f"the mean held-out reward is {ours:.4g} against {theirs:.4g}, and "
    f"max_reward_drop is {most:g}"
  )
  return judging.verdict([worse] if theirs - ours > most else [])


def _unjudged(reason: str | None) -> dict[str, Any]:
  figures = {"speedup": None, "interval": None}
  return {"status": "not_judged", "reason": reason, **figures, "speedups": []}
