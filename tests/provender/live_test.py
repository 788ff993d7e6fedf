"""The schedule, the board and the plan of a live run, with no processes."""

import dataclasses

from absl import flags
import numpy as np
import pytest

import assembler
from lineage import files
from lineage.ledger import attempts
import payloads
from provender.cli import rl
from provender.learner import settings
from provender.live import board
from provender.live import plan
from provender.live import publishing
from provender.live import task
from tests import commands

CONFIG = assembler.Config(
  **plan.CONFIG | {"groups_per_step": 2, "group_size": 2}
)


def test_the_reward_is_the_share_of_letters_in_reverse():
  answers = [
    task.prompt("abcd") + task.prompt(a)[:-1] for a in ("dcba", "dcab")
  ]
  assert task.rewards(np.array(answers)).tolist() == [1.0, 0.5]


def test_work_follows_update_numbers_and_splits_are_disjoint():
  phases = [
    task.Phase(updates=2),
    task.Phase(length=5, delay=1, tail_delay=2, tail_share=0.5),
  ]
  schedule = task.Schedule(phases=phases)
  lengths = [len(schedule.work(0, n, 0).text) for n in range(1, 8)]
  assert lengths == [3, 3, 5, 3, 3, 5, 3]
  assert {schedule.work(0, 3, group).delay for group in range(20)} == {1, 3}
  assert schedule.work(7, 3, 1) == task.Schedule(phases=phases).work(7, 3, 1)
  keys = [(0, 1, 0), (1, 1, 0), (0, 2, 0), (0, 1, 1), (0, 1, 0, "beta")]
  assert len({schedule.work(*key).seed for key in keys}) == len(keys)
  splits = [{work.text for work in schedule.held_out()}] + [
    {task.Schedule(split=split).work(0, n, 0).text for n in range(1, 300)}
    for split in ("train", "calibration", "test")
  ]
  assert len(set.union(*splits)) == sum(map(len, splits))


def _publication(version=0, starts=((1, 0, 0),), config=CONFIG, **changes):
  known = attempts.Attempts(
    "run", [attempts.Attempt(*s, 0, False) for s in starts]
  )
  fields = {"barred_workers": [], "barred_prompts": [], "steps": 9} | changes
  return publishing.Publication(
    version=version,
    weights_id=known.weights_id(version),
    weights={"w": np.ones((2, 3), np.float32)},
    attempts=known,
    config=config.to_dict(),
    schedule={},
    **fields,
  )


def _fill(seen, slot, live, rewards=(0.0, 1.0)):
  with seen.store.writer() as writer:
    for reward in rewards:
      writer.write(
        payloads.Trajectory(
          prompt_id=f"p{slot.group}",
          group_id=slot.group_id,
          token_ids=[1, 2],
          loss_mask=[0, 1],
          reward=reward,
          policy_version=live.version,
          weights_id=live.weights_id,
        )
      )


def test_workers_run_only_as_far_ahead_as_staleness_allows(tmp_path):
  seen, live = board.Board(files.Folder(tmp_path)), _publication()
  serial = _publication(config=dataclasses.replace(CONFIG, max_staleness=0))
  pipeline = assembler.Pipeline(
    seen.store, CONFIG, run_dir=tmp_path, prefetch=0
  )
  with iter(pipeline) as batches:
    for update in (1, 2):
      slots = seen.wanted(live)
      assert [slot[1:3] for slot in slots] == [(update, 0), (update, 1)]
      assert bool(seen.wanted(serial)) == (update == 1)
      for slot in slots:
        _fill(seen, slot, live)
      assert not seen.wanted(live)
      assert next(batches).step == update
  assert not seen.wanted(live)
  assert seen.wanted(_publication(1))[0].update == 3
  assert not seen.wanted(_publication(1, steps=2))


def test_a_group_that_will_be_dropped_is_replaced(tmp_path):
  config = dataclasses.replace(CONFIG, drop_zero_advantage=True)
  seen, live = (
    board.Board(files.Folder(tmp_path)),
    _publication(5, config=config),
  )
  first, second = seen.wanted(live)
  _fill(seen, first, live, rewards=(1.0, 1.0))
  _fill(seen, second, live)
  assert [slot.group for slot in seen.wanted(live)] == [2]
  barred = dataclasses.replace(live, barred_prompts=["p1"])
  assert [slot.group for slot in seen.wanted(barred)] == [2, 3]
  resumed = _publication(5, [(1, 0, 0), (2, 1, 3)], config)
  assert [slot.group_id for slot in seen.wanted(resumed)] == [
    "r0-u6-g0-t1",
    "r0-u6-g1-t1",
  ]


def test_a_claim_holds_until_its_lease_is_over(tmp_path):
  one, other = (board.Board(files.Folder(tmp_path)) for _ in range(2))
  slots = one.wanted(_publication())
  with one.claim(slots, 0) as first, other.claim(slots, 0) as second:
    assert (first, second) == (True, False)
    with other.claim(slots, -60) as late:
      assert late


def test_the_last_publication_is_live_even_if_its_version_is_lower(tmp_path):
  shelf = publishing.Shelf(files.Folder(tmp_path))
  for version in (1, 2, 3, 4, 5, 2):
    shelf.publish(_publication(version), evaluate=version == 1)
  assert shelf.newest().version == 2
  assert shelf.newest().weights["w"].tolist() == [[1] * 3] * 2
  assert len(list(tmp_path.glob("weights/*.msgpack"))) == 3
  number, queued = shelf.next_to_evaluate()
  assert queued.version == 1
  shelf.evaluated(number)
  assert shelf.next_to_evaluate() is None


def test_a_plan_survives_the_command_line():
  job = settings.Job(
    store="run/store",
    run_dir="run",
    config=dataclasses.replace(CONFIG, exclude_workers=["a"]),
    cluster=settings.Cluster(mesh={"data": 2}),
    keep=3,
  )
  schedule = task.Schedule(phases=[task.Phase(delay=0.5), task.Phase(length=6)])
  given = plan.Plan(job=job, schedule=schedule, policies=["a", "b"])
  options = flags.FlagValues()
  rl.define_flags(options)
  options(["rl", *given.flags()])
  assert rl.plan_from_flags(options) == given


@pytest.mark.parametrize(
  ("flag", "message"),
  [
    ("--policies=a,a", "only once"),
    ("--policies=../a", "policy must be"),
    ("--length=40", "raise seq_len"),
    ("--split=held_out", "split is 'held_out'"),
    ('--phases=[{"wait": 1}]', "give a JSON list"),
    ("--worker_index=1", "needs --role=rollout"),
    ("--workers=-1", "workers is -1"),
  ],
)
def test_bad_flags_start_nothing(tmp_path, flag, message):
  result = commands.call("rl", f"--run_dir={tmp_path}/run", flag, code=2)
  assert message in result.err
  assert not (tmp_path / "run").exists()
