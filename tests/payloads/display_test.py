"""What notebooks show."""

import re
from xml.etree import ElementTree

import jax
import numpy as np

import assembler
import lineage
import payloads

HOSTILE = '<script>alert("$1 & $2")</script>'


def text(thing):
  """What a reader sees. The markup is well formed, and all our own."""
  root = ElementTree.fromstring(thing._repr_html_())
  assert {node.tag for node in root.iter()} <= {"div", "span", "b", "small"}
  return "".join(root.itertext())


def microbatch(segments, mask, advantages):
  return payloads.RLTrainerPayload(
    token_ids=segments,
    segment_ids=segments,
    loss_mask=mask,
    advantages=advantages,
  )


def test_users_text_stays_text(tmp_path):
  context = lineage.LineageContext(
    tracking_id=HOSTILE, task_name=HOSTILE, parent_tracking_ids=[HOSTILE]
  )
  context.add_event(HOSTILE, HOSTILE, {HOSTILE: HOSTILE})
  item = payloads.Trajectory(
    **dict.fromkeys(("id", "prompt_id", "worker"), HOSTILE),
    token_ids=[1, 2, 3],
    loss_mask=[0, 1, 1],
    advantages=1,
  )
  store = payloads.Store(tmp_path / "store")
  assert text(store).startswith("Empty store")
  with store.writer() as writer:
    writer.write(item)
  batch = microbatch(*np.ones((3, 1, 2), int))
  batch.metadata["lineage"] = context
  counts = [text(it).count(HOSTILE) for it in (context, item, store, batch)]
  assert counts == [7, 3, 1, 1]
  assert "3, of which 2 were sampled" in text(store)


def test_draws_runs_of_like_tokens():
  batch = microbatch(
    np.array([[1, 1, 1, 2, 2, 0, 0, 0]]),
    np.array([[0, 1, 1, 0, 1, 0, 0, 0]], bool),
    np.array([[0, 1, 1, 0, -1, 0, 0, 0]]),
  )
  runs = re.findall(r"flex:(\d+);background:(#\w+)", batch._repr_html_())
  widths, colours = zip(*runs, strict=True)
  assert widths == ("1", "2", "1", "1", "3")
  assert colours[0] == colours[2]
  assert len(set(colours)) == 4
  assert "62.5% full" in text(batch)
  assert "2 sequences, with 3 trained tokens" in text(batch)


def test_names_the_devices_of_each_shard():
  devices = np.array(jax.devices()).reshape(2, 2, 2)
  mesh = jax.sharding.Mesh(devices, ("data", "seq", "model"))
  ones = np.ones((4, 8), np.int32)
  ones = jax.device_put(ones, jax.NamedSharding(mesh, jax.P("data", "seq")))
  shown = text(microbatch(ones, ones, ones))
  assert "data=2, seq=2, model=2" in shown
  assert "cpu 0, 1 | 2, 3cpu 4, 5 | 6, 7" in shown


def test_a_large_batch_makes_a_bounded_page():
  ones = np.ones((256, 8192), np.int32)
  batch = microbatch(ones, np.arange(8192) % 3 * ones, ones)
  assert "the first 32 are shown" in text(batch)
  assert len(batch._repr_html_()) < 1 << 20


def test_leaves_other_payloads_to_their_repr():
  item = payloads.RLTrainerPayload(
    token_ids=[1, 2], loss_mask=[0, 1], advantages=1
  )
  (batch,) = assembler.SequencePackedBatchAssembler(4).pack([item])
  assert item._repr_html_() is None
  assert jax.eval_shape(lambda: batch)._repr_html_() is None
