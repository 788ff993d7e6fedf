"""The metrics logger, and the reader on what it writes."""

import errno
import json
import math
import subprocess
import sys
import threading
import time
import uuid

import hypothesis
from hypothesis import strategies as st
import numpy as np
import pytest

from lineage import errors
from lineage import files
from lineage import telemetry
from lineage.telemetry import journal
from tests import commands


def lines(path):
  def refuse(constant):
    raise AssertionError(f"{constant} is not strict JSON")

  text = path.read_text().splitlines()
  return [json.loads(line, parse_constant=refuse) for line in text]


def live(run, key="train/loss"):
  series = telemetry.MetricsReader(run).series(key)
  steps, values = series.step[series.live], series.value[series.live]
  return list(zip(steps.tolist(), values.tolist(), strict=True))


def train(logger, attempt, first, last):
  logger.begin_attempt(attempt, first - 1)
  for step in range(first, last + 1):
    logger.log(step, {"train/loss": float(attempt)})


def test_a_line_is_flat_namespaced_and_visible_at_once(tmp_path):
  logger = telemetry.MetricsLogger(tmp_path / "run", "trainer", policy="alpha")
  logger.begin_attempt(1, 0)
  logger.flush()
  assert not (tmp_path / "run").exists()
  logger.log(7, {"train/loss": 0.3})
  logger.for_policy("beta").log(2, {"eval/reward": 1}, axis="eval")
  first, second = lines(tmp_path / "run/metrics/trainer.jsonl")
  assert first == {
    "step": 7,
    "time": pytest.approx(time.time(), abs=60),
    "step_key": "alpha/train/step",
    "attempt": 1,
    "alpha/train/loss": 0.3,
  }
  assert second["step_key"] == "beta/eval/step"
  assert (second["attempt"], second["beta/eval/reward"]) == (None, 1)
  logger.close()


def test_scalars_of_any_library_and_non_finite_values(tmp_path):
  from jax import numpy as jnp

  values = {
    "bfloat16": jnp.bfloat16(0.5),
    "float64": np.float64(0.1),
    "count": np.int64(2**60 + 1),
    "flag": True,
    "nan": np.float32("nan"),
    "up": math.inf,
    "down": -math.inf,
  }
  with telemetry.MetricsLogger(tmp_path) as logger:
    logger.log(jnp.int32(3), values)
    logger.log(4, {"a": 1e308, "b": 1e308})
  first, second = lines(tmp_path / "metrics/metrics.jsonl")
  expected = [0.5, 0.1, 2**60 + 1, 1, "NaN", "Infinity", "-Infinity"]
  assert [first[name] for name in values] == expected
  assert second["a"] == 1e308
  row = telemetry.MetricsReader(tmp_path).rows()[0]
  assert math.isnan(row["nan"])
  assert (row["step"], row["up"], row["down"]) == (3, math.inf, -math.inf)


@pytest.mark.parametrize(
  ("step", "values", "message"),
  [
    (1, {"a": np.ones(2)}, "metric a must be one real number"),
    (1, {"a": "0.5"}, "metric a must be one real number"),
    (1, {"a": None}, "metric a must be one real number"),
    (1, {"step": 2}, "got 'step'"),
    (1.5, {"a": 1}, "must be integers; got 1.5"),
  ],
)
def test_a_bad_line_is_refused_whole(tmp_path, step, values, message):
  with pytest.raises(errors.InputError, match=message):
    telemetry.MetricsLogger(tmp_path).log(step, values)
  assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["../x", "a/b", "..", "a@b", "a\n"])
def test_a_label_or_policy_is_one_plain_word(tmp_path, name):
  with pytest.raises(errors.InputError, match="label must be"):
    telemetry.MetricsLogger(tmp_path, name)
  with pytest.raises(errors.InputError, match="policy must be"):
    telemetry.MetricsLogger(tmp_path, policy=name)


def test_resume_after_a_torn_line_gives_one_live_row_a_step(tmp_path):
  path = tmp_path / "metrics/metrics.jsonl"
  with telemetry.MetricsLogger(tmp_path) as logger:
    train(logger, 1, 1, 10)
  before = path.read_bytes()[:-9]
  path.write_bytes(before)
  reader = telemetry.MetricsReader(tmp_path)
  assert len(reader.rows()) == 9
  with telemetry.MetricsLogger(tmp_path) as logger:
    logger.begin_attempt(2, 6)
    assert [step for step, _ in live(tmp_path)] == [1, 2, 3, 4, 5, 6]
    for step in (7, 8):
      logger.log(step, {"data/wait": 0.0})
      logger.log(step, {"train/loss": 2.0})
  assert path.read_bytes().startswith(before)
  assert reader.refresh()
  assert not reader.problems
  rows = reader.rows()
  assert [row["step"] for row in rows] == list(range(1, 9))
  assert [row["train/loss"] for row in rows] == [1.0] * 6 + [2.0] * 2
  assert rows[-1]["data/wait"] == 0.0
  series = reader.series("train/loss")
  assert series.step[series.abandoned].tolist() == [7, 8, 9]
  assert [(each.step, each.attempt) for each in reader.resumes] == [(6, 2)]


