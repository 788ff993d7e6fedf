"""Several JAX processes on loopback."""

import contextlib
import json
import socket
import subprocess
import tempfile

from tests import commands


def free_ports(count):
  with contextlib.ExitStack() as stack:
    sockets = [
      stack.enter_context(socket.create_server(("127.0.0.1", 0)))
      for _ in range(count)
    ]
    return [s.getsockname()[1] for s in sockets]


def _scratch_file():
  return tempfile.TemporaryFile("w+")


class Process:
  """A child whose output goes to files, so that it never blocks on a pipe."""

  def __init__(self, stack, arguments, **variables):
    self._files = [stack.enter_context(_scratch_file()) for _ in range(2)]
    self.child = subprocess.Popen(
      list(map(str, arguments)),
      env=commands.environment(**variables),
      stdout=self._files[0],
      stderr=self._files[1],
    )
    stack.callback(self.child.wait)
    stack.callback(self.child.kill)

  def result(self, timeout=300):
    code = self.child.wait(timeout)
    for file in self._files:
      file.seek(0)
    return commands.Result(code, *(file.read() for file in self._files))

  def json(self):
    result = self.result()
    assert result.code == 0, result.err
    return json.loads(result.out.splitlines()[-1])


@contextlib.contextmanager
def cluster(arguments, count, devices):
  """Starts `count` processes that take the launch flags."""
  (port,) = free_ports(1)
  with contextlib.ExitStack() as stack:
    yield [
      Process(
        stack,
        [
          *arguments,
          f"--coordinator_address=127.0.0.1:{port}",
          f"--num_processes={count}",
          f"--process_id={number}",
        ],
        JAX_NUM_CPU_DEVICES=str(devices),
      )
      for number in range(count)
    ]
