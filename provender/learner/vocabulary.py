"""Holds a store's token ids against a model's vocabulary."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from lineage import errors
import payloads
from provender.learner import models


def fitted(store: payloads.Store) -> int:
  """A size for the tiny model: the power of two that holds the store's ids."""
  largest = pc.max(store.index(["max_token_id"])["max_token_id"]).as_py() or 0
  return min(max(16, 1 << largest.bit_length()), models.TINY_MAX_VOCAB)


def require_known_ids(
  store: payloads.Store,
  vocab_size: int,
  *,
  only: Sequence[str] | None = None,
  exclude_workers: Sequence[str] = (),
) -> None:
  """Refuses an id that the model lacks, in the store or in `only` of it."""
  index = store.index(["id", "worker", "source", "line", "max_token_id"])
  wrong = pc.field("max_token_id") >= vocab_size
  wrong &= ~pc.field("worker").isin(pa.array(exclude_workers, pa.string()))
  if only is not None:
    wrong &= pc.field("id").isin(pa.array(only, pa.string()))
  found = index.filter(wrong)
  for row in found[:1].to_pylist():
    where = f"{row['source']}:{row['line']}: " if row["source"] else ""
    raise errors.InputError(
      f"{where}trajectory {row['id']!r} has token id {row['max_token_id']}, "
      f"but the model's vocabulary has {vocab_size} tokens ({len(found)} such "
      "trajectories in all); use the model that sampled them, or leave them out"
    )
