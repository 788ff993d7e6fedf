"""Which workers have more of a symptom than chance would give them.

Rollouts of one prompt resemble each other, so a worker's part of a group counts
as one observation, a cell. Workers are ranked by the share of their cells that
have the symptom, and the ranking is cut where it best divides them. The
evidence for a cut is its log-likelihood ratio, less the log of the number of
ways to pick that many workers; chance exceeds `e` about once in `exp(e)` times.
"""

import math

import numpy as np

from payloads import fields

_FAULT_EVIDENCE = 5.0
_TAIL_EVIDENCE = 10.0  # Higher, since many tails of many measures are tried.
_TAILS = (0.02, 0.1, 0.3, 0.5)
_LEAST_ODDS_RATIO = 3.0  # In a large store, a trifling difference is certain.


class Suspects:
  """Compares the workers of a store.

  Args:
    workers: Each trajectory's worker as a number from 0, or -1 if it has none.
    groups: Its group, as a number from 0.
    versions: Its policy version, as a number from 0.
  """

  def __init__(
    self, workers: fields.Array, groups: fields.Array, versions: fields.Array
  ):
    self._named = workers >= 0
    self._count = int(workers.max()) + 1
    keys = (groups * np.int64(self._count) + workers)[self._named]
    _, first, self._cells = np.unique(keys, True, True)
    self._workers = workers[self._named][first]
    self._versions = versions[self._named][first]

  def with_fault(self, faulty: fields.Array) -> list[int]:
    """The workers in which the faulty trajectories are concentrated."""
    hit = np.bincount(self._cells, faulty[self._named]) > 0
    blamed: list[int] = []
    # A very sick worker hides a slightly sick one until it is set aside.
    while more := self._cut(
      hit, ~np.isin(self._workers, blamed), _FAULT_EVIDENCE
    ):
      blamed += more
    return blamed

  def in_low_tail(self, values: fields.Array, *, or_half: bool) -> list[int]:
    """The minority of workers with too many low values. NaN is no value.

    Tails, unlike means, show a worker that was sick for only a while.

    Args:
      values: One for each trajectory.
      or_half: Whether to name just half of the workers too. Their values are
        low only in that the others' are high, so it takes a side to be bad.
    """
    values = values[self._named]
    known = ~np.isnan(values)
    sizes = np.bincount(self._cells, known)
    present = sizes > 0
    if not present.any():
      return []
    totals = np.bincount(self._cells, np.where(known, values, 0))
    means = totals / np.maximum(sizes, 1)
    most = (len(np.unique(self._workers[present])) - (not or_half)) // 2
    blamed: set[int] = set()
    for bound in np.unique(np.quantile(means[present], _TAILS, method="lower")):
      hit = present & (means <= bound)
      if len(found := self._cut(hit, present, _TAIL_EVIDENCE)) <= most:
        blamed.update(w for w in found if self._beyond_peers(w, hit, present))
    return sorted(blamed)

  def _cut(
    self, hit: fields.Array, among: fields.Array, needed: float
  ) -> list[int]:
    sizes = np.bincount(self._workers, among, self._count)
    hits = np.bincount(self._workers, hit & among, self._count)
    order = np.flatnonzero(sizes)
    order = order[np.argsort(-hits[order] / sizes[order], kind="stable")]
    if len(order) < 2:
      return []
    k, n = np.cumsum(hits[order])[:-1], np.cumsum(sizes[order])[:-1]
    rest_k, rest_n = hits.sum() - k, sizes.sum() - n
    picked = np.arange(1, len(order))
    choices = np.cumsum(np.log((len(order) - picked + 1) / picked))
    evidence = _log_ratio(k, n, rest_k, rest_n) - choices
    at = int(evidence.argmax())
    large = k * (rest_n - rest_k) >= _LEAST_ODDS_RATIO * rest_k * (n - k)
    if evidence[at] < needed or not large[at]:
      return []
    # The cut as a whole is no chance, but its mildest members may be.
    rate, rest_k, rest_n = rest_k[at] / rest_n[at], rest_k[at], rest_n[at]
    k, n = hits[order[: at + 1]], sizes[order[: at + 1]]
    own = _log_ratio(k, n, rest_k, rest_n)
    clear = (own > needed / 2 + math.log(len(order))) | (rate == 0)
    return [int(worker) for worker in order[: at + 1][clear]]

  def _beyond_peers(
    self, worker: int, hit: fields.Array, among: fields.Array
  ) -> bool:
    """Whether it stands out among those who sampled the same versions."""
    sizes = np.maximum(np.bincount(self._versions, among), 1)
    rates = np.bincount(self._versions, hit) / sizes
    own = among & (self._workers == worker)
    expected = rates[self._versions[own]]
    spread = math.sqrt((expected * (1 - expected)).sum())
    return bool(hit[own].sum() - expected.sum() > 3 * spread)


def _log_ratio(
  k: fields.Array, n: fields.Array, rest_k: fields.Array, rest_n: fields.Array
) -> fields.Array:
  """How much better two rates explain two counts of hits than one rate does."""
  apart = _log_likelihood(k, n) + _log_likelihood(rest_k, rest_n)
  ratio: fields.Array = apart - _log_likelihood(k + rest_k, n + rest_n)
  return ratio


def _log_likelihood(hits: fields.Array, size: fields.Array) -> fields.Array:
  """Of `hits` in `size` trials, at the rate that suits them best."""
  parts = np.stack([hits, size - hits])
  total: fields.Array = (parts * np.log(np.maximum(parts, 1) / size)).sum(0)
  return total
