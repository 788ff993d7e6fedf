"""Text into token ids, through a tokenizer and its chat template."""

from collections.abc import Sequence
import functools
import json
import logging
import os
from typing import Any

import numpy as np
import xxhash

from lineage import errors
from lineage import files
from payloads.readers import episode
from payloads.readers import messages
from payloads.store import log
from payloads.store import store as stores
from payloads.store import writer as writers

CHATML = """\
{%- if tools -%}
  {{ '<|im_start|>system\\n<tools>\\n' }}
  {%- for tool in tools %}{{ tool | tojson + '\\n' }}{% endfor -%}
  {{ '</tools><|im_end|>\\n' }}
{%- endif -%}
{%- for message in messages -%}
  {{ '<|im_start|>' + message.role + '\\n' }}
  {%- if message.reasoning_content -%}
    {{ '<think>\\n' + message.reasoning_content + '\\n</think>\\n' }}
  {%- endif -%}
  {{ message.content }}
  {%- for call in message.tool_calls or [] -%}
    {{ '\\n' if message.content or not loop.first }}
    {{- '<tool_call>\\n' + call.function | tojson + '\\n</tool_call>' }}
  {%- endfor -%}
  {{ '<|im_end|>\\n' }}
{%- endfor -%}
{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"""

_REMEDY = "pass --chat_template=chatml, or a Jinja file of your own"

# A sequence as text: context and sampled text in turn, context first.
_Pieces = list[str]


class OptionError(errors.InputError):
  """The options do not suit a file, which skipping records would not mend."""


def load_tokenizer(store: stores.Store | files.Location) -> Any:
  """The transformers tokenizer that a store remembers, or None if it has none.

  Raises:
    InputError: It cannot be loaded, or its vocabulary has changed since.
  """
  store = store if isinstance(store, stores.Store) else stores.Store(store)
  if (remembered := store.tokenizer) is None:
    return None
  tokenizer, identity = _load(remembered.name)
  if identity.fingerprint != remembered.fingerprint:
    raise OptionError(
      f"the tokenizer {remembered.name} no longer has the vocabulary that "
      f"made {store.folder}; restore it"
    )
  return tokenizer


