"""Reads a whole ledger, as Arrow tables."""

from collections.abc import Iterable, Sequence
import dataclasses
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lineage import envelope
from lineage import errors
from lineage import files
from lineage.ledger import attempts
from lineage.ledger import segments
from lineage.ledger import steps

_MEMBERS = pa.schema(
  [
    *steps.LABELS,
    ("epoch", pa.int32()),
    ("drop", pa.int8()),
    ("voted", pa.bool_()),
    ("advantage", pa.float32()),
    ("weight", pa.float32()),
    ("truncated", pa.int32()),
  ]
)
_PLACEMENTS = pa.schema(dict.fromkeys(steps.PLACEMENT.fields or (), pa.int32()))


@dataclasses.dataclass(frozen=True)
class Record:
  """A recorded step, live or abandoned. See `steps.Summary`.

  Attributes:
    number: Its place among all the records, and the tables' `record` column.
    time: When its segment was written.
    members: Where its rows lie in its segment's table of members.
    placements: Likewise, in the table of placements.
  """

  number: int
  attempt: int
  segment: int
  time: float
  step: int
  first_batch: int
  microbatches: int
  stream_digest: str
  membership_digest: str
  members: slice
  placements: slice

  @property
  def batches(self) -> range:
    """The numbers of its microbatches."""
    return range(self.first_batch, self.first_batch + self.microbatches)


