"""What the ledger records of a step, and the digests that chain steps."""

import dataclasses
import enum
import hashlib
import struct
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

Array = npt.NDArray[Any]

NO_DIGEST = "0" * 64


class Drop(enum.IntEnum):
  """Why a trajectory was not trained. The numbers are stored in admissions."""

  NONE = 0
  EXCLUDED_WORKER = 1
  QUARANTINED = 2
  ABANDONED_WEIGHTS = 3
  INCOMPLETE_GROUP = 4
  LATE = 5
  NOTHING_SAMPLED = 6
  STALE = 7
  OVERLONG = 8
  ZERO_ADVANTAGE = 9


DROP_NAMES = [drop.name.lower() for drop in Drop]

# Tokens [start, start + length) of a member's sequence lie from `offset` on
# in `row`, which counts on through the step's microbatches. `start` is above 0
# where the tokens before it are shared with the placement before.
PLACEMENT = np.dtype(
  [
    (name, "<i4")
    for name in ("member", "sequence", "row", "offset", "start", "length")
  ]
)

# Copied from the store, so that a run folder can be questioned without it.
LABELS = pa.schema(
  {
    "id": pa.string(),
    "prompt_id": pa.string(),
    "group_id": pa.string(),
    "worker": pa.string(),
    "source": pa.string(),
    "line": pa.int64(),
    "reward": pa.float64(),
    "policy_version": pa.int64(),
    "weights_id": pa.string(),
    "tracking_id": pa.string(),
  }
)


class Members(NamedTuple):
  """The verdicts on the trajectories that a step considered, an entry each.

  Attributes:
    epoch: int32, from 0. A step also accounts for groups that were dropped
      at the very end of the epoch before.
    drop: int8, a `Drop`.
    voted: bool, whether its reward bore on what the step trained.
    advantage: float32; NaN where advantages are per token.
    weight: float32, the `loss_weights` of its sampled tokens.
    truncated: int32, how many of its tokens were cut off.
  """

  epoch: Array
  drop: Array
  voted: Array
  advantage: Array
  weight: Array
  truncated: Array


class Summary(NamedTuple):
  """A step in a few numbers.

  One with no microbatches is no update: it holds the drops that came after the
  stream's last step.
  """

  step: int
  first_batch: int
  microbatches: int
  stream_digest: str
  membership_digest: str


@dataclasses.dataclass(frozen=True)
class Step:
  """A step as the pipeline hands it to the ledger.

  Attributes:
    summary: Its numbers.
    labels: A table with the `LABELS` columns, perhaps of a whole store.
    rows: For each member, its row in `labels`.
    members: The verdicts.
    placements: `PLACEMENT` records, by row and then by offset.
  """

  summary: Summary
  labels: pa.Table
  rows: Array
  members: Members
  placements: Array


def as_placements(table: pa.Table) -> Array:
  """`PLACEMENT` records from a table with those columns."""
  placements = np.empty(len(table), PLACEMENT)
  for name in PLACEMENT.fields or ():
    placements[name] = table[name].to_numpy()
  return placements


def as_matrix(placements: Array) -> Array:
  """The same memory as int32 `[placement, field]`."""
  return placements.view("<i4").reshape(-1, PLACEMENT.itemsize // 4)


def stream_digest(
  previous: str,
  shape: tuple[int, int, int, int],
  placements: Array,
  contents: Array,
  advantages: Array,
  weights: Array,
) -> str:
  """Chains all that decides a step's bytes, without reading a token.

  Args:
    previous: The digest after the step before.
    shape: The step's microbatches, `rows`, `seq_len` and `pad_id`.
    placements: The step's placements.
    contents: For each placement, its trajectory's 16-byte content digest.
    advantages: For each placement, its float32 advantage.
    weights: For each placement, its float32 loss weight.
  """
  digest = hashlib.sha256(bytes.fromhex(previous) + struct.pack("<4q", *shape))
  # A member's number counts dropped members too, so it is left out.
  for array in (as_matrix(placements)[:, 1:], contents, advantages, weights):
    digest.update(array.tobytes())
  return digest.hexdigest()


def membership_digest(previous: str, id_hashes: Array) -> str:
  """Chains the set of a step's trained ids, given as their XXH64 hashes."""
  members = np.sort(id_hashes).astype("<u8", copy=False).tobytes()
  return hashlib.sha256(bytes.fromhex(previous) + members).hexdigest()


def store_fingerprint(id_hashes: Array, contents: Array, labels: Array) -> str:
  """A digest of a fixed store that ignores its order and its shards."""
  order = np.argsort(id_hashes)
  digest = hashlib.sha256()
  for column in (id_hashes, contents, labels):
    digest.update(column[order].tobytes())
  return digest.hexdigest()
