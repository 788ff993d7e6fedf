"""A study's JSON files: strictly typed, and versioned by `schema_version`."""

import collections
import json
from typing import Any, TypeVar

import msgspec

from lineage import errors
from lineage import files

VERSION = 1


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
  """A JSON object that takes no key it does not declare."""


_R = TypeVar("_R", bound=Record)


def place(path: files.Location) -> tuple[files.Folder, str]:
  """A file's folder and name."""
  parent, _, name = files.Folder(path).url.rpartition("/")
  return files.Folder(parent or "/"), name


def encode(value: Any) -> bytes:
  """Indented JSON, in the order of the fields."""
  return json.dumps(msgspec.to_builtins(value), indent=2).encode() + b"\n"


def decode(data: bytes, kind: type[_R], where: str) -> _R:
  """Checks a file against its type. `where` names it in errors."""
  try:
    found = json.loads(data, object_pairs_hook=_without_repeats)
    version = found.get("schema_version") if isinstance(found, dict) else None
    if version not in (None, VERSION):
      raise ValueError(
        f"schema_version is {version!r}, and this release reads {VERSION}; a "
        "later one needs a later Provender"
      )
    return msgspec.convert(found, kind)
  except (ValueError, RecursionError) as error:
    raise errors.InputError(f"{where}: {error} (docs/studies.md)") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
  for key, count in collections.Counter(key for key, _ in pairs).items():
    if count > 1:
      raise ValueError(f"the key {key!r} is given {count} times; keep one")
  return dict(pairs)
