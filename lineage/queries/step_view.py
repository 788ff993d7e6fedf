"""One recorded step as plain data: its members and where they lie."""

import math
from typing import Any

from lineage.ledger import history as history_lib
from lineage.ledger import steps
from lineage.queries import evidence as evidence_lib


def members(
  evidence: evidence_lib.Evidence, record: history_lib.Record
) -> list[dict[str, Any]]:
  """Each trajectory that the step considered, with its verdict and places."""
  history = evidence.history
  columns = [*steps.LABELS.names, *steps.Members._fields]
  losses = {row["id"]: row for row in history.losses(record).to_pylist()}
  rows: list[dict[str, Any]] = history.members(columns, [record]).to_pylist()
  for row in rows:
    drop, outcome = row.pop("drop"), losses.get(row["id"], {})
    del row["record"], row["member"]
    row.update(
      source=source(row),
      reason=steps.DROP_NAMES[drop] if drop else None,
      advantage=None if math.isnan(row["advantage"]) else row["advantage"],
      loss=outcome.get("loss"),
      logprob_gap=outcome.get("logprob_gap"),
      placements=[],
    )
  for place in history.placements([record]).to_pylist():
    microbatch, row_number = divmod(
      place["row"], history.config(record)["rows"]
    )
    batch = evidence.name(f"batch_{record.first_batch + microbatch}", record)
    rows[place.pop("member")]["placements"].append(
      {"microbatch": batch, **place, "row": row_number}
    )
  for row in rows:
    for place in row["placements"]:
      del place["record"]
  return rows


def source(row: dict[str, Any]) -> dict[str, Any] | None:
  """Takes a row's `line` out, and gives it with its file."""
  line = row.pop("line")
  return (
    None if row["source"] is None else {"file": row["source"], "line": line}
  )


def segments(
  step_members: list[dict[str, Any]],
) -> dict[str, list[dict[str, Any]]]:
  """By microbatch, its sequences in placement order, with their members."""
  found: dict[str, list[dict[str, Any]]] = {}
  for member in step_members:
    labels = {k: v for k, v in member.items() if k != "placements"}
    for place in member["placements"]:
      found.setdefault(place["microbatch"], []).append({**labels, **place})
  for placed in found.values():
    placed.sort(key=lambda segment: (segment["row"], segment["offset"]))
  return found


def parents(placed: list[dict[str, Any]]) -> list[str]:
  """A microbatch's `parent_tracking_ids`."""
  ids = (
    s["id"] if s["tracking_id"] is None else s["tracking_id"] for s in placed
  )
  return list(filter(None, dict.fromkeys(ids)))
