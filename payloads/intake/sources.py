"""Finds the files that a user means, and streams their raw records."""

from collections.abc import Callable, Container, Iterator
import dataclasses
import glob
import io
import json
import logging
import os
import posixpath
import re
import shutil
import tempfile
from typing import Any

import fsspec
import msgpack
import pyarrow as pa
import simdjson

from lineage import errors
from lineage import files
from payloads import codec
from payloads.intake import json_text

# Each record, or the `InputError` of one that can be skipped, with its line.
Records = Iterator[tuple[int, Any]]

SUFFIXES = {
  "jsonl": (".jsonl", ".ndjson", ".json"),
  "msgpack": (".msgpack", ".mpk"),
  "array_record": (".array_record", ".arrayrecord", ".riegeli"),
  "parquet": (".parquet", ".pq"),
}
_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd"}
_PICKLES = (".pt", ".pth", ".pkl", ".pickle")
_SIDE_FILES = {"config.json", "metadata.json", "metrics.jsonl", "result.json"}
# A file, the file that it is a part of, and whether reading that one reads it.
_PARTS = (
  (r"/effective/(traces\.[^/]+)$", r"/all/\1", True),
  (r"/eval/\w+/(traces\.[^/]+)$", r"/train/all/\1", False),
  (r"/trajectory\.cont-\d+\.json$", "/trajectory.json", True),
  (r"/trajectory\.summarization-[^/]+\.json$", "/trajectory.json", False),
)

_log = logging.getLogger(__name__)


@dataclasses.dataclass
class File:
  """A file of records.

  Attributes:
    url: Its absolute path or URL.
    size: Its length in bytes.
    container: A key of `SUFFIXES`; by default the suffix decides.
    in_folder: Whether it was found in a folder rather than named.
    position: How many of its bytes have been read.
  """

  url: str
  size: int
  container: str | None = None
  in_folder: bool = False
  position: int = 0

  @property
  def name(self) -> str:
    """Its name, which compressing it does not change."""
    return split_compression(posixpath.basename(self.url))[0]

  def records(self) -> Records:
    """Streams it. A fault that ends the reading is raised."""
    name = self.name.lower()
    if name.endswith(_PICKLES):
      raise errors.InputError(
        "it is a pickle, and loading one can run any code; load it where you "
        "trust it, and save its records as JSONL"
      )
    container = self.container or container_of(name) or "jsonl"
    # fsspec seeks in what it opens, which a local pipe does not allow.
    opener: Any = fsspec.open if "://" in self.url else open
    with opener(self.url, "rb") as raw:
      stream, seekable = raw, raw.seekable()
      compression = split_compression(self.url)[1]
      try:
        if compression:
          stream = pa.CompressedInputStream(raw, compression)
        buffered = io.BufferedReader(stream, 1 << 20)
        for count, entry in enumerate(_READERS[container](buffered, name)):
          if seekable and not count % 64:
            self.position = raw.tell()
          yield entry
      except errors.InputError:
        raise
      except (OSError, ValueError, TypeError, pa.ArrowException) as error:
        if getattr(error, "errno", None):
          raise
        raise errors.InputError(
          f"it cannot be read as {compression or container} ({error!r}); it "
          "may be cut short, or its suffix may be wrong"
        ) from error


@dataclasses.dataclass
class Elements:
  """A Grain data source or dataset, or any sequence or iterable of records."""

  elements: Any
  name: str
  size: int = 0
  in_folder: bool = False
  position: int = 0

  @property
  def url(self) -> str:
    """What lineage calls it."""
    return self.name

  def records(self) -> Records:
    """Streams it. Bytes and strings are decoded as JSON or msgpack."""
    elements, parser = self.elements, simdjson.Parser()
    if hasattr(elements, "__getitem__") and hasattr(elements, "__len__"):
      self.size = len(elements)
      elements = map(elements.__getitem__, range(self.size))
    for self.position, element in enumerate(elements, 1):
      if element is not None:  # Grain's `filter` leaves None behind.
        yield self.position, _decode(element, parser)


Source = File | Elements


def find(given: Any, container: str | None, name: str | None) -> list[Source]:
  """The files of paths, folders and globs, each once; or else a data source."""
  paths = given if isinstance(given, list | tuple) else [given]
  if not all(isinstance(path, str | os.PathLike) for path in paths):
    return [Elements(given, name or type(given).__name__)]
  found: dict[str, Source] = {}
  for path in paths:
    for file in _expand(files.Folder(path).url):
      file.container = container
      found.setdefault(file.url, file)
  return [file for url, file in found.items() if not _is_part(url, found)]


def split_compression(name: str) -> tuple[str, str | None]:
  """A name without its `.gz` or `.zst`, and that codec if it had one."""
  stem, suffix = posixpath.splitext(name)
  compression = _COMPRESSIONS.get(suffix.lower())
  return (stem if compression else name), compression


def container_of(name: str) -> str | None:
  """The key of `SUFFIXES` that a file's name ends with."""
  return next((k for k, ends in SUFFIXES.items() if name.endswith(ends)), None)


