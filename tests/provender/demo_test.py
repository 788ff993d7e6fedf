"""`provender demo`."""

from tests import commands


def test_the_demo_finds_the_sick_worker_and_undoes_it(tmp_path):
  told = commands.call("demo", f"--out={tmp_path}", "--json").json
  blamed = {f.get("worker") for f in told["inspect"]["findings"]} - {None}
  assert blamed == {"rollout-7"}
  assert 0 < told["rewind"]["step"] < told["resume"]["step"]
  assert told["train_on"]["weights_digest"] == told["compare"]["weights_digest"]
  assert told["verify"]["drops"] == {"quarantined": 40}