class Encoder:
  """Tokenizes the conversations of one ingest, for one writer."""

  def __init__(
    self,
    store: stores.Store,
    writer: writers.Writer,
    name: files.Location | None,
    template: files.Location | None,
  ):
    self._store = store
    self._writer = writer
    self._template = template and _read_template(os.fspath(template))
    self._warned: set[str] = set()
    self._named = None
    if name is not None:
      self._named, identity = _load(os.fspath(name))
      self.adopt(*identity)

  def adopt(self, name: str, fingerprint: str) -> None:
    """Has the store remember a tokenizer, unless it has another."""
    try:
      self._writer.use_tokenizer(log.Tokenizer(str(name), str(fingerprint)))
    except errors.InputError as error:
      raise OptionError(str(error)) from None

  def encode(self, chats: Sequence[messages.Chat]) -> dict[str, Any]:
    """The per-token fields, with loss on just what the policy wrote."""
    sampled = [chat for chat in chats if chat.sampled]
    if not sampled and (not chats[0].messages or self._tokenizer is None):
      return episode.join_sequences([])
    if self._tokenizer is None:
      raise OptionError(
        "the record has text but no token ids; pass --tokenizer, a model hub "
        "id or a folder"
      )
    texts = [
      text for chat in sampled or chats[:1] for text in self._split(chat)
    ]
    sequences = list(map(self._tokenize, texts))
    return {**episode.join_sequences(sequences), "retokenized": True}

  @functools.cached_property
  def _tokenizer(self) -> Any:
    return load_tokenizer(self._store) if self._named is None else self._named

  @functools.cached_property
  def _special(self) -> list[str]:
    added = self._tokenizer.added_tokens_decoder.values()
    return [token.content for token in added if token.special]

  def _split(self, chat: messages.Chat) -> list[_Pieces]:
    """Renders each sampled turn after just the context that it had."""
    if not chat.sampled:
      return [[self._render(chat.messages, chat.tools)]]
    self._check_template(chat)
    sequences: list[_Pieces] = []
    so_far = ""
    for at in chat.sampled:
      if not at:
        raise errors.InputError("the assistant speaks first; add its prompt")
      prompt = self._render(chat.messages[:at], chat.tools, open_turn=True)
      whole = self._render(chat.messages[: at + 1], chat.tools)
      if not whole.startswith(prompt):  # As when it opens a reasoning block.
        prompt = self._shared_prompt(chat, at, prompt, whole)
      written = whole[len(prompt) :].rstrip()  # Up to the end-of-turn token.
      # Templates may lay out reasoning afresh, but must keep what follows it.
      answer = chat.messages[at]["content"].rpartition("</think>")[2].strip()
      if answer not in written:
        raise OptionError(f"the chat template drops the reply; {_REMEDY}")
      if not sequences or not prompt.startswith(so_far):
        sequences.append([])
        so_far = ""
      sequences[-1] += [prompt[len(so_far) :], written]
      so_far = prompt + written
    return sequences

  def _shared_prompt(
    self, chat: messages.Chat, at: int, prompt: str, whole: str
  ) -> str:
    """What the template writes of a turn whatever the assistant says in it."""
    other = [*chat.messages[:at], {"role": "assistant", "content": "\0"}]
    shared = _common_start(whole, self._render(other, chat.tools))
    if not shared.startswith(_common_start(prompt, whole).rstrip()):
      raise OptionError(
        f"the chat template hides where a reply starts; {_REMEDY}"
      )
    return shared

  def _tokenize(self, pieces: _Pieces) -> dict[str, Any]:
    """Encodes pieces apart, as in sampling, so that no token straddles two."""
    # After a special token, a tokenizer adds no space as at a text's start.
    lead = self._special[0] if self._special else ""
    texts = [pieces[0], *(lead + piece for piece in pieces[1:])]
    try:
      "".join(texts).encode()
    except UnicodeEncodeError as error:
      raise errors.InputError(f"the text is not Unicode: {error}") from None
    first, *rest = (
      self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
      for text in texts
    )
    ids = [first, *(piece[bool(lead) :] for piece in rest)]
    return {
      "token_ids": np.concatenate(ids),
      "loss_mask": np.repeat(np.arange(len(ids)) % 2, list(map(len, ids))),
    }

  def _render(
    self,
    conversation: Sequence[messages.Message],
    tools: Any,
    open_turn: bool = False,
  ) -> str:
    if not self._template and not self._tokenizer.chat_template:
      raise OptionError(f"the tokenizer has no chat template; {_REMEDY}")
    try:
      text: str = self._tokenizer.apply_chat_template(
        conversation,
        tools=tools,
        chat_template=self._template,
        add_generation_prompt=open_turn,
        tokenize=False,
      )
    except Exception as error:  # A template is a program, and raises anything.
      raise errors.InputError(
        f"the chat template fails on this conversation ({error}); {_REMEDY}"
      ) from error
    return text

  def _check_template(self, chat: messages.Chat) -> None:
    """Refuses a template that drops tool use, and warns of lesser losses."""
    used = {key for message in chat.messages for key in message}
    used |= {message["role"] for message in chat.messages}
    if used & {"tool_calls", "tool"} and not self._keeps_tool_use:
      raise OptionError(
        f"the chat template drops tool calls or their results; {_REMEDY}"
      )
    if "reasoning_content" in used and "reasoning" not in self._warned:
      self._warn_if_dropped("reasoning", {"reasoning_content": "probe1"}, None)
    if chat.tools and "tool definitions" not in self._warned:
      self._warn_if_dropped("tool definitions", {}, [_probe_tool("probe1")])

  @functools.cached_property
  def _keeps_tool_use(self) -> bool:
    call = {"name": "probe1", "arguments": {"value": "probe2"}}
    calls = [{"id": "call00001", "type": "function", "function": call}]
    text = self._render(
      [
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "content": "probe3", "tool_call_id": "call00001"},
      ],
      None,
    )
    return all(f"probe{n}" in text for n in (1, 2, 3))

  def _warn_if_dropped(
    self, what: str, reply: messages.Message, tools: Any
  ) -> None:
    self._warned.add(what)
    probe = [
      {"role": "user", "content": "?"},
      {"role": "assistant", "content": "!", **reply},
    ]
    if "probe1" not in self._render(probe, tools):
      logging.getLogger(__name__).warning(
        "the chat template leaves out %s; for one that does not, %s",
        what,
        _REMEDY,
      )


def _common_start(first: str, second: str) -> str:
  return os.path.commonprefix([first, second])  # noqa: RUF071


def _probe_tool(name: str) -> messages.Message:
  parameters = {"type": "object", "properties": {}}
  function = {"name": name, "description": name, "parameters": parameters}
  return {"type": "function", "function": function}


def _load(name: str) -> tuple[Any, log.Tokenizer]:
  os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # Of torch.
  try:
    transformers = errors.import_extra("transformers", "text")
  except errors.InputError as error:
    raise OptionError(str(error)) from error
  name = os.path.abspath(name) if os.path.isdir(name) else name
  try:
    tokenizer = transformers.AutoTokenizer.from_pretrained(
      name, trust_remote_code=False
    )
  except Exception as error:  # The hub's client has many kinds of its own.
    cause = str(error).strip().partition("\n")[0]
    raise OptionError(
      f"cannot load the tokenizer {name!r}; give a model hub id or a folder "
      f"that has tokenizer.json ({cause})"
    ) from error
  vocabulary = json.dumps(sorted(tokenizer.get_vocab().items())).encode()
  return tokenizer, log.Tokenizer(name, xxhash.xxh3_128_hexdigest(vocabulary))


def _read_template(name: str) -> str:
  if name == "chatml":
    return CHATML
  folder, file = os.path.split(name)
  if data := files.Folder(folder or ".").read(file):
    return data.decode("utf-8-sig", "replace")
  raise errors.InputError(
    f"chat_template is {name!r}; it must be chatml or the path of a Jinja file"
  )
