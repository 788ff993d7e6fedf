"""Adds trajectories to a store, all of a flush or none of it."""

import collections
from collections.abc import Iterable, Iterator
import contextlib
import threading
from typing import Any, Self

import pyarrow as pa

from lineage import errors
from lineage import files
from payloads import fields
from payloads import trajectory
from payloads import tunix
from payloads.store import log
from payloads.store import shard

_Layout = tuple[fields.Field, ...]
_IDENTITY = ("id", "digest", "label_digest")
_ROW_BYTES = 4096  # About what Python spends on a buffered row's labels.


class Tip:
  """What the commits so far demand of the next. A store's writers share it."""

  def __init__(self, commits: log.Log):
    self.log = commits
    self.lock = threading.RLock()
    self.next_number = 0
    self.contents: dict[str, int] = {}
    self.layout: _Layout | None = None
    self.tokenizer: log.Tokenizer | None = None
    self.sealed = False

  def catch_up(self) -> None:
    """Reads the commits that were made since the last call."""
    with self.lock:
      if not self.next_number:
        for old in self.log.read():
          self.apply(old)
      while new := self.log.get(self.next_number):
        self.apply(new)

  def apply(
    self, commit: log.Commit, contents: dict[str, int] | None = None
  ) -> None:
    """Moves past the next commit. Its writer has its `contents` at hand."""
    if contents and not self.contents:
      self.contents = contents  # A first ingest's may be too large to copy.
    self.contents.update(contents or {})
    for entry in commit.shards:
      if contents is None:
        self.contents.update(_contents(entry.index(_IDENTITY)))
      self.layout = _shared_layout(entry.columns)
    self.tokenizer = self.tokenizer or commit.tokenizer
    self.sealed |= commit.seals
    self.next_number = commit.number + 1


