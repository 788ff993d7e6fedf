"""Checks on a run's metrics, which cannot pass by checking nothing."""

from lineage.checks.checkers import Bounds
from lineage.checks.gate import Gate
from lineage.checks.gate import Outcome
from lineage.checks.history import History
from lineage.checks.policy_metrics import PolicyMetrics
from lineage.checks.policy_metrics import Verdict

__all__ = [
  "Bounds",
  "Gate",
  "History",
  "Outcome",
  "PolicyMetrics",
  "Verdict",
]
