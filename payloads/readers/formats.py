"""The table of layouts, and which of them a record has."""

from collections.abc import Callable, Iterable, Mapping
import reprlib
from typing import Any

from lineage import errors
from payloads.readers import atif
from payloads.readers import episode
from payloads.readers import native
from payloads.readers import nemo_gym
from payloads.readers import trainer_logs
from payloads.readers import verifiers

# A reader takes a record and the path or URL of its file.
Reader = Callable[[episode.Record, str], Iterable[episode.Episode]]

READERS: dict[str, Reader] = {
  "native": native.read,
  "text": native.read,
  "chat": native.read,
  "atif": atif.read,
  "verifiers": verifiers.read_result,
  "verifiers_traces": verifiers.read_traces,
  "verl": trainer_logs.read_verl,
  "nemo_gym": nemo_gym.read,
  "trl": trainer_logs.read_trl,
}


def detect(record: Any, file: str) -> str | None:
  """The name of the format that the keys of a file's record point to."""
  if not isinstance(record, Mapping):
    return None
  keys = {key for key, value in record.items() if value is not None}
  if keys & {"token_ids", "loss_mask", "prompt_ids", "completion_ids"}:
    return "native"
  if keys >= {"schema_version", "steps"}:
    return "atif"
  if "traces" in keys or keys >= {"env", "task", "ok"}:
    return "verifiers_traces"
  if "responses_create_params" in keys:
    return "nemo_gym"
  if record.keys() >= {"input", "output"} and keys & {"score", "step", "gts"}:
    return "verl"
  if "prompt" in keys and not keys & {"prompt_id", "group_id", "worker"}:
    if keys >= {"step", "advantage"}:
      return "trl"
    # In early files of verifiers `id` names the example; in ours, the rollout.
    early = keys & {"task", "answer", "info"} or "results.jsonl" in file
    if "example_id" in keys or (early and str(record.get("id")).isdigit()):
      return "verifiers"
  if keys.intersection(native.CHAT_KEYS):
    return "chat"
  if "prompt" in keys and "completion" in record:
    return "text"
  return None


def unknown(record: episode.Record) -> errors.InputError:
  """The error for a record that `detect` cannot place."""
  found = reprlib.Repr()
  found.maxlist = 24
  return errors.InputError(
    f"the record's keys, {found.repr(list(record))}, fit no known format "
    f"({', '.join(READERS)}); docs/ingest.md lists the keys of each"
  )
