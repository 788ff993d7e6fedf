"""`provender status RUN`: the state of a run and of each of its processes."""

import datetime

from absl import flags

from lineage import telemetry
from lineage.telemetry import events
from provender.cli import report

OPERANDS = "RUN"


def define_flags(parser: flags.FlagValues) -> None:
  flags.DEFINE_string(
    "metadata_path",
    None,
    "Read METADATA_PATH/RUN_ID/events, where RUN_ID is RUN's last part.",
    flag_values=parser,
  )


def run(options: flags.FlagValues, run_dir: str) -> report.Report:
  folder, _ = events.locate(run_dir, metadata_path=options.metadata_path)
  state = telemetry.read_run_state(folder)
  facts = {
    "run": state.run_id,
    "state": state.state,
    "train step": state.train_step,
    **{f"  of {name}": n for name, n in sorted(state.train_steps.items())},
  }
  processes = [
    {
      "process": process.shard,
      "policy": process.provenance.policy,
      "state": process.state,
      "train step": process.provenance.train_step,
      "weight step": process.provenance.weight_step,
      "where": process.host and f"{process.host}:{process.pid}",
      "last seen (UTC)": _clock(process.last_seen),
      "reason": process.reason,
    }
    for process in state.processes
  ]
  data = state.to_dict()
  view = [report.facts(facts), report.table(processes)]
  view += [
    report.table(data[refs], refs.title())
    for refs in ("artifacts", "trackers")
    if data[refs]
  ]
  view += [f"problem: {problem}" for problem in state.problems]
  return report.Report(data, view)


def _clock(seconds: float) -> str:
  moment = datetime.datetime.fromtimestamp(seconds, datetime.UTC)
  return f"{moment:%Y-%m-%d %H:%M:%S}"
