"""Chooses the points of a long curve that a chart must show."""

import numpy as np
import numpy.typing as npt

MOST_POINTS = 2000


def thin(
  values: npt.NDArray[np.float64], most: int = MOST_POINTS
) -> npt.NDArray[np.intp]:
  """The ascending indices of at most `most` values, with every spike's peak.

  The curve is cut into equal stretches. Each gives its lowest and highest
  finite values and its first that is not finite, and both ends are kept.
  """
  count = len(values)
  if count <= most:
    return np.arange(count)
  width = -(-count // ((most - 2) // 3))
  grid = np.pad(values, (0, -count % width), "edge").reshape(-1, width)
  finite = np.isfinite(grid)
  starts = np.arange(0, count, width)
  # Padding repeats the last value, and ties go to the first: it never wins.
  lowest = starts + np.where(finite, grid, np.inf).argmin(axis=1)
  highest = starts + np.where(finite, grid, -np.inf).argmax(axis=1)
  broken = (starts + finite.argmin(axis=1))[~finite.all(axis=1)]
  return np.unique(np.concatenate([[0, count - 1], lowest, highest, broken]))
