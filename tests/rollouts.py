"""Seeded rollouts, stores and streams for tests."""

import numpy as np

import payloads

WORKERS = ("w0", "w1", "w2", "w3")


def rollout(name, group, tokens=6, *, prompt=1, reward=0.0, **fields):
  """A trajectory of given token ids, or of so many distinct ones."""
  ids = np.arange(tokens) + 1 if isinstance(tokens, int) else np.array(tokens)
  fields.setdefault("loss_mask", np.arange(len(ids)) >= prompt)
  fields.setdefault("logprobs", -0.01 * (1 + np.arange(len(ids))))
  fields.setdefault("prompt_id", group)
  return payloads.Trajectory(
    id=name, group_id=group, token_ids=ids, reward=reward, **fields
  )


def random_rollouts(seed, groups=12, *, size=None, longest=24, **fields):
  """Uneven groups: shared and differing prompts, turns, several sequences."""
  rng = np.random.default_rng(seed)
  made = []
  for group in range(groups):
    prompt = rng.integers(0, 5, rng.integers(1, longest // 2))
    for member in range(size or rng.integers(1, 5)):
      sequences = [
        _sequence(rng, prompt, longest) for _ in range(rng.choice([1, 1, 1, 3]))
      ]
      labels = {
        "id": f"t{group}.{member}",
        "prompt_id": f"p{group}",
        "group_id": f"g{group}",
        "reward": float(rng.integers(0, 2)),
        "worker": str(rng.choice(WORKERS, p=[0.4, 0.4, 0.15, 0.05])),
        "policy_version": int(rng.integers(0, 4)),
        "source": ("rollouts.jsonl", len(made) + 1),
      }
      made.append(
        payloads.Trajectory.from_sequences(sequences, **labels | fields)
      )
  return made


def _sequence(rng, prompt, longest):
  if rng.random() < 0.3:
    prompt = np.append(
      prompt[: rng.integers(1, len(prompt) + 1)], rng.integers(0, 5)
    )
  rest = rng.integers(0, 32, rng.integers(1, longest - len(prompt) + 1))
  sampled = rng.random(len(rest)) < 0.8
  sampled[0] = True
  return {
    "token_ids": np.concatenate([prompt, rest]),
    "loss_mask": np.concatenate([np.zeros(len(prompt), bool), sampled]),
    "logprobs": -3 - rng.random(len(prompt) + len(rest)),
  }


def fill_store(path, trajectories, per_commit=None):
  store = payloads.Store(path)
  with store.writer() as writer:
    for count, trajectory in enumerate(trajectories, 1):
      writer.write(trajectory)
      if per_commit and not count % per_commit:
        writer.flush()
  return store


def frozen(batch):
  """All of a microbatch that must be the same in any run, as plain data."""
  lineage = batch.metadata["lineage"]
  return (
    batch.step,
    batch.ends_step,
    lineage.tracking_id,
    lineage.parent_tracking_ids,
    {
      name: (array.shape, str(array.dtype), np.asarray(array).tobytes())
      for name, array in batch.arrays().items()
    },
  )


def ids_by_step(batches):
  steps = {}
  for batch in batches:
    steps.setdefault(batch.step, set()).update(batch.metadata["trajectory_ids"])
  return steps


def flip_a_byte(path, at=None):
  data = bytearray(path.read_bytes())
  data[len(data) // 2 if at is None else at] ^= 1
  path.write_bytes(data)
