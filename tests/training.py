"""A user's loop whose state counts updates, and meshes to run it on."""

import jax
import numpy as np

import assembler


def sharding(shape, spec=("data",), devices=None):
  count = int(np.prod(shape))
  grid = np.array(devices or jax.devices()[:count]).reshape(shape)
  mesh = jax.sharding.Mesh(grid, ("data", "model")[: len(shape)])
  return jax.NamedSharding(mesh, jax.P(*spec))


def train(store, config, run_dir, *, until=None, every=1, **options):
  """Resumes and trains. Past `until` it stops with no further checkpoint."""
  pipeline = assembler.Pipeline(store, config, run_dir=run_dir, **options)
  seen = []
  with assembler.Checkpointer(pipeline, every=every) as checkpoints:
    _, batches = checkpoints.restore(None)
    for batch in batches:
      seen.append(batch)
      if batch.ends_step:
        checkpoints.save(None, batch)
        if until is not None and batch.step >= until:
          break
  return seen
