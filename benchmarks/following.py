"""Publishing to a live store and polling it, with few shards seen and many."""

import pathlib
import tempfile
import time

import assembler
from assembler.choose import follow
from assembler.choose import verdicts
from benchmarks import stores
from benchmarks import timing
from benchmarks import workloads
from lineage.ledger import checkpoints
import payloads
from provender.cli import report

_POLLS = 1000


def _caught_up(path, shards):
  """A follower that has taken every shard, and the last publishes' seconds."""
  store = payloads.Store(path)
  config = assembler.Config(
    seq_len=256,
    rows=8,
    groups_per_step=10,
    follow=True,
    group_size=workloads.GROUP,
  )
  took = []
  with store.writer() as writer:
    for count, item in enumerate(
      stores.rollouts([128] * shards * workloads.GROUP), 1
    ):
      writer.write(item)
      if not count % workloads.GROUP:
        began = time.perf_counter()
        writer.flush()
        took.append(time.perf_counter() - began)
  steps = iter(
    follow.Follower(store, config, [], checkpoints.Cursor(), None, True)
  )
  while not isinstance(next(steps), verdicts.Starved):
    pass
  return steps, sorted(took[-100:])[50]


def main():
  with tempfile.TemporaryDirectory() as folder:
    ready = {
      n: _caught_up(pathlib.Path(folder, str(n)), n) for n in (100, 10_000)
    }
    seconds = timing.interleaved(
      {
        shards: lambda steps=steps: [next(steps) for _ in range(_POLLS)]
        for shards, (steps, _) in ready.items()
      }
    )
  rows = [
    {
      "shards": n,
      "a poll, us": 1e6 * seconds[n] / _POLLS,
      "a publish, ms": 1000 * publish,
    }
    for n, (_, publish) in ready.items()
  ]
  report.say(report.table(rows))


if __name__ == "__main__":
  main()
