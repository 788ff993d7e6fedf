"""What some trajectories tainted.

A trajectory taints a step that trained it, and also one in which it only
voted: in its group's baseline, or in the verdict of the zero-advantage filter.
Weights are tainted from the first such step among their ancestors on.
"""

from collections.abc import Sequence
import dataclasses
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lineage import display
from lineage.ledger import history as history_lib
from lineage.ledger import steps
from lineage.queries import evidence as evidence_lib
from lineage.queries import selector


@dataclasses.dataclass(frozen=True, repr=False)
class Blame:
  """The damage. Abandoned steps do not count.

  Attributes:
    selector: What was asked, for people to read.
    trajectories: The ids that match, whether or not the run has reached them.
    trained: Those that were trained.
    voted_only: Those that were never trained, but voted.
    microbatches: The microbatches that hold any of them.
    steps: The steps that they tainted.
    checkpoints: The existing checkpoints with tainted weights.
    last_clean_checkpoint: The newest existing one without, or None.
    sampled_from_tainted_weights: The ids of rollouts that such weights made.
  """

  selector: str
  trajectories: list[str]
  trained: list[str]
  voted_only: list[str]
  microbatches: list[str]
  steps: list[int]
  checkpoints: list[int]
  last_clean_checkpoint: int | None
  sampled_from_tainted_weights: list[str]

  def to_dict(self) -> dict[str, Any]:
    """The result as JSON data."""
    return dict(vars(self))

  def summary(self) -> dict[str, str]:
    """A short line for each field."""
    clean = self.last_clean_checkpoint
    batches = [int(name.removeprefix("batch_")) for name in self.microbatches]
    return {
      "selector": self.selector,
      "trajectories": f"{len(self.trajectories)}: {len(self.trained)} trained, "
      f"{len(self.voted_only)} only voted",
      "microbatches": ranges(batches),
      "tainted steps": ranges(self.steps),
      "tainted checkpoints": ranges(self.checkpoints),
      "last clean checkpoint": "none" if clean is None else str(clean),
      "rollouts from tainted weights": str(
        len(self.sampled_from_tainted_weights)
      ),
    }

  def __repr__(self) -> str:
    lines = (f"  {name}: {text}" for name, text in self.summary().items())
    return "\n".join(["Blame(", *lines, ")"])

  def _repr_html_(self) -> str:
    return display.card("Blame", self.summary())


def blame(evidence: evidence_lib.Evidence, match: selector.Match) -> Blame:
  """Follows the matched trajectories through the run."""
  history = evidence.history
  members = history.members(list({"id", "drop", "voted", *match.values}))
  # The ledger's own labels decide, so a swapped store cannot clear a step.
  members = members.filter(match.mask(members))
  was_trained = pc.equal(members["drop"], steps.Drop.NONE)
  members = members.filter(pc.or_(was_trained, members["voted"]))
  tainted = [history.records[n] for n in np.unique(members["record"])]
  live = [record for record in tainted if history.is_live(record)]
  numbers = pa.array([record.number for record in live], pa.int32())
  members = members.filter(pc.is_in(members["record"], numbers))
  trained = members.filter(pc.equal(members["drop"], steps.Drop.NONE))
  voters = members["id"].filter(
    pc.invert(pc.is_in(members["id"], trained["id"]))
  )

  first_of: dict[int, int] = {}  # By attempt, its first tainted step.
  for record in tainted:
    first_of.setdefault(record.attempt, record.step)

  recorded = {(record.step, record.attempt) for record in history.records}

  def is_tainted(version: int, attempt: int) -> bool:
    # A kill may have cost a step its record, but the resume trained the same.
    if live and (version, attempt) not in recorded and version >= live[0].step:
      return True
    return any(
      step <= version and history.attempts.trainer_of(step, attempt) == owner
      for owner, step in first_of.items()
    )

  existing = evidence.checkpoints
  bad = {step for step in existing if is_tainted(step, existing[step])}
  sampled = evidence.catalog(["policy_version", "weights_id"]) if live else None
  descendants = []
  if sampled is not None:
    names = pc.unique(sampled["weights_id"]).drop_null().to_pylist()
    published = {n: history.attempts.parse_weights_id(n) for n in names}
    names = [n for n, at in published.items() if at and is_tainted(*at)]
    by_id = pc.is_in(sampled["weights_id"], pa.array(names, pa.string()))
    tainted_versions = pa.arange(live[0].step, history.last_step + 1)
    by_version = pc.and_(
      sampled["weights_id"].is_null(),
      pc.is_in(sampled["policy_version"], tainted_versions),
    )
    descendants = _strings(sampled["id"].filter(pc.or_(by_id, by_version)))
  return Blame(
    selector=match.text,
    trajectories=_strings(match.ids),
    trained=_strings(pc.unique(trained["id"])),
    voted_only=_strings(pc.unique(voters)),
    microbatches=_microbatches(history, live, trained),
    steps=[record.step for record in live if record.microbatches],
    checkpoints=sorted(bad),
    last_clean_checkpoint=max(existing.keys() - bad, default=None),
    sampled_from_tainted_weights=descendants,
  )


def ranges(numbers: Sequence[int], most: int = 8) -> str:
  """Ascending numbers in short, such as `3-5, 9 (4 in all)`."""
  if not numbers:
    return "none"
  runs = np.split(np.array(numbers), np.flatnonzero(np.diff(numbers) != 1) + 1)
  parts = [f"{r[0]}-{r[-1]}" if len(r) > 1 else str(r[0]) for r in runs]
  if len(parts) > most:
    parts[most - 1 : -1] = ["..."]
  total = f" ({len(numbers)} in all)" if len(numbers) > 1 else ""
  return ", ".join(parts) + total


def _microbatches(
  history: history_lib.History,
  records: Sequence[history_lib.Record],
  trained: pa.Table,
) -> list[str]:
  def keys(table: pa.Table) -> steps.Array:
    record = table["record"].to_numpy().astype(np.int64)
    both: steps.Array = record << 32 | table["member"].to_numpy()
    return both

  placed = history.placements(records, ["member", "row"])
  placed = placed.filter(pc.is_in(keys(placed), pa.array(keys(trained))))
  record = placed["record"].to_numpy()
  firsts = np.array([r.first_batch for r in history.records], np.int64)
  rows = np.array(
    [history.config(r)["rows"] for r in history.records], np.int64
  )
  numbers = firsts[record] + placed["row"].to_numpy() // rows[record]
  return [f"batch_{number}" for number in np.unique(numbers).tolist()]


def _strings(array: pa.Array) -> list[str]:
  strings: list[str] = array.to_numpy(zero_copy_only=False).tolist()
  return strings
