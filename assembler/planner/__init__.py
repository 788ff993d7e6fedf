"""Plans which row of which microbatch each item of a step lies in."""

import dataclasses

import numpy as np

from assembler.planner import balance
from assembler.planner import greedy

Ints = greedy.Ints


@dataclasses.dataclass(frozen=True)
class Plan:
  order: Ints
  row: Ints
  offset: Ints
  microbatches: int
  imbalance: float


def plan(
  sizes: Ints, costs: Ints, *, seq_len: int, rows: int, effort: str
) -> Plan:
  """Packs the items."""
  items = greedy.descending(sizes)
  sizes, costs = sizes[items], costs[items]
  row_of, count = greedy.side_by_side(sizes, costs, seq_len, rows)
  if (count - rows) * seq_len >= sizes.sum():
    for other, used in (
      greedy.side_by_side(sizes, costs, seq_len, 1),
      greedy.best_fit(sizes, seq_len),
    ):
      if used <= count - rows:
        row_of, count = other, -(-used // rows) * rows
  loads = balance.totals(costs, row_of, count)
  ranking = greedy.descending(loads)
  total = int(loads.sum())
  return Plan(
    *balance.lay_out(items, sizes, row_of, ranking),
    count // rows,
    rows * int(loads[ranking[::rows]].sum()) / total if total else 1.0,
  )
