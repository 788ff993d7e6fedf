"""The contract of a study: its manifest, its gating and its plan."""

import json
import subprocess
import sys

import pytest

from provender import study
from provender.study import matrix
from provender.study import schema
from tests import commands
from tests import studies


@pytest.fixture
def desk(tmp_path):
  return studies.Desk(tmp_path)


def statuses(desk):
  items = desk.call("plan", "--json").json["items"]
  return {i["id"].split("/")[0]: (i["status"], i["reason"]) for i in items}


def reversed_keys(value):
  if isinstance(value, dict):
    return {key: reversed_keys(value[key]) for key in reversed(value)}
  return list(map(reversed_keys, value)) if isinstance(value, list) else value


def test_the_hash_ignores_order_spacing_aliases_and_defaults(desk):
  desk.edit({"matrix.arms.0.max_staleness": 0})
  desk.edit({"matrix.arms.0.execution_mode": "colocated-serial"})
  digest = desk.hash()
  desk.edit({"matrix.arms.0.execution_mode": "serial-colocated"})
  desk.edit({"timing.timeout_s": 300, "study_hash": digest})
  del desk.manifest["work"]["splits"]
  desk.path.write_text(json.dumps(reversed_keys(desk.manifest), indent=7))
  assert desk.hash() == digest
  desk.edit({"matrix.seeds": [0, 1, 3]})
  assert f"study_hash is '{digest}'" in desk.call("validate", code=2).err


def test_version_1_hashes_as_it_always_has(desk):
  pins = ["identity.reward_fingerprint", "identity.runtime_fingerprint"]
  desk.edit(dict.fromkeys([*pins, "profile.data_revision"], "a"))
  assert desk.hash() == (
    "8361351da72d680e5e409aa30627956cb9787deda1ae59073968a4447214e377"
  )


@pytest.mark.parametrize(
  ("key", "value", "message"),
  [
    ("schema_version", 2, "schema_version is 2"),
    ("surprise", 1, "unknown field `surprise`"),
    ("matrix.arms.0.schedule", [], "unknown field `schedule`"),
    ("matrix.arms.0.name", "../up", "$.matrix.arms[0].name"),
    ("matrix.arms.0.name", "sweep", "matrix.arms has 'sweep' 2 times"),
    ("matrix.arms.0.config", "none", "no config 'none'"),
    ("matrix.arms.0.execution_mode", "partitioned-serial", "allows staleness"),
    ("matrix.arms.0.execution_mode", "serial-colocated", "allows staleness"),
    ("matrix.arms.2.schedule.0.after_update", 3, "each resize is timed"),
    ("matrix.arms.3.controller.wait_low", 0.9, "hysteresis"),
    ("matrix.scenarios", ["storm"], "'storm'"),
    ("matrix.seeds", [1, 1], "matrix.seeds has 1 2 times"),
    ("matrix.seeds", [True], "$.matrix.seeds[0]"),
    ("work.phases.0.updates", 13, "work.phases sum to 29"),
    ("work.phases.0.delay_s", float("nan"), "$.work.phases[0].delay_s"),
    ("work.splits.test", "held_out", "must be disjoint"),
    ("profile.samples_per_group", 7, "global_batch, which is 48"),
    ("timing.warmup_updates", 5, "measured_updates is 29"),
    ("resources.device_ids", ["a"], "device_ids has 1 entries"),
    ("resources.edges.0.to", "none", "no config 'none'"),
    ("evaluation.checks", ["vibes"], "'vibes'"),
    ("evaluation.min_seeds", 1, "$.evaluation.min_seeds"),
    ("mode", "formal", "source_fingerprint, model_revision, pool_id"),
  ],
)
def test_a_contradiction_is_refused_by_name(desk, key, value, message):
  desk.edit({key: value})
  assert message in desk.call("validate", code=2).err


@pytest.mark.parametrize(
  "data", [b"", b"[]", b"\xff\xfe\xff", b'{"mode": 1, "mode": 2}', b"[" * 10**5]
)
def test_what_is_no_manifest_is_bad_input_and_is_kept(desk, data):
  desk.path.write_bytes(data)
  for action in ("example", "validate", "attest", "plan", "run", "report"):
    assert str(desk.path) in desk.call(action, code=2).err
  assert desk.path.read_bytes() == data


@pytest.mark.parametrize(
  "key",
  [
    *(f"identity.{k}_fingerprint" for k in ("source", "reward", "runtime")),
    *("profile.model_revision", "profile.data_revision"),
    *("resources.pool_id", "resources.device_ids"),
    *("evaluation.min_reward", "evaluation.max_reward_drop"),
    *("evaluation.min_speedup", "evaluation.method"),
  ],
)
def test_only_calibration_allows_unresolved_values(desk, key):
  pins = ["identity.source_fingerprint", "profile.model_revision"]
  desk.edit(dict.fromkeys([*pins, "resources.pool_id"], "1f3a"))
  desk.edit({"mode": "formal"}).call("validate")
  refusal = desk.edit({key: "unresolved"}).call("validate", code=2)
  assert f"demands {key.split('.')[1]}" in refusal.err
  desk.edit({"mode": "calibration"}).call("validate")
  desk.edit({"mode": "formal", "profile.data_revision": "main"})
  assert "can move" in desk.call("validate", code=2).err


