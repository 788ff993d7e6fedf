"""What shared prefixes save in rows, and in a real model's training step.

The second part needs `smollm2/rollouts.jsonl` under `PROVENDER_TEST_DATA`.
"""

import os
import pathlib
import tempfile

import numpy as np

import assembler
from benchmarks import stores
from lineage import telemetry
import payloads
from provender.cli import report
from provender.learner import settings
from provender.learner import training

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_STEPS = 2


def _rows(folder):
  """64 groups of a 2,000-token prompt and eight completions of 250."""
  made = (
    payloads.Trajectory(
      prompt_id=f"p{group}",
      token_ids=np.repeat([group, member], [2000, 250]),
      loss_mask=np.arange(2250) >= 2000,
      reward=member,
    )
    for group in range(64)
    for member in range(8)
  )
  store = stores.fill(folder / "long", made)
  for seq_len in (4096, 8192, 16384):
    shape = {"seq_len": seq_len, "rows": 1, "groups_per_step": 64}
    plain, shared = (
      len(
        list(
          assembler.Pipeline(
            store, assembler.Config(**shape, share_prefixes=on)
          )
        )
      )
      for on in (False, True)
    )
    yield {
      "seq_len": seq_len,
      "rows": plain,
      "shared": shared,
      "ratio": plain / shared,
    }


def _step_seconds(folder, shared):
  """The same steps either way. The first one compiles, and is left out."""
  config = assembler.Config(
    seq_len=512, rows=1, groups_per_step=6, share_prefixes=shared
  )
  run = folder / f"run{shared}"
  job = settings.Job(
    store=folder / "real", run_dir=run, config=config, steps=_STEPS
  )
  training.train(job, settings.Learner(model=_MODEL))
  reader = telemetry.MetricsReader(run)
  reader.refresh()
  return reader.series("perf/step_time").value[1:].mean()


def main():
  with tempfile.TemporaryDirectory() as path:
    folder = pathlib.Path(path)
    report.say(report.table(_rows(folder), "Long prompts"))
    if data := os.environ.get("PROVENDER_TEST_DATA"):
      payloads.ingest([f"{data}/smollm2/rollouts.jsonl"], folder / "real")
      plain, shared = (_step_seconds(folder, on) for on in (False, True))
      row = {"plain, s": plain, "shared, s": shared, "ratio": plain / shared}
      report.say(report.table([row], f"A training step of {_MODEL}"))


if __name__ == "__main__":
  main()
