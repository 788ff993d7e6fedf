"""Runs `provender` as a user would, and finds the optional real data."""

import contextlib
import dataclasses
import io
import json
import os
import pathlib
import subprocess
import sys

import pytest

from provender.cli import main

ROOT = pathlib.Path(__file__).absolute().parent.parent
PROVENDER = [sys.executable, "-m", "provender"]


@dataclasses.dataclass
class Result:
  code: int
  out: str
  err: str

  @property
  def json(self):
    return json.loads(self.out)


def call(*arguments, code=0):
  """Runs a command in this process, which spares the imports."""
  out, err = io.StringIO(), io.StringIO()
  with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
    status = main.run([str(argument) for argument in arguments])
  return _checked(Result(status, out.getvalue(), err.getvalue()), code)


def spawn(*arguments, code=0, env=None, timeout=300):
  """Runs a command in a process of its own."""
  done = subprocess.run(
    [*PROVENDER, *map(str, arguments)],
    env=environment(**(env or {})),
    capture_output=True,
    text=True,
    timeout=timeout,
  )
  return _checked(Result(done.returncode, done.stdout, done.stderr), code)


def environment(**variables):
  """This process's environment, with the packages importable from anywhere."""
  return {**os.environ, "PYTHONPATH": str(ROOT), **variables}


def real_data(name):
  """A file of the folder of real data, or a skip where that is absent."""
  folder = os.environ.get("PROVENDER_TEST_DATA", ROOT.parent / "shared/data")
  path = pathlib.Path(folder, name)
  if not path.exists():
    pytest.skip(f"needs {name} under PROVENDER_TEST_DATA")
  return path


def _checked(result, code):
  assert result.code == code, result.out + result.err
  assert "Traceback" not in result.err, result.err
  return result
