"""Adds files of rollouts to a store, in one transaction."""

from collections.abc import Callable, Iterable
import dataclasses
import logging
import math
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc

from lineage import errors
from lineage import files
from payloads import trajectory
from payloads.intake import conversion
from payloads.intake import loading
from payloads.intake import naming
from payloads.intake import sources as finding
from payloads.intake import tokenizing
from payloads.readers import formats
from payloads.store import store as stores

_log = logging.getLogger(__name__)
_REWRITTEN = (
  "%s was ingested before, with another first record or --source_name; the "
  "store now has both versions"
)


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
  store = store if isinstance(store, stores.Store) else stores.Store(store)
  found = finding.find(sources, container, source_name)
  found = [s for s in found if not s.url.startswith(f"{store.log.folder}/")]
  result, strays = Ingested(), set[str]()
  layout = None if container else format
  done, total = 0, sum(source.size for source in found)

  def report() -> None:
    if progress:
      progress(done + source.position, total or source.size or None)

  with store.writer(shard_bytes=16 << 20) as writer:
    seen = set(store.index(["source"])["source"].unique().to_pylist())
    encoder = tokenizing.Encoder(store, writer, tokenizer, chat_template)
    namer = naming.Namer(store, writer, source_name, {s.url for s in found})
    for source in found:
      namer.open(source.url, source.name)
      converter = conversion.Converter(
        namer, encoder, layout, group_by, default_reward, strays
      )
      loader = loading.Loader(source, converter, writer, on_error == "skip")
      duplicates = writer.duplicates
      loader.load(report)
      done += source.size
      result.rejections += loader.rejections
      if loader.trainable:
        result.files[source.url] = str(converter.format)
        again = source.url in seen and isinstance(source, finding.File)
        if again and writer.duplicates == duplicates:
          _log.warning(_REWRITTEN, source.url)
    if not result.files:
      first = [loading.explain(**entry) for entry in result.rejections[:1]]
      raise errors.InputError("; ".join(["no rollout could be read", *first]))
  result.added, result.duplicates = writer.added, writer.duplicates
  result.rejected = len(result.rejections)
  several = len(seen.union(result.files)) > 1
  if result.added and several and not source_name and namer.derived_groups:
    _warn_of_split_groups(store, result.files)
  return result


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
