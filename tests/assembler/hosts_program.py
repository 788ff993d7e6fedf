"""One of two processes in `hosts_test`; it prints what it saw as JSON."""

import dataclasses
import json
import pathlib
import sys

import jax
import numpy as np

import assembler
import lineage
import payloads
from tests import training

CONFIG = assembler.Config(
  seq_len=24, rows=4, groups_per_step=4, share_prefixes=True
)
LAYOUTS = {
  "data": ([4], ["data"], [0, 1, 2, 3]),
  "permuted": ([4], ["data"], [3, 0, 2, 1]),
  "model axis across hosts": ([2, 2], ["data"], [0, 2, 1, 3]),
  "sequence across hosts": ([2, 2], ["data", "model"], [0, 2, 1, 3]),
}


def on_mesh(name):
  shape, spec, order = LAYOUTS[name]
  return training.sharding(shape, spec, [jax.devices()[n] for n in order])


def equal_parts(store, config, sharding, **options):
  """Whether each local shard of each batch is that part of the host's batch."""
  placed = assembler.Pipeline(store, config, sharding=sharding, **options)
  matches = [
    np.array_equal(shard.data, whole.arrays()[name][shard.index])
    for batch, whole in zip(
      placed, assembler.Pipeline(store, config), strict=True
    )
    for name, array in batch.arrays().items()
    for shard in array.addressable_shards
  ]
  return len(matches) > 50 and all(matches)


def refusal(store, config, **options):
  try:
    list(assembler.Pipeline(store, config, sharding=on_mesh("data"), **options))
  except lineage.ProvenderError as error:
    return str(error)
  return None


def opened_shards(folder):
  store = payloads.Store(folder / "one_each")
  config = dataclasses.replace(CONFIG, seq_len=6, groups_per_step=8)
  list(assembler.Pipeline(store, config, sharding=on_mesh("permuted")))
  return sorted(store.files._held)


def main(folder, address, count, number):
  jax.distributed.initialize(
    address,
    int(count),
    int(number),
    coordinator_bind_address=address,
    cluster_detection_method="deactivate",
  )
  store, me = folder / "store", jax.process_index()
  follow = dataclasses.replace(CONFIG, follow=True, group_size=3)
  seen = {name: equal_parts(store, CONFIG, on_mesh(name)) for name in LAYOUTS}
  seen["follow"] = equal_parts(
    store, follow, on_mesh("data"), run_dir=folder / "run"
  )
  batch = next(
    iter(assembler.Pipeline(store, CONFIG, sharding=on_mesh("permuted")))
  )
  whole = next(iter(assembler.Pipeline(store, CONFIG)))
  ours, theirs = (assembler.unpack(b, b.token_ids) for b in (batch, whole))
  seen["unpack"] = all(np.array_equal(ours[k], theirs[k]) for k in theirs)
  seen["opened"] = opened_shards(folder)
  seen["config"] = refusal(store, dataclasses.replace(CONFIG, seed=me))
  seen["store"] = refusal(folder / ["store", "one_each"][me], CONFIG)
  seen["missing"] = refusal(folder / ["store", "nowhere"][me], CONFIG)
  print(json.dumps(seen))


if __name__ == "__main__":
  main(pathlib.Path(sys.argv[1]), *(a.partition("=")[2] for a in sys.argv[2:]))
