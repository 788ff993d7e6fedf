"""The store as its users see it."""

from collections.abc import Iterator, Sequence
import functools
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from lineage import errors
from lineage import files
from payloads import display
from payloads import trajectory
from payloads.store import log
from payloads.store import shard
from payloads.store import shard_files
from payloads.store import writer


class Store:
  """A folder of trajectories that many processes can add to at once.

  Every read sees the commits made up to that moment. The folder is created
  by the first write.

  Args:
    location: A path, or an fsspec URL such as `gs://bucket/rollouts`.
    cache_dir: Where a bucket's shards are kept while in use; by default the
      system's temporary folder.
    cache_bytes: The most that is kept there, beyond the steps in flight.
  """

  def __init__(
    self,
    location: files.Location | files.Folder,
    *,
    cache_dir: files.Location | None = None,
    cache_bytes: int = 8 << 30,
  ):
    self.folder = files.Folder(location)
    self.log = log.Log(self.folder)
    self.files = shard_files.ShardFiles(self.folder, cache_dir, cache_bytes)
    self._cache: Any = {"cache_dir": cache_dir, "cache_bytes": cache_bytes}
    self._tip = writer.Tip(self.log)

  def writer(
    self, *, tokenizer: log.Tokenizer | None = None, shard_bytes: int = 32 << 20
  ) -> writer.Writer:
    """Opens a transaction, which buffers at most about `shard_bytes`."""
    return writer.Writer(self.files.folder, self._tip, tokenizer, shard_bytes)

  def seal(self) -> None:
    """Ends the store for good: followers finish and writers are refused."""
    with self._tip.lock:
      while not self.sealed:
        self.log.append(log.Commit(self._tip.next_number, seals=True))

  @property
  def sealed(self) -> bool:
    """Whether `seal` has been called, by anyone."""
    self._tip.catch_up()
    return self._tip.sealed

  @property
  def tokenizer(self) -> log.Tokenizer | None:
    """What tokenized the store's text, if any was ingested as text."""
    used = (commit.tokenizer for commit in self.log.read())
    return next(filter(None, used), None)

  def shards(self) -> list[shard.Shard]:
    """The committed shards, in order of arrival."""
    return [entry for commit in self.log.read() for entry in commit.shards]

  def require_shards(self) -> list[shard.Shard]:
    """As `shards`, for a caller that cannot do without data."""
    if entries := self.shards():
      return entries
    raise errors.InputError(
      f"the store {self.folder} is empty or does not exist; check the path, "
      "or fill it with `provender ingest`"
    )

  def index(self, columns: Sequence[str] | None = None) -> pa.Table:
    """A row for each trajectory, in order of arrival. It reads no tokens.

    Args:
      columns: Names from docs/storage.md; by default all of the index. Asking
        for `metadata` or `lineage`, which are JSON text, reads the shards.
    """
    names = list(shard.INDEX.names if columns is None else columns)
    if set(names) <= set(shard.INDEX.names):
      tables = [entry.index(names) for entry in self.shards()]
    else:
      tables = [
        # `take` copies, so that the table keeps no shard mapped.
        shard.details(entry, data).select(names).take(pa.arange(0, count))
        for entry, data, count in self._opened()
      ]
    return pa.concat_tables(tables or [shard.ROW.empty_table().select(names)])

  def __iter__(self) -> Iterator[trajectory.Trajectory]:
    for entry, data, _ in self._opened():
      yield from shard.trajectories(entry, data, shard.details(entry, data))

  def __getitem__(self, trajectory_id: str) -> trajectory.Trajectory:
    for entry in self.shards():
      row = pc.index(entry.index(["id"])["id"], trajectory_id).as_py()
      if row >= 0:
        data = self.files.open_verified(entry)
        found = shard.details(entry, data).slice(row, 1)
        return next(shard.trajectories(entry, data, found))
    raise KeyError(trajectory_id)

  def __contains__(self, trajectory_id: str) -> bool:
    self._tip.catch_up()
    return trajectory_id in self._tip.contents

  def __len__(self) -> int:
    return sum(entry.trajectories for entry in self.shards())

  def __bool__(self) -> bool:
    return True

  def __reduce__(self) -> tuple[Any, ...]:
    return functools.partial(Store, **self._cache), (self.folder,)

  def __repr__(self) -> str:
    return f"Store({self.folder.url!r})"

  def _repr_html_(self) -> str:
    return display.store(self)

  def _opened(self) -> Iterator[tuple[shard.Shard, pa.Buffer, int]]:
    entries = self.shards()
    for at, entry in enumerate(entries):
      self.files.fetch_ahead(entries[at : at + 8])
      yield entry, self.files.open_verified(entry), entry.trajectories
