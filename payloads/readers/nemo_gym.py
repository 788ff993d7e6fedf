"""NeMo Gym's rollouts, which are requests and replies of the Responses API."""

from typing import Any

from lineage import errors
from payloads.readers import episode
from payloads.readers import messages

_PARTS = ("content", "reasoning_content", "tool_calls")
_TURN = ("prompt_token_ids", "generation_token_ids", "generation_log_probs")


def read(record: episode.Record, _: str) -> list[episode.Episode]:
  """One rollout. Without a task index, its input decides the group."""
  request = record["responses_create_params"]
  response = record.get("response") or {}
  output = response.get("output") or []
  used = ("responses_create_params", "response", "reward", "_ng_task_index")
  given = {
    "prompt_id": record.get("_ng_task_index"),
    "reward": record.get("reward"),
    "policy": response.get("model") or None,
    "metadata": episode.others(record, *used),
  }
  prompt = [request.get("instructions"), request["input"]]
  # A call's ids sit on its last item, and cover its reasoning too.
  written = [item for item in output if _is_written(item)]
  has_ids = [item.get(_TURN[1]) is not None for item in written]
  if any(has_ids):
    _require_ids(output)
    given |= episode.join_turns(
      episode.Turn(*map(item.get, _TURN))
      for item, recorded in zip(written, has_ids, strict=True)
      if recorded
    )
    return [episode.Episode(given, prompt=prompt)]
  opening = request["input"]
  if isinstance(opening, str):
    opening = [{"role": "user", "content": opening}]
  if request.get("instructions"):
    opening = [{"role": "system", "content": request["instructions"]}, *opening]
  chat = messages.chat(
    _messages(opening), _messages(output), request.get("tools")
  )
  return [episode.Episode(given, chats=[chat], prompt=prompt)]


def _is_written(item: episode.Record) -> bool:
  """Whether the model wrote an item, rather than a tool or a user."""
  kind = item.get("type") or "message"
  if kind == "message":
    return bool(item.get("role", "assistant") == "assistant")
  return not kind.endswith("_output")


def _require_ids(output: list[Any]) -> None:
  covered = True
  for at, item in enumerate([*output, {"role": "user"}]):
    if not _is_written(item) and not covered:
      raise errors.InputError(
        f"response.output[{at - 1}] ends a turn that has no token ids, unlike "
        "the other turns; record ids for all or for none"
      )
    if not _is_written(item) or item.get(_TURN[1]) is not None:
      covered = True
    elif not at or not _is_written(output[at - 1]):
      covered = False


def _messages(items: list[Any]) -> list[messages.Message]:
  """Chat messages, with the items of one call of the model joined in one."""
  said: list[messages.Message] = []
  for item in items:
    kind = item.get("type") or "message"
    if kind == "function_call_output":
      answer = {"content": item["output"], "tool_call_id": item.get("call_id")}
      said.append({"role": "tool", **answer})
      continue
    if kind == "message" and not _is_written(item):
      said.append({"role": item["role"], "content": item["content"]})
      continue
    if not said or said[-1]["role"] != "assistant":
      said.append({"role": "assistant", **{part: [] for part in _PARTS}})
    if kind == "message":
      said[-1]["content"].append(item["content"])
    elif kind == "reasoning":
      thought = item.get("content") or item.get("summary")
      said[-1]["reasoning_content"].append(thought)
    elif kind == "function_call":
      said[-1]["tool_calls"].append({**item, "id": item.get("call_id")})
    else:
      raise errors.InputError(
        f"an item of type {kind!r} has no form as text; record token ids"
      )
  return said
