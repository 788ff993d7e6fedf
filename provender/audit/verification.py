"""Audits a run: its chain, its checkpoints, its store and its books."""

import json
from typing import Any

from lineage import files
from lineage.ledger import admissions
from lineage.ledger import checkpoints
from lineage.ledger import history as history_lib
from lineage.ledger import segments
from lineage.ledger import steps
from payloads.store import store as store_lib
from provender.audit import findings
from provender.audit import run as run_lib
from provender.audit import store_checks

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
  audit = findings.Findings(problems=[str(fault) for fault in chain.audit()])
  audit["segments"] = chain.count()
  if not audit["problems"]:  # Nothing can be read from a broken chain.
    with audit.noting():
      run = run_lib.Run(folder, store=store)
      _check_steps(audit, run.history)
      _check_checkpoints(audit, run, checkpoint)
      if store is not None or not run_lib.bundled_item(folder):
        store_checks.check(audit, run)
  audit["problems"] = list(dict.fromkeys(audit["problems"]))
  return {"ok": not audit["problems"], **audit}


def _check_steps(audit: findings.Findings, history: _History) -> None:
  audit["steps"] = history.last_step
  digests = steps.NO_DIGEST, steps.NO_DIGEST
  log = admissions.Admissions(history.run)
  admitted = set(log.places())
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
      if (generation, step) not in admitted:
        audit.fail(str(log.missing(generation, step)))


def _check_checkpoints(
  audit: findings.Findings, run: run_lib.Run, outside: files.Location | None
) -> None:
  history, folder = run.history, run.history.checkpoint_folder
  items: dict[str, tuple[int | None, checkpoints.Item]] = {}
  if bundled := run_lib.bundled_item(run.folder):
    items["the bundle's checkpoint"] = None, bundled
  else:
    for step in checkpoints.committed_steps(folder):
      with audit.noting():
        _check_items(audit, folder / str(step))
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


def _check_items(audit: findings.Findings, checkpoint: files.Folder) -> None:
  """That each item which Orbax saved is still there."""
  try:
    listed = json.loads(checkpoint.read("_CHECKPOINT_METADATA") or b"")
  except ValueError:
    audit.fail(f"checkpoint {checkpoint} has lost its Orbax metadata")
    return
  for name in listed["item_handlers"]:
    if not (checkpoint / name).list():
      audit.fail(f"checkpoint {checkpoint} has lost its item {name!r}")
