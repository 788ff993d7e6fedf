"""A run's attempts, which of their steps are live, and what they exclude.

Each attempt goes on from a step of an earlier one, so attempts form a tree.
The live steps are those on the path from the root to the newest attempt.
"""

from collections.abc import Iterator, Sequence
import dataclasses
import re
from typing import NamedTuple, Self

_WEIGHTS_ID = re.compile(r"(\w+)/policy_v(\d+)@(\d+)")


class Attempt(NamedTuple):
  """A start, a resume or a rewind.

  Attributes:
    number: From 1.
    parent: The attempt that trained `from_step`, or 0 at the very start.
    from_step: The last step that it inherits.
    segment: The ledger segment that describes it.
    rewind: Whether it is a rewind, which trains nothing itself.
  """

  number: int
  parent: int
  from_step: int
  segment: int
  rewind: bool


@dataclasses.dataclass(frozen=True)
class Attempts:
  """All the attempts of a run, oldest first."""

  run_id: str
  all: Sequence[Attempt] = ()

  @property
  def rewinds(self) -> list[Attempt]:
    """The attempts that are rewinds."""
    return [attempt for attempt in self.all if attempt.rewind]

  def path(self, number: int | None = None) -> Iterator[Attempt]:
    """An attempt, by default the newest, and then its ancestors."""
    number = len(self.all) if number is None else number
    while number:
      attempt = self.all[number - 1]
      yield attempt
      number = attempt.parent

  def trainer_of(self, step: int, seen_from: int | None = None) -> int:
    """The attempt whose `step` is live, or is an ancestor of `seen_from`."""
    trainers = (a.number for a in self.path(seen_from) if a.from_step < step)
    return next(trainers, 0)

  def rewind_past(self, step: int, attempt: int) -> Attempt | None:
    """The rewind, if any, that forbids going on from that attempt's step."""
    for rewind in self.rewinds:
      kept = self.trainer_of(step, rewind.number) == attempt
      if rewind.number > attempt and not kept:
        return rewind
    return None

  def weights_id(self, version: int, attempt: int | None = None) -> str:
    """The unique id of an attempt's `policy_v{version}`, or of the live one."""
    trainer = self.trainer_of(version, attempt)
    return f"{self.run_id}/policy_v{version}@{trainer}"

  def parse_weights_id(self, weights_id: str | None) -> tuple[int, int] | None:
    """The version and attempt in an id, if this run published it."""
    match = _WEIGHTS_ID.fullmatch(weights_id or "")
    if match is None or match[1] != self.run_id:
      return None
    version, attempt = int(match[2]), int(match[3])
    return (version, attempt) if attempt <= len(self.all) else None

  @classmethod
  def load(cls, run_id: str, rows: Sequence[Sequence[int]]) -> Self:
    """The inverse of storing `all` as lists."""
    return cls(run_id, [Attempt._make(row) for row in rows])


@dataclasses.dataclass(frozen=True)
class Quarantine:
  """What one rewind shut out.

  Workers, prompts and sources stay shut out for rollouts that arrive later.

  Attributes:
    selector: The selector as it was given, for people to read.
    workers: Names of workers.
    prompts: Prompt ids.
    sources: Source files, as the store spells them.
    trajectories: Trajectory ids.
    from_step: The step that the run went back to.
    stored: How many trajectories the store held at the time.
  """

  selector: str
  workers: Sequence[str] = ()
  prompts: Sequence[str] = ()
  sources: Sequence[str] = ()
  trajectories: Sequence[str] = ()
  from_step: int = 0
  stored: int = 0

  def by_column(self) -> dict[str, Sequence[str]]:
    """The values that are shut out, by the store's column names."""
    columns = {
      "worker": self.workers,
      "prompt_id": self.prompts,
      "source": self.sources,
      "id": self.trajectories,
    }
    return {column: values for column, values in columns.items() if values}
