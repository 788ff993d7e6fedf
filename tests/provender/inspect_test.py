from tests import commands
from tests.payloads import rollouts


def test_it_names_a_worker_and_still_exits_with_0(tmp_path):
  garbage = {"token_ids": [5] + [0] * 40, "loss_mask": [0] + [1] * 40}
  rollouts.read(
    tmp_path,
    rollouts.record(worker="[red]w0", logprobs=..., reward=0, **garbage),
    rollouts.record(worker="w1", logprobs=...),
  )
  found = commands.call("inspect", tmp_path / "store0", "--json").json
  counts = "trajectories sequences groups mixed_groups tokens sampled_tokens"
  assert [found[key] for key in counts.split()] == [2, 2, 1, 1, 46, 43]
  assert [f["worker"] for f in found["findings"] if "worker" in f] == [
    "[red]w0"
  ]
  assert "of [red]w0 have" in commands.call("inspect", tmp_path / "store0").out


def test_an_empty_store_is_an_error(tmp_path):
  assert "is empty" in commands.call("inspect", tmp_path, code=2).err
