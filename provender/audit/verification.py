"""Audits a run: its chain, its checkpoints, its store and its books."""

from collections.abc import Iterator
import contextlib
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from lineage import errors
from lineage import files
from lineage.ledger import admissions
from lineage.ledger import checkpoints
from lineage.ledger import history as history_lib
from lineage.ledger import segments
from lineage.ledger import steps
from payloads.store import store as store_lib
from provender.audit import run as run_lib

_History = history_lib.History


def verify(
  run_dir: files.Location | files.Folder,
  *,
  store: store_lib.Store | files.Location | None = None,
  policy: str | None = None,
  checkpoint: files.Location | None = None,
) -> dict[str, Any]:
  """Reads every byte of a run's ledger and store, and lists what is wrong.

  Args:
    run_dir: A run folder or a bundle.
    store: Where the store is, if it has moved.
    policy: Which one, in a run of several; by default all.
    checkpoint: A checkpoint's own folder, to hold a bundle against.

  Returns:
    `ok` and `problems`; how many `segments`, `steps`, `checkpoints` and
    `shards` were checked; and the books, which count a trajectory once for each
    epoch: `stored`, `trained`, `dropped`, `waiting`, and `drops` by reason. A
    run of several policies has all this for each under `policies`.
  """
  if policy is None and len(names := run_lib.policies(run_dir)) > 1:
    each = {name: verify(run_dir, store=store, policy=name) for name in names}
    problems = [
      problem for part in each.values() for problem in part["problems"]
    ]
    return {"ok": not problems, "problems": problems, "policies": each}

  folder = run_lib.folder_of(run_dir, policy)
  chain = segments.Segments(folder)
  audit = _Audit(problems=[str(fault) for fault in chain.audit()])
  audit["segments"] = chain.count()
  if not audit["problems"]:  # Nothing can be read from a broken chain.
    with audit.noting():
      run = run_lib.Run(folder, store=store)
      _check_steps(audit, run.history)
      _check_checkpoints(audit, run, checkpoint)
      if store is not None or not run_lib.bundled_item(folder):
        _check_store(audit, run)
  audit["problems"] = list(dict.fromkeys(audit["problems"]))
  return {"ok": not audit["problems"], **audit}


class _Audit(dict[str, Any]):
  """The result in the making."""

  def fail(self, problem: str) -> None:
    self["problems"].append(problem)

  @contextlib.contextmanager
  def noting(self) -> Iterator[None]:
    """Turns a damaged file into a problem, and goes on."""
    try:
      yield
    except errors.CorruptError as error:
      self.fail(str(error))


def _check_steps(audit: _Audit, history: _History) -> None:
  audit["steps"] = history.last_step
  digests = steps.NO_DIGEST, steps.NO_DIGEST
  log = admissions.Admissions(history.run)
  for step in range(1, history.last_step + 1):
    record = history.find(step)
    if record is None:
      audit.fail(f"the ledger lacks step {step}")
      return
    if history.digests_before(record) != digests:
      audit.fail(
        f"step {step} in the ledger does not go on from step {step - 1}"
      )
    digests = record.stream_digest, record.membership_digest
    if history.config(record)["follow"] and not history.until:
      generation = sum(
        r.number < record.attempt for r in history.attempts.rewinds
      )
      with audit.noting():
        if log.get(generation, step) is None:
          raise log.missing(generation, step)


def _check_checkpoints(
  audit: _Audit, run: run_lib.Run, outside: files.Location | None
) -> None:
  history, folder = run.history, run.history.checkpoint_folder
  items: dict[str, tuple[int | None, checkpoints.Item]] = {}
  if bundled := run_lib.bundled_item(run.folder):
    items["the bundle's checkpoint"] = None, bundled
  else:
    for step in checkpoints.committed_steps(folder):
      with audit.noting():
        item = checkpoints.read_item(folder, step)
        items[f"checkpoint {folder.locate(str(step))}"] = step, item
  if outside is not None:
    place = files.Folder(outside) / checkpoints.ITEM_NAME
    item = checkpoints.Item.from_bytes(
      place.read(checkpoints.ITEM_FILE), place.locate(checkpoints.ITEM_FILE)
    )
    items[f"checkpoint {outside}"] = None, item
    if bundled and bundled.head != item.head:
      audit.fail(f"the bundle is not that of checkpoint {outside}")
  audit["checkpoints"] = len(items)
  history.refresh()  # A live run's checkpoint may be newer than the last read.
  records = {(r.step, r.attempt): r for r in history.records}
  for name, (named_step, item) in items.items():
    cursor = item.cursor
    record = records.get((cursor.step, cursor.attempt))
    if named_step not in (None, cursor.step):
      audit.fail(f"{name} holds the lineage of step {cursor.step}")
    elif record is None or record.stream_digest != cursor.stream_digest:
      audit.fail(f"{name} holds a step {cursor.step} that the ledger does not")
    with audit.noting():
      segments.Segments(run.folder).check(item.head or segments.EMPTY, name)


