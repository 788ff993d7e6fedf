"""Hands a run's lineage over in other formats."""

from collections.abc import Iterable, Iterator
import datetime
import io
import json
from typing import Any
import uuid

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from lineage import context
from lineage import envelope
from lineage import errors
from lineage import files
from lineage.ledger import checkpoints
from lineage.ledger import segments
from lineage.queries import blame
from lineage.queries import evidence as evidence_lib
from lineage.queries import step_view
from lineage.queries import tables

_Evidence = evidence_lib.Evidence

FORMATS = ("parquet", "jsonl", "openlineage", "bundle")

_SPEC = "https://openlineage.io/spec/2-0-2/OpenLineage.json#/$defs"
_PRODUCER = "urn:provender"


def export(
  evidence: _Evidence, out: files.Folder, format: str, step: int | None
) -> list[str]:
  """Writes the files of one of `FORMATS` into `out`, and names them."""
  if format not in FORMATS:
    raise errors.InputError(
      f"format is {format!r}; for a run it must be one of {', '.join(FORMATS)}"
    )
  if format == "bundle":
    return _bundle(evidence, out, step)
  if step is not None:
    raise errors.InputError("step chooses a checkpoint, so it needs a bundle")
  contents = {}
  if format == "parquet":
    for name, table in tables.tables(evidence).items():
      sink = pa.BufferOutputStream()
      pq.write_table(table, sink, compression="zstd")
      contents[f"{name}.parquet"] = memoryview(sink.getvalue())
  elif format == "jsonl":
    contents["lineage.jsonl"] = _lines(c.to_dict() for c in _contexts(evidence))
  else:
    contents["openlineage.jsonl"] = _lines(_run_events(evidence))
  for name, data in contents.items():
    out.replace(name, data)
  return [out.locate(name) for name in contents]


def _lines(records: Iterable[dict[str, Any]]) -> memoryview:
  lines = io.BytesIO()
  for record in records:
    try:
      lines.write(orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE))
    except orjson.JSONEncodeError as error:
      name = record.get("tracking_id")
      raise errors.InputError(f"cannot write {name!r}: {error}") from error
  return lines.getbuffer()


def _contexts(evidence: _Evidence) -> Iterator[context.LineageContext]:
  """Every live node, after its parents."""
  history = evidence.history
  prompts: set[str] = set()
  trajectories: dict[str, context.LineageContext] = {}
  own = {}
  if evidence.store_index is not None:
    own = dict(
      zip(*evidence.catalog(["lineage"]).to_pydict().values(), strict=True)
    )
  made = [context.LineageContext(tracking_id="policy_v0")]
  for record in history.live.values():

    def event(
      component: str,
      operation: str,
      time: float = record.time,
      **attributes: Any,
    ) -> context.LineageEvent:
      return context.LineageEvent(
        component=component,
        operation=operation,
        timestamp_s=time,
        attributes=attributes,
      )

    members = step_view.members(evidence, record)
    for member in members:
      prompts.add(member["prompt_id"])
      if member["id"] not in trajectories:
        stored = json.loads(own.get(member["id"]) or "null")
        node = context.LineageContext.from_dict(stored or {"tracking_id": ""})
        node.tracking_id = member["tracking_id"] or member["id"]
        if member["prompt_id"] not in node.parent_tracking_ids:
          node.parent_tracking_ids.append(member["prompt_id"])
        trajectories[member["id"]] = node
      operation = "drop" if member["reason"] else "place"
      trajectories[member["id"]].events.append(
        event("orchestrator.assembler", operation, step=record.step, **member)
      )
    if not record.microbatches:
      continue
    placed = step_view.segments(members)
    nodes = [
      (name, step_view.parents(placed[name]), "orchestrator.assembler", "pack")
      for name in evidence.policy_parents(record)[1:]
    ]
    policy = f"policy_v{record.step}"
    nodes.append(
      (policy, evidence.policy_parents(record), "worker.trainer", "train_step")
    )
    if evidence.checkpoints.get(record.step) == record.attempt:
      nodes.append(
        (f"checkpoint_{record.step}", [policy], "worker.trainer", "save")
      )
    made += [
      context.LineageContext(
        tracking_id=name,
        parent_tracking_ids=parents,
        events=[event(component, operation, step=record.step)],
      )
      for name, parents, component, operation in nodes
    ]
  yield from (context.LineageContext(tracking_id=p) for p in sorted(prompts))
  yield from trajectories.values()
  yield from made


def _run_events(evidence: _Evidence) -> Iterator[dict[str, Any]]:
  """A START and a COMPLETE event for each live step."""
  history = evidence.history
  run_id = history.attempts.run_id
  namespace = f"provender://{run_id}"
  for record in history.live.values():
    if not record.microbatches:
      continue
    members = history.members(["source", "drop"], [record]).to_pylist()
    sources = sorted({m["source"] for m in members if m["source"]})
    outputs = [f"policy_v{record.step}"]
    if evidence.checkpoints.get(record.step) == record.attempt:
      outputs.append(f"checkpoint_{record.step}")
    weights_id = history.attempts.weights_id(record.step)
    time = datetime.datetime.fromtimestamp(record.time, datetime.UTC)
    facet = {
      "_producer": _PRODUCER,
      "_schemaURL": f"{_SPEC}/RunFacet",
      "step": record.step,
      "attempt": record.attempt,
      "trained": sum(not member["drop"] for member in members),
      "dropped": sum(bool(member["drop"]) for member in members),
      "streamDigest": record.stream_digest,
      "membershipDigest": record.membership_digest,
    }
    for event_type in ("START", "COMPLETE"):
      yield {
        "eventType": event_type,
        "eventTime": time.isoformat(),
        "producer": _PRODUCER,
        "schemaURL": f"{_SPEC}/RunEvent",
        "run": {
          "runId": str(uuid.uuid5(uuid.NAMESPACE_URL, weights_id)),
          "facets": {"provender_step": facet},
        },
        "job": {"namespace": namespace, "name": "train_step"},
        "inputs": [
          *({"namespace": "file", "name": source} for source in sources),
          {"namespace": "file", "name": history.store_folder.url},
          {"namespace": namespace, "name": f"policy_v{record.step - 1}"},
        ],
        "outputs": [{"namespace": namespace, "name": name} for name in outputs],
      }


def _bundle(
  evidence: _Evidence, out: files.Folder, step: int | None
) -> list[str]:
  """A checkpoint's item, and the ledger up to the head that it cites."""
  history, existing = evidence.history, sorted(evidence.checkpoints)
  step = existing[-1] if step is None and existing else step
  if step is None or step not in existing:
    raise errors.InputError(
      f"a bundle needs a checkpoint; the run has {blame.ranges(existing)}"
    )
  if out.list():
    raise errors.InputError(f"{out} is not empty; give a new folder")
  item = evidence.bundled or checkpoints.read_item(
    history.checkpoint_folder, step
  )
  head, chain = item.head or segments.EMPTY, segments.Segments(history.run)
  chain.check(head, f"checkpoint {step}")
  names = [envelope.numbered(number) for number in range(head.segment + 1)]
  copy = segments.Segments(out).folder
  for name, data in zip(names, chain.folder.read_all(names), strict=True):
    copy.create(name, data or b"")
  out.create(checkpoints.ITEM_FILE, item.to_bytes())
  return [copy.url, out.locate(checkpoints.ITEM_FILE)]
