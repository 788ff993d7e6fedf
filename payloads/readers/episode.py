"""What every reader yields, and how recorded turns become sequences."""

from collections.abc import Iterable, Mapping, Sequence
import dataclasses
import json
from typing import Any, NamedTuple

import numpy as np
import xxhash

from lineage import errors
from payloads import fields
from payloads.readers import messages
from payloads.store import shard

Record = Mapping[str, Any]


@dataclasses.dataclass(slots=True)
class Episode:
  """A trajectory before it is tokenized and named.

  Attributes:
    fields: Arguments of `Trajectory`. Without `prompt_id`, a digest of the
      prompt stands in. Without `token_ids`, `chats` supply them.
    group: The format's own group key; by default `prompt_id`.
    chats: Its conversations as text, if the record has no ids. There are
      several if it branched or its context was replaced.
    prompt: What `--group_by=prompt` compares, if not what precedes the first
      sampled message or token.
  """

  fields: dict[str, Any]
  group: Any = None
  chats: Sequence[messages.Chat] = ()
  prompt: Any = None


class Turn(NamedTuple):
  """One call of a model: all that it saw, and what it wrote.

  The mask and the log-probs cover only the completion.
  """

  prompt_ids: Any
  completion_ids: Any
  logprobs: Any = None
  completion_mask: Any = None


def join_turns(turns: Iterable[Turn]) -> dict[str, Any]:
  """The per-token fields of turns. One that extends the last joins it."""
  sequences: list[dict[str, fields.Array]] = []
  for number, turn in enumerate(turns, 1):
    try:
      new = lay_out(turn)
    except errors.InputError as error:
      raise errors.InputError(f"turn {number}: {error}") from None
    if not new["loss_mask"].any():
      continue
    if sequences:
      last = sequences[-1]
      if last.keys() != new.keys():
        raise errors.InputError(
          f"turn {number}: only some turns have log-probs; give all or none"
        )
      known = len(last["token_ids"])
      if known <= len(turn.prompt_ids) and np.array_equal(
        last["token_ids"], new["token_ids"][:known]
      ):
        for name, values in sequences.pop().items():
          new[name][:known] = values
    sequences.append(new)
  return join_sequences(sequences)


def join_sequences(sequences: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
  """Lays sequences end to end. Of none, it makes one untrained token."""
  if not sequences:
    return {"token_ids": [0], "loss_mask": [0]}
  joined = {
    name: np.concatenate([sequence[name] for sequence in sequences])
    for name in sequences[0]
  }
  lengths = [len(sequence["token_ids"]) for sequence in sequences]
  return {**joined, "sequence_lengths": lengths}


def lay_out(turn: Turn) -> dict[str, fields.Array]:
  """One turn's per-token fields, at full length."""
  if turn.prompt_ids is None or turn.completion_ids is None:
    part = "prompt" if turn.prompt_ids is None else "completion"
    raise errors.InputError(
      f"the {part} has no token ids; give ids for every prompt and completion "
      "or for none"
    )
  prompt = fields.as_token_ids(turn.prompt_ids, "prompt_ids")
  completion = prompt[:0]
  if not _is_empty(turn.completion_ids):
    completion = fields.as_token_ids(turn.completion_ids, "completion_ids")
  mask = turn.completion_mask
  if mask is None:
    mask = np.ones(len(completion), bool)
  sizes = len(prompt), len(completion)
  arrays = {
    "token_ids": np.concatenate([prompt, completion]),
    "loss_mask": after_prompt("completion_mask", mask, *sizes),
  }
  arrays["loss_mask"] = fields.as_loss_mask(arrays["loss_mask"], sum(sizes))
  if turn.logprobs is not None:
    logprobs = after_prompt("logprobs", turn.logprobs, *sizes)
    arrays["logprobs"] = logprobs.astype(np.float64)
  return arrays


def after_prompt(
  name: str, values: Any, prompt: int, completion: int
) -> fields.Array:
  """Pads values for a completion's tokens with zeros for its prompt's."""
  array = fields.as_numbers(name, values)
  if len(array) != completion:
    raise errors.InputError(
      f"{name} has {len(array)} entries but the completion has {completion} "
      "ids; give one for each token of the completion"
    )
  padding = np.zeros((prompt, *array.shape[1:]), array.dtype)
  return np.concatenate([padding, array])


def others(record: Record, *used: str) -> dict[str, Any]:
  """What a reader has no use for, to keep as metadata."""
  return {k: v for k, v in record.items() if k not in used and v is not None}


def digest(value: Any) -> str:
  """Sixteen hex digits for plain data, whatever the order of its keys."""
  text = json.dumps(value, sort_keys=True, default=shard.plain)
  return xxhash.xxh3_64_hexdigest(text.encode())


def _is_empty(values: Any) -> bool:
  return isinstance(values, list | tuple | np.ndarray) and not len(values)
