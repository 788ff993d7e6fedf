"""The decoder and the GRPO step, against plain unpacked computations."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import assembler
from lineage import errors
import payloads
from provender.learner import cluster
from provender.learner import grpo
from provender.learner import llama
from provender.learner import models
from provender.learner import settings

MODEL = models.tiny(16, seed=0)
TRAINED = (1, 1, 1, 97)
ADVANTAGES = (1.0, -2.0, 0.5, -0.25)


def _sequences():
  rng = np.random.default_rng(0)
  for count, advantage in zip(TRAINED, ADVANTAGES, strict=True):
    # Each fills a row, so that `rows` decides the number of microbatches.
    mask = np.arange(100) >= 100 - count
    old = mask * rng.normal(-np.log(16), 0.3, 100).astype(np.float32)
    yield rng.integers(16, size=100), mask, old, advantage


@jax.jit
@jax.grad
def _summed_gradient(weights, ids, mask, old, advantage):
  """Of one sequence's summed token losses, with no packing code."""
  causal = jnp.tril(jnp.ones((1, 100, 100), bool))
  model = llama.Llama(MODEL.architecture, weights)
  (logits,) = model(ids[None], jnp.arange(100)[None], causal)
  own = jax.nn.log_softmax(logits[0, :-1])[jnp.arange(99), ids[1:]]
  ratio = jnp.exp(own - old[1:])
  gain = jnp.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage)
  return -(gain * mask[1:]).sum()


@pytest.mark.parametrize(
  ("rows", "devices", "microbatches"), [(4, 4, 1), (2, 1, 2), (1, 1, 4)]
)
def test_any_cut_gives_the_unpacked_gradient(
  tmp_path, rows, devices, microbatches
):
  with payloads.Store(tmp_path).writer() as writer:
    for ids, mask, old, advantage in _sequences():
      writer.write(
        payloads.Trajectory(
          prompt_id="p",
          token_ids=ids,
          loss_mask=mask,
          logprobs=old,
          advantages=advantage,
        )
      )
  parts = [_summed_gradient(MODEL.weights, *one) for one in _sequences()]
  mesh = cluster.make_mesh(settings.Cluster(mesh={"data": devices}), rows)
  learner = grpo.Learner(MODEL.architecture, settings.Learner(), mesh)
  weights = learner.init(MODEL.weights)["weights"]
  for aggregation, divisors in {
    "token-mean": [100] * 4,
    "sequence-mean-token-mean": [4 * count for count in TRAINED],
    "seq-mean-token-sum": [4] * 4,
  }.items():
    config = assembler.Config(
      seq_len=100, rows=rows, groups_per_step=1, loss_aggregation=aggregation
    )
    sharding = cluster.batch_sharding(mesh)
    batches = list(assembler.Pipeline(tmp_path, config, sharding=sharding))
    assert len(batches) == microbatches
    totals = learner.zeros()
    for batch in batches:
      totals, _ = learner.accumulate(weights, totals, batch)
    assert totals.sums["clipped"] > 0
    for name, found in totals.gradient.items():
      pairs = zip(parts, divisors, strict=True)
      wanted = sum(np.asarray(part[name]) / by for part, by in pairs)
      np.testing.assert_allclose(found, wanted, atol=1e-4 * abs(wanted).max())


def test_a_large_tiny_vocabulary_is_still_one_distribution():
  architecture, weights = models.tiny(1024, seed=0)
  assert architecture.digits == (256, 4)
  ids = np.stack([np.full(1025, 777), np.arange(1025)], axis=1)
  batch = payloads.RLTrainerPayload(
    token_ids=ids,
    loss_mask=np.broadcast_to([False, True], ids.shape),
    advantages=None,
    segment_ids=np.ones_like(ids),
    segment_positions=np.broadcast_to([0, 1], ids.shape),
  )
  logprobs = jax.jit(lambda w, b: llama.Llama(architecture, w).logprobs(b))
  *known, beyond = np.asarray(logprobs(weights, batch))[:, 1]
  assert np.exp(known).sum() == pytest.approx(1, abs=1e-4)
  assert np.isnan(beyond)


CONFIG = {
  "model_type": "llama",
  "vocab_size": 16,
  "hidden_size": 64,
  "intermediate_size": 128,
  "num_hidden_layers": 2,
  "num_attention_heads": 2,
}


@pytest.mark.parametrize(
  ("change", "message"),
  [
    ({"model_type": "qwen2"}, "model_type='qwen2'"),
    ({"rope_scaling": {"rope_type": "llama3"}}, "rope_type='llama3'"),
    ({"rope_scaling": {"type": "linear"}}, "rope_type='linear'"),
    ({"rope_parameters": {"rope_type": "yarn"}}, "rope_type='yarn'"),
    ({"attention_bias": True}, "attention_bias=True"),
    ({}, "model.embed_tokens.weight"),
  ],
)
def test_a_model_that_would_be_computed_wrongly_is_refused(
  tmp_path, change, message
):
  pytest.importorskip("safetensors")
  (tmp_path / "config.json").write_text(json.dumps(CONFIG | change))
  with pytest.raises(errors.InputError, match=message):
    models.pretrained(str(tmp_path))
