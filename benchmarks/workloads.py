"""The seeded sequence lengths on which packers are compared."""

from collections.abc import Callable
import dataclasses

import numpy as np
import numpy.typing as npt

import assembler

ROWS = 8
GROUP = 8
STEP_SIZES = (512, 4096)


@dataclasses.dataclass(frozen=True)
class Workload:
  """Lengths from `draw`, clipped to `shortest..seq_len`."""

  seq_len: int
  shortest: int
  draw: Callable[[np.random.Generator, int], npt.NDArray[np.number]]

  def lengths(self, count: int, seed: int) -> npt.NDArray[np.int64]:
    drawn = self.draw(np.random.default_rng(seed), count)
    return np.clip(drawn, self.shortest, self.seq_len).astype(np.int64)

  def config(self, count: int, **settings) -> assembler.Config:
    """For steps of `count` trajectories."""
    settings = {"rows": ROWS, "groups_per_step": count // GROUP} | settings
    return assembler.Config(seq_len=self.seq_len, **settings)


WORKLOADS = {
  "math": Workload(4096, 32, lambda rng, n: rng.lognormal(np.log(600), 0.8, n)),
  "agent": Workload(
    16384, 256, lambda rng, n: rng.lognormal(np.log(4000), 0.7, n)
  ),
  "short": Workload(2048, 32, lambda rng, n: rng.integers(32, 257, n)),
  "hard": Workload(4096, 1024, lambda rng, n: rng.integers(1024, 2049, n)),
}
