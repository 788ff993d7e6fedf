"""Turns a store into device-sharded microbatches, with lineage."""

import importlib
from typing import TYPE_CHECKING, Any

from assembler.config import Config
from assembler.config_flags import config_from_flags
from assembler.config_flags import define_flags
from assembler.npz import dump
from assembler.tokens import attention_mask
from assembler.tokens import token_logprobs
from assembler.tokens import unpack

if TYPE_CHECKING:
  from assembler.checkpointer import Checkpointer
  from assembler.orbax_item import LineageItem
  from assembler.pipeline import Pipeline
  from assembler.pipeline import PipelineIterator
  from assembler.rebuild import replay

__all__ = [
  "Checkpointer",
  "Config",
  "LineageItem",
  "Pipeline",
  "PipelineIterator",
  "attention_mask",
  "config_from_flags",
  "define_flags",
  "dump",
  "replay",
  "token_logprobs",
  "unpack",
]

# Grain, Orbax and numba take seconds to import, so these load at first use.
_MODULE_OF = {
  "Checkpointer": "checkpointer",
  "LineageItem": "orbax_item",
  "Pipeline": "pipeline",
  "PipelineIterator": "pipeline",
  "replay": "rebuild",
}


def __getattr__(name: str) -> Any:
  if name not in _MODULE_OF:
    raise AttributeError(f"module 'assembler' has no attribute {name!r}")
  return getattr(importlib.import_module(f"assembler.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
  return __all__
