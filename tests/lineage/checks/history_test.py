"""The history gate."""

from concurrent import futures
import contextlib
import json
import math
import sqlite3
import uuid

import pytest

from lineage import checks
from lineage import errors
from lineage import telemetry
from tests import commands


def judge(tmp_path, *values, policy=None, test="t", also=(), steps=None):
  run = tmp_path / f"{uuid.uuid4().hex}.jsonl"
  key = f"{policy}/train/loss" if policy else "train/loss"
  pairs = zip(steps or range(1, len(values) + 1), values, strict=True)
  run.write_text("\n".join(json.dumps({"step": n, key: v}) for n, v in pairs))
  history = checks.History(
    tmp_path / "h.db", test, metrics=["train/loss"], relative=0.25, floor=0.5
  )
  return checks.Gate(also, history=history).run(run).verdicts[-1]


def query(tmp_path, sql):
  with contextlib.closing(sqlite3.connect(tmp_path / "h.db")) as db:
    return db.execute(sql).fetchall()


@pytest.mark.parametrize(
  ("reference", "value", "status", "bound"),
  [
    (8, 10, "PASS", 10),
    (8, 10.1, "FAIL", 10),
    (8, 5.9, "FAIL", 6),
    (-8, -10.1, "FAIL", -10),
    (0, -0.5, "PASS", -0.5),
    (0, 0.6, "FAIL", 0.5),
  ],
)
def test_the_band_on_each_side(tmp_path, reference, value, status, bound):
  assert judge(tmp_path, 100, reference).status == "INACTIVE"
  verdict = judge(tmp_path, 100, value)
  assert (verdict.status, verdict.step) == (status, 2)
  assert (verdict.value, verdict.bound) == (value, bound)


def test_the_reference_is_the_mean_of_the_last_twenty_trusted(tmp_path):
  for value in [10] + [8, 9] * 10:
    assert judge(tmp_path, value).ok
  for _ in range(2):
    assert judge(tmp_path, 100).bound == 8.5 * 1.25
  assert query(tmp_path, "SELECT count(*), sum(trusted) FROM runs") == [
    (23, 21)
  ]
  assert query(tmp_path, "SELECT max(value) FROM points") == [(100,)]


def test_tests_and_policies_never_share_a_series(tmp_path):
  series = [{}, {"policy": "a"}, {"policy": "b"}, {"test": "u"}]
  for status in ("INACTIVE", "PASS"):
    for power, options in enumerate(series):
      assert judge(tmp_path, 10**power, **options).status == status


def test_missing_repeated_and_non_finite_values_are_errors(tmp_path):
  judge(tmp_path, 1, 1)
  verdicts = [
    judge(tmp_path, 1),
    judge(tmp_path, 1, 1, 1, steps=[1, 2, 2]),
    judge(tmp_path, 1, math.nan),
  ]
  assert [(v.status, v.message) for v in verdicts] == [
    ("ERROR", f"train/loss is {why} at step 2")
    for why in ("missing", "repeated", "not finite")
  ]
  assert "INACTIVE on 1" in judge(tmp_path, 1, 1, 99).message


def test_a_run_that_fails_another_check_is_not_trusted(tmp_path):
  judge(tmp_path, 1, also=["kl"])
  assert judge(tmp_path, 50).status == "INACTIVE"


def test_jobs_may_share_a_new_file(tmp_path):
  with futures.ThreadPoolExecutor(4) as pool:
    statuses = pool.map(lambda _: judge(tmp_path, 1).status, range(4))
  assert sorted(statuses) == ["INACTIVE", "PASS", "PASS", "PASS"]


@pytest.mark.parametrize(
  ("change", "message"),
  [
    ("user_version = 2", "version 2"),
    ("application_id = 0", "another program"),
  ],
)
def test_another_version_or_database_is_refused(tmp_path, change, message):
  judge(tmp_path, 1)
  query(tmp_path, f"PRAGMA {change}")
  with pytest.raises(errors.InputError, match=message):
    judge(tmp_path, 1)


def test_the_command_captures_three_metrics_and_says_inactive(tmp_path):
  flags = f"--history={tmp_path}/new/h.db", "--test_name=it's a test"
  with telemetry.MetricsLogger(tmp_path) as logger:
    logger.log(1, {"train/grad_norm": 1, "train/ppo_kl": 0})
    out = commands.call("check", tmp_path, *flags, code=1).out
    assert "wanted rollout/raw_reward" in out
    logger.log(1, {"rollout/raw_reward": 0.5})
  assert commands.call("check", tmp_path, *flags).out.count("INACTIVE") == 3
  assert commands.call("check", tmp_path, *flags).out.count("PASS") == 3
