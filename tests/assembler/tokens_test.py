"""Promise 3: a model sees each sequence as if it were alone."""

import functools

import hypothesis
from hypothesis import strategies as st
import jax
from jax.experimental.pallas.ops.tpu import splash_attention as splash
import jax.numpy as jnp
import numpy as np
import pytest

import assembler
import lineage
from tests import rollouts
from tests import training

RNG = np.random.default_rng(0)
PARAMS = {
  name: RNG.normal(size=shape).astype(np.float32) / 2
  for name, shape in {
    "token": (32, 8),
    "position": (128, 8),
    "mix": (2, 8, 8),
  }.items()
}


def logits_of(params, ids, positions, mask):
  x = params["token"][ids] + params["position"][positions]
  for mix in params["mix"]:
    scores = jnp.where(mask, x @ mix @ jnp.swapaxes(x, -1, -2), -jnp.inf)
    x = x + jnp.tanh(jax.nn.softmax(scores) @ x)
  return x @ params["token"].T


@jax.jit
@functools.partial(jax.value_and_grad, has_aux=True)
def packed_loss(params, batch):
  mask = assembler.attention_mask(batch)
  logits = logits_of(params, batch.token_ids, batch.segment_positions, mask)
  logprobs = assembler.token_logprobs(logits, batch)
  return -(batch.loss_weights * batch.advantages * logprobs).sum(), logprobs


@jax.jit
@functools.partial(jax.value_and_grad, has_aux=True)
def lone_loss(params, ids, weights):
  """One sequence, shifted by hand. Padding at its end is never attended to."""
  slots = jnp.arange(len(ids))
  logits = logits_of(params, ids, slots, slots[:, None] >= slots)
  logprobs = jax.nn.log_softmax(logits)[slots[:-1], ids[1:]]
  return -(weights[1:] * logprobs).sum(), logprobs


def check_against_unpacked(tmp_path, made, config, sharding=None):
  store = rollouts.fill_store(tmp_path / "store", made)
  tokens = sum(t.loss_mask.sum() for t in made)
  totals, expected = [], []
  for t in made:
    share = {
      "token-mean": tokens,
      "sequence-mean-token-mean": len(made) * t.loss_mask.sum(),
      "seq-mean-token-sum": len(made),
    }[config.loss_aggregation]
    for span in t.spans:
      ids, mask = (
        np.pad(a[span], (0, 128 - len(a[span])))
        for a in (t.token_ids, t.loss_mask)
      )
      (loss, logprobs), grads = lone_loss(
        PARAMS, ids, np.float32(mask * t.advantages / share)
      )
      totals.append((loss, grads))
      expected += np.asarray(logprobs)[mask[1:]].tolist()
  packed, found = [], []
  for batch in assembler.Pipeline(store, config, sharding=sharding):
    (loss, logprobs), grads = packed_loss(PARAMS, batch)
    packed.append((loss, grads))
    found += np.asarray(logprobs)[np.asarray(batch.loss_mask)].tolist()
    assert not np.asarray(logprobs)[~np.asarray(batch.loss_mask)].any()
  np.testing.assert_allclose(sorted(found), sorted(expected), atol=1e-4)
  sums = (
    jax.tree.map(lambda *xs: np.sum(xs, 0), *parts)
    for parts in (packed, totals)
  )
  jax.tree.map(
    functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-4), *sums
  )
  return len(packed)


MODES = ["token-mean", "sequence-mean-token-mean", "seq-mean-token-sum"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
  ("rows", "devices", "count"), [(4, 4, 1), (2, 1, 2), (1, 1, 4)]
)
def test_uneven_sequences_give_the_unpacked_gradient(
  tmp_path, mode, rows, devices, count
):
  made = [
    rollouts.rollout(
      f"t{n}",
      "g",
      (np.arange(98) * (n + 2)) % 32,
      prompt=98 - sampled,
      advantages=n - 1.5,
    )
    for n, sampled in enumerate([1, 1, 1, 97])
  ]
  config = assembler.Config(
    seq_len=128, rows=rows, groups_per_step=1, loss_aggregation=mode
  )
  assert (
    check_against_unpacked(tmp_path, made, config, training.sharding([devices]))
    == count
  )


