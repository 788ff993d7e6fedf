"""The dashboard's URLs. None of them takes a path or writes anything."""

from collections.abc import Callable
import importlib.resources
import json
import math
import pathlib
from typing import Any, TypeVar

import orjson
from starlette import datastructures
from starlette import requests
from starlette import responses
from starlette import routing
from starlette import staticfiles

from lineage import errors
from lineage import files
from lineage.telemetry import events
from provender.dashboard import curves as curves_lib
from provender.dashboard import ledgers as ledgers_lib
from provender.dashboard import processes as processes_lib

_T = TypeVar("_T")


class _Query(datastructures.QueryParams):
  """A request's parameters, of which an empty one counts as absent."""

  def optional(self, name: str, kind: Callable[[str], _T]) -> _T | None:
    try:
      return kind(self[name]) if self.get(name) else None
    except ValueError:
      rule = "an integer" if kind is int else "a number"
      raise errors.InputError(
        f"{name} must be {rule}; got {self[name]!r}"
      ) from None

  def required(self, name: str, kind: Callable[[str], _T]) -> _T:
    if (value := self.optional(name, kind)) is None:
      raise errors.InputError(f"the request lacks {name}; add {name}=...")
    return value

  @property
  def policy(self) -> str | None:
    return self.optional("policy", str)

  @property
  def window(self) -> curves_lib.Window:
    low, high = self.optional("from", float), self.optional("to", float)
    return curves_lib.Window(
      -math.inf if low is None else low, math.inf if high is None else high
    )


def routes(
  run: files.Folder,
  store: files.Location | None,
  metadata_path: files.Location | None,
) -> list[routing.BaseRoute]:
  """Reads the run, and gives its API, the chart library and the page."""
  curves = curves_lib.Curves(run)
  ledgers = ledgers_lib.Ledgers(run, store)
  folder, name = events.locate(run, metadata_path=metadata_path)
  processes = processes_lib.Processes(folder)
  api: dict[str, Callable[[_Query], Any]] = {
    "meta": lambda q: {"run": name, "path": run.url, **curves.meta()},
    "metrics": lambda q: curves.metrics(
      q.getlist("keys"), q.optional("x", str), q.window
    ),
    "checks": lambda q: curves.checks(),
    "timeline/bubbles": lambda q: curves.bubbles(q.window),
    "timeline/resumes": lambda q: {"resumes": curves.resumes()},
    "timeline/checkpoints": lambda q: {"checkpoints": ledgers.checkpoints()},
    "lineage": lambda q: ledgers.overview(q.policy),
    "lineage/step": lambda q: ledgers.step(
      q.policy, q.required("step", int), q.optional("attempt", int)
    ),
    "lineage/trajectory": lambda q: ledgers.trajectory(
      q.policy, q.required("id", str)
    ),
    "lineage/blame": lambda q: ledgers.blame(
      q.policy, q.required("worker", str)
    ),
    "run": lambda q: processes.state(),
    "run/events": lambda q: processes.events(
      q.optional("shard", str), q.optional("type", str)
    ),
  }
  page = staticfiles.StaticFiles(
    directory=pathlib.Path(__file__).with_name("static"),
    html=True,
    follow_symlink=True,  # Bazel's runfiles are links.
  )
  return [
    *(_route(f"/api/{path}", answer) for path, answer in api.items()),
    routing.Route("/plotly.js", _plotly),
    routing.Mount("/", page),
  ]


def _route(path: str, answer: Callable[[_Query], Any]) -> routing.Route:
  def endpoint(request: requests.Request) -> responses.Response:
    try:
      status, data = 200, answer(_Query(request.query_params))
    except (errors.ProvenderError, OSError) as error:
      status, data = _status(error), {"error": str(error)}
    return responses.Response(_encode(data), status, None, "application/json")

  return routing.Route(path, endpoint)


def _status(error: Exception) -> int:
  if isinstance(error, ledgers_lib.NotRecordedError):
    return 404
  return 400 if isinstance(error, errors.InputError) else 500


def _encode(data: Any) -> bytes:
  """Strict JSON, in which NaN and the infinities are null."""
  try:
    return orjson.dumps(data, option=orjson.OPT_SERIALIZE_NUMPY)
  except orjson.JSONEncodeError:  # A lone surrogate in a user's text.
    text = json.dumps(data, default=lambda array: array.tolist())
    return json.dumps(json.loads(text, parse_constant=lambda _: None)).encode()


def _plotly(_: requests.Request) -> responses.Response:
  script = importlib.resources.files("plotly") / "package_data/plotly.min.js"
  return responses.FileResponse(str(script))
