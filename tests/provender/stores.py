"""A small store of rollouts, for the tests of the training commands."""

import json

import numpy as np

import payloads

SHAPE = ["--seq_len=32", "--rows=8", "--groups_per_step=4"]


def records(groups=48, vocab_size=16):
  """Groups of four, with mixed rewards, from four workers."""
  rng = np.random.default_rng(0)
  for number in range(4 * groups):
    length = int(rng.integers(8, 24))
    prompt = np.random.default_rng(number // 4).integers(vocab_size, size=6)
    yield {
      "id": f"t{number}",
      "prompt_id": f"p{number // 4}",
      "group_id": f"g{number // 4}",
      "token_ids": [
        *map(int, [*prompt, *rng.integers(vocab_size, size=length - 6)])
      ],
      "loss_mask": [int(at >= 6) for at in range(length)],
      "logprobs": [-2.75] * length,
      "reward": float(rng.random()),
      "worker": f"w{number % 4}",
    }


def ingest(store, rows):
  """Adds records to a store, through a file beside it."""
  source = store.with_name(f"in{len(list(store.parent.glob('in*')))}.jsonl")
  source.write_text("".join(json.dumps(row) + "\n" for row in rows))
  payloads.ingest(source, store)
  return store
