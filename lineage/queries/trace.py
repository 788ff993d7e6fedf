"""One node of a run's graph, with its neighbours.

The graph runs prompt -> trajectory -> `batch_N` -> `policy_vN` ->
`checkpoint_N`. A policy also leads to the next, and to the rollouts that carry
its weights' id.
"""

import math
import re
from typing import Any

import pyarrow.compute as pc

from lineage import errors
from lineage.ledger import history as history_lib
from lineage.ledger import steps
from lineage.queries import evidence as evidence_lib
from lineage.queries import step_view

Node = dict[str, Any]
_Evidence = evidence_lib.Evidence

_RUN_NODE = re.compile(r"(batch_|policy_v|checkpoint_)([0-9]+)(?:@([0-9]+))?")
_COLUMNS_OF = {"trajectory": ["id", "tracking_id"], "prompt": ["prompt_id"]}


def trace(
  evidence: _Evidence,
  node_id: str,
  row: int | None = None,
  offset: int | None = None,
) -> Node:
  """Describes a node: `id`, `kind`, `parents`, `children`, and its own facts.

  Args:
    evidence: The run.
    node_id: Any node. `batch_7@2` and `policy_v3@2` are attempt 2's. Where ids
      clash, `trajectory:ID` and `prompt:ID` say which is meant.
    row: With `offset`, asks for the trajectory at a microbatch's slot.
    offset: See `row`.
  """
  node = _run_node(evidence, node_id) or _stored_node(evidence, node_id)
  if node is None:
    history = evidence.history
    batches = max((r.batches.stop for r in history.live.values()), default=0)
    raise errors.InputError(
      f"the run has no node {node_id!r}; it has prompts, trajectories, "
      f"{batches} live microbatches from batch_0, and policy_v0 to "
      f"policy_v{history.last_step}"
    )
  if row is None and offset is None:
    return node
  if row is None or offset is None or node["kind"] != "microbatch":
    raise errors.InputError("row and offset go together, with a microbatch")
  return _at_slot(evidence, node, row, offset)


def _run_node(evidence: _Evidence, node_id: str) -> Node | None:
  found = _RUN_NODE.fullmatch(node_id)
  if found is None:
    return None
  history, number = evidence.history, int(found[2])
  attempt = None if found[3] is None else int(found[3])
  if found[1] == "checkpoint_":
    if number not in evidence.checkpoints:
      return None
    policy = evidence.policy_name(number, evidence.checkpoints[number])
    return _node(
      f"checkpoint_{number}", "checkpoint", [policy], [], step=number
    )
  if found[1] == "policy_v":
    record = history.find(number, attempt)
    if number and (record is None or not record.microbatches):
      return None
    return _policy(evidence, record)
  for record in history.records:
    meant = (
      history.is_live(record) if attempt is None else record.attempt == attempt
    )
    if meant and number in record.batches:
      return _microbatch(evidence, record, number)
  return None


def _stored_node(evidence: _Evidence, node_id: str) -> Node | None:
  tries = [(kind, node_id) for kind in _COLUMNS_OF]
  prefix, _, rest = node_id.partition(":")
  if prefix in _COLUMNS_OF:
    tries.append((prefix, rest))
  for kind, name in tries:
    for column in _COLUMNS_OF[kind]:
      table = evidence.catalog([column])
      ids = table["id"].filter(pc.equal(table[column], name)).to_pylist()
      if ids and kind == "prompt":
        return _node(name, "prompt", [], sorted(ids))
      if len(ids) == 1:
        return _trajectory(evidence, ids[0])
      if ids:
        return _node(name, "tracking_id", [], sorted(ids))
  return None


def _node(
  node_id: str, kind: str, parents: list[str], children: list[str], **facts: Any
) -> Node:
  return {
    "id": node_id,
    "kind": kind,
    "parents": parents,
    "children": children,
    **facts,
  }


def _step_facts(evidence: _Evidence, record: history_lib.Record) -> Node:
  live = evidence.history.is_live(record)
  covered = any(
    step >= record.step
    and evidence.history.attempts.trainer_of(record.step, by) == record.attempt
    for step, by in evidence.checkpoints.items()
  )
  return {
    "step": record.step,
    "attempt": record.attempt,
    "live": live,
    "provisional": live and not covered,
  }


