"""Appends to a run's ledger, as its only writer."""

from collections.abc import Mapping
from concurrent import futures
import contextlib
import dataclasses
import os
import threading
import time
from typing import Any, Self
import uuid

import filelock
import pyarrow as pa

from lineage import envelope
from lineage import errors
from lineage import files
from lineage.ledger import attempts
from lineage.ledger import checkpoints
from lineage.ledger import segments
from lineage.ledger import steps

_SEGMENT_MEMBERS = 1 << 16
_SEGMENT_SECONDS = 30.0


class Writer:
  """Owns a run folder until it is closed. Threads may share it.

  On a local disk it holds a lock that ends with its process. A bucket has no
  such lock: there the newer writer wins, and the older fails at its next
  segment. Opening reads a few segments, however long the run is.

  Attributes:
    attempts: The run's attempts so far.
    setup: What the newest attempt recorded of its config, store and hardware.
    quarantines: Those of all rewinds.
    has_steps: Whether any attempt has recorded a step.
    checkpoint_folder: Where checkpoints go; the next segment records it.
    head: The last durable segment.

  Raises:
    BusyError: Another live process has the run.
  """

  def __init__(self, run: files.Folder):
    self.segments = segments.Segments(run)
    self.attempts = attempts.Attempts(uuid.uuid4().hex[:12])
    self.setup: dict[str, Any] = {}
    self.quarantines: list[attempts.Quarantine] = []
    self.has_steps = False
    self.checkpoint_folder = run.follow(checkpoints.DEFAULT_FOLDER)
    self.head = segments.EMPTY
    self._run = run
    self._mutex = threading.RLock()
    self._pool = futures.ThreadPoolExecutor(1, "provender-ledger")
    self._writing: futures.Future[None] | None = None
    self._failure: BaseException | None = None
    self._begun = self._closed = self._reported = False
    self._pending = _Pending()
    self._lock = _lock(run)
    try:
      self._read_tail()
    except BaseException:
      self._lock.close()
      raise

  def begin(
    self, from_step: int, parent: int, setup: Mapping[str, Any]
  ) -> attempts.Attempt:
    """Starts an attempt that goes on from `parent`'s step `from_step`."""
    if rewind := self.attempts.rewind_past(from_step, parent):
      raise errors.InputError(
        f"the run was rewound to step {rewind.from_step}, so it cannot go on "
        f"from attempt {parent}'s step {from_step}; restore an earlier "
        "checkpoint"
      )
    return self._begin(from_step, parent, setup, None)

  def rewind(self, quarantine: attempts.Quarantine, parent: int) -> None:
    """Goes back to a step of `parent`, and sets later checkpoints aside.

    The record is the commit point: after a kill, the next writer finishes.
    """
    self._begin(quarantine.from_step, parent, self.setup, quarantine)
    self.quarantines.append(quarantine)
    self._finish_rewind()

  def record_step(self, step: steps.Step) -> None:
    """Adds a step. It becomes durable in the background, or at `flush`."""
    with self._mutex:
      self._raise_failure()
      self._pending.steps.append(step)
      self._pending.members += len(step.rows)
      age = time.monotonic() - self._pending.since
      if self._pending.members >= _SEGMENT_MEMBERS or age > _SEGMENT_SECONDS:
        self._wait()  # At most two segments are ever in memory.
        self._writing = self._pool.submit(self._write, self._take())

  def record_losses(self, losses: pa.Table) -> None:
    """Adds rows in the `segments.LOSSES` schema."""
    with self._mutex:
      if self._closed:
        raise errors.InputError(
          "the ledger is closed; record a step's losses before taking the "
          "batch after its last"
        )
      self._pending.losses.append(losses)

  def record_checkpoint(
    self, step: int, directory: files.Location | None
  ) -> segments.Head:
    """Notes a checkpoint in the making, and gives the durable head to cite."""
    with self._mutex:
      if not self._closed:
        if directory is not None:
          self.checkpoint_folder = files.Folder(directory)
        self._pending.checkpoints.append(step)
      return self.flush()

  def flush(self) -> segments.Head:
    """Makes all that was recorded durable."""
    with self._mutex:
      self._wait()
      pending = self._take()
      if pending.steps or pending.losses or pending.checkpoints:
        self._write(pending)
        self._raise_failure()
      return self.head

  def close(self) -> None:
    """Flushes, and lets another process have the run."""
    with self._mutex:
      if self._closed:
        return
      self._closed = True
      with self._lock, self._pool:
        if self._begun and not self._reported:
          self.segments.mark_end(self.flush())

  def __enter__(self) -> Self:
    return self

  def __exit__(self, *_: Any) -> None:
    self.close()

  def _read_tail(self) -> None:
    count = self.segments.count()
    if not count:
      return
    last = self.segments.get(count - 1)
    self.head, self.has_steps = segments.head_of(last), last["has_steps"]
    self.checkpoint_folder = self._run.follow(last["checkpoint_dir"])
    start = self.segments.get(last["attempt_segment"])["start"]
    self.attempts = attempts.Attempts.load(start["run_id"], start["attempts"])
    self.setup = start["setup"]
    for rewind in self.attempts.rewinds:
      fields = self.segments.get(rewind.segment)["start"]["quarantine"]
      self.quarantines.append(attempts.Quarantine(**fields))
    self._finish_rewind()

  def _finish_rewind(self) -> None:
    newest = self.attempts.all[-1]
    if newest.rewind:
      folder = self.checkpoint_folder
      checkpoints.set_aside(folder, newest.from_step, newest.number)

  def _begin(
    self,
    from_step: int,
    parent: int,
    setup: Mapping[str, Any],
    quarantine: attempts.Quarantine | None,
  ) -> attempts.Attempt:
    attempt = attempts.Attempt(
      number=len(self.attempts.all) + 1,
      parent=parent,
      from_step=from_step,
      segment=self.flush().segment + 1,
      rewind=quarantine is not None,
    )
    self.attempts = dataclasses.replace(
      self.attempts, all=[*self.attempts.all, attempt]
    )
    self.setup = dict(setup)
    start = {
      "run_id": self.attempts.run_id,
      "attempts": self.attempts.all,
      "setup": self.setup,
      "quarantine": quarantine and vars(quarantine),
    }
    self._write(_Pending(start=start))
    self._raise_failure()
    self._begun = True
    return attempt

  def _take(self) -> "_Pending":
    pending, self._pending = self._pending, _Pending()
    return pending

  def _wait(self) -> None:
    if self._writing is not None:
      futures.wait([self._writing])
    self._raise_failure()

  def _raise_failure(self) -> None:
    # A segment was lost, so nothing after it may be recorded or cited.
    if self._failure is not None:
      self._reported = True
      raise self._failure

  def _write(self, pending: "_Pending") -> None:
    try:
      self.has_steps |= any(s.summary.microbatches for s in pending.steps)
      attempt = self.attempts.all[-1]
      fields = {
        "time": time.time(),
        "attempt": attempt.number,
        "attempt_segment": attempt.segment,
        "has_steps": self.has_steps,
        "checkpoint_dir": self._run.refer_to(self.checkpoint_folder),
        "start": pending.start,
        "checkpoints": pending.checkpoints,
        **segments.encode_steps(pending.steps),
      }
      if pending.losses:
        losses = pa.concat_tables(pending.losses).combine_chunks()
        fields["losses"] = envelope.pack_table(losses)
      self.head = self.segments.append(self.head, fields)
    except BaseException as error:
      self._failure = error


_Steps = list[steps.Step]


@dataclasses.dataclass
class _Pending:
  """What the next segment will hold."""

  start: Mapping[str, Any] | None = None
  steps: _Steps = dataclasses.field(default_factory=list)
  losses: list[pa.Table] = dataclasses.field(default_factory=list)
  checkpoints: list[int] = dataclasses.field(default_factory=list)
  members: int = 0
  since: float = dataclasses.field(default_factory=time.monotonic)


def _lock(run: files.Folder) -> contextlib.ExitStack:
  held = contextlib.ExitStack()
  if run.is_local:
    os.makedirs(run.url, exist_ok=True)
    lock = filelock.FileLock(run.locate(".lock"), timeout=0, thread_local=False)
    try:
      held.enter_context(lock)
    except filelock.Timeout:
      raise errors.BusyError(
        f"{run} is in use by a live run; stop that one (or close its "
        "iterator), or choose another run_dir"
      ) from None
  return held
