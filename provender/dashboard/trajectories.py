"""One stored trajectory, as the page shows it."""

import functools
import json
from typing import Any

import pyarrow.compute as pc

from lineage import errors
import payloads

_LABELS = (
  *("id", "prompt_id", "group_id", "reward", "worker", "policy_version"),
  *("weights_id", "retokenized"),
)


class Viewer:
  """Describes a store's trajectories. It never opens their source files."""

  def __init__(self, store: payloads.Store):
    self._store = store

  def describe(self, name: str) -> dict[str, Any]:
    """Its labels and sequences, and a `note` if text could not be made."""
    try:
      item = self._store[name]
    except KeyError:
      raise errors.InputError(
        f"the store {self._store.folder} has no trajectory {name!r}"
      ) from None
    tokenizer, note = self._tokenizer
    events = item.lineage.events if item.lineage else []
    return {
      **{label: getattr(item, label) for label in _LABELS},
      "source": item.source._asdict() if item.source else self._home(name),
      "ingested": item.source is not None,
      # As text, since JavaScript would round a 64-bit seed.
      "metadata": json.dumps(item.metadata, ensure_ascii=False),
      "events": [f"{event.component}: {event.operation}" for event in events],
      "note": note,
      "sequences": [
        {
          "token_ids": item.token_ids[span],
          "loss_mask": item.loss_mask[span],
          "logprobs": None if item.logprobs is None else item.logprobs[span],
          "text": tokenizer and _text(tokenizer, item.token_ids[span].tolist()),
        }
        for span in item.spans
      ],
    }

  @functools.cached_property
  def _tokenizer(self) -> tuple[Any, str | None]:
    try:
      return payloads.load_tokenizer(self._store), None
    except errors.InputError as error:
      return None, f"Tokens are shown as ids: {error}"

  def _home(self, name: str) -> dict[str, Any]:
    """The source of a rollout that no file held first: its shard and row."""
    rows = (
      (shard.name, pc.index(shard.index(["id"])["id"], name).as_py())
      for shard in self._store.shards()
    )
    file, row = next(place for place in rows if place[1] >= 0)
    return {
      "file": self._store.folder.locate(f"shards/{file}"),
      "line": row + 1,
    }


def _text(tokenizer: Any, token_ids: list[int]) -> list[str]:
  """What each token adds. A character of several tokens goes to the last."""
  decoders = errors.import_extra("tokenizers.decoders", "text")
  stream = decoders.DecodeStream(skip_special_tokens=False)
  return [stream.step(tokenizer.backend_tokenizer, i) or "" for i in token_ids]
