"""The part of `verify` that reads the store: shards, books and digests."""

import functools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from lineage.ledger import admissions
from lineage.ledger import history as history_lib
from lineage.ledger import steps
from payloads.store import store as store_lib
from provender.audit import findings
from provender.audit import run as run_lib

_History = history_lib.History


def check(audit: findings.Findings, run: run_lib.Run) -> None:
  """Reads every shard, and holds the store against the ledger."""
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
  index = store.index(["id", "digest", "label_digest"])
  config, pinned = history.setup["config"], history.setup["stored"]
  if len(index) < pinned:
    audit.fail(
      f"the store {store.folder} holds {len(index)} trajectories, but the run "
      f"has seen {pinned}: its last commits are missing"
    )
  if config["follow"]:
    _check_admissions(audit, history, store)
  else:
    index = index[:pinned]
  content = np.array(index["digest"].to_pylist(), "V16")
  names = index["id"].cast(pa.binary()).to_pylist()
  id_hashes = np.fromiter(map(xxhash.xxh64_intdigest, names), np.uint64)
  labels = index["label_digest"].to_numpy()
  if not config["follow"] and history.setup["store_fingerprint"] != (
    steps.store_fingerprint(id_hashes, content, labels)
  ):
    audit.fail(
      f"the store {store.folder} is not the one that the run began with"
    )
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
  rows = rows.to_numpy()
  _check_books(audit, members, rows, index["id"], config["epochs"])
  _check_digests(audit, history, members, content[rows], id_hashes[rows])


def _check_admissions(
  audit: findings.Findings, history: _History, store: store_lib.Store
) -> None:
  log = admissions.Admissions(history.run)
  places = log.places()  # Before the commits, which a live store adds to.
  after = [""]  # The store's fingerprint after each number of commits.
  for commit in store.log.read():
    digests = (entry.digest for entry in commit.shards)
    after.append(functools.reduce(admissions.chain, digests, after[-1]))
  for place in places:
    with audit.noting():
      found = log.get(*place)
      if found and after[found.commits :][:1] != [found.store_fingerprint]:
        audit.fail(
          f"{log.locate(*place)} cites {found.commits} commits that the store "
          f"{store.folder} does not have"
        )


def _check_books(
  audit: findings.Findings,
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
  audit: findings.Findings,
  history: _History,
  members: pa.Table,
  content: steps.Array,
  id_hashes: steps.Array,
) -> None:
  """Works each step's digests out again, from the store's own."""
  placements = steps.as_placements(history.placements(history.live.values()))
  advantage, weight = (members[n].to_numpy() for n in ("advantage", "weight"))
  trained = members["drop"].to_numpy() == steps.Drop.NONE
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
