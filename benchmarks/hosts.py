"""A simulation: one process plays the first host of a large cluster."""

import pathlib
import tempfile

from benchmarks import bare
from benchmarks import stores
from benchmarks import timing
from benchmarks import workloads
from provender.cli import report

_TRAJECTORIES = 16384
_ROWS = 1024


def _measure(store, config, hosts):
  own = range(_ROWS // hosts)
  chooser = bare.choose(store, config)
  step = next(bare.plan(chooser, config, own_rows=own))
  seconds = timing.interleaved(
    {
      "plan": lambda: next(bare.plan(chooser, config, own_rows=own)),
      "fill": lambda: timing.exhaust(step.microbatches()),
    }
  )
  tokens = step.origins["total"][
    step.placements["row"] % _ROWS < len(own)
  ].sum()
  width = sum(field.width for field in store.shards()[0].columns)
  return {
    "hosts": hosts,
    "MB read": tokens * width / 1e6,
    "fill, ms": 1000 * seconds["fill"],
    "choose and plan, ms": 1000 * seconds["plan"],
  }


def main():
  workload = workloads.WORKLOADS["math"]
  config = workload.config(_TRAJECTORIES, rows=_ROWS)
  with tempfile.TemporaryDirectory() as folder:
    made = stores.rollouts(workload.lengths(_TRAJECTORIES, 0))
    store = stores.fill(pathlib.Path(folder), made)
    rows = [_measure(store, config, hosts) for hosts in (4, 16, 64, 256)]
  title = f"Simulated: {_TRAJECTORIES} math trajectories a step, {_ROWS} rows"
  report.say(report.table(rows, title))


if __name__ == "__main__":
  main()
