"""Elastic resource studies. See docs/studies.md. It imports no JAX."""

from provender.study.attesting import attest
from provender.study.capabilities import Attestation
from provender.study.local import LocalRunner
from provender.study.manifest import load
from provender.study.manifest import study_hash
from provender.study.matrix import plan
from provender.study.reporting import report
from provender.study.runner import Execution
from provender.study.runner import Runner
from provender.study.runner import Runtime
from provender.study.runner import Trial
from provender.study.running import run
from provender.study.schema import Manifest

__all__ = [
  "Attestation",
  "Execution",
  "LocalRunner",
  "Manifest",
  "Runner",
  "Runtime",
  "Trial",
  "attest",
  "load",
  "plan",
  "report",
  "run",
  "study_hash",
]
