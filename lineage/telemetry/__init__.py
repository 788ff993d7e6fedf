"""A run's events, state and metrics, as files that outlive every process."""

from lineage.telemetry.events import Event
from lineage.telemetry.events import EventReader
from lineage.telemetry.events import EventWriter
from lineage.telemetry.events import Provenance
from lineage.telemetry.metrics import MetricsLogger
from lineage.telemetry.metrics import Sink
from lineage.telemetry.metrics_reader import MetricsReader
from lineage.telemetry.metrics_reader import Series
from lineage.telemetry.run_state import RunState
from lineage.telemetry.run_state import read_run_state
from lineage.telemetry.sinks import open_sinks
from lineage.telemetry.worker import ArtifactRef
from lineage.telemetry.worker import TrackerRef
from lineage.telemetry.worker import Worker

__all__ = [
  "ArtifactRef",
  "Event",
  "EventReader",
  "EventWriter",
  "MetricsLogger",
  "MetricsReader",
  "Provenance",
  "RunState",
  "Series",
  "Sink",
  "TrackerRef",
  "Worker",
  "open_sinks",
  "read_run_state",
]
