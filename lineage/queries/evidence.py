"""What every query works from: a ledger, checkpoints, and perhaps a store."""

from collections.abc import Callable, Sequence
import dataclasses
import functools
import logging

import pyarrow as pa
import pyarrow.compute as pc

from lineage import errors
from lineage.ledger import checkpoints
from lineage.ledger import history as history_lib
from lineage.ledger import steps

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Evidence:
  """A run, as its files tell it.

  Attributes:
    history: The ledger.
    store_index: Gives columns of the store's index, if there is a store.
    bundled: The item of the one checkpoint, if the run is a bundle.
  """

  history: history_lib.History
  store_index: Callable[[Sequence[str]], pa.Table] | None = None
  bundled: checkpoints.Item | None = None

  @functools.cached_property
  def checkpoints(self) -> dict[int, int]:
    """For the step of each existing checkpoint, the attempt that trained it."""
    if self.bundled:
      return {self.bundled.cursor.step: self.bundled.cursor.attempt}
    history = self.history
    found = checkpoints.find(history.checkpoint_folder)
    if not found and self.has_saved:
      _log.warning("found no checkpoint in %s", history.checkpoint_folder)
    return {
      step: attempt
      for step, attempt in found.items()
      # A rewind that was killed halfway has yet to set these aside.
      if not history.attempts.rewind_past(step, attempt)
    }

  @property
  def has_saved(self) -> bool:
    """Whether the ledger says that a live step's save was begun."""
    trainer_of = self.history.attempts.trainer_of
    return any(trainer_of(s) == by for s, by in self.history.begun_checkpoints)

  def catalog(self, columns: Sequence[str]) -> pa.Table:
    """A row for each known trajectory: the store's, or else the ledger's."""
    columns = list(dict.fromkeys(["id", *columns]))
    if self.store_index is not None:
      return self.store_index(columns)
    if absent := [name for name in columns if name not in steps.LABELS.names]:
      raise errors.InputError(
        f"only the store knows {', '.join(absent)}; give it with --store"
      )
    table = self.history.members(columns).select(columns)
    return table.take(pc.index_in(pc.unique(table["id"]), table["id"]))

  def name(self, node: str, record: history_lib.Record) -> str:
    """A node's id: bare if its step is live, and else with the attempt."""
    return node if self.history.is_live(record) else f"{node}@{record.attempt}"

  def policy_name(self, version: int, attempt: int) -> str:
    """Likewise, for the weights that an attempt trained."""
    live = self.history.attempts.trainer_of(version) == attempt
    return f"policy_v{version}" + ("" if live else f"@{attempt}")

  def policy_parents(self, record: history_lib.Record) -> list[str]:
    """The weights that a step began with, and then its microbatches."""
    before = record.step - 1
    trainer = self.history.attempts.trainer_of(before, record.attempt)
    batches = [self.name(f"batch_{n}", record) for n in record.batches]
    return [self.policy_name(before, trainer), *batches]