class History:
  """All that a ledger holds, with its hash chain checked.

  Args:
    run: The run folder.
    until: The head and step of a checkpoint, to see the run as it stood then.

  Attributes:
    until: As given.
    records: Every recorded step, in the order of recording.
    live: The records that are not abandoned, by step.
    attempts: The run's attempts.
    setups: For each attempt by number, its config, store and hardware.
    quarantines: Those of all rewinds.
    begun_checkpoints: The `(step, attempt)` of each checkpoint that was begun.
    head: The last segment read.
  """

  def __init__(
    self, run: files.Folder, until: tuple[segments.Head, int] | None = None
  ):
    self.run = run
    self.records: list[Record] = []
    self.live: dict[int, Record] = {}
    self.attempts = attempts.Attempts("")
    self.setups: dict[int, dict[str, Any]] = {}
    self.quarantines: list[attempts.Quarantine] = []
    self.begun_checkpoints: set[tuple[int, int]] = set()
    self.head = segments.EMPTY
    self._chain = segments.Segments(run)
    self._segments: list[segments.Segment] = []
    self.until = until
    self.refresh()
    if not self._segments:
      raise errors.InputError(
        f"{run} has no ledger; give the run_dir of a pack, train or rl run"
      )
    if until:
      self._chain.check(until[0], "the checkpoint")

  def refresh(self) -> bool:
    """Reads the segments written since, and returns whether there were any."""
    stop = self.until[0].segment + 1 if self.until else self._chain.count()
    fresh = list(self._chain.read(self.head, stop))
    for segment in fresh:
      self._add(segment)
    if fresh:
      trainer_of = self.attempts.trainer_of
      self.live = {
        r.step: r for r in self.records if trainer_of(r.step) == r.attempt
      }
      self._keep_last_drops()
    return bool(fresh)

  @property
  def setup(self) -> dict[str, Any]:
    """The newest attempt's config, store and hardware."""
    return self.setups[len(self.setups)]

  @property
  def store_folder(self) -> files.Folder:
    """Where the store was at the newest attempt."""
    return self.run.follow(self.setup["store"])

  @property
  def checkpoint_folder(self) -> files.Folder:
    """Where the run's checkpoints go."""
    return self.run.follow(self._segments[-1]["checkpoint_dir"])

  @property
  def last_step(self) -> int:
    """The last live step that trained anything, or 0."""
    return max((s for s, r in self.live.items() if r.microbatches), default=0)

  def find(self, step: int, attempt: int | None = None) -> Record | None:
    """The live record of a step, or the one that an attempt made."""
    if attempt is None:
      return self.live.get(step)
    key = step, attempt
    return next((r for r in self.records if (r.step, r.attempt) == key), None)

  def config(self, record: Record) -> dict[str, Any]:
    """The settings that a step was made with."""
    config: dict[str, Any] = self.setups[record.attempt]["config"]
    return config

  def digests_before(self, record: Record) -> tuple[str, str]:
    """The stream and membership digests that a step's own are chained to."""
    before = self.records[record.number - 1] if record.number else None
    if before is not None and before.attempt == record.attempt:
      return before.stream_digest, before.membership_digest
    setup = self.setups[record.attempt]
    return setup["stream_digest"], setup["membership_digest"]

  def is_live(self, record: Record) -> bool:
    """Whether the step counts as trained, rather than abandoned."""
    return self.live.get(record.step) is record

  def members(
    self, columns: Sequence[str], records: Iterable[Record] | None = None
  ) -> pa.Table:
    """A row for each trajectory that a step considered.

    Args:
      columns: Names from `steps.LABELS` and `steps.Members`.
      records: The steps, by default all, abandoned ones included.

    Returns:
      Those columns, with `record` and the row's `member` number in its step.
    """
    table, numbers = self._table("members", _MEMBERS, columns, records)
    return table.append_column("member", pa.array(numbers))

  def placements(
    self, records: Iterable[Record], columns: Sequence[str] = _PLACEMENTS.names
  ) -> pa.Table:
    """The `steps.PLACEMENT` columns of those steps, with `record`."""
    return self._table("placements", _PLACEMENTS, columns, records)[0]

  def losses(self, record: Record | None = None) -> pa.Table:
    """What the learner recorded for one step, or for all, with `attempt`."""
    schema = segments.LOSSES.append(pa.field("attempt", pa.int64()))
    tables = [schema.empty_table()]
    for segment in self._segments[record.segment if record else 0 :]:
      if record and segment["attempt"] != record.attempt:
        break
      if "losses" in segment:
        table = envelope.unpack_table(segment["losses"])
        attempt = pa.repeat(segment["attempt"], len(table))
        tables.append(table.append_column("attempt", attempt))
        if record and pc.min(table["step"]).as_py() > record.step:
          break
    losses = pa.concat_tables(tables)
    if record is None:
      return losses
    return losses.filter(pc.equal(losses["step"], record.step))

  def _keep_last_drops(self) -> None:
    """Resuming a finished run does not undo the drops past its last step."""
    last, rewinds = self.last_step, self.attempts.rewinds
    trainer = self.attempts.trainer_of
    for record in self.records:
      if (
        (record.step, record.microbatches) == (last + 1, 0)
        and trainer(last, record.attempt) == trainer(last)
        and all(rewind.number < record.attempt for rewind in rewinds)
      ):
        self.live[record.step] = record

  def _add(self, segment: segments.Segment) -> None:
    attempt = segment["attempt"]
    if start := segment["start"]:
      self.attempts = attempts.Attempts.load(start["run_id"], start["attempts"])
      self.setups[attempt] = start["setup"]
      if start["quarantine"]:
        self.quarantines.append(attempts.Quarantine(**start["quarantine"]))
    members = placements = slice(0, 0)
    for step in segment["steps"]:
      if self.until and step["step"] > self.until[1]:
        break
      members = slice(members.stop, members.stop + step["members"])
      placements = slice(placements.stop, placements.stop + step["placements"])
      self.records.append(
        Record(
          number=len(self.records),
          attempt=attempt,
          segment=segment["number"],
          time=segment["time"],
          **{**step, "members": members, "placements": placements},
        )
      )
    self.begun_checkpoints.update(
      (step, attempt) for step in segment["checkpoints"]
    )
    self._segments.append(segment)
    self.head = segments.head_of(segment)

  def _table(
    self,
    name: str,
    schema: pa.Schema,
    columns: Sequence[str],
    records: Iterable[Record] | None,
  ) -> tuple[pa.Table, steps.Array]:
    """Some records' rows of one table, and each row's place in its record."""
    chosen = self.records if records is None else list(records)
    spans = [getattr(record, name) for record in chosen]
    tables = [schema.empty_table().select(columns)]
    unpacked = -1
    for record, span in zip(chosen, spans, strict=True):
      if record.segment != unpacked:
        unpacked = record.segment
        whole = envelope.unpack_table(self._segments[unpacked][name], columns)
      tables.append(whole[span])
    sizes = np.array([span.stop - span.start for span in spans], np.int64)
    numbers = np.array([record.number for record in chosen], np.int32)
    table = pa.concat_tables(tables)
    table = table.append_column("record", pa.array(np.repeat(numbers, sizes)))
    firsts = np.repeat(np.cumsum(sizes) - sizes, sizes)
    return table, (np.arange(len(table)) - firsts).astype(np.int32)
