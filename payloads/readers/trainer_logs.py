"""The text that trainers log of each step: verl's dumps and TRL's tables."""

from payloads import trajectory
from payloads.readers import episode
from payloads.readers import messages


def read_verl(record: episode.Record, _: str) -> list[episode.Episode]:
  """A line of a `rollout_data_dir` file."""
  prompt = record["input"]
  given = {
    "reward": record.get("score"),
    "metadata": episode.others(record, "input", "output", "score"),
  }
  if (uid := record.get("uid")) is not None:
    group = str(uid).rsplit("_", 2)[0]  # Of `<sample>_<rollout>_<output>`.
  else:
    group = _within_step(record, prompt)
  chat = messages.chat(prompt, record["output"])
  return [episode.Episode(given, group, [chat], prompt)]


def read_trl(record: episode.Record, _: str) -> list[episode.Episode]:
  """A row of a `completions` table.

  The table has no total reward and no weights to make one, so TRL's own
  advantage is what trains. The reward functions' columns become metadata.
  """
  prompt = record["prompt"]
  used = ("prompt", "completion", "advantage", "reward")
  given = {
    "advantages": record["advantage"],
    "reward": record.get("reward"),
    "metadata": episode.others(record, *used),
  }
  chat = messages.chat(prompt, record["completion"])
  return [episode.Episode(given, _within_step(record, prompt), [chat], prompt)]


def _within_step(record: episode.Record, prompt: object) -> str:
  step = trajectory.as_name("step", record.get("step") or 0)
  return f"step-{step}/{episode.digest(prompt)}"
