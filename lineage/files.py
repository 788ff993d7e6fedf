"""Folders of write-once files, on a local disk or in a bucket."""

from collections.abc import Iterator, Sequence
from concurrent import futures
import contextlib
import dataclasses
import os
import posixpath
import uuid

import fsspec
from fsspec.implementations import local

from lineage import errors

Location = str | os.PathLike[str]
Bytes = bytes | memoryview

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}


@dataclasses.dataclass(frozen=True)
class Stat:
  """A file's size, and on a local disk the time of its last change."""

  size: int
  modified: float | None


class Folder:
  """A local path or an fsspec URL. It need not exist until a file is made.

  A bucket's endpoint and keys come from its client's own settings, such as
  `AWS_ENDPOINT_URL` or `fsspec.config`.

  Attributes:
    url: An absolute path, or the URL.
    is_local: Whether `url` is a path that the `os` module can open.
  """

  url: str

  def __init__(self, location: "Location | Folder"):
    url = location.url if isinstance(location, Folder) else os.fspath(location)
    if not url:
      raise errors.InputError("a folder's path or URL cannot be empty")
    protocol = fsspec.core.split_protocol(url)[0] or "file"
    try:
      # Others write here too, so a remembered listing would be wrong.
      self._fs = fsspec.filesystem(protocol, use_listings_cache=False)
    except ImportError as error:
      if protocol in _EXTRAS:
        client = f"the {protocol}:// client"
        raise errors.missing_extra(client, _EXTRAS[protocol]) from error
      raise errors.InputError(f"{url}: {error}") from error
    except ValueError as error:
      raise errors.InputError(f"{url}: {error}") from error
    self._path: str = self._fs._strip_protocol(url)
    self.is_local = isinstance(self._fs, local.LocalFileSystem)
    self.url = self._path if self.is_local else url.rstrip("/")

  def __repr__(self) -> str:
    return f"Folder({self.url!r})"

  def __str__(self) -> str:
    return self.url

  def __reduce__(self) -> tuple[type["Folder"], tuple[str]]:
    return Folder, (self.url,)

  def __truediv__(self, name: str) -> "Folder":
    return Folder(self.locate(name))

  def locate(self, name: str) -> str:
    """The path or URL of a file in this folder."""
    return f"{self.url}/{name}"

  def refer_to(self, other: "Folder") -> str:
    """A name for `other`, which is relative if it lies inside this folder."""
    inside = other.url.startswith(self.locate(""))
    return f".{other.url.removeprefix(self.url)}" if inside else other.url

  def follow(self, reference: str) -> "Folder":
    """The inverse of `refer_to`, wherever this folder has moved to."""
    inside = reference.startswith("./")
    return self / reference[2:] if inside else Folder(reference)

  def list(self) -> list[str]:
    """The sorted names of the files and folders here, hidden ones aside."""
    try:
      with self._client_errors():
        paths = (
          os.listdir(self._path)
          if self.is_local
          else self._fs.ls(self._path, detail=False)
        )
    except FileNotFoundError:
      return []
    names = (posixpath.basename(path.rstrip("/")) for path in paths)
    return sorted(name for name in names if not name.startswith("."))

  def stats(self) -> dict[str, Stat]:
    """What one listing tells of each file here, by name."""
    try:
      with self._client_errors():
        if self.is_local:  # fsspec's listing would not follow links.
          with os.scandir(self._path) as listing:
            found = {
              e.name: e.stat()
              for e in listing
              if e.is_file() and e.name[0] != "."
            }
          return {n: Stat(s.st_size, s.st_mtime) for n, s in found.items()}
        entries = self._fs.ls(self._path, detail=True)
    except FileNotFoundError:
      if self.is_local and os.path.isdir(self._path):
        return self.stats()  # A file went away during the listing.
      return {}
    return {
      posixpath.basename(entry["name"]): Stat(entry["size"], None)
      for entry in entries
      if entry["type"] == "file"
    }

  def read(self, name: str, start: int = 0) -> bytes | None:
    """A file's bytes from `start` on, or None if there is no such file."""
    try:
      with self._client_errors():
        data: bytes = self._fs.cat_file(f"{self._path}/{name}", start or None)
    except FileNotFoundError:
      return None
    return data

  def read_all(self, names: Sequence[str]) -> Iterator[bytes | None]:
    """`read` of each name, in order, with a bucket's requests overlapped."""
    if self.is_local:
      yield from map(self.read, names)
      return
    for first in range(0, len(names), 64):
      with futures.ThreadPoolExecutor(16) as pool:
        yield from pool.map(self.read, names[first : first + 64])

  def create(self, name: str, data: Bytes) -> None:
    """Makes a file, whole and durable or not at all.

    Raises:
      FileExistsError: The name is taken. Of several racing callers with
        different data, exactly one succeeds.
    """
    path = f"{self._path}/{name}"
    if self.is_local:
      _create_local(path, data)
      return
    try:
      with self._client_errors():
        self._fs.pipe_file(path, bytes(data), mode="create")
    except (FileExistsError, errors.RetryableError) as error:
      # Only the file tells what happened: s3fs gives a failed condition no type
      # of its own, and after a lost reply a retry collides with its own upload.
      found = self.read(name)
      if found is None:
        raise errors.RetryableError(f"cannot create {name}: {error}") from error
      if found != data:
        raise FileExistsError(self.locate(name)) from error

  def replace(self, name: str, data: Bytes) -> None:
    """As `create`, for output that a user may ask for twice."""
    self.remove(name)
    self.create(name, data)

  def remove(self, name: str) -> None:
    """Deletes a file, if it is there."""
    with contextlib.suppress(FileNotFoundError), self._client_errors():
      self._fs.rm_file(f"{self._path}/{name}")

  def move(self, name: str, new_name: str) -> None:
    """Renames a folder. In a bucket this takes many requests, not one."""
    source, target = f"{self._path}/{name}", f"{self._path}/{new_name}"
    if self.is_local:
      os.makedirs(os.path.dirname(target), exist_ok=True)
      os.rename(source, target)
      _sync(self._path)
      return
    with self._client_errors():
      for path in self._fs.find(source):
        self._fs.mv(path, target + path.removeprefix(source))

  @contextlib.contextmanager
  def _client_errors(self) -> Iterator[None]:
    """Gives one type to what bucket clients raise once their retries end."""
    try:
      yield
    except (FileNotFoundError, FileExistsError, PermissionError):
      raise
    except Exception as error:
      if self.is_local:
        raise
      raise errors.RetryableError(f"{self.url}: {error}") from error


def _create_local(path: str, data: Bytes) -> None:
  parent = os.path.dirname(path)
  _make_folders(parent)
  draft = os.path.join(parent, f".{uuid.uuid4().hex}.tmp")
  try:
    with open(draft, "xb") as file:
      file.write(data)
      file.flush()
      os.fsync(file.fileno())
    os.link(draft, path)  # Unlike a rename, a link never replaces a file.
  except OSError as error:
    raise OSError(error.errno, error.strerror, path) from None
  finally:
    with contextlib.suppress(FileNotFoundError):
      os.unlink(draft)
  _sync(parent)


def _make_folders(path: str) -> None:
  if not os.path.isdir(path):
    _make_folders(os.path.dirname(path))
    with contextlib.suppress(FileExistsError):
      os.mkdir(path)
    _sync(os.path.dirname(path))


def _sync(folder: str) -> None:
  descriptor = os.open(folder, os.O_RDONLY)
  try:
    os.fsync(descriptor)
  finally:
    os.close(descriptor)
