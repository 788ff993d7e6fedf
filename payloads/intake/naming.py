"""The ids and groups of records that bring none.

A derived id is `SOURCE/DIGEST`, and `SOURCE/DIGEST-N` for the Nth repeat of a
record in its source. Line numbers play no part, and nor does the way in which
a source is cut into files.
"""

import collections
from collections.abc import Collection, Mapping
import functools
import posixpath
import sys
from typing import Any

import pyarrow.compute as pc
import xxhash

from lineage import errors
from payloads import trajectory
from payloads.intake import sources
from payloads.readers import episode
from payloads.store import store as stores
from payloads.store import writer as writers


class Namer:
  """Names the trajectories of one ingest, file after file."""

  def __init__(
    self,
    store: stores.Store,
    writer: writers.Writer,
    source_name: str | None,
    urls: Collection[str],
  ):
    self.derived_groups = False
    self._store = store
    self._writer = writer
    self._source_name = source_name
    self._urls = urls
    self._scope: str | None = None
    self._url = self._file_name = ""
    self._same_files: set[str] | None = None
    self._repeats: collections.Counter[str] = collections.Counter()
    self._groups: dict[str, str] = {}

  def open(self, url: str, file_name: str) -> None:
    """Starts on the next file."""
    self._url, self._file_name = url, file_name
    self._scope = self._source_name
    self._same_files = None
    self._repeats.clear()

  def name(
    self, item: trajectory.Trajectory, raw: episode.Episode, key: str
  ) -> tuple[str, str]:
    """A trajectory's id and group. `key` is its group within the source."""
    content = ""
    if self._scope is None or item.id is None:
      content = _content(item, raw)
      self._scope = self._scope or f"{self._file_name}@{content[:12]}"
    self.derived_groups |= item.group_id is None
    group = item.group_id or sys.intern(f"{self._scope}/{key}")
    if item.id is None:
      return self._derive_id(f"{self._scope}/{content}", item.source), group
    if item.group_id is None:
      # A given id holds across files, so a copy under another name is no clash.
      if item.id in self._writer:
        earlier = self._groups.get(item.id) or self._stored_groups[item.id]
        group = earlier if earlier.endswith(f"/{key}") else group
      else:
        self._groups[item.id] = group
    return item.id, group

  def _derive_id(self, stem: str, source: trajectory.Source | None) -> str:
    """The first number of this content that no other line has claimed."""
    if self._source_name and self._same_files is None:
      self._same_files = {self._url, *self._moved_from(stem)}
    if source and self._same_files:  # The store will know it by this file.
      self._same_files.add(source.file)
    while True:
      repeat = self._repeats[stem]
      self._repeats[stem] += 1
      name = f"{stem}-{repeat}" if repeat else stem
      if (
        self._same_files is None
        or name not in self._writer
        or self._stored_files.get(name, ("", 0))[0] in self._same_files
      ):
        return name

  def _moved_from(self, stem: str) -> list[str]:
    """Files ingested earlier with this file's name and first record."""
    if stem not in self._writer:
      return []
    return [
      url
      for url, (_, first) in self._first_records.items()
      if first.startswith(stem)
      and url not in self._urls
      and _stem(url) == _stem(self._url)
    ]

  @functools.cached_property
  def _stored_files(self) -> dict[str, tuple[str, int]]:
    index = self._store.index(["id", "source", "line"]).drop_null()
    ours = index.filter(pc.starts_with(index["id"], f"{self._scope}/"))
    ids, urls, lines = ours.to_pydict().values()
    places = zip(map(sys.intern, urls), lines, strict=True)
    return dict(zip(ids, places, strict=True))

  @functools.cached_property
  def _first_records(self) -> dict[str, tuple[int, str]]:
    first: dict[str, tuple[int, str]] = {}
    for name, (url, line) in self._stored_files.items():
      first[url] = min(first.get(url, (line, name)), (line, name))
    return first

  @functools.cached_property
  def _stored_groups(self) -> Mapping[str, str]:
    ids, groups = self._store.index(["id", "group_id"]).to_pydict().values()
    pairs = zip(ids, map(sys.intern, groups), strict=True)
    return collections.defaultdict(str, pairs)


def field_key(record: episode.Record, path: str) -> str:
  """The group key in a field, which may be nested (`a.b`) or in metadata."""
  for parts in ([path], path.split("."), ["metadata", *path.split(".")]):
    value: Any = record
    for part in parts:
      value = value.get(part) if isinstance(value, Mapping) else None
    if isinstance(value, int | float | str) and value != "":
      whole = isinstance(value, float) and value.is_integer()
      return str(int(value) if whole else value)
    if value is not None:
      return episode.digest(value)
  raise errors.InputError(
    f"--group_by names {path!r}, which the record lacks; its keys are "
    f"{', '.join(map(str, record))}"
  )


def _content(item: trajectory.Trajectory, raw: episode.Episode) -> str:
  """A digest of what a record says, whatever the flags and its spelling.

  So the same file under another template or grouping clashes with its first
  ingest, rather than entering the store twice.
  """
  given = raw.fields
  labels = [
    *(
      None if given.get(name) is None else getattr(item, name)
      for name in ("id", "reward", "policy_version", "worker", "policy")
    ),
    *(_text(given.get(name)) for name in ("prompt_id", "group_id")),
    _text(raw.group),
    item.weights_id,
    item.advantages if isinstance(item.advantages, float) else None,
    episode.digest(item.metadata) if item.metadata else None,
    episode.digest(raw.chats) if raw.chats else item.sequence_lengths,
  ]
  content = xxhash.xxh3_128(ascii(labels).encode())
  if not raw.chats:
    for array in item.arrays().values():
      content.update(array.data)
  return content.hexdigest()[:20]


def _text(key: Any) -> str | None:
  return None if key is None else trajectory.as_name("the group key", key)


def _stem(url: str) -> str:
  return sources.split_compression(posixpath.basename(url))[0]
