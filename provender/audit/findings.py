"""What `verify` has found so far."""

from collections.abc import Iterator
import contextlib
from typing import Any

from lineage import errors


class Findings(dict[str, Any]):
  """Counts by name, and the list of `problems`."""

  def fail(self, problem: str) -> None:
    self["problems"].append(problem)

  @contextlib.contextmanager
  def noting(self) -> Iterator[None]:
    """Turns a damaged file into a problem, and goes on."""
    try:
      yield
    except errors.CorruptError as error:
      self.fail(str(error))
