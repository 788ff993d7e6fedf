"""Takes the records of one source to a writer, or to the list of rejections."""

from collections.abc import Callable
import dataclasses
import logging
from typing import Any

import numpy as np

from lineage import errors
from payloads import fields
from payloads import trajectory
from payloads.intake import bulk
from payloads.intake import conversion
from payloads.intake import sources
from payloads.intake import tokenizing
from payloads.readers import formats
from payloads.store import writer as writers

_log = logging.getLogger(__name__)


class Loader:
  """Loads one source.

  Attributes:
    trainable: Whether it has taken a record with a sampled token.
    rejections: The `file`, `line` and `cause` of what it skipped.
  """

  def __init__(
    self,
    source: sources.Source,
    converter: conversion.Converter,
    writer: writers.Writer,
    skip: bool,
  ):
    self.trainable = False
    self.rejections: list[dict[str, Any]] = []
    self._source = source
    self._converter = converter
    self._writer = writer
    self._skip = skip
    self._traceless = 0
    # What has nothing sampled waits for the rest to settle the store's fields.
    self._waiting: list[tuple[trajectory.Trajectory, int]] = []

  def load(self, progress: Callable[[], None]) -> None:
    """Reads the source to its end, calling `progress` now and then."""
    source, converter, position = self._source, self._converter, -1
    for run in bulk.runs(self._records()):
      while run and not self.trainable:
        line, record = run.pop(0)
        if self._is_side_file(record):
          _log.warning("%s holds no rollouts and is passed over", source.url)
          return
        self._take(line, record)
      if len(run) > 1 and converter.is_plain:
        run = bulk.write(run, source.url, converter.namer, self._writer)
      for line, record in run:
        self._take(line, record)
      if source.position != position:
        position = source.position
        progress()
    if self._traceless:
      _log.warning(
        "%s: %d episodes have no trainable trace", source.url, self._traceless
      )
    if self._waiting:
      self._reject(None, "nothing to train on: no record has a sampled token")
    elif not self.trainable and not self.rejections:
      self._reject(None, "nothing to train on: it has no rollout")

  def _records(self) -> sources.Records:
    try:
      yield from self._source.records()
    except errors.InputError as error:
      self._reject(None, error)

  def _is_side_file(self, first_record: Any) -> bool:
    """Whether this is one of the many other JSON files in a run's folder."""
    source = self._source
    if self._converter.format or not source.in_folder:
      return False
    return (
      source.name.endswith(".json")
      and not isinstance(first_record, errors.InputError)
      and not formats.detect(first_record, source.url)
    )

  def _take(self, line: int, record: Any) -> None:
    place = trajectory.Source(self._source.url, line)
    try:
      items = self._converter.convert(record, place)
      self._traceless += not items
      for item in items:
        if np.count_nonzero(item.loss_mask):
          self._writer.write(item)
          self.trainable = True
        else:
          self._waiting.append((item, line))
    except errors.InputError as error:
      self._reject(line, error)
    while self.trainable and self._waiting:
      self._write_untrained(*self._waiting.pop())

  def _write_untrained(self, item: trajectory.Trajectory, line: int) -> None:
    """Gives it the store's fields, as zeros where it lacks them."""
    own, count = item.arrays(), len(item.token_ids)
    arrays = {
      field: own.get(field, np.zeros((count, *field.shape), field.dtype))
      for field in self._writer.layout or ()
    }
    absent = dict.fromkeys([fields.LOGPROBS.name, fields.REF_LOGPROBS.name])
    changes: dict[str, Any] = {**absent, **trajectory.as_arguments(arrays)}
    try:
      self._writer.write(dataclasses.replace(item, **changes))
    except errors.InputError as error:
      self._reject(line, error)

  def _reject(self, line: int | None, error: Exception | str) -> None:
    url = self._source.url
    cause = str(error).removeprefix(f"{url}:{line}: ")
    if not self._skip or isinstance(error, tokenizing.OptionError):
      raise errors.InputError(explain(url, line, cause)) from None
    self.rejections.append({"file": url, "line": line, "cause": cause})


def explain(file: str, line: int | None, cause: str) -> str:
  """A rejection as one line of text."""
  return f"{file}:{line}: {cause}" if line else f"{file}: {cause}"