def _check_store(audit: _Audit, run: run_lib.Run) -> None:
  history, store = run.history, run.store
  if store is None:
    audit.fail(f"the store {history.store_folder} is missing; give --store")
    return
  shards = store.shards()
  audit["shards"] = len(shards)
  for at, entry in enumerate(shards):
    store.files.fetch_ahead(shards[at : at + 16])
    with audit.noting():
      store.files.open_verified(entry)
  index = store.index(["id", "digest"])
  config, pinned = history.setup["config"], history.setup["stored"]
  if len(index) < pinned:
    audit.fail(
      f"the store {store.folder} holds {len(index)} trajectories, but the run "
      f"has seen {pinned}: its last commits are missing"
    )
  if not config["follow"]:
    index = index[:pinned]
  columns = ["id", "epoch", "drop", "advantage", "weight"]
  members = history.members(columns, history.live.values())
  rows = pc.index_in(members["id"], index["id"])
  if rows.null_count:
    name = members["id"].filter(rows.is_null())[0].as_py()
    audit.fail(
      f"the store {store.folder} lacks trajectory {name!r} of the ledger "
      f"({rows.null_count} in all)"
    )
    return
  _check_books(audit, members, rows.to_numpy(), index["id"], config["epochs"])
  _check_digests(audit, history, members, index["digest"].take(rows))


def _check_books(
  audit: _Audit,
  members: pa.Table,
  rows: steps.Array,
  ids: pa.ChunkedArray,
  epochs: int,
) -> None:
  epoch_of = members["epoch"].to_numpy()
  reached = int(epoch_of.max(initial=0))
  waiting = len(ids) * (epochs - reached - 1)
  for epoch in range(reached + 1):
    times = np.bincount(rows[epoch_of == epoch], minlength=len(ids))
    waiting += int(np.count_nonzero(times == 0))
    if times.max(initial=0) > 1:
      audit.fail(
        f"epoch {epoch} has trajectory {ids[int(times.argmax())]} twice"
      )
    if epoch < reached and not times.all():
      audit.fail(
        f"epoch {epoch} left out trajectory {ids[int(times.argmin())]}"
      )
  counts = np.bincount(members["drop"].to_numpy(), minlength=1).tolist()
  audit.update(
    stored=len(ids) * epochs,
    trained=counts[0],
    dropped=sum(counts[1:]),
    waiting=waiting,
    drops={steps.DROP_NAMES[n]: c for n, c in enumerate(counts) if n and c},
  )


def _check_digests(
  audit: _Audit, history: _History, members: pa.Table, contents: pa.ChunkedArray
) -> None:
  """Works each step's digests out again, from the store's own."""
  placements = steps.as_placements(history.placements(history.live.values()))
  content = np.array(contents.to_pylist(), "V16")
  advantage, weight = (members[n].to_numpy() for n in ("advantage", "weight"))
  trained = members["drop"].to_numpy() == steps.Drop.NONE
  names = members["id"].cast(pa.binary()).to_pylist()
  id_hashes = np.fromiter(map(xxhash.xxh64_intdigest, names), np.uint64)
  own = placed = slice(0, 0)
  for record in history.live.values():
    own, placed = _next(own, record.members), _next(placed, record.placements)
    config, member = history.config(record), placements[placed]["member"]
    stream, membership = history.digests_before(record)
    found = (
      steps.stream_digest(
        stream,
        (
          record.microbatches,
          config["rows"],
          config["seq_len"],
          config["pad_id"],
        ),
        placements[placed],
        content[own][member],
        advantage[own][member],
        weight[own][member],
      ),
      steps.membership_digest(membership, id_hashes[own][trained[own]]),
    )
    if found != (record.stream_digest, record.membership_digest):
      audit.fail(f"the store does not hold what step {record.step} trained on")
      return


def _next(previous: slice, like: slice) -> slice:
  return slice(previous.stop, previous.stop + like.stop - like.start)
