"""Harbor's Agent Trajectory Interchange Format, version 1."""

from collections.abc import Iterator
import itertools
import json
import logging
import posixpath
from typing import Any

from lineage import errors
from lineage import files
from payloads.readers import episode
from payloads.readers import messages

_ROLES = {"system": "system", "user": "user", "agent": "assistant"}


def read(record: episode.Record, url: str) -> list[episode.Episode]:
  """One trajectory, of the document and its continuations."""
  if not str(record["schema_version"]).startswith("ATIF-v1."):
    raise errors.InputError(
      f"schema_version is {record['schema_version']!r}, and this release reads "
      "ATIF-v1; upgrade Provender"
    )
  documents = list(_with_continuations(record, url))
  steps = [step for document in documents for step in document["steps"]]
  if any(document.get("subagent_trajectories") for document in documents):
    logging.getLogger(__name__).warning(
      "%s: its subagent_trajectories are not ingested", url
    )
  agent = record.get("agent") or {}
  result = _trial_result(url)
  kept = {
    "session_id": record.get("session_id"),
    "trajectory_id": record.get("trajectory_id"),
    "agent": agent.get("name"),
    "trial_name": result.get("trial_name"),
    "task_checksum": result.get("task_checksum"),
  }
  given = {
    "prompt_id": result.get("task_name"),
    "reward": _reward(result),
    "policy": agent.get("model_name") or None,
    "metadata": episode.others(kept),
  }
  opening = itertools.takewhile(lambda step: step["source"] != "agent", steps)
  prompt = [step.get("message") for step in opening] or None
  turns = [_turn(step) for step in steps if _is_sampled(step)]
  if any(turn.completion_ids is not None for turn in turns):
    return [episode.Episode(given | episode.join_turns(turns), prompt=prompt)]
  chats = [
    messages.chat(None, context, agent.get("tool_definitions"))
    for document in documents
    for context in _contexts(document["steps"])
  ]
  return [episode.Episode(given, chats=chats, prompt=prompt)]


def _is_sampled(step: episode.Record) -> bool:
  if step["source"] not in _ROLES:
    raise errors.InputError(
      f"a step's source is {step['source']!r}; it must be system, user or agent"
    )
  return (
    step["source"] == "agent"
    and not step.get("is_copied_context")
    and step.get("llm_call_count") != 0
  )


def _turn(step: episode.Record) -> episode.Turn:
  metrics = step.get("metrics") or {}
  names = ("prompt_token_ids", "completion_token_ids", "logprobs")
  return episode.Turn(*map(metrics.get, names))


def _contexts(steps: list[Any]) -> Iterator[list[messages.Message]]:
  """The steps as messages, cut wherever the agent's context was replaced."""
  context: list[messages.Message] = []
  for step in steps:
    management = (step.get("extra") or {}).get("context_management") or {}
    if management.get("boundary") == "replace":
      yield context
      context = []
    calls = [
      {
        "id": call.get("tool_call_id"),
        "name": call["function_name"],
        "arguments": call.get("arguments"),
      }
      for call in step.get("tool_calls") or ()
    ]
    context.append(
      {
        "role": _ROLES[step["source"]],
        "content": step.get("message"),
        "reasoning_content": step.get("reasoning_content"),
        "tool_calls": calls,
        "weight": int(_is_sampled(step)),
      }
    )
    context += [
      {
        "role": "tool" if calls else "user",
        "content": result["content"],
        "tool_call_id": result.get("source_call_id"),
      }
      for result in (step.get("observation") or {}).get("results") or ()
      if result.get("content") is not None
    ]
  yield context


def _with_continuations(record: Any, url: str) -> Iterator[episode.Record]:
  seen = {posixpath.basename(url)}
  while True:
    yield record
    # Some writers put an id here rather than a file.
    name = posixpath.basename(record.get("continued_trajectory_ref") or "")
    if not name.endswith(".json") or name in seen:
      return
    seen.add(name)
    if (record := _load(posixpath.dirname(url), name)) is None:
      raise errors.InputError(
        f"the trajectory goes on in {name}, which is not beside it; put it "
        "there, or remove continued_trajectory_ref"
      )


def _trial_result(url: str) -> dict[str, Any]:
  """The `result.json` beside the file or, as Harbor has it, one folder up."""
  folder = posixpath.dirname(url)
  for place in (folder, posixpath.dirname(folder)):
    result = _load(place, "result.json")
    if isinstance(result, dict) and {"task_name", "verifier_result"} & {
      *result
    }:
      return result
  return {}


def _reward(result: episode.Record) -> Any:
  rewards = (result.get("verifier_result") or {}).get("rewards") or {}
  if "reward" not in rewards and len(rewards) > 1:
    raise errors.InputError(
      f"result.json has the rewards {', '.join(rewards)}; add the one to train "
      'on under the name "reward"'
    )
  return rewards.get("reward", next(iter(rewards.values()), None))


def _load(folder: str, name: str) -> Any:
  data = files.Folder(folder).read(name) if folder else None
  try:
    return None if data is None else json.loads(data)
  except ValueError as error:
    raise errors.InputError(f"{folder}/{name} is not JSON: {error}") from None
