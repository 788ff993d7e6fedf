"""`provender rewind`."""

from absl import flags

from provender.cli import audit_flags
from provender.cli import report

OPERANDS = "RUN"


def define_flags(parser: flags.FlagValues) -> None:
  """Defines the command's flags."""
  audit_flags.define_run(parser)
  audit_flags.define_suspects(parser)
  flags.DEFINE_bool("dry_run", False, "Only show what would happen.", parser)


def run(options: flags.FlagValues, run_dir: str) -> report.Report:
  """Rewinds, and says how to go on."""
  from lineage.queries import blame

  result = audit_flags.open_run(options, run_dir).rewind(
    dry_run=options.dry_run, **audit_flags.suspects(options)
  )
  facts = {
    "quarantined": f"{result['quarantined']} ({result['selector']})",
    "back to step": result["step"],
    "steps undone": result["steps_undone"],
    "checkpoints set aside": blame.ranges(result["set_aside"]),
  }
  advice = (
    "This was a dry run: nothing has changed."
    if options.dry_run
    else "Start the run with the same command as before to go on from there."
  )
  return report.Report(result, [report.facts(facts), advice])
