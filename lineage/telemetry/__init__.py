"""A run's events, state and metrics, as files that outlive every process."""

from lineage.telemetry.metrics import MetricsLogger

__all__ = ["MetricsLogger"]
