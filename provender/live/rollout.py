"""A rollout worker: samples what the trainers need, from their live weights."""

from collections.abc import Sequence
import itertools
import logging
import threading
import time
from typing import Any

from lineage import errors
from lineage import telemetry
import payloads
from provender.learner import llama
from provender.live import board as board_lib
from provender.live import plan as plan_lib
from provender.live import publishing
from provender.live import sampling
from provender.live import task

_log = logging.getLogger(__name__)


def work(
  plan: plan_lib.Plan, index: int, stop: threading.Event
) -> dict[str, Any]:
  """Serves every policy until all have had their steps, or `stop` is set."""
  job = plan.job
  with telemetry.Worker(
    job.run_dir, "rollout", worker_index=index, metadata_path=job.metadata_path
  ) as events:
    servers = [_Server(plan, name, index, events, stop) for name in plan.names]
    pause = 0.01 if plan.folder(None).is_local else 0.25
    while not stop.is_set() and not all(s.finished() for s in servers):
      if not sum(server.serve() for server in servers):
        stop.wait(pause)
    events.close("stopped" if stop.is_set() else None)
  return {"groups": sum(server.groups for server in servers)}


class _Server:
  """One worker's service to one policy."""

  def __init__(
    self,
    plan: plan_lib.Plan,
    policy: str | None,
    index: int,
    events: telemetry.Worker,
    stop: threading.Event,
  ):
    self.groups = 0
    self._plan, self._policy = plan, policy
    self._events, self._stop = events, stop
    self._shelf = publishing.Shelf(plan.folder(policy))
    self._board = board_lib.Board(plan.folder(policy))
    self._name = plan_lib.worker_name(index)
    # Compiling is done before any claim, which it would outlast.
    weights = llama.random_weights(sampling.ARCHITECTURE, 0)
    for length in plan.schedule.lengths:
      work = task.Work(task.LETTERS[0] * length, 0)
      self._sample(weights, [work], plan.job.config.group_size or 1)

  def finished(self) -> bool:
    sealed = self._board.store.sealed
    return sealed or self._shelf.finished(self._plan.job.steps)

  def serve(self) -> bool:
    """Does one task, and returns whether there was any."""
    live = self._shelf.newest()
    if live is None:
      return False
    self._choose_name(live)
    schedule, seed = task.Schedule.from_dict(live.schedule), live.config["seed"]
    size = self._plan.groups_per_task
    wanted = self._board.wanted(live)
    for _, part in itertools.groupby(wanted, lambda slot: slot.group // size):
      works = {
        slot: schedule.work(seed, slot.update, slot.group, self._policy)
        for slot in part
      }
      delay = sum(work.delay for work in works.values())
      with self._board.claim(list(works), delay) as won:
        # Its last holder may have finished it just before.
        if won and works.keys() <= set(self._board.wanted(live)):
          self._roll_out(live, works, delay)
          return True
    return False

  def _choose_name(self, live: publishing.Publication) -> None:
    """A quarantine bars a name for good, so its worker takes another."""
    while self._name in live.barred_workers:
      renamed = f"{self._name}-r{live.generation}"
      _log.warning("%s is quarantined; going on as %s", self._name, renamed)
      self._name = renamed
    if self._name in live.config["exclude_workers"]:
      raise errors.InputError(
        f"{self._name} is in exclude_workers; give another worker_index"
      )

  def _sample(
    self, weights: llama.Weights, works: Sequence[task.Work], group_size: int
  ) -> Any:
    filler = [works[0]] * (self._plan.groups_per_task - len(works))
    return sampling.sample(weights, [*works, *filler], group_size)

  def _roll_out(
    self,
    live: publishing.Publication,
    works: dict[board_lib.Slot, task.Work],
    delay: float,
  ) -> None:
    began = time.perf_counter()
    token_ids, logprobs = self._sample(
      live.weights, list(works.values()), live.config["group_size"]
    )
    if delay and self._stop.wait(delay):
      return
    rollouts: list[payloads.Trajectory] = []
    for at, (slot, work) in enumerate(works.items()):
      rollouts += sampling.trajectories(
        work,
        token_ids[at],
        logprobs[at],
        group_id=slot.group_id,
        worker=self._name,
        policy=self._policy,
        policy_version=live.version,
        weights_id=live.weights_id,
        metadata={
          "update": slot.update,
          "group": slot.group,
          "seed": work.seed,
          "delay_s": work.delay,
        },
      )
    store = self._board.store
    try:
      with store.writer() as writer:
        for rollout in rollouts:
          writer.write(rollout)
    except errors.InputError:
      if store.sealed or any(str(r.id) in store for r in rollouts):
        return  # Another worker took this one for dead, and was quicker.
      raise
    self.groups += len(works)
    self._events.emit(
      "rollouts_written",
      {
        "worker": self._name,
        "group_ids": [slot.group_id for slot in works],
        "weights_id": live.weights_id,
        "seconds": time.perf_counter() - began,
      },
      rollout_step=slot.update,
      weight_step=live.version,
      policy=self._policy,
    )
