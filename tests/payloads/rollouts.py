"""Small records, files and a tokenizer for the tests of `payloads`."""

import json

import pytest

import payloads

# Like SmolLM2's, it has no place for tool calls.
PLAIN_TEMPLATE = (
  "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
  "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def record(**changes):
  """A native record. A change to `...` removes the key."""
  fields = {
    "prompt_id": "p0",
    "token_ids": [5, 6, 7, 8, 9],
    "loss_mask": [0, 0, 1, 1, 1],
    "logprobs": [0, 0, -0.5, -0.25, -1],
    "reward": 1.0,
  }
  return {k: v for k, v in (fields | changes).items() if v is not ...}


def write(path, *records):
  """Writes records, or lines given as text, and returns the path."""
  lines = [r if isinstance(r, str) else json.dumps(r) for r in records]
  path.parent.mkdir(parents=True, exist_ok=True)
  path.write_text("".join(line + "\n" for line in lines))
  return path


def read(folder, *records, **options):
  """The trajectories that these records give in a store of their own."""
  store = folder / f"store{len(list(folder.glob('store*')))}"
  payloads.ingest(write(folder / "in.jsonl", *records), store, **options)
  return sorted(payloads.Store(store), key=lambda item: item.source.line)


def contents(store):
  """What decides training: each id, with its digests."""
  index = payloads.Store(store).index(["id", "digest", "label_digest"])
  return sorted(zip(*index.to_pydict().values(), strict=True))


def save_tokenizer(folder, *more_tokens):
  """Saves a tokenizer that has a token for each byte."""
  tokenizers = pytest.importorskip("tokenizers")
  transformers = pytest.importorskip("transformers")
  bytes_ = tokenizers.pre_tokenizers.ByteLevel
  vocabulary = {c: at for at, c in enumerate(sorted(bytes_.alphabet()))}
  core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
  core.pre_tokenizer = bytes_(add_prefix_space=False)
  core.decoder = tokenizers.decoders.ByteLevel()
  core.add_special_tokens(["<|im_start|>", "<|im_end|>", *more_tokens])
  tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
  tokenizer.chat_template = PLAIN_TEMPLATE
  tokenizer.save_pretrained(folder)
  return folder
