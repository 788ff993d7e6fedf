"""Lineage contexts, the ledger and its queries, and run telemetry. No JAX."""

from lineage.context import LineageContext
from lineage.context import LineageEvent
from lineage.errors import BusyError
from lineage.errors import CorruptError
from lineage.errors import InputError
from lineage.errors import ProvenderError
from lineage.errors import RetryableError

__all__ = [
  "BusyError",
  "CorruptError",
  "InputError",
  "LineageContext",
  "LineageEvent",
  "ProvenderError",
  "RetryableError",
]
