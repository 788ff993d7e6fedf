"""Ingest of token-level JSONL, against a bare `json.loads` of its lines.

python -m benchmarks.ingest
"""

from collections.abc import Callable
import json
import pathlib
import shutil
import subprocess
import sys
import tempfile
import time

import numpy as np

import payloads

_TOKENS = 2_400_000
_REPEATS = 3


def write_rollouts(path: pathlib.Path, length: int, count: int) -> None:
  """Records whose last 60% is sampled, with log-probs as float32 prints."""
  rng = np.random.default_rng(0)
  mask = np.arange(length) >= 0.4 * length
  with path.open("w") as file:
    for number in range(count):
      logprobs = -rng.exponential(size=length).astype(np.float32)
      record = {
        "id": f"t{number}",
        "prompt_id": f"p{number // 8}",
        "worker": f"w{number % 16}",
        "policy_version": 0,
        "reward": float(rng.integers(2)),
        "token_ids": rng.integers(150_000, size=length).tolist(),
        "loss_mask": mask.astype(int).tolist(),
        "logprobs": np.where(mask, logprobs, 0).tolist(),
      }
      print(json.dumps(record), file=file)


def _seconds(work: Callable[[pathlib.Path], None], path: pathlib.Path) -> float:
  start = time.process_time()
  work(path)
  return time.process_time() - start


def _parse(path: pathlib.Path) -> None:
  with path.open("rb") as file:
    for line in file:
      json.loads(line)


def _ingest(path: pathlib.Path) -> None:
  payloads.ingest(path, path.with_suffix(".store"))
  shutil.rmtree(path.with_suffix(".store"))


def _peak_mib(path: pathlib.Path) -> int:
  """The most memory that a process of its own needs to ingest the file."""
  program = (
    "import payloads, sys; payloads.ingest(*sys.argv[1:]); "
    "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
  )
  store = path.with_suffix(".store")
  printed = subprocess.check_output(
    [sys.executable, "-c", program, path, store]
  )
  shutil.rmtree(store)
  return int(printed) >> 10


def main() -> None:
  """Prints the best of a few runs in CPU time, and then peak memory."""
  with tempfile.TemporaryDirectory() as folder:
    path = pathlib.Path(folder, "rollouts.jsonl")
    print("tokens a record  json.loads  ingest  ratio")
    for length in (120, 500, 2000, 16000):
      write_rollouts(path, length, _TOKENS // length)
      runs = [
        (_seconds(_parse, path), _seconds(_ingest, path))
        for _ in range(_REPEATS)
      ]
      bare, ours = np.min(runs, axis=0)
      print(f"{length:15}  {bare:9.2f}s  {ours:5.2f}s  {bare / ours:5.2f}")
    print("tokens a record  file MiB  peak MiB")
    for length in (120, 2000):
      for scale in (1, 10):
        write_rollouts(path, length, scale * _TOKENS // length)
        print(
          f"{length:15}  {path.stat().st_size >> 20:8}  {_peak_mib(path):8}"
        )


if __name__ == "__main__":
  main()
