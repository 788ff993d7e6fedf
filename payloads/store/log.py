"""The commit log, which alone says what a store holds, and in what order.

Commit n is the file `commits/n.msgpack`. A writer claims the next number with
a create that fails if the file exists, so a reader polls for one name however
long the log is.
"""

from collections.abc import Iterator, Sequence
import dataclasses
import time
from typing import NamedTuple

from lineage import envelope
from lineage import errors
from lineage import files
from payloads.store import shard

_FORMAT = envelope.Format("provender.commit", 1)


class Tokenizer(NamedTuple):
  """What turned a store's text into ids.

  Attributes:
    name: A model hub id or a folder, to load it again.
    fingerprint: A digest of its vocabulary, which decides if two are the same.
  """

  name: str
  fingerprint: str


@dataclasses.dataclass(frozen=True)
class Commit:
  """Shards that joined the store at one instant, or the store's seal."""

  number: int
  shards: Sequence[shard.Shard] = ()
  tokenizer: Tokenizer | None = None
  seals: bool = False
  time: float = dataclasses.field(default_factory=time.time)


class Log:
  """The commits of one store, numbered from 0."""

  def __init__(self, store: files.Folder):
    self.folder = store / "commits"

  def get(self, number: int) -> Commit | None:
    """That commit, or None if it has not been made yet."""
    data = self.folder.read(envelope.numbered(number))
    return None if data is None else self._open(number, data)

  def count(self) -> int:
    """One more than the highest number in a listing of the log."""
    return max(envelope.numbers(self.folder.list()), default=-1) + 1

  def read(self, stop: int | None = None) -> Iterator[Commit]:
    """The commits below `stop`, by default all. A gap is an error."""
    numbers = range(self.count() if stop is None else stop)
    names = [envelope.numbered(number) for number in numbers]
    for number, data in enumerate(self.folder.read_all(names)):
      yield self._open(number, data)

  def append(self, commit: Commit) -> bool:
    """Writes a commit, unless another writer has taken its number."""
    entries = [entry.to_dict() for entry in commit.shards]
    data = _FORMAT.seal({**vars(commit), "shards": entries})
    try:
      self.folder.create(envelope.numbered(commit.number), data)
    except FileExistsError:
      return False
    return True

  def _open(self, number: int, data: bytes | None) -> Commit:
    where = self.folder.locate(envelope.numbered(number))
    fields = _FORMAT.open(data, where)
    if fields["number"] != number:
      raise errors.CorruptError(
        f"{where} holds commit {fields['number']}; restore the files' names"
      )
    return Commit(
      number=number,
      shards=[shard.Shard.from_dict(entry) for entry in fields["shards"]],
      tokenizer=fields["tokenizer"] and Tokenizer(*fields["tokenizer"]),
      seals=fields["seals"],
      time=fields["time"],
    )
