"""Takes one trial from its start to its end, resizing it on the way."""

from collections.abc import Callable
import time

import msgspec

from lineage import errors
from lineage import files
from lineage import telemetry
from provender.study import documents
from provender.study import runner as runner_lib
from provender.study import schema
from provender.study import steering as steering_lib

_POLL_S = 0.03


class Resize(documents.Record, frozen=True):
  """A move that was made.

  Attributes:
    after_update: The last update that was done when it began.
    seconds: Until the new split was at work; None if the run ended first.
  """

  edge: schema.Edge
  after_update: int
  seconds: float | None = None


def drive(
  runner: runner_lib.Runner,
  trial: runner_lib.Trial,
  run_dir: files.Folder,
  steering: steering_lib.Steering,
  window: range,
  until: Callable[[steering_lib.Situation], bool] = lambda now: False,
) -> list[Resize]:
  """Runs a trial until it finishes, or `until` holds.

  Moves begin only after the updates of `window`, so none goes untimed.

  Raises:
    ProvenderError: The run failed, or took over `timing.timeout_s`.
  """
  timeout = trial.manifest.timing.timeout_s
  resizes: list[Resize] = []
  config, metrics = trial.config.name, None
  since: int | None = None
  with runner.start(trial, run_dir) as execution:
    began = moved = time.monotonic()
    while (state := execution.poll()) != "finished":
      if time.monotonic() - began > timeout:
        raise errors.RetryableError(
          f"it was still {state} after timing.timeout_s, which is {timeout}"
        )
      if state == "running":
        metrics = metrics or telemetry.MetricsReader(run_dir)
        metrics.refresh()
        update = max(finish_times(metrics), default=0)
        if since is None:
          since = max(update, window.start)
          if resizes:
            took = time.monotonic() - moved
            resizes[-1] = msgspec.structs.replace(resizes[-1], seconds=took)
        now = steering_lib.Situation(
          update, config, since, len(resizes), metrics
        )
        if until(now):
          break
        if update in window and (edge := steering.decide(now)):
          config, since, moved = edge.target, None, time.monotonic()
          resizes.append(Resize(edge, update))
          execution.resize(edge)
      time.sleep(_POLL_S)
  return resizes


def finish_times(metrics: telemetry.MetricsReader) -> dict[int, float]:
  """When each update that counts was done, in Unix seconds."""
  if "perf/step_time" not in metrics.metric_keys:
    return {}
  series = metrics.series("perf/step_time")
  steps, times = series.step[series.live], series.time[series.live]
  return dict(zip(steps.tolist(), times.tolist(), strict=True))
