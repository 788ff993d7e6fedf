"""examples/launcher.py, as its docstring says to run it."""

import subprocess
import sys

import payloads
from provender import audit
from tests import commands


def test_trains_from_a_flagfile(tmp_path):
  with payloads.Store(tmp_path / "rollouts").writer() as writer:
    for number in range(12):
      right = number % 2
      item = payloads.Trajectory(
        prompt_id=number // 2,
        token_ids=[1, 2 + right],
        loss_mask=[0, 1],
        reward=right,
      )
      writer.write(item)

  done = subprocess.run(
    [
      sys.executable,
      commands.ROOT / "examples/launcher.py",
      f"--flagfile={commands.ROOT}/examples/launcher.flags",
      "--seq_len=8",
      "--store=rollouts",
      "--run_dir=run",
    ],
    cwd=tmp_path,
    env=commands.environment(JAX_NUM_CPU_DEVICES="2"),
    capture_output=True,
    text=True,
    timeout=300,
  )
  assert done.returncode == 0, done.stderr
  _, first, second = done.stdout.splitlines()
  assert float(second.split()[-1]) < float(first.split()[-1])
  history = audit.Run(tmp_path / "run").history
  config = history.config(history.records[0])
  assert (config["advantage"], config["seq_len"]) == ("drgrpo", 8)
  assert (tmp_path / "run/checkpoints/2").is_dir()