@hypothesis.settings(max_examples=25)
@hypothesis.given(
  seed=st.integers(0, 999),
  mode=st.sampled_from(MODES),
  shape=st.sampled_from([(2, 24), (1, 96)]),
  shared=st.booleans(),
)
def test_any_packing_gives_the_unpacked_loss_gradient_and_logprobs(
  tmp_path_factory, seed, mode, shape, shared
):
  made = rollouts.random_rollouts(seed, groups=3, advantages=seed % 3 - 0.7)
  config = assembler.Config(
    rows=shape[0],
    seq_len=shape[1],
    groups_per_step=3,
    loss_aggregation=mode,
    share_prefixes=shared,
  )
  check_against_unpacked(tmp_path_factory.mktemp("blind"), made, config)


def batches_of(tmp_path, made, **settings):
  store = rollouts.fill_store(tmp_path / "store", made)
  return list(
    assembler.Pipeline(store, assembler.Config(groups_per_step=99, **settings))
  )


def test_no_target_and_no_attention_crosses_a_boundary(tmp_path):
  made = [
    rollouts.rollout("a", "g", [10, 11, 12]),
    rollouts.rollout("b", "g", [20, 21]),
  ]
  (batch,) = batches_of(tmp_path, made, seq_len=6, rows=1)
  assert batch.token_ids.tolist() == [[10, 11, 12, 20, 21, 0]]
  assert (batch.loss_weights > 0).tolist() == [[0, 1, 1, 0, 1, 0]]
  seen = [
    np.flatnonzero(row).tolist() for row in assembler.attention_mask(batch)[0]
  ]
  assert seen == [[0], [0, 1], [0, 1, 2], [3], [3, 4], [5]]
  with pytest.raises(lineage.InputError, match="unshifted"):
    assembler.token_logprobs(jnp.zeros((1, 5, 32)), batch)


def test_a_prefix_tree_is_laid_down_once(tmp_path):
  made = [
    rollouts.rollout("a", "g", [1, 2, 3, 4, 50], prompt=4),
    rollouts.rollout("b", "g", [1, 2, 3, 4, 60], prompt=4),
    rollouts.rollout("c", "g", [1, 9, 9, 70], prompt=3),
  ]
  (batch,) = batches_of(tmp_path, made, seq_len=11, rows=1, share_prefixes=True)
  assert batch.token_ids.tolist() == [[1, 2, 3, 4, 50, 4, 60, 9, 9, 70, 0]]
  assert batch.segment_positions.tolist() == [[0, 1, 2, 3, 4, 3, 4, 1, 2, 3, 0]]
  assert batch.attention_ends.tolist() == [
    [10, 7, 7, 5, 5, 7, 7, 10, 10, 10, 0]
  ]
  assert assembler.unpack(batch, batch.token_ids)["c"].tolist() == [1, 9, 9, 70]


@pytest.mark.parametrize(
  ("seq_len", "plain", "shared"), [(4096, 48, 6), (8192, 16, 3), (3100, 48, 12)]
)
def test_long_prompts_are_shared_and_a_large_group_is_split(
  tmp_path, seq_len, plain, shared
):
  made = [
    rollouts.rollout(f"t{g}.{m}", f"g{g}", [g] * 2000 + [m] * 250, prompt=2000)
    for g in range(6)
    for m in range(8)
  ]
  counts = [
    len(batches_of(tmp_path, made, seq_len=seq_len, rows=1, share_prefixes=on))
    for on in (False, True)
  ]
  assert counts == [plain, shared]


def test_segment_ids_drive_the_splash_kernel_like_the_dense_mask(tmp_path):
  batch = batches_of(
    tmp_path, rollouts.random_rollouts(0), seq_len=256, rows=1
  )[0]
  q, k, v = RNG.normal(size=(3, 1, 256, 128)).astype(np.float32) / 4
  kernel = splash.make_splash_mha_single_device(
    splash.MultiHeadMask([splash.CausalMask((256, 256))]), interpret=True
  )
  segments = jnp.asarray(batch.segment_ids[0])
  found = kernel(q, k, v, segment_ids=splash.SegmentIds(segments, segments))
  scores = jnp.where(
    assembler.attention_mask(batch), q @ k.swapaxes(1, 2), -jnp.inf
  )
  real = batch.segment_ids > 0
  assert segments.max() > 5
  np.testing.assert_allclose(
    found[real], (jax.nn.softmax(scores) @ v)[real], atol=1e-5
  )
