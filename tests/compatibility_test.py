"""What users wrote and stored against a release keeps working."""

import importlib
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import assembler
from lineage import telemetry
import payloads
from provender import audit
from tests import commands
from tests import rollouts

# Names are only ever added here.
PUBLIC = {
  "lineage": """
    BusyError CorruptError InputError LineageContext LineageEvent
    ProvenderError RetryableError
  """,
  "lineage.telemetry": """
    ArtifactRef Event EventReader EventWriter MetricsLogger MetricsReader
    Provenance RunState Series Sink TrackerRef Worker open_sinks
    read_run_state
  """,
  "lineage.checks": "Bounds Gate History Outcome PolicyMetrics Verdict",
  "payloads": """
    Ingested RLTrainerPayload Source Store Trajectory Writer decode encode
    export ingest inspect load_tokenizer
  """,
  "assembler": """
    Checkpointer Config LineageItem PaddedBatchAssembler Pipeline
    PipelineIterator SequencePackedBatchAssembler TunixBatchAssembler
    attention_mask config_from_flags define_flags dump replay to_tunix
    token_logprobs unpack
  """,
  "provender.audit": "Run verify",
  "provender.dashboard": "Server",
  "provender.study": """
    Attestation Execution LocalRunner Manifest Runner Runtime Trial attest
    load plan report run study_hash
  """,
  "provender.learner.packing": "pack",
  "provender.learner.training": "train",
  "provender.learner.scoring": "score",
  "provender.learner.settings": "Cluster Job Learner",
  "provender.live.fleet": "Fleet Role run",
  "provender.live.plan": "CONFIG Plan",
}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_public_names(name):
  module, names = importlib.import_module(name), PUBLIC[name].split()
  assert [n for n in names if not hasattr(module, n)] == []
  assert sorted(getattr(module, "__all__", names)) == sorted(names)


def test_workers_and_queries_import_no_accelerator_library():
  program = """
import sys, lineage.checks, lineage.telemetry, payloads
import provender.audit, provender.cli.main, provender.dashboard, provender.study
assert not {"grain", "jax", "numba"} & set(sys.modules)
"""
  subprocess.run(
    [sys.executable, "-c", program], env=commands.environment(), check=True
  )


@pytest.fixture
def v1(tmp_path, monkeypatch):
  with zipfile.ZipFile(commands.ROOT / "tests/fixtures/v1.zip") as archive:
    archive.extractall(tmp_path)
  monkeypatch.chdir(tmp_path)
  return tmp_path


def test_v1_files_open_whole(v1):
  stored = list(payloads.Store("store"))
  assert (len(stored), stored[-1].metadata) == (36, {"n": 1})
  assert stored[0].lineage.events[0].component == "engine.dispatch"
  assert payloads.decode((v1 / "message.msgpack").read_bytes()) == stored[0]
  for run, steps in [("fixed", 3), ("follow", 2)]:
    books = audit.verify(run, store="store")
    assert (books["problems"], books["steps"]) == ([], steps)
    for step in range(1, steps + 1):
      batches = assembler.replay(run, step, store="store")
      assert sum(b.loss_weights.sum() for b in batches) == pytest.approx(1)
  worst = audit.Run("follow", store="store").trace("policy_v2")["trajectories"]
  assert worst[0]["loss"] == 0.5
  assert telemetry.read_run_state("fixed").state == "completed"
  reader = telemetry.MetricsReader("fixed")
  reader.refresh()
  assert reader.series("data/tokens").live.tolist() == [False, True] * 3


def test_a_v1_run_resumes_into_the_pinned_plan(v1):
  result = commands.call(
    *("pack", "--store=store", "--run_dir=fixed", "--json", "--share_prefixes"),
    *("--seq_len=24", "--rows=2", "--groups_per_step=2"),
  ).json
  assert result["membership_digest"] == (
    "6e14df8b9bbbecddd6824f9d3ac945c946880bdbdd6dafcdb3491038f6e4da57"
  )
  # A better planner may change this one, and must say so to users.
  assert result["stream_digest"] == (
    "56140ddd6089e0067a44152754a7ed5a926eaaecc05bf828386aa5fa89f78a33"
  )


def test_a_v1_follower_resumes_with_its_state(v1):
  config = assembler.Config(
    seq_len=24, rows=2, groups_per_step=2, follow=True, group_size=3
  )
  pipeline = assembler.Pipeline("store", config, run_dir="follow")
  with assembler.Checkpointer(pipeline) as checkpoints:
    state, batches = checkpoints.restore({"updates": np.zeros(2)})
    assert state["updates"].tolist() == [2, 2]
    assert list(rollouts.ids_by_step(batches)) == [3, 4, 5, 6]
  assert audit.verify("follow")["trained"] == 36
