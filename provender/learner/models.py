"""Finds a model's weights: tiny and random, or Hugging Face safetensors."""

from collections.abc import Mapping
import contextlib
import json
import pathlib
from typing import Any, NamedTuple

import numpy as np
import xxhash

from lineage import errors
from provender.learner import cluster
from provender.learner import llama

TINY_MAX_VOCAB = 1 << 20
_DIGIT = 256

_TENSORS = {
  "embedding": "model.embed_tokens",
  "attention_norm": "model.layers.{}.input_layernorm",
  "query": "model.layers.{}.self_attn.q_proj",
  "key": "model.layers.{}.self_attn.k_proj",
  "value": "model.layers.{}.self_attn.v_proj",
  "output": "model.layers.{}.self_attn.o_proj",
  "mlp_norm": "model.layers.{}.post_attention_layernorm",
  "gate": "model.layers.{}.mlp.gate_proj",
  "up": "model.layers.{}.mlp.up_proj",
  "down": "model.layers.{}.mlp.down_proj",
  "final_norm": "model.norm",
  "head": "lm_head",
}
# The only values that are implemented, which are also the defaults.
_PLAIN = {
  "model_type": "llama",
  "hidden_act": "silu",
  "attention_bias": False,
  "mlp_bias": False,
  "rope_type": "default",
  "partial_rotary_factor": 1.0,
  "rope_interleaved": False,
  "quantization_config": None,
}


class Model(NamedTuple):
  """An architecture with its weights, as NumPy arrays."""

  architecture: llama.Architecture
  weights: llama.Weights


def tiny(vocab_size: int, seed: int) -> Model:
  """A random two-layer model, with room for at least that many tokens."""
  if vocab_size > TINY_MAX_VOCAB:
    raise errors.InputError(
      f"vocab_size is {vocab_size}; the tiny model has at most {TINY_MAX_VOCAB}"
    )
  high = -(-vocab_size // _DIGIT)
  digits = (_DIGIT, high) if high > 1 else (vocab_size,)
  architecture = llama.Architecture(digits=digits)
  return Model(architecture, llama.random_weights(architecture, seed))


def pretrained(name: str) -> Model:
  """Loads a Llama from a folder or the model hub, in float32.

  Raises:
    InputError: It cannot be found or read, or is not a plain Llama.
  """
  safetensors = errors.import_extra("safetensors", "models")
  try:
    text = (_fetch(name, "config.json") / "config.json").read_bytes()
    architecture = _architecture(name, json.loads(text))
    with contextlib.ExitStack() as stack:
      holders: dict[str, Any] = {}
      for path in sorted(
        _fetch(name, "model*.safetensors").glob("*.safetensors")
      ):
        file = stack.enter_context(safetensors.safe_open(path, "numpy"))
        holders |= dict.fromkeys(file.keys(), file)
      return Model(architecture, _weights(name, architecture, holders))
  except (
    FileNotFoundError,
    KeyError,
    TypeError,
    json.JSONDecodeError,
    safetensors.SafetensorError,
  ) as error:
    raise errors.InputError(
      f"cannot read the model {name} ({type(error).__name__}: {error}); it "
      "needs a Llama's config.json and safetensors files"
    ) from error


def digest(weights: llama.Weights) -> str:
  """A digest of the values, whatever their sharding. All processes call it."""
  running = xxhash.xxh3_128()
  for name in sorted(weights):
    running.update(f"{name}{weights[name].shape}".encode())
    running.update(cluster.to_host(weights[name]).tobytes())
  return running.hexdigest()


def _fetch(name: str, pattern: str) -> pathlib.Path:
  """The model's folder, with at least the files that match."""
  if pathlib.Path(name).is_dir():
    return pathlib.Path(name)
  hub = errors.import_extra("huggingface_hub", "models")
  try:
    return pathlib.Path(hub.snapshot_download(name, allow_patterns=pattern))
  except Exception as error:  # Its own, and those of its HTTP client.
    cause = str(error).strip().partition("\n")[0]
    raise errors.InputError(
      f"the model {name!r} is not tiny or a folder, and the model hub did not "
      f"give it: {cause}"
    ) from error


def _architecture(name: str, config: Any) -> llama.Architecture:
  rope = {**config}.get("rope_scaling") or config.get("rope_parameters") or {}
  config = {"model_type": None, **config, **rope}
  config.setdefault("rope_type", rope.get("type", "default"))
  for key, plain in _PLAIN.items():
    if config.get(key, plain) != plain:
      raise errors.InputError(
        f"the model {name} has {key}={config[key]!r}, and the reference "
        f"learner implements only {plain!r}; use a plain Llama, or feed your "
        "own model from assembler.Pipeline"
      )
  heads = config["num_attention_heads"]
  return llama.Architecture(
    digits=(config["vocab_size"],),
    width=config["hidden_size"],
    mlp_width=config["intermediate_size"],
    layers=config["num_hidden_layers"],
    heads=heads,
    kv_heads=config.get("num_key_value_heads") or heads,
    head_width=config.get("head_dim") or config["hidden_size"] // heads,
    rope_theta=float(config.get("rope_theta", 10_000)),
    norm_epsilon=config.get("rms_norm_eps", 1e-6),
    tied=config.get("tie_word_embeddings", False),
  )


def _weights(
  name: str, architecture: llama.Architecture, holders: Mapping[str, Any]
) -> llama.Weights:
  def read(tensor: str) -> Any:
    return holders[tensor].get_tensor(tensor).astype(np.float32)

  weights = {}
  for ours, shape in architecture.shapes().items():
    theirs = f"{_TENSORS[ours]}.weight"
    layers = map(theirs.format, range(architecture.layers))
    array = np.stack([*map(read, layers)]) if "{}" in theirs else read(theirs)
    if array.shape != shape:
      raise errors.InputError(
        f"the model {name} has {theirs} of shape {array.shape}, but its "
        f"config.json implies {shape}"
      )
    weights[ours] = array
  return weights
