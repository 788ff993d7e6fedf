"""The verifiers library: `results.jsonl`, and the trees of `traces.jsonl`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from lineage import errors
from payloads import fields
from payloads import trajectory
from payloads.readers import episode
from payloads.readers import messages

_USED = (
  "id",
  "example_id",
  "prompt",
  "completion",
  "reward",
  "trajectory",
  "tool_defs",
  "oai_tools",
)
_STREAMS = {"logprobs": "logprobs", "reference_logprobs": "ref_logprobs"}
_TURN = (
  "prompt_ids",
  "completion_ids",
  "completion_logprobs",
  "completion_mask",
)


def read_result(record: episode.Record, _: str) -> list[episode.Episode]:
  """A line of `results.jsonl`, whose id names the example, not the rollout."""
  example = record.get("example_id")
  info = record["info"] if isinstance(record.get("info"), dict) else {}
  tools = record.get("tool_defs") or record.get("oai_tools")
  tools = tools or info.get("oai_tools")
  metadata = episode.others(record, *_USED)
  if info:
    metadata["info"] = episode.others(info, "oai_tools")
  given = {
    "prompt_id": record["id"] if example is None else example,
    "reward": record.get("reward"),
    "metadata": metadata,
  }
  tokens = [step.get("tokens") or {} for step in record.get("trajectory") or ()]
  if any(tokens):
    given |= episode.join_turns(
      episode.Turn(*map(step.get, _TURN)) for step in tokens
    )
    return [episode.Episode(given, prompt=record.get("prompt"))]
  chat = messages.chat(record["prompt"], record["completion"], tools)
  return [episode.Episode(given, chats=[chat], prompt=record["prompt"])]


def read_traces(record: episode.Record, _: str) -> Iterator[episode.Episode]:
  """A line of `traces.jsonl`: a trajectory for each trainable agent's trace."""
  task = record.get("task") or {}
  work = (record.get("run") or {}).get("work") or {}
  key = task.get("hash") if task.get("key") is None else task["key"]
  for trace in record.get("traces") or ():
    if not (trace.get("agent") or {}).get("trainable", True):
      continue
    weighted = [
      _weighted(r) for r in (trace.get("rewards") or {}).values() if r
    ]
    kept = {
      "episode": record.get("id"),
      "env": (record.get("env") or {}).get("id"),
      "step": work.get("step"),
      "stop_condition": trace.get("stop_condition"),
      "metrics": trace.get("metrics") or None,
    }
    given = {
      "id": trace.get("id"),
      "prompt_id": key,
      "reward": sum(weighted) if weighted else None,
      "policy_version": (work.get("policy") or {}).get("start"),
      "metadata": episode.others(kept),
    }
    raw = episode.Episode(given, (record.get("group") or {}).get("id"))
    nodes = trace.get("nodes") or []
    branches = list(_branches(nodes))
    if any(node.get("token_ids") for node in nodes):
      given |= _tokens(nodes, branches)
    else:
      raw.chats = [_chat(nodes, *branch) for branch in branches]
      given |= {} if branches else episode.join_sequences([])
    yield raw


def _weighted(reward: episode.Record) -> float:
  weight = 1 if reward.get("weight") is None else reward["weight"]
  score = trajectory.as_finite("a reward's score", reward["score"])
  return score * trajectory.as_finite("a reward's weight", weight)


def _branches(nodes: list[Any]) -> Iterator[tuple[list[int], set[int]]]:
  """Each path from a root to a leaf, and the sampled nodes that it trains.

  A node is trained in the first branch that holds it.
  """
  parents = [node.get("parent") for node in nodes]
  for at, parent in enumerate(parents):
    if parent is not None and parent not in range(len(nodes)):
      raise errors.InputError(f"node {at} has the unknown parent {parent!r}")
  leaves = sorted(set(range(len(nodes))) - set(parents))
  links = [node.get("semantic_parents") or () for node in nodes]
  resumed = {k["node"] for of in links for k in of if k["type"] == "compaction"}
  taken: set[int] = set()
  for leaf in leaves:
    path = [leaf]
    while (parent := parents[path[-1]]) is not None:
      if len(path) > len(nodes):
        raise errors.InputError(f"the ancestors of node {leaf} form a loop")
      path.append(int(parent))
    # As in verifiers, a summary that the harness did not use is not trained.
    attempt = any(link["type"] == "compaction_attempt" for link in links[leaf])
    if attempt and leaf not in resumed:
      path = path[1:]
    trained = {at for at in path if _is_sampled(nodes[at])} - taken
    taken |= trained
    if trained:
      path.reverse()
      yield path[: max(map(path.index, trained)) + 1], trained


def _is_sampled(node: episode.Record) -> bool:
  return any(node.get("mask") or ()) or bool(node.get("sampled"))


def _tokens(
  nodes: list[Any], branches: list[tuple[list[int], set[int]]]
) -> dict[str, Any]:
  streams = [key for key in _STREAMS if any(node.get(key) for node in nodes)]
  sequences = []
  for path, trained in branches:
    parts = []
    for at in path:
      try:
        if nodes[at].get("token_ids") or at in trained:
          parts.append(_node_tokens(nodes[at], at in trained, streams))
      except errors.InputError as error:
        raise errors.InputError(f"node {at}: {error}") from None
    sequences.append(
      {name: np.concatenate([p[name] for p in parts]) for name in parts[0]}
    )
  return episode.join_sequences(sequences)


def _node_tokens(
  node: episode.Record, trained: bool, streams: list[str]
) -> dict[str, fields.Array]:
  ids = fields.as_token_ids(node.get("token_ids") or [])
  mask = np.zeros(len(ids), bool)
  if trained:
    mask = fields.as_loss_mask(node["mask"], len(ids))
  arrays = {"token_ids": ids, "loss_mask": mask}
  for key in streams:
    values = fields.as_numbers(key, (trained and node.get(key)) or [])
    if len(values) != mask.sum():
      raise errors.InputError(
        f"{key} has {len(values)} entries but mask marks {mask.sum()} tokens; "
        "give one for each sampled token"
      )
    arrays[_STREAMS[key]] = np.zeros(len(ids))
    arrays[_STREAMS[key]][mask] = values
  return arrays


def _chat(
  nodes: list[Any], path: list[int], trained: set[int]
) -> messages.Chat:
  said = [{**nodes[at]["message"], "weight": at in trained} for at in path]
  return messages.chat(None, said, nodes[path[0]].get("tools"))
