"""Times contenders side by side, so that their ratios mean something."""

from collections.abc import Callable, Mapping
import gc
import statistics
import time


def interleaved(
  contenders: Mapping[str, Callable[[], object]],
  rounds: int = 5,
  clock: Callable[[], float] = time.process_time,
) -> dict[str, float]:
  """Each one's median seconds, taking turns, after a round to warm up.

  The default clock counts the CPU time of all threads, so work that is moved
  to the background still counts.
  """
  seconds = {name: [] for name in contenders}
  for _ in range(rounds + 1):
    for name, contender in contenders.items():
      began = clock()
      contender()
      seconds[name].append(clock() - began)
  return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def exhaust(items) -> None:
  """Takes every item and keeps none, as a training loop does."""
  for _ in items:
    pass


def settle() -> None:
  """Keeps the collector from charging anyone for the benchmark's own data."""
  gc.collect()
  gc.freeze()
