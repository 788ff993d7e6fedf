"""`provender ingest`: add rollout files to a store."""

import dataclasses

from absl import flags

from provender.cli import report

OPERANDS = "FILE..."

_STRINGS = {
  "format": "native, text, chat, atif, verifiers, verifiers_traces, verl, "
  "nemo_gym or trl. By default each file's first record decides.",
  "source_name": "The scope of derived ids and groups; one name for several "
  "files joins their groups. By default each file is its own source.",
  "tokenizer": "A model hub id or a folder, for records that have only text.",
  "chat_template": "chatml or a Jinja file, in place of the tokenizer's own.",
  "group_by": "prompt, or the field that holds the group key.",
}


def define_flags(parser: flags.FlagValues) -> None:
  """Declares the command's flags."""
  flags.DEFINE_string(
    "store", None, "The store's path or URL.", parser, required=True
  )
  for name, text in _STRINGS.items():
    flags.DEFINE_string(name, None, text, parser)
  flags.DEFINE_float(
    "default_reward", None, "For records that have none.", flag_values=parser
  )
  flags.DEFINE_enum(
    "on_error", "fail", ["fail", "skip"], "What a bad record does.", parser
  )


def run(options: flags.FlagValues, *paths: str) -> report.Report:
  """Ingests files, folders and globs."""
  import payloads
  from payloads.intake import loading

  names = [*_STRINGS, "default_reward", "on_error"]
  chosen = {name: options[name].value for name in names}
  with report.progress("ingest") as progress:
    result = payloads.ingest(paths, options.store, progress=progress, **chosen)
  lines = [f"rejected {loading.explain(**r)}" for r in result.rejections]
  kinds = ", ".join(sorted(set(result.files.values())))
  counts = {
    "files": f"{len(result.files)} ({kinds})",
    "added": result.added,
    "duplicates": result.duplicates,
    "rejected": result.rejected,
  }
  return report.Report(
    dataclasses.asdict(result), [*lines, report.facts(counts)]
  )