class Writer:
  """A transaction on a store, from `Store.writer`. Use it in one thread.

  Readers see nothing until `flush`, and then all that was written before it.
  Leaving the `with` block flushes. Leaving it by an exception discards what
  was written since the last flush.

  Attributes:
    added: How many new trajectories it has taken.
    duplicates: How many it passed over because the store had them already.
    tokenizer: Recorded with the next flush; a store accepts only one.
  """

  _layout: _Layout | None
  _rows: dict[_Layout, list[shard.Row | shard.Block]]
  _base: int

  def __init__(
    self,
    shards: files.Folder,
    tip: Tip,
    tokenizer: log.Tokenizer | None,
    shard_bytes: int,
  ):
    self.added = 0
    self.duplicates = 0
    self.tokenizer = tokenizer
    self._shards = shards
    self._tip = tip
    self._shard_bytes = shard_bytes
    self._closed = False
    self._reset()
    tip.catch_up()
    self._check_store()

  @property
  def layout(self) -> _Layout | None:
    """The per-token fields that every trajectory must have, once one is in."""
    return self._layout or self._tip.layout

  def __contains__(self, trajectory_id: str) -> bool:
    return (
      trajectory_id in self._contents or trajectory_id in self._tip.contents
    )

  def use_tokenizer(self, tokenizer: log.Tokenizer) -> None:
    """Sets `tokenizer`, or refuses one with another vocabulary."""
    _check_tokenizer(tokenizer, self.tokenizer or self._tip.tokenizer)
    self.tokenizer = self.tokenizer or tokenizer

  def write(self, item: trajectory.Trajectory | tunix.Payload) -> bool:
    """Adds a trajectory or a Tunix payload, and returns whether it was new.

    Raises:
      InputError: Its id is taken by other content, or its per-token fields
        are not those of the rest of the store. The writer stays usable.
    """
    if self._closed:
      raise errors.InputError("the writer is closed; open another")
    if tunix.is_payload(item):
      item = tunix.as_trajectory(item)
    if not isinstance(item, trajectory.Trajectory):
      raise errors.InputError(
        f"a store takes Trajectory objects, not {type(item).__name__}"
      )
    row = shard.describe(item)
    name = row.labels["id"]
    content = _content(row.labels["digest"], row.labels["label_digest"])
    known = self._contents.get(name, self._tip.contents.get(name))
    if known == content:
      self.duplicates += 1
      return False
    if known is not None:
      raise _clash(item.origin, name)
    columns = tuple(row.arrays)
    if columns not in self._rows:
      layout = _shared_layout(columns)
      _check_layout(item.origin, layout, self.layout)
      self._layout = layout
    self._contents[name] = content
    self.added += 1
    self._buffer(row, _ROW_BYTES + len(row.labels["metadata"] or ""))
    return True

  def write_block(self, block: shard.Block) -> bool:
    """Takes a block that is all new or all known, and returns whether it did.

    Any other is left for `write`, which can tell its trajectories apart.
    """
    contents = dict(_contents(block.labels))
    columns, count = tuple(block.arrays), len(block.labels)
    if self._closed or len(contents) < count or columns != self.layout:
      return False
    if contents.items() <= self._tip.contents.items():
      self.duplicates += count
      return True
    known = (self._contents.keys(), self._tip.contents.keys())
    if not all(names.isdisjoint(contents.keys()) for names in known):
      return False
    self._layout = columns
    self._contents.update(contents)
    self.added += count
    self._buffer(block, 2 * block.labels.nbytes)
    return True

  def flush(self) -> None:
    """Makes everything written so far durable and visible, at once.

    After a `RetryableError` or a full disk, it can be called again.
    """
    self._stage()
    with self._tip.lock:
      while self._staged:
        self._rebase()
        if not self._staged:
          break
        self._in_doubt = True
        commit = log.Commit(self._base, self._staged, self.tokenizer)
        if self._tip.log.append(commit):
          self._tip.apply(commit, self._contents)
          break
    self._reset()

  def close(self) -> None:
    """Flushes, or discards if that fails, and ends the writer."""
    try:
      self.flush()
    finally:
      self._discard()

  def __enter__(self) -> Self:
    return self

  def __exit__(self, error_type: type[BaseException] | None, *_: Any) -> None:
    if error_type is None:
      self.close()
    else:
      self._discard()

  def _reset(self) -> None:
    self._rows = collections.defaultdict(list)
    self._buffered = 0
    self._staged: list[shard.Shard] = []
    self._contents: dict[str, int] = {}
    self._layout = None
    # Whether a commit of the staged shards may have landed unacknowledged.
    self._in_doubt = False
    self._base = self._tip.next_number

  def _buffer(self, rows: shard.Row | shard.Block, label_bytes: int) -> None:
    self._rows[tuple(rows.arrays)].append(rows)
    self._buffered += label_bytes + sum(a.nbytes for a in rows.arrays.values())
    if self._buffered >= self._shard_bytes:
      self._stage()

  def _stage(self) -> None:
    """Writes the buffered rows as shards that no commit names yet."""
    for columns in list(self._rows):
      entry, data = shard.build(self._rows[columns])
      self._shards.create(entry.name, data)
      self._staged.append(entry)
      del self._rows[columns]
    self._buffered = 0

  def _rebase(self) -> None:
    """Holds the staged shards against what others committed meanwhile."""
    self._tip.catch_up()
    if self._in_doubt:
      self._forget_landed()
      if not self._staged:
        return
      # Until a commit has that number, a request that timed out may take it.
      self._in_doubt = self._tip.next_number == self._base
    self._check_store()
    _check_layout("the flush", self._layout or (), self._tip.layout)
    if not self._tip.contents.keys().isdisjoint(self._contents):
      trimmed = map(self._without_duplicates, self._staged)
      self._staged = [entry for entry in trimmed if entry is not None]
    self._base = self._tip.next_number

  def _forget_landed(self) -> None:
    """Unstages the shards of a commit that succeeded but raised."""
    commit = self._tip.log.get(self._base)
    landed = {entry.name for entry in commit.shards} if commit else set()
    self._staged = [e for e in self._staged if e.name not in landed]

  def _without_duplicates(self, entry: shard.Shard) -> shard.Shard | None:
    is_new = []
    for name, content in _contents(entry.index(_IDENTITY)):
      known = self._tip.contents.get(name)
      if known not in (None, content):
        raise _clash("another writer was first", name)
      is_new.append(known is None)
    self.added -= is_new.count(False)
    self.duplicates += is_new.count(False)
    if not any(is_new):
      self._shards.remove(entry.name)
      return None
    return entry.with_index(entry.index().filter(pa.array(is_new)))

  def _check_store(self) -> None:
    if self._tip.sealed:
      raise errors.InputError(
        f"{self._tip.log.folder} ends with a seal, so the store takes no more "
        "trajectories; write to another store"
      )
    _check_tokenizer(self.tokenizer, self._tip.tokenizer)

  def _discard(self) -> None:
    self._closed = True
    # An uncommitted shard is harmless, so tidying up must hide no error. A
    # bucket may yet apply a request that timed out, so its shards stay.
    if self._shards.is_local or not self._in_doubt:
      with contextlib.suppress(OSError, errors.ProvenderError):
        self._forget_landed()
        for entry in self._staged:
          self._shards.remove(entry.name)
    self._reset()


def _content(digest: bytes, label_digest: int) -> int:
  return int.from_bytes(digest) ^ label_digest


def _contents(index: pa.Table) -> Iterator[tuple[str, int]]:
  ids, digests, labels = index.select(_IDENTITY).to_pydict().values()
  return zip(ids, map(_content, digests, labels), strict=True)


def _shared_layout(columns: Iterable[fields.Field]) -> _Layout:
  """The fields that a whole store must agree on."""
  return tuple(field for field in columns if field != fields.ADVANTAGES)


def _check_layout(origin: str, ours: _Layout, rest: _Layout | None) -> None:
  if rest is None or ours == rest:
    return
  faults = [f"has no {field}" for field in rest if field not in ours]
  faults += [f"has {field}" for field in ours if field not in rest]
  raise errors.InputError(
    f"{origin}: the trajectory {' and '.join(faults)}, unlike the others in "
    "the store; give a per-token field for all trajectories or for none"
  )


def _check_tokenizer(
  ours: log.Tokenizer | None, theirs: log.Tokenizer | None
) -> None:
  if ours and theirs and ours.fingerprint != theirs.fingerprint:
    raise errors.InputError(
      f"the store's text was tokenized by {theirs.name}, and {ours.name} has "
      "another vocabulary; use the first tokenizer or another store"
    )


def _clash(origin: str, name: str) -> errors.InputError:
  return errors.InputError(
    f"{origin}: id {name!r} is already taken by a trajectory with other "
    "content; give each trajectory its own id"
  )
