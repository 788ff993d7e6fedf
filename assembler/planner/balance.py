"""Deals rows to microbatches so that the rows of each cost about the same."""

import numba
import numpy as np

from assembler.planner import greedy

Ints = greedy.Ints


@numba.njit(cache=True, nogil=True)
def totals(values: Ints, row_of: Ints, row_count: int) -> Ints:
  """The sum of the items' values in each row."""
  sums = np.empty(row_count, np.int64)
  for row in range(row_count):
    sums[row] = 0
  for item in range(len(values)):
    sums[row_of[item]] += values[item]
  return sums


@numba.njit(cache=True, nogil=True)
def lay_out(
  items: Ints, sizes: Ints, row_of: Ints, ranking: Ints
) -> tuple[Ints, Ints, Ints]:
  """The order, row and offset of the items, with rows moved to their rank."""
  count = len(items)
  cursor = np.empty(len(ranking), np.int64)
  for row in range(len(ranking)):
    cursor[row] = 0
  for row in row_of:
    cursor[row] += 1
  placed_row = np.empty(count, np.int64)
  start = 0
  for rank in range(len(ranking)):
    row = ranking[rank]
    stop = start + cursor[row]
    cursor[row] = start
    for place in range(start, stop):
      placed_row[place] = rank
    start = stop
  order = np.empty(count, np.int64)
  offset = np.empty(count, np.int64)
  for item in range(count):
    place = cursor[row_of[item]]
    cursor[row_of[item]] += 1
    order[place], offset[place] = items[item], sizes[item]
  end, previous = 0, -1
  for place in range(count):
    end *= placed_row[place] == previous
    previous = placed_row[place]
    offset[place], end = end, end + offset[place]
  return order, placed_row, offset
