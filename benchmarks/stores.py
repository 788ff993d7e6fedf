"""Synthetic rollouts in groups of eight, and stores of them."""

from collections.abc import Iterable, Iterator
import pathlib

import numpy as np

from benchmarks import workloads
import payloads

WORKERS = 16


def rollouts(
  lengths: Iterable[int], seed: int = 0
) -> Iterator[payloads.Trajectory]:
  """Random tokens with log-probs. The first quarter of each is its prompt."""
  rng = np.random.default_rng(seed)
  ids = rng.integers(0, 50000, 1 << 17, np.int32)
  logprobs = -rng.random(1 << 17, np.float32)
  for number, length in enumerate(lengths):
    group, at = number // workloads.GROUP, rng.integers(1 << 16)
    yield payloads.Trajectory(
      id=f"traj_{group:07d}_{number % workloads.GROUP}",
      prompt_id=f"prompt_{group:07d}",
      group_id=f"group_{group:07d}",
      token_ids=ids[at : at + length],
      loss_mask=np.arange(length) >= length // 4,
      logprobs=logprobs[at : at + length],
      reward=float(at % 2),
      policy_version=0,
      worker=f"rollout-{at % WORKERS}",
      source=(f"/data/rollouts/part-{number // 100000}.jsonl", number + 1),
    )


def fill(
  path: pathlib.Path, items: Iterable[payloads.Trajectory]
) -> payloads.Store:
  """A store of those rollouts."""
  store = payloads.Store(path)
  with store.writer() as writer:
    for item in items:
      writer.write(item)
  return store
