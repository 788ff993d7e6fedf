"""Turns one raw record into trajectories, as an ingest's options say."""

from collections.abc import Mapping
import dataclasses
import logging
import reprlib
from typing import Any

from lineage import errors
from payloads import trajectory
from payloads.intake import json_text
from payloads.intake import naming
from payloads.intake import tokenizing
from payloads.readers import episode
from payloads.readers import formats
from payloads.readers import native


@dataclasses.dataclass
class Converter:
  """Converts the records of one file, whose first decides the format."""

  namer: naming.Namer
  encoder: tokenizing.Encoder
  format: str | None
  group_by: str | None
  default_reward: float | None
  strays: set[str]
  _prompts: dict[str, str] = dataclasses.field(default_factory=dict)

  @property
  def is_plain(self) -> bool:
    """Whether the file is native, and no option alters a complete record."""
    return self.format == "native" and not self.group_by

  def convert(
    self, record: Any, place: trajectory.Source
  ) -> list[trajectory.Trajectory]:
    """The record's trajectories, each with its id, group and source."""
    if isinstance(record, errors.InputError):
      raise record
    if isinstance(record, trajectory.Trajectory):
      record = record.to_record()
    if not isinstance(record, dict | Mapping):
      raise errors.InputError(
        f"the record is {reprlib.repr(record)}; it must be an object"
      )
    self.format = self.format or formats.detect(record, place.file)
    if self.format is None:
      raise formats.unknown(record)
    read = formats.READERS[self.format]
    try:
      if read is native.read:
        self._check_native(record)
      return [
        self._finish(raw, record, place) for raw in read(record, place.file)
      ]
    except errors.InputError:
      raise
    except RecursionError:
      raise errors.InputError(json_text.TOO_DEEP) from None
    except KeyError as error:
      raise errors.InputError(
        f"the record has no {error}, which the {self.format} format needs"
      ) from error
    except (AttributeError, IndexError, TypeError, ValueError) as error:
      # Readers take a format's nesting for granted, and end up here without it.
      raise errors.InputError(
        f"the record is not laid out as the {self.format} format is: {error}"
      ) from error

  def _check_native(self, record: episode.Record) -> None:
    if isinstance(exported := record.get("tokenizer"), Mapping):
      self.encoder.adopt(exported["name"], exported["fingerprint"])
    if record.keys() <= native.KEYS:
      return
    new = set(native.stray_keys(record, self.group_by)) - self.strays
    if new and len(self.strays) < 100:
      self.strays |= new
      logging.getLogger(__name__).warning(
        "keys that are no field are kept as metadata: %s",
        ", ".join(sorted(map(str, new))),
      )

  def _finish(
    self, raw: episode.Episode, record: episode.Record, place: trajectory.Source
  ) -> trajectory.Trajectory:
    given = dict(raw.fields)
    if given.get("reward") is None and given.get("advantages") is None:
      if self.default_reward is None:
        beside = " and no result.json gives one" * (self.format == "atif")
        raise errors.InputError(
          f"the record has no reward{beside}; add it, or pass --default_reward"
        )
      given["reward"] = self.default_reward
    if raw.chats:
      given.update(self.encoder.encode(raw.chats))
    # A verifiers id is not to be trusted once the user has overruled it.
    unnamed = given.get("prompt_id") is None or (
      self.format == "verifiers" and self.group_by
    )
    if unnamed:
      if self.format == "native" and not self.group_by and raw.prompt is None:
        raise errors.InputError(
          "the record has no prompt_id; add it, or pass --group_by=prompt"
        )
      given["prompt_id"] = "?"
    item = trajectory.Trajectory(**given)
    values = vars(item)  # Nobody else has seen it yet.
    if unnamed:
      values["prompt_id"] = _prompt_digest(raw, item)
    if self.group_by:
      values["group_id"] = None
    key = self._group_key(raw, item, record)
    values["id"], values["group_id"] = self.namer.name(item, raw, key)
    values["source"] = item.source or place
    return item

  def _group_key(
    self,
    raw: episode.Episode,
    item: trajectory.Trajectory,
    record: episode.Record,
  ) -> str:
    if self.group_by == "prompt":
      return _prompt_digest(raw, item)
    if self.group_by:
      return naming.field_key({**raw.fields, **record}, self.group_by)
    if self.format == "verifiers":
      prompt = _prompt_digest(raw, item)
      if self._prompts.setdefault(item.prompt_id, prompt) != prompt:
        raise tokenizing.OptionError(
          f"id {item.prompt_id} covers different prompts, so it does not mark "
          "the groups; pass --group_by=prompt"
        )
    if raw.group is None:
      return item.prompt_id
    return trajectory.as_name("the group key", raw.group)


def _prompt_digest(raw: episode.Episode, item: trajectory.Trajectory) -> str:
  prompt = raw.prompt
  if prompt is None and raw.chats:
    prompt = raw.chats[0].prompt
  if prompt is None:
    first = item.spans[0]
    prompt = item.token_ids[: item.loss_mask[first].argmax() or first.stop]
  return f"prompt-{episode.digest(prompt)}"
