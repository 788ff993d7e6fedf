"""`provender demo`: the whole story on the tiny policy, with no download."""

import os
import pathlib
import tempfile
from typing import Any

from absl import flags

from provender.cli import report

OPERANDS = ""

_SHOWN = {
  "ingest": ("added", "duplicates", "rejected"),
  "inspect": ("trajectories", "groups", "mixed_groups", "sampled_tokens"),
  "trace": ("id", "step", "children"),
  "rewind": ("step", "quarantined", "steps_undone", "set_aside"),
  "verify": ("ok", "stored", "trained", "dropped", "waiting"),
}


def define_flags(parser: flags.FlagValues) -> None:
  """Declares the command's flags."""
  flags.DEFINE_string(
    "out",
    tempfile.gettempdir(),
    "Each demo makes a new folder in this one, and leaves it to explore.",
    parser,
  )


def run(options: flags.FlagValues) -> report.Report:
  """Tells the story as it happens."""
  os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
  import jax

  from provender.live import story

  os.makedirs(options.out, exist_ok=True)
  folder = pathlib.Path(tempfile.mkdtemp(prefix="demo-", dir=options.out))
  devices = jax.device_count()
  report.say(f"Devices: {devices} ({jax.default_backend()}). Files: {folder}")
  results = {}
  for number, chapter in enumerate(story.tell(folder), 1):
    results[chapter.name] = chapter.result
    heading = f"\n{number}. {chapter.title}\n$ provender {chapter.command}"
    report.say(heading, *_view(chapter.name, chapter.result))
  sound = results["compare"]["identical"] and results["verify"]["ok"]
  data = {"run_dir": str(folder / "run"), "devices": devices, **results}
  closing = f"\nNext: provender dashboard {folder / 'run'}"
  return report.Report(data, [closing], int(not sound))


def _view(name: str, result: dict[str, Any]) -> list[Any]:
  view: list[Any] = [
    report.facts({k: result[k] for k in _SHOWN.get(name, result)})
  ]
  view += [f"{f['kind']}: {f['message']}" for f in result.get("findings", ())]
  if name == "trace":
    by_worker = {row["worker"]: row for row in result["segments"]}
    rows = [
      {key: row[key] for key in ("row", "offset", "id", "worker", "advantage")}
      | {"source": "{file}:{line}".format(**row["source"])}
      for row in by_worker.values()
    ]
    title = f"{len(result['segments'])} segments; one of each worker's"
    view.append(report.table(rows, title))
  return view
