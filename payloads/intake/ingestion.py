"""Adds files of rollouts to a store, in one transaction."""

from collections.abc import Callable, Iterable
import dataclasses
import logging
import math
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lineage import errors
from lineage import files
from payloads import fields
from payloads import trajectory
from payloads.intake import conversion
from payloads.intake import naming
from payloads.intake import sources as finding
from payloads.intake import tokenizing
from payloads.readers import formats
from payloads.store import store as stores
from payloads.store import writer as writers

_log = logging.getLogger(__name__)


@dataclasses.dataclass
class Ingested:
  """What an ingest did.

  Attributes:
    added: The number of new trajectories.
    duplicates: The number that the store had already.
    rejected: The number of records, or whole files, that were skipped.
    rejections: The `file`, `line` (None for a whole file) and `cause` of each.
    files: The format of each file that was read, by its path.
  """

  added: int = 0
  duplicates: int = 0
  rejected: int = 0
  rejections: list[dict[str, Any]] = dataclasses.field(default_factory=list)
  files: dict[str, str] = dataclasses.field(default_factory=dict)


def ingest(
  sources: Any,
  store: stores.Store | files.Location,
  *,
  format: str | None = None,
  source_name: str | None = None,
  tokenizer: files.Location | None = None,
  chat_template: files.Location | None = None,
  group_by: str | None = None,
  default_reward: float | None = None,
  on_error: Literal["fail", "skip"] = "fail",
  progress: Callable[[float, float | None], None] | None = None,
) -> Ingested:
  """Adds what is new in `sources` to a store: all of it, or none on an error.

  Args:
    sources: A path, folder, glob or URL, or a list of them. Or a Grain data
      source, or any iterable, of records, their bytes, or `Trajectory`s.
    store: A store or its location.
    format: A layout from docs/ingest.md, or a kind of file. By default each
      file's first record and suffix decide.
    source_name: The scope of derived ids and groups. By default each file is
      its own; one name for several files joins their groups.
    tokenizer: A model hub id or a folder, for records that have only text. By
      default the one that the store remembers.
    chat_template: `chatml` or a Jinja file, in place of the tokenizer's own.
    group_by: `prompt`, or the field that holds the group key.
    default_reward: For records that have no reward.
    on_error: With `skip`, bad records are listed and the rest are added.
    progress: Called with the work done and the total.

  Raises:
    InputError: A record is bad, or no file has anything to train on.
  """
  _check_options(format, source_name, default_reward, on_error)
  container = format if format in finding.SUFFIXES else None
  found = finding.find(sources, container, source_name)
  store = store if isinstance(store, stores.Store) else stores.Store(store)
  with store.writer() as writer:
    encoder = tokenizing.Encoder(store, writer, tokenizer, chat_template)
    namer = naming.Namer(store, writer, source_name, {s.url for s in found})
    loader = _Loader(writer, on_error == "skip", progress)
    strays: set[str] = set()
    seen = {url.as_py() for url in store.index(["source"])[0].unique()}
    layout = None if container else format
    total = sum(source.size for source in found)
    for source in found:
      namer.open(source.url, source.name)
      converter = conversion.Converter(
        namer, encoder, layout, group_by, default_reward, strays
      )
      duplicates = writer.duplicates
      loader.load(source, converter, total)
      again = source.url in seen and source.url in loader.result.files
      if (
        again
        and isinstance(source, finding.File)
        and writer.duplicates == duplicates
      ):
        _log.warning(
          "%s was ingested before, with other records or another first record "
          "or --source_name; the store now has both versions",
          source.url,
        )
    result = loader.result
    if not result.files:
      first = [_where(**entry) for entry in result.rejections[:1]]
      raise errors.InputError("; ".join(["no rollout could be read", *first]))
  result.added, result.duplicates = writer.added, writer.duplicates
  result.rejected = len(result.rejections)
  several = len(seen.union(result.files)) > 1
  if result.added and several and not source_name and namer.derived_groups:
    _warn_of_split_groups(store, result.files)
  return result


