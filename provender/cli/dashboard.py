"""`provender dashboard RUN`: serves a run's web page until it is stopped."""

from collections.abc import Callable
import dataclasses

from absl import flags

from provender.cli import report

OPERANDS = "RUN"


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Serving(report.Report):
  """Serves once it is shown, so that `--json` has the URL at the start."""

  serve: Callable[[], None]

  def show(self, *, as_json: bool) -> None:
    super().show(as_json=as_json)
    self.serve()


def define_flags(parser: flags.FlagValues) -> None:
  flags.DEFINE_integer(
    "port", 8470, "0 picks a free one.", 0, 65535, flag_values=parser
  )
  flags.DEFINE_string(
    "host",
    "127.0.0.1",
    "The address to listen on. There is no login.",
    flag_values=parser,
  )
  flags.DEFINE_string(
    "store", None, "The run's store, if it has moved.", flag_values=parser
  )
  flags.DEFINE_string(
    "metadata_path",
    None,
    "Read METADATA_PATH/RUN_ID/events, where RUN_ID is RUN's last part.",
    flag_values=parser,
  )


def run(options: flags.FlagValues, run_dir: str) -> report.Report:
  from provender import dashboard

  server = dashboard.Server(
    run_dir,
    host=options.host,
    port=options.port,
    store=options.store,
    metadata_path=options.metadata_path,
  )
  line = f"Serving {run_dir} at {server.url} (Ctrl-C stops)"
  return _Serving({"url": server.url}, [line], serve=server.serve)
