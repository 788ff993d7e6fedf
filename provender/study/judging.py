"""Judges one run from its files, a layer at a time."""

import collections
from collections.abc import Iterator, Sequence
import hashlib
import json
import math
from typing import Any, Literal

from lineage import checks
from lineage import errors
from lineage import files
from lineage import telemetry
from provender import audit
from provender.study import documents
from provender.study import driving
from provender.study import runner as runner_lib
from provender.study import schema


class Verdict(documents.Record, frozen=True):
  """The outcome of one layer."""

  status: Literal["pass", "fail", "not_judged"]
  reason: str | None = None

  @property
  def passed(self) -> bool:
    return self.status == "pass"


def verdict(problems: Sequence[str]) -> Verdict:
  """A failure that names the problems, or a pass if there are none."""
  return Verdict("fail", "; ".join(problems)) if problems else Verdict("pass")


def waived(layer: str) -> Verdict:
  """The verdict above a layer that did not pass."""
  return Verdict("not_judged", f"{layer} did not pass")


class Result(documents.Record, frozen=True):
  """An attempt's `result.json`.

  Attributes:
    devices: What it ran on, in words.
    pins: The runner's fingerprints and revisions at the time.
    seconds: The measured updates' wall time, with any resize among them.
    reward: The last policy's, on the held-out split.
    work_digest: Of each update's prompts, sampling seeds and delays.
  """

  schema_version: Literal[1]
  study_hash: str
  item: str
  attempt: int
  devices: str
  pins: dict[str, str]
  execution: Verdict
  correctness: Verdict = waived("execution")
  quality: Verdict = waived("execution")
  seconds: float | None = None
  reward: float | None = None
  work_digest: str | None = None
  resizes: tuple[driving.Resize, ...] = ()


def judge(
  runner: runner_lib.Runner,
  trial: runner_lib.Trial,
  run_dir: files.Folder,
  began: float,
) -> dict[str, Any]:
  """The verdicts and figures of a `Result`, for a run that has ended.

  Raises:
    ProvenderError: It did not do all of its work, so its execution failed.
  """
  metrics = telemetry.MetricsReader(run_dir)
  times = {**driving.finish_times(metrics), 0: began}
  if missing := [n for n in range(trial.updates + 1) if n not in times]:
    raise errors.CorruptError(f"the run logged no update {missing[0]}")
  rewards = metrics.series("eval/reward")
  last = rewards.value[rewards.live & (rewards.step == trial.updates)]
  if not len(last) or not math.isfinite(reward := float(last[0])):
    raise errors.CorruptError("the last policy has no finite held-out reward")
  problems, digest = faults(trial, run_dir), None
  if not problems:
    work = _work(run_dir)
    problems = list(_work_faults(runner, trial, work))
    digest = hashlib.sha256(json.dumps(work).encode()).hexdigest()
  window, evaluation = trial.manifest.timing.window, trial.manifest.evaluation
  return {
    "execution": Verdict("pass"),
    "correctness": verdict(problems),
    "quality": (
      waived("correctness") if problems else _quality(evaluation, reward)
    ),
    "seconds": times[window.stop] - times[window.start],
    "reward": reward,
    "work_digest": digest,
  }


def faults(trial: runner_lib.Trial, run_dir: files.Folder) -> list[str]:
  """What `verify` and the study's checks find. Staleness is always checked."""
  gate = checks.Gate(
    [*trial.manifest.evaluation.checks, "staleness"],
    bounds=checks.Bounds(max_staleness=trial.max_staleness),
  )
  failed = [str(v) for v in gate.run(run_dir).verdicts if not v.ok]
  return [*audit.verify(run_dir)["problems"], *failed]


def _work(run_dir: files.Folder) -> list[tuple[int, str, str]]:
  """Each trained trajectory's step, prompt, and seed and delay as JSON."""
  run = audit.Run(run_dir)
  assert run.store is not None  # `verify` has read it.
  dealt = {}
  for row in run.store.index(["id", "metadata"]).to_pylist():
    metadata = json.loads(row["metadata"] or "{}")
    dealt[row["id"]] = [metadata.get("seed"), metadata.get("delay_s")]
  ledger = run.tables()["trajectories"]
  return sorted(
    (row["step"], row["prompt_id"], json.dumps(dealt[row["id"]]))
    for row in ledger.select(["step", "id", "prompt_id", "trained"]).to_pylist()
    if row["trained"]
  )


def _work_faults(
  runner: runner_lib.Runner,
  trial: runner_lib.Trial,
  work: Sequence[tuple[int, str, str]],
) -> Iterator[str]:
  batch = trial.manifest.profile.global_batch
  sizes = collections.Counter(step for step, _, _ in work)
  if odd := [n for n in range(1, trial.updates + 1) if sizes[n] != batch]:
    yield (
      f"update {odd[0]} trained on {sizes[odd[0]]} trajectories, but "
      f"global_batch is {batch}"
    )
  if any(json.loads(dealt)[0] is None for _, _, dealt in work):
    yield "a trajectory's metadata has no seed, so the pairing is unproven"
  for prompt in sorted({prompt for _, prompt, _ in work}):
    if (split := runner.split_of(prompt)) != trial.split:
      yield f"prompt {prompt} is of the split {split}, not of {trial.split}"
      break


def _quality(evaluation: schema.Evaluation, reward: float) -> Verdict:
  least = evaluation.min_reward
  if isinstance(least, str):
    return Verdict("not_judged", "evaluation.min_reward is unresolved")
  low = f"the held-out reward is {reward:.4g}, under min_reward {least:g}"
  return verdict([low] if reward < least else [])
