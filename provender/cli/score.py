"""`provender score`: recompute log-probs, against the recorded ones."""

from absl import flags

from provender.cli import job_flags
from provender.cli import report

OPERANDS = ""

_PACKING = {
  "seq_len": (int, "Tokens in a row; by default 512, or the longest sequence."),
  "rows": (int, "Rows in a microbatch; by default one for each device."),
  "groups_per_step": (int, "Groups that are packed together; by default 256."),
  "seed": (int, "The tiny model's seed; by default 0."),
  "share_prefixes": (bool, "Forward a group's common prefix only once."),
}


def define_flags(parser: flags.FlagValues) -> None:
  """Declares the command's flags."""
  job_flags.define_store(parser)
  flags.DEFINE_string(
    "model", None, "tiny, a model hub id or a folder.", parser, required=True
  )
  job_flags.define(parser, _PACKING, None)
  flags.DEFINE_string("mesh", None, job_flags.MESH_HELP, parser)


def run(options: flags.FlagValues) -> report.Report:
  """Scores every sampled token in the store."""
  mesh, packing = job_flags.mesh(options), job_flags.values(options, _PACKING)
  given = {name: value for name, value in packing.items() if value is not None}
  from provender.learner import scoring

  with report.progress("score") as progress:
    result = scoring.score(
      options.store, options.model, mesh=mesh, progress=progress, **given
    )
  totals = {**result, "suspects": ", ".join(result["suspects"]) or None}
  rows = [
    {"worker": name, **row} for name, row in totals.pop("workers").items()
  ]
  return report.Report(result, [report.table(rows), report.facts(totals)])
