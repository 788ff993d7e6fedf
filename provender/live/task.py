"""The reverse-the-string task, and the work that each update calls for.

Everything here is a function of its arguments, never of a clock or a worker.
"""

from collections.abc import Mapping, Sequence
import dataclasses
import itertools
import json
from typing import Any, NamedTuple, Self

import numpy as np
import xxhash

from lineage import errors
from payloads import fields
from provender.learner import settings

VOCABULARY = "_>abcdefgh012345"
LETTERS = "abcdefgh"
HELD_OUT = "held_out"
# A string's hash picks one of these, so the splits are disjoint.
_SPLITS = ("train",) * 12 + ("calibration", "test", HELD_OUT, HELD_OUT)
_HELD_OUT_PROMPTS = 256


@dataclasses.dataclass(frozen=True, kw_only=True)
class Phase:
  """What the workers face for some updates.

  Attributes:
    updates: How many updates it lasts.
    length: The letters in a string; by default the schedule's.
    delay: Seconds that each group takes on top of sampling, as a tool would.
    tail_delay: More seconds, for `tail_share` of the groups.
    tail_share: From 0 to 1.
  """

  updates: int = 1
  length: int | None = None
  delay: float = 0.0
  tail_delay: float = 0.0
  tail_share: float = 0.0

  def __post_init__(self) -> None:
    settings.require_at_least(1, updates=self.updates)
    settings.require_at_least(0, delay=self.delay, tail_delay=self.tail_delay)
    if not 0 <= self.tail_share <= 1:
      raise errors.InputError(
        f"tail_share is {self.tail_share}; it must be from 0 to 1"
      )


class Work(NamedTuple):
  """One group: its string, its sampling seed and its injected seconds."""

  text: str
  seed: int
  delay: float = 0.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schedule:
  """The work of every update.

  Attributes:
    length: The letters in a string, in evaluation and where a phase gives none.
    split: Where prompts come from: `train`, `calibration` or `test`.
    phases: They follow each other from update 1, and then repeat.
  """

  length: int = 3
  split: str = "train"
  phases: Sequence[Phase] = (Phase(),)

  def __post_init__(self) -> None:
    if self.split not in set(_SPLITS) - {HELD_OUT}:
      raise errors.InputError(
        f"split is {self.split!r}; it must be train, calibration or test"
      )
    if not self.phases:
      raise errors.InputError("phases is empty; give at least one")
    for length in self.lengths:
      if not isinstance(length, int) or length < 3:
        raise errors.InputError(
          f"length is {length}; it must be an integer, and 3 or more so that "
          "every split has strings"
        )

  @classmethod
  def from_dict(cls, given: Mapping[str, Any]) -> Self:
    """The inverse of `dataclasses.asdict`."""
    return cls(**{**given, "phases": [Phase(**p) for p in given["phases"]]})

  @property
  def lengths(self) -> set[int]:
    """Every length that occurs."""
    given = (phase.length for phase in self.phases)
    return {self.length, *(length for length in given if length is not None)}

  def phase(self, update: int) -> Phase:
    """The phase of an update, from 1."""
    ends = list(itertools.accumulate(phase.updates for phase in self.phases))
    at = (update - 1) % ends[-1]
    return self.phases[sum(end <= at for end in ends)]

  def work(
    self, seed: int, update: int, group: int, policy: str | None = None
  ) -> Work:
    """What that group of that update is, whichever worker takes it."""
    phase = self.phase(update)
    rng = _rng(seed, policy, update, group)
    tail = rng.random() < phase.tail_share
    return Work(
      seed=int(rng.integers(2**63)),
      text=_draw(rng, phase.length or self.length, self.split),
      delay=phase.delay + tail * phase.tail_delay,
    )

  def held_out(self) -> list[Work]:
    """The evaluator's strings: the same in every run, and never trained on."""
    rng = _rng(HELD_OUT)
    return [
      Work(_draw(rng, self.length, HELD_OUT), seed)
      for seed in range(_HELD_OUT_PROMPTS)
    ]


def parse_phases(text: str) -> list[Phase]:
  """Reads a JSON list of phases."""
  try:
    return [Phase(**phase) for phase in json.loads(text)]
  except (json.JSONDecodeError, TypeError) as error:
    raise errors.InputError(
      f"phases is {text!r} ({error}); give a JSON list such as "
      '[{"updates": 10}, {"updates": 5, "length": 6, "delay": 0.1}]'
    ) from error


def split_of(text: str) -> str:
  """The split that a string belongs to."""
  return _SPLITS[xxhash.xxh64_intdigest(text.encode()) % len(_SPLITS)]


def prompt(text: str) -> list[int]:
  """The token ids that ask for a string's reverse."""
  return [VOCABULARY.index(letter) for letter in text + ">"]


def rewards(token_ids: fields.Array) -> fields.Array:
  """The share of letters in the right place, for `[..., 2 * length + 1]`."""
  length = token_ids.shape[-1] // 2
  right = token_ids[..., :length] == token_ids[..., :length:-1]
  return np.asarray(right.mean(axis=-1))


def _rng(*key: Any) -> np.random.Generator:
  return np.random.default_rng(xxhash.xxh64_intdigest(repr(key).encode()))


def _draw(rng: np.random.Generator, length: int, split: str) -> str:
  while True:
    text = "".join(LETTERS[i] for i in rng.integers(len(LETTERS), size=length))
    if split_of(text) == split:
      return text
