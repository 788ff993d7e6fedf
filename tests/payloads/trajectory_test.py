import dataclasses
import pickle

import hypothesis
from hypothesis import strategies as st
import msgpack
import numpy as np
import pytest

import lineage
import payloads
from tests.payloads import rollouts


@st.composite
def trajectories(draw):
  lengths = draw(st.lists(st.integers(1, 9), min_size=1, max_size=3))
  rng = np.random.default_rng(draw(st.integers(0, 2**32)))
  total = sum(lengths)
  mask = rng.random(total) < 0.6
  mask[np.cumsum([0, *lengths[:-1]])] = False
  context = lineage.LineageContext(tracking_id="t", parent_tracking_ids=["p"])
  context.add_event("worker", "sample", {"n": 1})
  return payloads.Trajectory(
    id=draw(st.text(min_size=1)),
    prompt_id=draw(st.text(min_size=1)),
    token_ids=rng.integers(2**31, size=total),
    loss_mask=mask,
    sequence_lengths=lengths,
    reward=draw(st.floats(-1e6, 1e6)),
    logprobs=draw(st.sampled_from([None, -rng.random(total)])),
    advantages=draw(st.sampled_from([None, 0.5, rng.normal(size=total)])),
    extras={"experts": rng.integers(9, size=(total, 2, 3), dtype=np.uint8)},
    policy_version=draw(st.none() | st.integers(0, 99)),
    metadata=draw(st.dictionaries(st.text(), st.text() | st.none())),
    lineage=draw(st.sampled_from([None, context])),
    source=draw(st.sampled_from([None, ("a.jsonl", 3)])),
  )


@hypothesis.given(trajectories())
def test_a_trajectory_survives_the_codec_and_pickle(item):
  assert payloads.decode(payloads.encode(item)) == item
  assert pickle.loads(pickle.dumps(item)) == item
  assert item != dataclasses.replace(item, token_ids=item.token_ids ^ 1)


@hypothesis.given(item=trajectories())
def test_a_trajectory_survives_a_store(tmp_path_factory, item):
  store = payloads.Store(tmp_path_factory.mktemp("store"))
  with store.writer() as writer:
    writer.write(item)
  assert list(store) == [item]
  assert store[item.id] == item


def test_a_microbatch_survives_the_codec():
  batch = payloads.RLTrainerPayload(
    token_ids=np.arange(6, dtype=np.int32).reshape(2, 3),
    loss_mask=np.eye(2, 3, 1, dtype=bool),
    advantages=np.ones((2, 3), np.float32),
    extras={"values": np.ones((2, 3), np.float16)},
    metadata={"lineage": lineage.LineageContext(tracking_id="batch_0")},
    step=4,
    ends_step=True,
  )
  back = payloads.decode(payloads.encode(batch))
  assert (back.step, back.ends_step, back.metadata) == (4, True, batch.metadata)
  for name, array in batch.arrays().items():
    np.testing.assert_array_equal(back.arrays()[name], array, strict=True)


def test_the_codec_refuses_torn_foreign_and_later_messages():
  data = payloads.encode(payloads.Trajectory(**rollouts.record()))
  for bad in [data[:cut] for cut in range(len(data))] + [msgpack.packb([1])]:
    with pytest.raises(lineage.InputError):
      payloads.decode(bad)
  with pytest.raises(lineage.InputError, match="version 2"):
    payloads.decode(data.replace(b"version\x01", b"version\x02"))


def test_arrays_are_copied():
  ids = np.array([5, 6, 7, 8, 9], np.int32)
  item = payloads.Trajectory(**rollouts.record(token_ids=ids))
  ids[0] = 0
  assert item.token_ids[0] == 5


def test_sequences_are_laid_end_to_end():
  item = payloads.Trajectory.from_sequences(
    [
      {"token_ids": [1, 2], "loss_mask": [0, 1]},
      {"token_ids": [3, 4, 5], "loss_mask": [0, 0, 1]},
    ],
    prompt_id="p",
    reward=1,
  )
  assert [item.token_ids[s].tolist() for s in item.spans] == [[1, 2], [3, 4, 5]]
