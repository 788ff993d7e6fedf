"""The table of layouts, and which of them a record has."""

from collections.abc import Callable, Iterable
import reprlib

from lineage import errors
from payloads.readers import episode
from payloads.readers import native

# A reader takes a record and the path or URL of its file.
Reader = Callable[[episode.Record, str], Iterable[episode.Episode]]

READERS: dict[str, Reader] = {
  "native": native.read,
  "text": native.read,
  "chat": native.read,
}


class UnknownLayoutError(errors.InputError):
  """A record has the keys of no format."""


def detect(record: episode.Record) -> str:
  """The name of the format that a record's keys point to."""
  keys = {key for key, value in record.items() if value is not None}
  if keys & {"token_ids", "loss_mask", "prompt_ids", "completion_ids"}:
    return "native"
  found = reprlib.Repr()
  found.maxlist = 24
  raise UnknownLayoutError(
    f"the record's keys, {found.repr(list(record))}, fit no known format "
    f"({', '.join(READERS)}); docs/ingest.md lists the keys of each"
  )