def _expand(url: str) -> Iterator[File]:
  filesystem, pattern = fsspec.core.url_to_fs(url, use_listings_cache=False)
  locate = filesystem.unstrip_protocol if "://" in url else str
  paths = [pattern] if filesystem.exists(pattern) else []
  if not paths and glob.has_magic(pattern):
    paths = sorted(filesystem.glob(pattern))
  if not paths:
    raise errors.InputError(f"{url}: no such file or folder; check the path")
  for path in paths:
    if not filesystem.isdir(path):
      yield File(locate(path), filesystem.size(path))
      continue
    inside = [
      File(locate(name), entry["size"], in_folder=True)
      for name, entry in sorted(filesystem.find(path, detail=True).items())
      if "/." not in name.removeprefix(path)
    ]
    if not (rollouts := list(filter(_holds_rollouts, inside))):
      suffixes = ", ".join(ends[0] for ends in SUFFIXES.values())
      raise errors.InputError(
        f"{locate(path)} holds no rollout file ({suffixes}, .json)"
      )
    yield from rollouts


def _holds_rollouts(file: File) -> bool:
  name = file.name.lower()
  known = container_of(name) or name.endswith(_PICKLES)
  return bool(known) and name not in _SIDE_FILES


def _is_part(url: str, found: Container[str]) -> bool:
  """Whether a file only repeats, or belongs to, another that will be read."""
  for pattern, whole, is_read in _PARTS:
    owner = re.sub(pattern, whole, url)
    if owner != url and owner in found:
      if not is_read:
        _log.warning("%s is passed over in favour of %s", url, owner)
      return True
  return False


def _decode(element: Any, parser: simdjson.Parser) -> Any:
  if isinstance(element, str):
    element = element.encode()
  if not isinstance(element, bytes):
    return element
  if len(element) > json_text.MAX_RECORD_BYTES:
    return errors.InputError(json_text.TOO_LARGE)
  if element.startswith(b"{"):  # No msgpack map starts with this byte.
    return json_text.parse(element, parser)
  try:
    return codec.unpack(element)
  except (ValueError, TypeError) as error:
    return errors.InputError(f"the record is not msgpack or JSON: {error!r}")


def _msgpack(file: io.BufferedReader, _: str) -> Records:
  unpacker = msgpack.Unpacker(
    ext_hook=codec.ext_hook,
    strict_map_key=False,
    max_buffer_size=json_text.MAX_RECORD_BYTES + (1 << 20),
  )
  number = fed = whole = 0
  while chunk := file.read(1 << 20):
    unpacker.feed(chunk)
    fed += len(chunk)
    for record in unpacker:
      number, whole = number + 1, unpacker.tell()
      yield number, record
    if fed - whole > json_text.MAX_RECORD_BYTES:
      raise errors.InputError(f"record {number + 1}: {json_text.TOO_LARGE}")
  if fed > whole:
    torn = "the record is cut short; the file may still be being written"
    yield number + 1, errors.InputError(torn)


def _array_record(file: io.BufferedReader, _: str) -> Records:
  from array_record.python import array_record_module

  parser = simdjson.Parser()
  with tempfile.NamedTemporaryFile() as copy:  # Its reader takes only a path.
    shutil.copyfileobj(file, copy)
    copy.flush()
    reader = array_record_module.ArrayRecordReader(copy.name)
    try:
      for number in range(1, reader.num_records() + 1):
        yield number, _decode(reader.read(), parser)
      reader.close()
    except RuntimeError as error:
      raise ValueError(str(error)) from error


def _parquet(file: io.BufferedReader, _: str) -> Records:
  from pyarrow import parquet

  seekable = file if file.seekable() else pa.BufferReader(file.read())
  table = parquet.ParquetFile(seekable, buffer_size=1 << 20, pre_buffer=False)
  number = 0
  for batch in table.iter_batches(64, use_threads=False):
    columns = map(_values, batch.column_names, batch.columns)
    for row in zip(*columns, strict=True):
      number += 1
      yield number, dict(zip(batch.column_names, row, strict=True))


def _values(name: str, column: pa.Array) -> Any:
  kind = getattr(column.type, "value_type", pa.null())
  numeric = pa.types.is_integer(kind) or pa.types.is_floating(kind)
  if (
    name in json_text.PER_TOKEN and numeric and pa.types.is_nested(column.type)
  ):
    rows = (row.values for row in column)
    return [None if r is None else r.to_numpy(False) for r in rows]
  values = column.to_pylist(maps_as_pydicts="strict")
  if "arrow.json" in str(column.type):
    return [_decode_json(value, column.type) for value in values]
  return values


def _decode_json(value: Any, kind: pa.DataType) -> Any:
  """Decodes the JSON-typed parts, in which `datasets` keeps mixed types."""
  if isinstance(value, str) and isinstance(kind, pa.JsonType):
    return json.loads(value)
  if isinstance(value, list):
    return [_decode_json(item, kind.value_type) for item in value]
  if value and pa.types.is_struct(kind):
    return {f.name: _decode_json(value[f.name], f.type) for f in kind}
  return value


_READERS: dict[str, Callable[[io.BufferedReader, str], Records]] = {
  "jsonl": json_text.read,
  "msgpack": _msgpack,
  "array_record": _array_record,
  "parquet": _parquet,
}
