"""When a run moves, given its metrics."""

import json

import pytest

from lineage import telemetry
from provender.study import schema
from provender.study import steering

RESOURCES = schema.Resources(
  pool_size=4,
  configs=tuple(schema.Config(f"t{n}", n, 4 - n) for n in (1, 2, 3)),
)
FEED = schema.Edge("t2", "t1", "role-transfer")
RELIEVE = schema.Edge("t2", "t3", "role-transfer")
ELSEWHERE = schema.Edge("t3", "t1", "role-transfer")
STARVED, FED, EVEN = (0.9, 0), (0.0, 1), (0.3, 0)


@pytest.fixture
def situation(tmp_path):
  def make(signals, since=0, moves=0):
    lines = (
      json.dumps({"step": step, steering.WAIT: wait, steering.QUEUE: queue})
      for step, (wait, queue) in enumerate(signals, 1)
    )
    (path := tmp_path / "metrics.jsonl").write_text("\n".join(lines) + "\n")
    metrics = telemetry.MetricsReader(path)
    return steering.Situation(len(signals), "t2", since, moves, metrics)

  return make


def decide(now, edges=(ELSEWHERE, FEED, RELIEVE)):
  return steering.Feedback(schema.Controller(), RESOURCES, edges).decide(now)


@pytest.mark.parametrize(
  ("signals", "edge"),
  [
    ([FED, FED, STARVED, STARVED, STARVED], FEED),
    ([STARVED, FED, FED, FED], RELIEVE),
    ([STARVED, STARVED], None),
    ([EVEN] * 9, None),
    ([FED, FED, STARVED], None),
    ([STARVED, FED] * 4 + [STARVED], None),
    ([(0.9, 1)] * 3, None),
    ([(0.0, 0)] * 3, None),
  ],
)
def test_both_signals_must_agree_for_a_whole_window(situation, signals, edge):
  assert decide(situation(signals)) == edge


def test_it_cools_down_after_a_move(situation):
  assert decide(situation([STARVED] * 9, since=4, moves=1)) is None
  assert decide(situation([STARVED] * 10, since=4, moves=1)) == FEED


def test_it_takes_only_the_edges_it_was_given(situation):
  assert decide(situation([STARVED] * 3), [ELSEWHERE, RELIEVE]) is None


def test_a_schedule_takes_each_edge_when_it_is_due(situation):
  back = schema.Edge("t3", "t2", "role-transfer")
  arm = schema.Scheduled(
    name="a",
    execution_mode="partitioned-serial",
    config="t2",
    schedule=(schema.Move(2, "t3"), schema.Move(4, "t2")),
  )
  rule = steering.of_arm(arm, RESOURCES, [back, FEED, RELIEVE])
  found = [
    rule.decide(situation([EVEN] * update, moves=moves))
    for update, moves in ((1, 0), (2, 0), (3, 1), (5, 1), (6, 2))
  ]
  assert found == [None, RELIEVE, None, back, None]
