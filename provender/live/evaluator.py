"""The evaluator: held-out reward of the weights that the trainers queue."""

import threading
from typing import Any

from lineage import telemetry
import payloads
from provender.live import plan as plan_lib
from provender.live import publishing
from provender.live import sampling
from provender.live import task


def evaluate(publication: publishing.Publication) -> dict[str, float]:
  """Samples once from each held-out string, at temperature 1."""
  works = task.Schedule.from_dict(publication.schedule).held_out()
  rewards = task.rewards(sampling.sample(publication.weights, works, 1)[0])
  return {
    "eval/reward": float(rewards.mean()),
    "eval/exact_match": float((rewards == 1).mean()),
  }


def watch(plan: plan_lib.Plan, stop: threading.Event) -> dict[str, Any]:
  """Works through the queues until all policies have ended, or `stop`."""
  job, count = plan.job, 0
  shelves = {name: publishing.Shelf(plan.folder(name)) for name in plan.names}
  stores = {name: payloads.Store(plan.job_of(name).store) for name in shelves}
  sinks, trackers = telemetry.open_sinks(
    job.run_dir,
    "eval",
    wandb_project=job.wandb_project,
    tensorboard_dir=job.tensorboard_dir,
  )
  with (
    telemetry.MetricsLogger(job.run_dir, "eval", sinks=sinks) as metrics,
    telemetry.Worker(
      job.run_dir, "eval", metadata_path=job.metadata_path, trackers=trackers
    ) as events,
  ):
    while not stop.is_set():
      finished = all(
        shelf.finished(0 if stores[name].sealed else job.steps)
        for name, shelf in shelves.items()
      )
      for name, shelf in shelves.items():
        while not stop.is_set() and (queued := shelf.next_to_evaluate()):
          number, publication = queued
          version, values = publication.version, evaluate(publication)
          attempt = publication.attempts.trainer_of(version) or 1
          logger = metrics.for_policy(name)
          logger.log(version, values, attempt=attempt, axis="eval")
          logger.flush()
          events.emit(
            "evaluated",
            {**values, "weights_id": publication.weights_id},
            weight_step=version,
            eval_sequence=number,
            policy=name,
          )
          shelf.evaluated(number)
          count += 1
      if finished:
        break
      stop.wait(0.25)
    events.close("stopped" if stop.is_set() else None)
  return {"evaluations": count}
