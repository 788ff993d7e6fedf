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
from assembler.tunix import to_tunix

if TYPE_CHECKING:
  from assembler.checkpointer import Checkpointer
  from assembler.lists import PaddedBatchAssembler
  from assembler.lists import SequencePackedBatchAssembler
  from assembler.orbax_item import LineageItem
  from assembler.pipeline import Pipeline
  from assembler.pipeline import PipelineIterator
  from assembler.rebuild import replay
  from assembler.tunix_adapter import TunixBatchAssembler

__all__ = [
  "Checkpointer",
  "Config",
  "LineageItem",
  "PaddedBatchAssembler",
  "Pipeline",
  "PipelineIterator",
  "SequencePackedBatchAssembler",
  "TunixBatchAssembler",
  "attention_mask",
  "config_from_flags",
  "define_flags",
  "dump",
  "replay",
  "to_tunix",
  "token_logprobs",
  "unpack",
]

# Grain, Orbax and numba take seconds to import, so these load at first use.
_MODULE_OF = {
  "Checkpointer": "checkpointer",
  "LineageItem": "orbax_item",
  "PaddedBatchAssembler": "lists",
  "Pipeline": "pipeline",
  "PipelineIterator": "pipeline",
  "SequencePackedBatchAssembler": "lists",
  "TunixBatchAssembler": "tunix_adapter",
  "replay": "rebuild",
}


def __getattr__(name: str) -> Any:
  if name not in _MODULE_OF:
    raise AttributeError(f"module 'assembler' has no attribute {name!r}")
  return getattr(importlib.import_module(f"assembler.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
  return __all__
