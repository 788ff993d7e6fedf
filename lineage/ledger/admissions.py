"""The write-once log of which groups each step of a followed store takes."""

from collections.abc import Sequence
import contextlib
import dataclasses
import hashlib

from lineage import envelope
from lineage import errors
from lineage import files

_FORMAT = envelope.Format("provender.admission", 1)


@dataclasses.dataclass(frozen=True)
class Admission:
  """All that timing decided about one step.

  Attributes:
    step: The step.
    commits: How many of the store's commits had been read.
    store_fingerprint: A digest of those.
    groups: Each group taken, by the ordinal of its first member.
    bars: For each of their members, a `steps.Drop` that timing gave it.
    floor: No trajectory that arrived before this one is left waiting.
    waiting: From there on, a zlib-compressed bitmap of those that are.
  """

  step: int
  commits: int
  store_fingerprint: str
  groups: Sequence[int]
  bars: bytes
  floor: int
  waiting: bytes


def chain(fingerprint: str, shard_digest: str) -> str:
  """A followed store's fingerprint, after one more shard. It starts empty."""
  return hashlib.sha256((fingerprint + shard_digest).encode()).hexdigest()


class Admissions:
  """Files `admissions/G/STEP.msgpack`, where G counts the rewinds so far.

  A rewind so voids the admissions past its step without touching a file.
  """

  def __init__(self, run: files.Folder):
    self.folder = run / "admissions"

  def places(self) -> list[tuple[int, int]]:
    """The generation and step of every admission, void ones too."""
    return [
      (int(name), step)
      for name in filter(str.isdecimal, self.folder.list())
      for step in envelope.numbers((self.folder / name).list())
    ]

  def locate(self, generation: int, step: int) -> str:
    """What errors call an admission."""
    return self.folder.locate(f"{generation}/{envelope.numbered(step)}")

  def get(self, generation: int, step: int) -> Admission | None:
    """That admission, or None if it has not been made."""
    name = f"{generation}/{envelope.numbered(step)}"
    data = self.folder.read(name)
    if data is None:
      return None
    where = self.folder.locate(name)
    fields = _FORMAT.open(data, where)
    if fields["step"] != step:
      raise errors.CorruptError(f"{where} holds step {fields['step']}")
    return Admission(*(fields[f.name] for f in dataclasses.fields(Admission)))

  def put(self, generation: int, admission: Admission) -> None:
    """Makes an admission durable, unless its step has one already."""
    name = f"{generation}/{envelope.numbered(admission.step)}"
    with contextlib.suppress(FileExistsError):
      self.folder.create(name, _FORMAT.seal(vars(admission)))

  def missing(self, generation: int, step: int) -> errors.CorruptError:
    """The error for an admission that a recorded step needs."""
    where = self.locate(generation, step)
    return errors.CorruptError(f"{where} is missing; restore it from a copy")