@dataclasses.dataclass
class _Loader:
  """Writes file after file, and keeps the list of what was rejected."""

  writer: writers.Writer
  skip: bool
  progress: Callable[[float, float | None], None] | None
  result: Ingested = dataclasses.field(default_factory=Ingested)
  _done: int = 0

  def load(
    self, source: finding.Source, converter: conversion.Converter, total: int
  ) -> None:
    url, trainable, rejected = source.url, False, len(self.result.rejections)
    # What has nothing sampled waits for the rest to settle the store's fields.
    waiting: list[tuple[trajectory.Trajectory, int]] = []
    position, traceless = -1, 0
    for line, record in self._records(source):
      try:
        items = converter.convert(record, trajectory.Source(url, line))
        traceless += not items
        for item in items:
          if np.count_nonzero(item.loss_mask):
            self.writer.write(item)
            trainable = True
          else:
            waiting.append((item, line))
      except errors.InputError as error:
        unknown = isinstance(error, formats.UnknownLayoutError)
        side_file = source.in_folder and source.name.endswith(".json")
        if unknown and side_file and not converter.format:
          _log.warning("%s holds no rollouts and is passed over", url)
          return
        self._reject(url, line, error)
      while trainable and waiting:
        self._write_untrained(url, *waiting.pop())
      if self.progress and source.position != position:
        position = source.position
        self.progress(self._done + position, total or source.size or None)
    self._done += source.size
    if traceless:
      _log.warning("%s: %d episodes have no trainable trace", url, traceless)
    if trainable:
      self.result.files[url] = str(converter.format)
    elif waiting or rejected == len(self.result.rejections):
      why = "no record has a sampled token" if waiting else "it has no rollout"
      error = errors.InputError(f"there is nothing to train on: {why}")
      self._reject(url, None, error)

  def _records(self, source: finding.Source) -> finding.Records:
    try:
      yield from source.records()
    except errors.InputError as error:
      self._reject(source.url, None, error)

  def _write_untrained(
    self, url: str, item: trajectory.Trajectory, line: int
  ) -> None:
    """Gives it the store's fields, as zeros where it lacks them."""
    own = item.arrays()
    arrays = {
      field: own.get(
        field, np.zeros((len(item.token_ids), *field.shape))
      ).astype(field.dtype)
      for field in self.writer.layout or ()
    }
    absent = dict.fromkeys([fields.LOGPROBS.name, fields.REF_LOGPROBS.name])
    changes = {**absent, **trajectory.as_arguments(arrays)}
    try:
      self.writer.write(dataclasses.replace(item, **changes))
    except errors.InputError as error:
      self._reject(url, line, error)

  def _reject(self, url: str, line: int | None, error: Exception) -> None:
    cause = str(error).removeprefix(f"{url}:{line}: ")
    if not self.skip or isinstance(error, tokenizing.OptionError):
      raise errors.InputError(_where(url, line, cause)) from error
    self.result.rejections.append({"file": url, "line": line, "cause": cause})


def _where(file: str, line: int | None, cause: str) -> str:
  return f"{file}:{line}: {cause}" if line else f"{file}: {cause}"


def _check_options(
  format: str | None, name: str | None, reward: float | None, on_error: str
) -> None:
  known = [*formats.READERS, *finding.SUFFIXES]
  if format not in (None, *known):
    raise errors.InputError(f"format is {format!r}; use {', '.join(known)}")
  if on_error not in ("fail", "skip"):
    raise errors.InputError(f"on_error is {on_error!r}; use fail or skip")
  if reward is not None and not math.isfinite(reward):
    raise errors.InputError(f"default_reward is {reward}; it must be finite")
  if name is not None:
    trajectory.as_name("source_name", name)


def _warn_of_split_groups(store: stores.Store, urls: Iterable[str]) -> None:
  index = store.index(["prompt_id", "group_id", "source"])
  ours = index.filter(pc.is_in(index["source"], pa.array(urls)))["prompt_id"]
  counts = (
    index.filter(pc.is_in(index["prompt_id"], ours.unique()))
    .group_by("prompt_id", use_threads=False)
    .aggregate([("group_id", "count_distinct"), ("source", "count_distinct")])
  )
  least = pc.min_element_wise(*counts.drop_columns("prompt_id").columns)
  if split := counts["prompt_id"].filter(pc.greater(least, 1)):
    _log.warning(
      "the rollouts of %d prompt(s), such as %r, are in the groups of several "
      "sources and will not be compared; to join them, ingest their files "
      "into a new store under one --source_name",
      len(split),
      split[0].as_py(),
    )