@pytest.mark.parametrize(
  ("target", "kinds"),
  [
    ((2, 1, 1), {"same-shape-restore"}),
    ((2, 2, 0), {"rollout-only", "standby-scale"}),
    ((3, 1, 0), {"trainer-dp", "standby-scale"}),
    ((1, 2, 1), {"role-transfer"}),
    ((1, 3, 0), {"standby-scale"}),
  ],
)
def test_an_edge_s_kind_must_fit_its_change(desk, target, kinds):
  split = dict(zip(("trainer", "rollout", "standby"), target, strict=True))
  desk.edit({"resources.configs.3": {"name": "x", **split}})
  for kind in schema.EdgeKind.__args__:
    desk.edit({"resources.edges.0": {"from": "t2r1", "to": "x", "kind": kind}})
    desk.call("validate", code=0 if kind in kinds else 2)


@pytest.mark.parametrize(
  ("split", "reason"),
  [
    ({"trainer": 0, "rollout": 5}, "no trainer"),
    ({"trainer": 5, "rollout": 0}, "no rollout"),
    ({"trainer": 1, "rollout": 1}, "total of 2"),
    ({"trainer": 4, "rollout": 1}, "cannot divide 6 rows"),
  ],
)
def test_an_illegal_config_stays_listed(desk, split, reason):
  desk.edit({"resources.pool_size": 5, "resources.device_ids": "unresolved"})
  desk.edit({"resources.configs.3": {"name": "x", **split}})
  desk.edit({"matrix.arms.1.configs": ["x"]}).certify()
  assert reason in desk.call("validate", "--json").json["configs"][3]["reason"]
  status, why = statuses(desk)["sweep@x"]
  assert status == "unsupported"
  assert reason in why


def test_with_no_attestation_nothing_runs(desk):
  assert {s for s, _ in statuses(desk).values()} == {"blocked_dependency"}
  for action, code in (("plan", 0), ("run", 1), ("report", 1)):
    assert "provender study attest" in desk.call(action, code=code).out
  assert not (desk.folder / "runs").exists()


@pytest.mark.parametrize("attested", [None, "", "unresolved", "another"])
@pytest.mark.parametrize("pinned", ["unresolved", "this"])
def test_a_doubtful_fingerprint_supports_nothing(desk, pinned, attested):
  desk.edit({"identity.runtime_fingerprint": pinned})
  desk.certify(runtime_fingerprint=attested)
  assert {s for s, _ in statuses(desk).values()} == {"blocked_dependency"}


def test_each_item_needs_its_own_capabilities(desk):
  def held(**changes):
    desk.certify(**changes)
    return {n: s for n, (s, _) in statuses(desk).items() if s != "supported"}

  blocked, edges = "blocked_dependency", desk.manifest["resources"]["edges"]
  assert held() == {}
  assert len(held(modes=["partitioned-serial"])) == 5
  assert held(controller=False) == {"automatic": blocked}
  assert held(edges=edges[:1]) == {"scheduled": blocked}
  assert held(edges=edges[1:]) == {"automatic": blocked}
  failed = held(controller=False, failures={"controller": "no metrics"})
  assert failed == {"automatic": "unsupported"}
  desk.edit({"matrix.arms.2.schedule.0.config": "t2r1"})
  assert held() == {"scheduled": "unsupported"}


def test_an_edge_is_certified_for_its_splits_not_its_names(desk):
  desk.certify()
  desk.edit(
    {"resources.configs.1": {"name": "t1r3", "trainer": 3, "rollout": 1}}
  )
  assert statuses(desk)["scheduled"][0] == "blocked_dependency"


def test_the_alias_holds_in_an_attestation(desk):
  desk.edit({"matrix.arms.0.max_staleness": 0, "profile.rows": 12})
  desk.edit({"matrix.arms.0.execution_mode": "colocated-serial"})
  desk.certify(modes=["serial-colocated"])
  assert statuses(desk)["fixed"][0] == "supported"
  desk.edit({"profile.rows": 6})  # Colocated, the trainer has all 4 devices.
  assert statuses(desk)["fixed"][0] == "unsupported"


def test_the_plan_costs_the_supported_items(desk):
  desk.certify(controller=False)
  plan = desk.call("plan", "--json").json
  assert list(plan["counts"].values()) == [12, 0, 3]
  # 13 s to start, 28 updates of 0.06 s, and 16 with 3 waits of 0.1 s in turn.
  assert plan["items"][0]["estimated_seconds"] == pytest.approx(19.48)
  assert plan["estimated_seconds"] == pytest.approx(3 * 87.12)
  desk.edit({"timing.estimated_update_s": "unresolved"})
  assert desk.call("plan", "--json").json["estimated_device_hours"] is None


def test_work_depends_on_scenario_and_seed_alone(desk):
  desk.edit({"matrix.scenarios": schema.Scenario.__args__})
  manifest = study.load(desk.path)
  work = {}
  for item in matrix.items(manifest, None):
    trial = matrix.trial(manifest, item)
    mine = (trial.seed, trial.split, trial.updates, tuple(trial.loads))
    assert work.setdefault((item.scenario, item.seed), mine) == mine
  assert len(set(work.values())) == 15


def test_only_attest_and_run_start_anything(desk):
  program = f"""
import subprocess, sys
from provender.cli import main
subprocess.Popen.__init__ = None
for action in ("example", "validate", "plan", "report"):
  main.run(["study", action, "--study={desk.path}"])
sys.exit(any(name in sys.modules for name in ("jax", "grain", "numba")))
"""
  subprocess.run(
    [sys.executable, "-c", program], env=commands.environment(), check=True
  )
  assert (desk.folder / "report.md").exists()
