"""A live run's trainer: the reference loop, which also publishes weights."""

import dataclasses
import threading
from typing import Any

import jax

from lineage.ledger import admissions
from lineage.ledger import history
from provender.learner import cluster
from provender.learner import session
from provender.learner import training
from provender.live import plan as plan_lib
from provender.live import publishing
from provender.live import sampling


def train(
  plan: plan_lib.Plan, policy: str | None, stop: threading.Event
) -> dict[str, Any]:
  """Trains one policy on its followed store.

  Returns:
    What `train` returns, and whether it `finished` rather than was stopped.
  """
  size = sampling.ARCHITECTURE.vocab_size
  options = dataclasses.replace(plan.learner, vocab_size=size)
  job = plan.job_of(policy)
  publisher = _Publisher(plan, policy)
  result = training.train(job, options, stop=stop, on_weights=publisher.publish)
  finished = not stop.is_set() or result["step"] == job.steps
  if finished:
    publisher.finish()
  return {**result, "finished": finished}


class _Publisher:
  """Publishes from process 0, though all of them take part in the gather."""

  def __init__(self, plan: plan_lib.Plan, policy: str | None):
    self._plan, self._folder = plan, plan.folder(policy)
    self._shelf = publishing.Shelf(self._folder)
    self._last: publishing.Publication | None = None

  def publish(self, run: session.Session) -> None:
    version = {
      "version": run.step,
      "weights_id": run.batches.weights_id(run.step),
      "weights": jax.tree.map(cluster.to_host, run.state["weights"]),
    }
    if jax.process_index():
      return
    if self._last is None:
      self._last = self._first(version)
    else:
      self._last = dataclasses.replace(self._last, **version)
      run.log(run.step, {"data/queue_depth": self._queue_depth(self._last)})
    due = run.step % self._plan.eval_every == 0
    self._shelf.publish(self._last, evaluate=due)

  def finish(self) -> None:
    if self._last is not None:
      final = dataclasses.replace(self._last, final=True)
      due = final.version % self._plan.eval_every != 0
      self._shelf.publish(final, evaluate=due)

  def _first(self, version: dict[str, Any]) -> publishing.Publication:
    past, job = history.History(self._folder), self._plan.job
    return publishing.Publication(
      **version,
      attempts=past.attempts,
      barred_workers=[name for q in past.quarantines for name in q.workers],
      barred_prompts=[name for q in past.quarantines for name in q.prompts],
      config=job.config.to_dict(),
      schedule=dataclasses.asdict(self._plan.schedule),
      steps=job.steps,
    )

  def _queue_depth(self, live: publishing.Publication) -> int:
    """How many later steps have all their rollouts already."""
    log, depth = admissions.Admissions(self._folder), 0
    while log.get(live.generation, live.version + depth + 1):
      depth += 1
    return depth
