"""Decides when a run takes which edge."""

from collections.abc import Sequence
import dataclasses
from typing import Protocol

import numpy as np
import numpy.typing as npt

from lineage import telemetry
from provender.study import schema

WAIT, QUEUE = "perf/wait_time_ratio", "data/queue_depth"


@dataclasses.dataclass(frozen=True)
class Situation:
  """A run whose split is fully at work.

  Attributes:
    update: The last one that is done.
    config: The split that it is on.
    since: The update by which that split had settled, or the warm-up ended.
    moves: How many it has made.
  """

  update: int
  config: str
  since: int
  moves: int
  metrics: telemetry.MetricsReader


class Steering(Protocol):
  """A rule for moves."""

  def decide(self, now: Situation) -> schema.Edge | None:
    """The edge to take now, if any."""


@dataclasses.dataclass(frozen=True)
class Timetable:
  """Takes each edge once its update is done. An empty one never moves."""

  moves: Sequence[tuple[int, schema.Edge]] = ()

  def decide(self, now: Situation) -> schema.Edge | None:
    if now.moves == len(self.moves):
      return None
    due, edge = self.moves[now.moves]
    return edge if now.update >= due else None


@dataclasses.dataclass(frozen=True)
class Feedback:
  """Adds rollout devices to a starved trainer, and takes them from a fed one.

  It moves only along `edges`, the first that fits, and only on measurements
  that were all taken on the present split.
  """

  controller: schema.Controller
  resources: schema.Resources
  edges: Sequence[schema.Edge]

  def decide(self, now: Situation) -> schema.Edge | None:
    bounds = self.controller
    after = now.since + (bounds.cooldown if now.moves else 0)
    wait, queue = (
      values(now.metrics, key, after)[-bounds.window :] for key in (WAIT, QUEUE)
    )
    if min(len(wait), len(queue)) < bounds.window:
      return None
    starved = (
      wait.mean() > bounds.wait_high and queue.mean() <= bounds.queue_low
    )
    fed = wait.mean() < bounds.wait_low and queue.mean() >= bounds.queue_high
    for edge in self.edges:
      if edge.source == now.config and (
        (starved and feeds(self.resources, edge))
        or (fed and relieves(self.resources, edge))
      ):
        return edge
    return None


def feeds(resources: schema.Resources, edge: schema.Edge) -> bool:
  """Whether a move helps a trainer that waits for rollouts."""
  source, target = map(resources.config, (edge.source, edge.target))
  return target.rollout > source.rollout


def relieves(resources: schema.Resources, edge: schema.Edge) -> bool:
  """Whether a move suits rollouts that wait for the trainer."""
  source, target = map(resources.config, (edge.source, edge.target))
  return target.trainer > source.trainer or (
    target.trainer == source.trainer and target.rollout < source.rollout
  )


def of_arm(
  arm: schema.Arm, resources: schema.Resources, certified: Sequence[schema.Edge]
) -> Steering:
  """How an arm is steered. A scheduled one's edges must all be certified."""
  if isinstance(arm, schema.Automatic):
    return Feedback(arm.controller, resources, certified)
  if not isinstance(arm, schema.Scheduled):
    return Timetable()
  edges = {(edge.source, edge.target): edge for edge in certified}
  sources = [arm.config, *(move.config for move in arm.schedule[:-1])]
  return Timetable(
    [
      (move.after_update, edges[source, move.config])
      for source, move in zip(sources, arm.schedule, strict=True)
    ]
  )


def values(
  metrics: telemetry.MetricsReader, key: str, after: int
) -> npt.NDArray[np.float64]:
  """A metric's live values past an update; none if it is not logged yet."""
  if key not in metrics.metric_keys:
    return np.empty(0)
  series = metrics.series(key)
  return series.value[series.live & (series.step > after)]
