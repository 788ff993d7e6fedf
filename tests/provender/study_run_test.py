"""A two-item study on real processes, and the harness on a replay of it."""

import contextlib
import json
import shutil
import subprocess
import time

import psutil
import pytest

from lineage import errors
from provender import audit
from provender import study
from provender.study import capabilities
from tests import commands
from tests import studies

UPDATES = 16
FIXED, SCHEDULED = (f"{arm}/phased/seed-0" for arm in ("fixed", "scheduled"))


def small(root):
  """Two trainer devices and a worker, against one and then two workers."""
  desk = studies.Desk(root)
  fixed, _, scheduled, _ = desk.manifest["matrix"]["arms"]
  serial = {"execution_mode": "partitioned-serial", "max_staleness": 0}
  move = {"after_update": 3, "config": "t1r2"}
  return desk.edit(
    {
      "resources.configs.3": {"name": "t1r2", "trainer": 1, "rollout": 2},
      "resources.configs.3.standby": 1,
      "resources.edges": [
        {"from": "t2r1", "to": "t1r2", "kind": "role-transfer"}
      ],
      "matrix.arms": [
        fixed | serial | {"config": "t2r1"},
        scheduled | {"config": "t2r1", "schedule": [move]},
      ],
      "matrix.seeds": [0],
      "work.updates": UPDATES,
      "work.phases": [
        {"updates": 2, "length": 4},
        {"updates": UPDATES - 2, "length": 5, "delay_s": 0.02},
      ],
      "timing.warmup_updates": 2,
      "timing.measured_updates": UPDATES - 2,
      "evaluation.max_reward_drop": 0.1,
    }
  ).certify()


@pytest.fixture(scope="module")
def done(tmp_path_factory):
  """The study, killed as its first item starts and then run to its end."""
  root = tmp_path_factory.mktemp("study")
  desk = small(root)
  with pytest.MonkeyPatch.context() as patch:
    patch.setenv("JAX_COMPILATION_CACHE_DIR", str(root / "cache"))
    with subprocess.Popen(
      [*commands.PROVENDER, "study", "run", f"--study={desk.path}"],
      env=commands.environment(),
    ) as first:
      try:
        while len(children := psutil.Process(first.pid).children()) < 3:
          assert first.poll() is None
          time.sleep(0.05)
        assert "in use" in desk.call("run", code=2).err
      finally:
        first.kill()
    desk.resumed, desk.orphans = desk.call("run", "--json"), children
  return desk


def result(desk, item, attempt=1):
  path = desk.folder / f"runs/{item}/attempt-{attempt}/result.json"
  return json.loads(path.read_text())


def test_a_killed_study_resumes_once_its_processes_are_gone(done):
  assert done.resumed.json["ran"] == [FIXED, SCHEDULED]
  assert "waiting for the processes of an earlier run" in done.resumed.err
  for orphan in done.orphans:
    assert not orphan.is_running() or orphan.status() == psutil.STATUS_ZOMBIE
  assert (done.folder / f"runs/{FIXED}/attempt-1/unfinished").exists()
  assert done.call("run", "--json").json["skipped"] == [FIXED, SCHEDULED]


def test_the_resize_is_real_and_timed_and_the_work_is_paired(done):
  fixed, scheduled = result(done, FIXED, 2), result(done, SCHEDULED)
  assert fixed["work_digest"] == scheduled["work_digest"]
  (resize,) = scheduled["resizes"]
  assert resize["after_update"] >= 3
  run = done.folder / f"runs/{SCHEDULED}/attempt-1/run"
  tables = audit.Run(run).tables()
  assert set(tables["steps"]["attempt"].to_pylist()) == {1, 2}
  assert len(set(tables["trajectories"]["worker"].to_pylist())) == 2
  assert 0 < resize["seconds"] < scheduled["seconds"]


def test_one_seed_is_insufficient_and_the_devices_are_named(done):
  summary = done.call("report", "--json").json
  assert summary["comparisons"][0]["benefit"]["status"] == "insufficient"
  assert "virtual CPU devices" in (done.folder / "report.md").read_text()


class Replay(study.LocalRunner):
  """A runner of one's own: it plays the fixed item back, a metric at a poll."""

  def __init__(self, done, refuses=(), spoil=lambda run: None):
    super().__init__(done.folder)
    self._source = done.folder / f"runs/{FIXED}/attempt-2/run"
    self._refuses, self._spoil = refuses, spoil

  @contextlib.contextmanager
  def start(self, trial, run_dir):
    self._refuse(trial.mode)
    run = shutil.copytree(self._source, self._source / run_dir.url)
    self._spoil(run)
    log = run / "metrics/trainer.jsonl"
    self._lines = log.read_bytes().splitlines(keepends=True)
    with open(log, "wb", buffering=0) as self._log:
      yield self
      self._log.writelines(self._lines)

  def poll(self):
    self._log.writelines(self._lines[:3])
    del self._lines[:3]
    return "running" if self._lines else "finished"

  def resize(self, edge):
    self._refuse(edge.kind)

  def _refuse(self, name):
    if name in self._refuses:
      raise errors.RetryableError(f"no {name} today")


