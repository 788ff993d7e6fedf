"""A checkpoint's lineage item, and the checkpoints in a folder, without JAX."""

from collections.abc import Mapping
import dataclasses
from typing import Any, Self

from lineage import context
from lineage import envelope
from lineage import files
from lineage.ledger import segments
from lineage.ledger import steps

ITEM_NAME = "lineage"
ITEM_FILE = "lineage.msgpack"
DEFAULT_FOLDER = "./checkpoints"
SET_ASIDE = "set_aside"

_ITEM = envelope.Format("provender.checkpoint", 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cursor:
  """A place between two steps of the stream, the same on every host.

  Attributes:
    step: The last finished step.
    batch: The number of the next microbatch.
    epoch: The epoch that the next step starts in, from 0.
    group: How many groups of that epoch are behind.
    generation: When following, the rewinds before `step` was admitted.
    attempt: The attempt that recorded `step`; 0 without a ledger.
    stream_digest: The digest of the stream up to `step`.
    membership_digest: Likewise, of the trajectories in each step.
    stored: How many of the store's trajectories the run has seen.
    store_fingerprint: A digest of those; empty before the store is opened.
  """

  step: int = 0
  batch: int = 0
  epoch: int = 0
  group: int = 0
  generation: int = 0
  attempt: int = 0
  stream_digest: str = steps.NO_DIGEST
  membership_digest: str = steps.NO_DIGEST
  stored: int = 0
  store_fingerprint: str = ""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Item:
  """What a checkpoint says of the data that made it.

  Attributes:
    context: The context of `policy_v{n}`.
    cursor: Where the stream goes on, with the store's fingerprint.
    head: The ledger's head, or None for a pipeline without a run folder.
    config: The pipeline's settings.
    config_fingerprint: A digest of those that a resume may not change.
  """

  context: context.LineageContext
  cursor: Cursor
  head: segments.Head | None
  config: Mapping[str, Any]
  config_fingerprint: str

  def to_bytes(self) -> bytes:
    """The item as a sealed msgpack map."""
    head = self.head and self.head._asdict()
    return _ITEM.seal({**dataclasses.asdict(self), "head": head})

  @classmethod
  def from_bytes(cls, data: bytes | None, where: str) -> Self:
    """The inverse of `to_bytes`. `where` names the file in errors."""
    fields = _ITEM.open(data, where)
    return cls(
      context=context.LineageContext.from_dict(fields["context"]),
      cursor=Cursor(**fields["cursor"]),
      head=fields["head"] and segments.Head(**fields["head"]),
      config=fields["config"],
      config_fingerprint=fields["config_fingerprint"],
    )


def committed_steps(folder: files.Folder) -> list[int]:
  """The steps whose checkpoints Orbax has committed, in order."""
  found = _step_folders(folder)
  if folder.is_local:
    return found
  # A bucket cannot rename a folder, so Orbax commits with a marker there.
  markers = folder.read_all([f"{step}/commit_success.txt" for step in found])
  return [s for s, mark in zip(found, markers, strict=True) if mark is not None]


def read_item(folder: files.Folder, step: int) -> Item:
  """The lineage item of that step's checkpoint."""
  name = f"{step}/{ITEM_NAME}/{ITEM_FILE}"
  return Item.from_bytes(folder.read(name), folder.locate(name))


def find(folder: files.Folder) -> dict[int, int]:
  """For each committed checkpoint's step, the attempt that trained it."""
  found = committed_steps(folder)
  names = [f"{step}/{ITEM_NAME}/{ITEM_FILE}" for step in found]
  return {
    step: _ITEM.open(data, folder.locate(name))["cursor"]["attempt"]
    for step, name, data in zip(
      found, names, folder.read_all(names), strict=True
    )
    # Retention may be deleting it, or was killed while it did.
    if data is not None
  }


def set_aside(folder: files.Folder, after_step: int, rewind: int) -> None:
  """Moves later checkpoints to `set_aside/attempt_{rewind}/`."""
  for step in reversed(_step_folders(folder)):
    if step > after_step:
      folder.move(str(step), f"{SET_ASIDE}/attempt_{rewind}/{step}")


def _step_folders(folder: files.Folder) -> list[int]:
  return sorted(int(name) for name in folder.list() if name.isdecimal())
