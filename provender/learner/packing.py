"""The pipeline with no model."""

import threading
from typing import Any

import jax

from provender.learner import cluster
from provender.learner import session
from provender.learner import settings


def pack(
  job: settings.Job,
  *,
  stop: threading.Event | None = None,
  progress: session.Progress = lambda done, total: None,
) -> dict[str, Any]:
  """Makes, records and checkpoints microbatches. The same call resumes.

  Returns:
    `step`, `microbatches`, `stream_digest` and `membership_digest`.
  """
  with cluster.joined(job.cluster, job.config.rows):
    sharding = None
    if job.cluster.mesh or jax.process_count() > 1:
      mesh = cluster.make_mesh(job.cluster, job.config.rows)
      sharding = cluster.batch_sharding(mesh)
    with session.resume(job, sharding, None, {"model": None}, stop) as run:
      for batch in run:
        if batch.ends_step:
          run.log(batch.step, run.timing())
          run.end_step(None, batch)
          progress(batch.step, job.steps)
    return run.summary()
