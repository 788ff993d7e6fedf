"""A run folder with its store, as one object to question."""

import logging
from typing import Any

import pyarrow as pa

from lineage import errors
from lineage import files
from lineage.ledger import checkpoints
from lineage.ledger import history as history_lib
from lineage.ledger import segments
from lineage.ledger import writer
from lineage.queries import blame
from lineage.queries import diff
from lineage.queries import evidence as evidence_lib
from lineage.queries import selector
from lineage.queries import tables
from lineage.queries import trace
from payloads.store import log
from payloads.store import shard
from payloads.store import store as store_lib

_log = logging.getLogger(__name__)


def policies(run_dir: files.Location | files.Folder) -> list[str]:
  """The policies of a run that trains several, each with its own ledger."""
  return (files.Folder(run_dir) / "policies").list()


def folder_of(
  run_dir: files.Location | files.Folder, policy: str | None
) -> files.Folder:
  """The folder that holds a run's ledger, or one policy's."""
  top, names = files.Folder(run_dir), policies(run_dir)
  if policy is None and not names:
    return top
  if policy is None and len(names) == 1:
    policy = names[0]
  if policy not in names:
    known = f"the policies {', '.join(names)}" if names else "no named policy"
    raise errors.InputError(f"{top} has {known}; choose with --policy")
  return top / f"policies/{policy}"


def bundled_item(folder: files.Folder) -> checkpoints.Item | None:
  """The checkpoint's item, if the folder is a bundle."""
  name = checkpoints.ITEM_FILE
  data = folder.read(name)
  if data is None:
    return None
  return checkpoints.Item.from_bytes(data, folder.locate(name))


class _RememberedStore(store_lib.Store):
  """Reads each commit once, however many questions are asked."""

  def __init__(self, location: files.Location | files.Folder):
    super().__init__(location)
    self._commits: list[log.Commit] = []

  def shards(self) -> list[shard.Shard]:
    self._commits = self._commits or list(self.log.read())
    while commit := self.log.get(len(self._commits)):
      self._commits.append(commit)
    return [entry for commit in self._commits for entry in commit.shards]


