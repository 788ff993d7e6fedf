"""What a study asks of the machines that it runs on.

The harness steers, times and judges a run from the run's own files, so a
runner only starts, moves and stops processes.
"""

from collections.abc import Mapping, Sequence
import contextlib
import dataclasses
from typing import Literal, Protocol

from lineage import files
from provender.study import schema

State = Literal["settling", "running", "finished"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Load:
  """What the rollout workers face for some updates.

  Attributes:
    length: Of what is sampled.
    delay_s: The seconds that each group waits.
    tail_delay_s: More seconds, for `tail_share` of the groups.
  """

  updates: int
  length: int
  delay_s: float = 0.0
  tail_delay_s: float = 0.0
  tail_share: float = 0.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trial:
  """One run. Update n's work may depend only on `seed`, `split` and `loads`.

  Attributes:
    config: The split of the pool to start on.
    split: The part of the data that prompts come from.
    loads: They follow each other from update 1, and then repeat.
  """

  manifest: schema.Manifest
  mode: str
  max_staleness: int
  config: schema.Config
  seed: int
  split: str
  updates: int
  loads: Sequence[Load]


@dataclasses.dataclass(frozen=True)
class Runtime:
  """Where runs take place.

  Attributes:
    devices: In words, for the report, such as "virtual CPU devices".
    pins: The true value of each key of `Manifest.pins`.
  """

  devices: str
  pins: Mapping[str, str]


class Execution(Protocol):
  """A trial under way. A `ProvenderError` from either method fails it."""

  def poll(self) -> State:
    """`settling` until each process of the newest split has done some work."""

  def resize(self, edge: schema.Edge) -> None:
    """Begins a move along one of the manifest's edges."""


class Runner(Protocol):
  """Runs trials. See docs/studies.md for what a run must leave behind."""

  def runtime(self, manifest: schema.Manifest) -> Runtime:
    """Describes itself, or raises `InputError` if it cannot run the study."""

  def split_of(self, prompt_id: str) -> str:
    """The part of the data that a prompt belongs to."""

  def start(
    self, trial: Trial, run_dir: files.Folder
  ) -> contextlib.AbstractContextManager[Execution]:
    """Starts a run. Nothing may write to its folder once the context ends."""