def _microbatch(
  evidence: _Evidence, record: history_lib.Record, number: int
) -> Node:
  name = evidence.name(f"batch_{number}", record)
  placed = step_view.segments(step_view.members(evidence, record))[name]
  config = evidence.history.config(record)
  return _node(
    name,
    "microbatch",
    step_view.parents(placed),
    [evidence.policy_name(record.step, record.attempt)],
    **_step_facts(evidence, record),
    rows=config["rows"],
    seq_len=config["seq_len"],
    segments=placed,
  )


def _policy(evidence: _Evidence, record: history_lib.Record | None) -> Node:
  """`policy_v0` has no record."""
  history = evidence.history
  step, attempt = (record.step, record.attempt) if record else (0, 0)
  name = evidence.policy_name(step, attempt)
  weights_id = history.attempts.weights_id(step, attempt)
  children = [
    evidence.policy_name(later.step, later.attempt)
    for later in history.records
    if later.step == step + 1
    and later.microbatches
    and history.is_live(later) == ("@" not in name)
    and history.attempts.trainer_of(step, later.attempt) == attempt
  ]
  if evidence.checkpoints.get(step) == attempt:
    children.append(f"checkpoint_{step}")
  table = evidence.catalog(["weights_id"])
  sampled = table["id"].filter(pc.equal(table["weights_id"], weights_id))
  children += sorted(sampled.to_pylist())
  if record is None:
    return _node(name, "policy", [], children, step=0, weights_id=weights_id)
  members = step_view.members(evidence, record)
  trained = [member for member in members if member["reason"] is None]
  return _node(
    name,
    "policy",
    evidence.policy_parents(record),
    children,
    **_step_facts(evidence, record),
    weights_id=weights_id,
    stream_digest=record.stream_digest,
    membership_digest=record.membership_digest,
    trajectories=sorted(trained, key=_badness, reverse=True),
    dropped=[member for member in members if member["reason"]],
  )


def _badness(member: Node) -> tuple[float, ...]:
  values = (member["loss"] or 0.0, member["logprob_gap"] or 0.0)
  return tuple(math.inf if math.isnan(value) else value for value in values)


def _trajectory(evidence: _Evidence, name: str) -> Node:
  history = evidence.history
  seen = history.members(["id"])
  seen = seen.filter(pc.equal(seen["id"], name)).to_pylist()
  uses, labels = [], None
  for row in seen:
    record = history.records[row["record"]]
    member = step_view.members(evidence, record)[row["member"]]
    labels = {
      key: member.pop(key) for key in steps.LABELS.names if key != "line"
    }
    uses.append({**_step_facts(evidence, record), **member})
  if labels is None:
    table = evidence.catalog(steps.LABELS.names)
    labels = table.filter(pc.equal(table["id"], name)).to_pylist()[0]
    labels["source"] = step_view.source(labels)
  live = [use for use in uses if use["live"]]
  batches = [place["microbatch"] for use in live for place in use["placements"]]
  parents = [labels["prompt_id"]]
  if sampler := history.attempts.parse_weights_id(labels["weights_id"]):
    parents.append(evidence.policy_name(*sampler))
  del labels["id"]
  return _node(
    name,
    "trajectory",
    parents,
    list(dict.fromkeys(batches)),
    **labels,
    status="trained" if batches else "dropped" if live else "waiting",
    reason=live[-1]["reason"] if live and not batches else None,
    uses=uses,
  )


def _at_slot(evidence: _Evidence, batch: Node, row: int, offset: int) -> Node:
  for segment in batch["segments"]:
    into = offset - segment["offset"]
    if segment["row"] == row and 0 <= into < segment["length"]:
      slot = {
        "microbatch": batch["id"],
        "row": row,
        "offset": offset,
        "sequence": segment["sequence"],
        "token": segment["start"] + into,
      }
      return {**_trajectory(evidence, segment["id"]), "slot": slot}
  inside = 0 <= row < batch["rows"] and 0 <= offset < batch["seq_len"]
  raise errors.InputError(
    f"row {row}, offset {offset} of {batch['id']} is "
    + (
      "padding" if inside else f"outside [{batch['rows']}, {batch['seq_len']}]"
    )
  )