class Run:
  """A run or a bundle. Each call sees the files as they are at that moment.

  Args:
    run_dir: Its path or URL.
    store: Where its store is, if that has moved. Without a store, queries know
      only the trajectories that the run has reached.
    policy: Which one, in a run of several policies.

  Attributes:
    folder: The folder that holds the ledger.
    history: The ledger, as of the last call.
  """

  def __init__(
    self,
    run_dir: files.Location | files.Folder,
    *,
    store: store_lib.Store | files.Location | None = None,
    policy: str | None = None,
  ):
    self.folder = folder_of(run_dir, policy)
    self._top = files.Folder(run_dir)
    self._bundled = item = bundled_item(self.folder)
    until = (item.head or segments.EMPTY, item.cursor.step) if item else None
    self.history = history_lib.History(self.folder, until)
    self._store = None
    if store is not None:
      given = store.folder if isinstance(store, store_lib.Store) else store
      self._store = _RememberedStore(given)
      self._store.require_shards()
    elif item is None:
      self._store = _RememberedStore(self.history.store_folder)

  @property
  def store(self) -> store_lib.Store | None:
    """The run's store, or None if it is not where the run left it."""
    return self._store if self._store and self._store.shards() else None

  def evidence(self) -> evidence_lib.Evidence:
    """The files as they are now, for the functions of `lineage.queries`."""
    self.history.refresh()
    store = self.store
    if self._store and not store:
      _log.warning(
        "no store at %s, so only the ledger is searched; give --store if it "
        "has moved",
        self._store.folder,
      )
    index = store.index if store else None
    return evidence_lib.Evidence(self.history, index, self._bundled)

  def trace(
    self, node_id: str, *, row: int | None = None, offset: int | None = None
  ) -> dict[str, Any]:
    """One node and its neighbours, as plain data. See docs/lineage.md."""
    node = trace.trace(self.evidence(), node_id, row, offset)
    has_own = node["kind"] == "trajectory" and node["tracking_id"] is not None
    if has_own and self.store and (own := self.store[node["id"]].lineage):
      node["lineage"] = own.to_dict()
    return node

  def blame(
    self,
    *,
    worker: selector.Names = None,
    trajectory: selector.Names = None,
    prompt: selector.Names = None,
    source: selector.Names = None,
    where: str | None = None,
  ) -> blame.Blame:
    """What the trajectories that meet all the given conditions tainted.

    Args:
      worker: One name or several; likewise the next three.
      trajectory: By id.
      prompt: By id.
      source: A file's path, or its last parts.
      where: A DuckDB condition, such as `reward > 1 and tokens < 10`.

    Raises:
      InputError: Nothing matches, which is no clean bill.
    """
    evidence = self.evidence()
    match = selector.match(
      evidence,
      where,
      worker=worker,
      trajectory=trajectory,
      prompt=prompt,
      source=source,
    )
    return blame.blame(evidence, match)

  def rewind(self, *, dry_run: bool = False, **suspects: Any) -> dict[str, Any]:
    """Quarantines what `blame(**suspects)` finds, and undoes its damage.

    Later checkpoints are set aside, never deleted. The next start goes on from
    the last clean checkpoint, or from step 0 if none is left.

    Returns:
      The `step` gone back to, the checkpoints `set_aside`, the number of
      trajectories `quarantined`, and the number of `steps_undone`.

    Raises:
      BusyError: The run is live.
    """
    if self._bundled:
      raise errors.InputError(f"{self.folder} is a bundle, which is read-only")
    self._require_own_files()
    if dry_run:
      return self._rewind(suspects, None)
    self._require_stopped()
    with writer.Writer(self.folder) as ledger:
      return self._rewind(suspects, ledger)

  def diff(self, other: "Run") -> dict[str, Any]:
    """The first step at which this run and another part, and why."""
    self.history.refresh()
    other.history.refresh()
    return diff.diff(self.history, other.history)

  def tables(self) -> dict[str, pa.Table]:
    """The live `steps`, `trajectories` and `placements`, as Arrow tables."""
    return tables.tables(self.evidence())

  def export(
    self,
    out: files.Location | files.Folder,
    *,
    format: str = "parquet",
    step: int | None = None,
  ) -> list[str]:
    """Writes the lineage into a folder, and names what it wrote.

    Args:
      out: The folder.
      format: `parquet`, `jsonl`, `openlineage` or `bundle`.
      step: The checkpoint that a bundle is for; by default the newest.
    """
    from lineage.queries import export

    return export.export(self.evidence(), files.Folder(out), format, step)

  def __repr__(self) -> str:
    return f"Run({self.folder.url!r}, last_step={self.history.last_step})"

  def _rewind(
    self, suspects: dict[str, Any], ledger: writer.Writer | None
  ) -> dict[str, Any]:
    evidence = self.evidence()
    match = selector.match(evidence, **suspects)
    damage = blame.blame(evidence, match)
    step = damage.last_clean_checkpoint or 0
    result = {
      "step": step,
      "selector": match.text,
      "quarantined": len(match.ids),
      "steps_undone": max(self.history.last_step - step, 0),
      "set_aside": [later for later in evidence.checkpoints if later > step],
      "dry_run": ledger is None,
    }
    if ledger is not None:
      ledger.rewind(match.quarantine(step), evidence.checkpoints.get(step, 0))
      self._abandon_metrics(len(ledger.attempts.all), step)
    return result

  def _abandon_metrics(self, attempt: int, step: int) -> None:
    from lineage import telemetry

    nested = self.folder.url != self._top.url
    policy = self.folder.url.rpartition("/")[2] if nested else None
    with telemetry.MetricsLogger(self._top, "rewind", policy=policy) as metrics:
      metrics.begin_attempt(attempt, step)

  def _require_own_files(self) -> None:
    """A rewind cannot be undone, so it never guesses at what it cannot see."""
    history, evidence = self.history, self.evidence()
    if self.store is None:
      raise errors.InputError(
        f"a rewind needs the store, and {history.store_folder} holds none; "
        "give --store"
      )
    folder = history.checkpoint_folder
    if self.folder.refer_to(folder).startswith("./"):
      return
    lost = evidence.has_saved and not evidence.checkpoints
    if lost or history.setup["run"] != self.folder.url:
      raise errors.InputError(
        f"the run or its checkpoints have moved, so {folder} may not be its "
        "own; resume it once with the right --checkpoint_dir, and then rewind"
      )

  def _require_stopped(self) -> None:
    """A bucket has no lock to tell of a live trainer, but it has heartbeats."""
    from lineage import telemetry

    if self.folder.is_local or not (self._top / "events").list():
      return
    for process in telemetry.read_run_state(self._top).processes:
      if process.stream == "trainer" and process.state == "running":
        raise errors.BusyError(f"{self._top} is live; stop its trainer first")
