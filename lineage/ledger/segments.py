"""The ledger's files. docs/storage.md describes them."""

from collections.abc import Iterator, Mapping, Sequence
import itertools
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lineage import envelope
from lineage import errors
from lineage import files
from lineage.ledger import steps

_SEGMENT = envelope.Format("provender.ledger", 1)
_END = envelope.Format("provender.ledger_end", 1)

LOSSES = pa.schema(
  {
    "step": pa.int64(),
    "id": pa.string(),
    "loss": pa.float32(),
    "logprob_gap": pa.float32(),
  }
)

Segment = dict[str, Any]


class Head(NamedTuple):
  """A segment's number and digest, which vouch for all segments before it."""

  segment: int
  digest: str


EMPTY = Head(-1, steps.NO_DIGEST)


def head_of(segment: Segment) -> Head:
  """The head of the ledger that ends with this segment."""
  return Head(segment["number"], segment["sha256"].hex())


class Segments:
  """The chain of segments in a run folder.

  A chain cannot show that its tail was cut off, so a writer that closes also
  leaves a marker in `ledger_ends/` that cites the head.
  """

  def __init__(self, run: files.Folder):
    self.folder = run / "ledger"
    self._ends = run / "ledger_ends"

  def count(self) -> int:
    """How many segments there should be."""
    names = self.folder.list() + self._ends.list()
    return max(envelope.numbers(names), default=-1) + 1

  def locate(self, number: int) -> str:
    """What errors call a segment."""
    return f"ledger segment {self.folder.locate(envelope.numbered(number))}"

  def get(self, number: int) -> Segment:
    """One segment, checked against its own digest."""
    return self._open(number, self.folder.read(envelope.numbered(number)))

  def check(self, head: Head, cited_by: str) -> None:
    """Refuses a ledger that does not hold the cited segment."""
    if head_of(self.get(head.segment)) != head:
      raise errors.CorruptError(
        f"{self.locate(head.segment)} is not the one that {cited_by} cites: "
        "it was rewritten, or belongs to another run"
      )

  def read(self, after: Head, stop: int) -> Iterator[Segment]:
    """The segments that follow a head, below `stop`, checked as a chain."""
    numbers = range(after.segment + 1, stop)
    names = [envelope.numbered(number) for number in numbers]
    for number, data in zip(numbers, self.folder.read_all(names), strict=True):
      segment = self._open(number, data)
      if segment["previous"] != after.digest:
        raise self._broken_link(number)
      after = head_of(segment)
      yield segment

  def audit(self) -> Iterator[errors.CorruptError]:
    """Every fault in the chain and its end markers, not only the first."""
    previous: str | None = EMPTY.digest
    for number in range(self.count()):
      try:
        segment = self.get(number)
      except errors.CorruptError as error:
        previous = None
        yield error
        continue
      if previous not in (None, segment["previous"]):
        yield self._broken_link(number)
      previous = head_of(segment).digest
    for number in envelope.numbers(self._ends.list()):
      name = envelope.numbered(number)
      try:
        marker = _END.open(self._ends.read(name), self._ends.locate(name))
        self.check(Head(number, marker["digest"]), self._ends.locate(name))
      except errors.CorruptError as error:
        yield error

  def append(self, after: Head, fields: Mapping[str, Any]) -> Head:
    """Writes the next segment, which only one process can do."""
    number = after.segment + 1
    data = _SEGMENT.seal({"number": number, "previous": after.digest, **fields})
    try:
      self.folder.create(envelope.numbered(number), data)
    except FileExistsError:
      raise errors.BusyError(
        f"{self.locate(number)} was written by another process, which has "
        "taken over this run; give each run its own run_dir"
      ) from None
    return Head(number, envelope.digest_of(data))

  def mark_end(self, head: Head) -> None:
    """Records that the ledger reaches at least this far."""
    marker = _END.seal({"digest": head.digest})
    self._ends.create(envelope.numbered(head.segment), marker)

  def _open(self, number: int, data: bytes | None) -> Segment:
    segment = _SEGMENT.open(data, self.locate(number))
    if segment["number"] != number:
      raise errors.CorruptError(
        f"{self.locate(number)} holds segment {segment['number']}: the files "
        "were reordered; restore their names"
      )
    return segment

  def _broken_link(self, number: int) -> errors.CorruptError:
    return errors.CorruptError(
      f"{self.locate(number)} does not follow from "
      f"{envelope.numbered(number - 1)}: one of the two was rewritten"
    )


def encode_steps(recorded: Sequence[steps.Step]) -> dict[str, Any]:
  """The fields of a segment that hold these steps."""
  if not recorded:
    return {"steps": []}
  labels = []
  for _, run in itertools.groupby(recorded, lambda step: id(step.labels)):
    same = list(run)
    rows = np.concatenate([step.rows for step in same])
    labels.append(same[0].labels.select(steps.LABELS.names).take(rows))
  members = pa.concat_tables(table.cast(steps.LABELS) for table in labels)
  for name in steps.Members._fields:
    values = np.concatenate([getattr(step.members, name) for step in recorded])
    members = members.append_column(name, pa.array(values))
  placements = np.concatenate([step.placements for step in recorded])
  return {
    "steps": [
      {
        **step.summary._asdict(),
        "members": len(step.rows),
        "placements": len(step.placements),
      }
      for step in recorded
    ],
    "members": envelope.pack_table(members.combine_chunks()),
    "placements": envelope.pack_table(
      pa.table(
        {name: placements[name] for name in steps.PLACEMENT.fields or ()}
      )
    ),
  }