def test_a_line_torn_at_any_byte_leaves_strict_json_and_no_value(tmp_path):
  path = tmp_path / "metrics/metrics.jsonl"
  with telemetry.MetricsLogger(tmp_path) as logger:
    logger.log(1, {"train/loss": -1.25e-7, "nan": math.nan})
  whole = path.read_bytes()
  for cut in range(1, len(whole) - 1):
    path.write_bytes(whole[:cut])
    with telemetry.MetricsLogger(tmp_path) as logger:
      logger.log(2, {"train/loss": 2.0})
    assert lines(path)[0]["torn"] is True, whole[:cut]
    assert live(tmp_path) == [(2, 2.0)]


def test_an_attempt_abandons_only_its_policy_and_what_it_logged(tmp_path):
  with (
    telemetry.MetricsLogger(tmp_path, "trainer") as logger,
    telemetry.MetricsLogger(tmp_path, "eval", policy="a") as evaluator,
  ):
    train(logger.for_policy("a"), 1, 1, 4)
    train(logger.for_policy("b"), 1, 1, 4)
    evaluator.log(4, {"eval/own": 1.0}, axis="eval")
    evaluator.log(4, {"eval/tied": 1.0}, axis="eval", attempt=1)
    logger.for_policy("a").begin_attempt(2, 1)
    evaluator.log(3, {"eval/late": 1.0}, axis="eval", attempt=1)
  assert live(tmp_path, "a/train/loss") == [(1, 1.0)]
  assert len(live(tmp_path, "b/train/loss")) == 4
  assert live(tmp_path, "a/eval/own") == [(4, 1.0)]
  assert live(tmp_path, "a/eval/tied") == live(tmp_path, "a/eval/late") == []


@hypothesis.given(
  st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), max_size=5),
  st.sampled_from(["declared", "numbered"]),
)
def test_live_rows_are_those_of_a_list_cut_at_each_resume(history, style):
  run = f"memory://{uuid.uuid4().hex}"
  logger, expected = telemetry.MetricsLogger(run), []
  for attempt, (back, ahead) in enumerate([(0, 3), *history], 1):
    start = max(0, len(expected) - back)
    if style == "declared":
      logger.begin_attempt(attempt, start)
    elif not ahead:
      continue
    del expected[start:]
    for step in range(start + 1, start + ahead + 1):
      logger.log(step, {"train/loss": attempt}, attempt=attempt)
      expected.append((step, attempt))
  logger.close()
  assert live(run) == expected


def test_threads_never_mix_their_lines(tmp_path):
  def work(policy):
    train(logger.for_policy(policy), 1, 1, 200)

  with telemetry.MetricsLogger(tmp_path) as logger:
    threads = [threading.Thread(target=work, args=(p,)) for p in "abcd"]
    for thread in threads:
      thread.start()
    for thread in threads:
      thread.join()
  assert len(telemetry.MetricsReader(tmp_path).rows()) == 800


def test_a_write_that_fails_raises_and_the_file_recovers(tmp_path):
  script = f"""
import resource, sys
from lineage import telemetry
logger = telemetry.MetricsLogger({str(tmp_path)!r})
logger.log(1, {{"train/loss": 1.0}})
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (130, limits[1]))
try:
  logger.log(2, {{"train/loss": 2.0}})
except OSError as error:
  print(error.errno, error.filename)
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
logger.log(3, {{"train/loss": 3.0}})
print({{"jax", "grain", "numba", "wandb", "tensorboard"}} & set(sys.modules))
"""
  out = subprocess.check_output(
    [sys.executable, "-c", script], env=commands.environment(), text=True
  )
  path = tmp_path / "metrics/metrics.jsonl"
  assert out.splitlines() == [f"{errno.EFBIG} {path}", "set()"]
  assert len(lines(path)) == 3
  assert live(tmp_path) == [(1, 1.0), (3, 3.0)]


def test_a_bucket_gets_write_once_parts_without_a_flush(monkeypatch):
  monkeypatch.setattr(journal, "_UPLOAD_DELAY_S", 0.01)
  run = files.Folder(f"memory://{uuid.uuid4().hex}")
  with telemetry.MetricsLogger(run, "trainer") as logger:
    logger.log(1, {"train/loss": 1.0})
    deadline = time.monotonic() + 30
    while not (run / "metrics").list() and time.monotonic() < deadline:
      time.sleep(0.01)
    reader = telemetry.MetricsReader(run)
    assert len(reader.rows()) == 1
    logger.log(2, {"train/loss": 2.0})
  assert reader.refresh()
  assert len(reader.rows()) == len((run / "metrics").list()) == 2


def test_a_failed_upload_loses_no_line_and_repeats_none(monkeypatch):
  def refuse(*arguments):
    raise errors.RetryableError("the bucket is away")

  run = f"memory://{uuid.uuid4().hex}"
  with telemetry.MetricsLogger(run) as logger:
    logger.log(1, {"train/loss": 1.0})
    with monkeypatch.context() as patch:
      patch.setattr(files.Folder, "create", refuse)
      with pytest.raises(errors.RetryableError):
        logger.flush()
    logger.log(2, {"train/loss": 2.0})
  series = telemetry.MetricsReader(run).series("train/loss")
  assert series.step.tolist() == [1, 2]