def replay(desk, runner):
  attestation = capabilities.load(desk.path.with_suffix(".capabilities.json"))
  return study.run(study.load(desk.path), attestation, runner, desk.folder)


def test_a_failed_run_is_kept_and_tried_again(done, tmp_path):
  desk = small(tmp_path)
  assert replay(desk, Replay(done, ["role-transfer"]))["failed"] == [SCHEDULED]
  assert "no role-transfer today" in desk.call("report", code=1).out
  assert replay(desk, Replay(done))["ran"] == [SCHEDULED]
  assert result(desk, SCHEDULED)["execution"]["status"] == "fail"
  assert desk.call("report", "--json").json["items"][1]["attempts"] == 2


def test_an_incorrect_run_gets_no_second_try(done, tmp_path):
  def spoil(run):
    next((run / "ledger").iterdir()).write_bytes(b"")

  desk = small(tmp_path)
  replay(desk, Replay(done, spoil=spoil))
  assert result(desk, FIXED)["correctness"]["status"] == "fail"
  assert result(desk, FIXED)["quality"]["status"] == "not_judged"
  assert replay(desk, Replay(done))["ran"] == []


@pytest.mark.parametrize(
  ("changes", "layer", "reason"),
  [
    ({"timing.timeout_s": 0.01}, "execution", "timeout_s"),
    (
      {"work.updates": UPDATES + 1, "work.phases.0.updates": 3},
      "execution",
      f"no update {UPDATES + 1}",
    ),
    (
      {"profile.global_batch": 24, "profile.samples_per_group": 4},
      "correctness",
      "trained on 48 trajectories",
    ),
    (
      {"mode": "formal"},
      "correctness",
      "of the split calibration, not of test",
    ),
    ({"evaluation.min_reward": 0.9}, "quality", "under min_reward"),
  ],
)
def test_a_run_is_held_to_its_manifest(done, tmp_path, changes, layer, reason):
  desk, runner = small(tmp_path), Replay(done)
  pins = runner.runtime(study.load(desk.path)).pins
  runner.runtime = lambda manifest: study.Runtime("abaci", pins)
  for group in ("identity", "profile", "resources"):
    desk.edit(
      {f"{group}.{k}": pins[k] for k in desk.manifest[group].keys() & pins}
    )
  desk.edit({"matrix.arms": desk.manifest["matrix"]["arms"][:1], **changes})
  replay(desk, runner)
  assert reason in result(desk, FIXED)[layer]["reason"]


@pytest.mark.parametrize(
  ("key", "value", "message"),
  [
    ("identity.source_fingerprint", "old", "source_fingerprint is pinned to"),
    ("identity.runtime_fingerprint", "old", "runtime_fingerprint is pinned to"),
    ("profile.model", "huge", "only tiny and reverse"),
    ("work.phases.1.length", 99, "seq_len is 104"),
  ],
)
def test_a_study_that_cannot_run_here_starts_nothing(
  tmp_path, key, value, message
):
  desk = small(tmp_path).edit({key: value}).certify()
  assert message in desk.call("run", code=2).err
  assert not desk.folder.exists()


def test_attest_certifies_only_what_worked(done, tmp_path):
  desk = studies.Desk(tmp_path).edit({"evaluation.checks": ["finite"]})
  manifest = study.load(desk.path)
  runner = Replay(done, ["colocated-serial", "role-transfer"])
  found = study.attest(manifest, runner, desk.folder)
  assert found.modes == ("partitioned-serial", "partitioned-overlap")
  assert [edge.kind for edge in found.edges] == ["rollout-only"]
  items = study.plan(manifest, found)["items"]
  assert [item["status"] for item in items[:4]] == [
    *["supported"] * 3,
    "unsupported",
  ]
  assert "no role-transfer today" in items[3]["reason"]


def test_attest_refuses_a_controller_that_gets_no_signal(done, tmp_path):
  def spoil(run):
    log = run / "metrics/trainer.jsonl"
    log.write_text(log.read_text().replace("queue_depth", "other"))

  desk = studies.Desk(tmp_path)
  found = study.attest(
    study.load(desk.path), Replay(done, spoil=spoil), desk.folder
  )
  assert len(found.edges) == 2
  assert not found.controller
  assert "did not make its moves" in found.failures["controller"]
